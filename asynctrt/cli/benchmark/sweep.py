"""Opening a pool with each setting, and measuring it under each load."""

import gc
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from asynctrt.cli.benchmark.bounds import CEILING_STREAMS, Bounds
from asynctrt.cli.benchmark.load import Measurement, closed_loop, poisson
from asynctrt.cli.benchmark.target import NO_MEMORY, Target
from asynctrt.cli.benchmark.workload import Workload
from asynctrt.pool.pool import Pool

_WARM_UP = 0.2  # Of the time measured.
_PATIENCE_IN_BATCHES = 4


@dataclass(frozen=True)
class Setting:
    streams: int
    max_batch: int | None
    """None where batching is off."""

    @property
    def room(self) -> int:
        """The requests in a full batch on each stream."""
        return self.streams * (self.max_batch or 1)

    def __str__(self) -> str:
        batch = f", max_batch={self.max_batch}" if self.max_batch else ""
        return f"streams={self.streams}{batch}"


@dataclass(frozen=True)
class Point:
    setting: Setting
    callers: int | None
    found: Measurement
    memory: int
    streams_copying: float = 0
    """The share of its time that the mean stream spent on gathering and scattering."""


@dataclass(frozen=True)
class Skipped:
    setting: Setting
    reason: str
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Grid:
    """What is left empty is chosen to suit the model. With rates, there is no closed loop."""

    streams: Sequence[int]
    batches: Sequence[int]
    callers: Sequence[int]
    rates: Sequence[float]
    seconds: float


class Sweep:
    def __init__(self, target: Target, workload: Workload, bounds: Bounds, grid: Grid) -> None:
        self._target, self._workload, self._bounds, self._grid = target, workload, bounds, grid
        self.points: list[Point] = []
        self.skipped: list[Skipped] = []
        self.default: Setting | None = None
        """What `open_pool` chooses by itself, if that was tried."""

    async def run(self, report: Callable[[str, float], None]) -> None:
        """`report` is told of each setting as it begins, and the share that is done."""
        grid, (fewest, most) = self._grid, self._workload.batch_limits
        batches: Sequence[int | None] = [None]
        if self._workload.batching:
            batches = grid.batches or batch_sizes(fewest, most)
        streams = grid.streams
        if not streams:
            report("Measuring the default streams", 0)
            usable = [batch for batch in batches if batch is None or fewest <= batch <= most]
            first = await self._measure(None, usable[-1]) if usable else None
            streams = stream_counts(first.streams if first else self._bounds.streams)
            if first and first.max_batch is None:
                self.default = first
            elif first and self._bounds.default_batch in usable:
                self.default = Setting(first.streams, self._bounds.default_batch)

        settings = [Setting(count, batch) for count in streams for batch in batches]
        measured = {point.setting for point in self.points}
        left = [setting for setting in settings if setting not in measured]
        for done, setting in enumerate(left, len(measured)):
            report(f"Measuring {setting}", done / len(settings))
            if setting.max_batch is None or fewest <= setting.max_batch <= most:
                await self._measure(setting.streams, setting.max_batch)
            else:
                rows = f"{fewest} to {most}" if fewest < most else f"exactly {most}"
                self.skipped.append(Skipped(setting, f"a launch takes {rows} rows"))
        self.points.sort(key=lambda point: settings.index(point.setting))

    async def _measure(self, streams: int | None, max_batch: int | None) -> Setting | None:
        passed = None if max_batch == self._bounds.default_batch else max_batch
        try:
            async with self._target.open(streams, passed) as pool:
                setting = Setting(pool.streams, max_batch)
                # A full collection of what imports left behind would land in some p99 by chance.
                gc.collect()
                gc.freeze()
                try:
                    self.points += await self._under_each_load(pool, setting)
                finally:
                    gc.unfreeze()
        except NO_MEMORY as error:
            if streams is not None:
                reason = "it does not fit in memory"
                self.skipped.append(Skipped(Setting(streams, max_batch), reason, str(error)))
            return None
        return setting

    async def _under_each_load(self, pool: Pool, setting: Setting) -> list[Point]:
        grid, bounds, requests = self._grid, self._bounds, self._workload.requests
        points, seconds = [], grid.seconds
        await pool.infer(requests[0])
        for rate in grid.rates:
            batch_time = bounds.streams * bounds.batch / bounds.ceiling
            patience = max(seconds, _PATIENCE_IN_BATCHES * batch_time)
            arriving = partial(poisson, pool.infer, requests, rate=rate)
            if rate * seconds * _WARM_UP >= 1:
                await arriving(seconds=seconds * _WARM_UP, patience=seconds * _WARM_UP, seed=1)
            # What the warm-up, or the last rate, gave up may still hold the slots.
            await closed_loop(pool.infer, requests, callers=pool.streams, seconds=0)
            load = partial(arriving, seconds=seconds, patience=patience)
            points.append(await _point(pool, setting, None, load))
        for callers in () if grid.rates else grid.callers or caller_counts(setting):
            calling = partial(closed_loop, pool.infer, requests, callers=callers)
            if callers < bounds.ceiling * seconds:  # Or one round is too long to do twice.
                await calling(seconds=seconds * _WARM_UP)
            points.append(await _point(pool, setting, callers, partial(calling, seconds=seconds)))
        return points


async def _point(
    pool: Pool, setting: Setting, callers: int | None, load: Callable[[], Awaitable[Measurement]]
) -> Point:
    copied, start = _time_copying(pool), perf_counter()
    found = await load()
    available = (perf_counter() - start) * setting.streams
    copying = (_time_copying(pool) - copied) / available
    return Point(setting, callers, found, pool.memory.total, copying)


def _time_copying(pool: Pool) -> float:
    statistics = pool.statistics()
    return statistics.copy_in_time.total + statistics.copy_out_time.total


def stream_counts(default: int) -> list[int]:
    other = 2 * default if 2 * default <= CEILING_STREAMS else default // 2
    return sorted({1, default, other})


def batch_sizes(fewest: int, most: int) -> list[int]:
    return sorted({max(fewest, most // 4), most})


def caller_counts(setting: Setting) -> list[int]:
    """From one caller up to a batch running and another waiting for each stream."""
    room = setting.room
    return sorted({1, max(room // 4, 1), room, 2 * room})
