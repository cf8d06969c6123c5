"""The floor and the ceiling: what the slots do when driven directly, with no pool."""

import itertools
import statistics
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

from asynctrt.backends.protocol import Backend, Slot
from asynctrt.cli.benchmark.speeds import Bus, Traffic, host_copy_speed, measure_bus
from asynctrt.cli.benchmark.target import NO_MEMORY, Target
from asynctrt.cli.benchmark.workload import Workload, choose_workload
from asynctrt.cli.samples import Sample
from asynctrt.memory import reclaim
from asynctrt.model.loaded import LoadedModel
from asynctrt.model.loader import Loader
from asynctrt.options import Options
from asynctrt.runtime.progress import Progress
from asynctrt.spec import Shapes

CEILING_STREAMS = 8
_ROUNDS = 3
_FEWEST_LAUNCHES = 5


@dataclass(frozen=True)
class Bounds:
    device_name: str
    floor: float
    """The median seconds of the smallest launch, made alone and waited for."""
    ceiling: float
    """Requests a second in full batches, back to back."""
    streams: int
    batch: int
    traffic: Traffic
    copy_speed: float
    """Bytes a second that one core of the host copies."""
    bus: Bus | None
    default_batch: int
    """The full batch as the target opens. `batch` is larger if more rows were asked for."""


def measure_bounds(
    target: Target, inputs: Path | None, seconds: float, rows: int
) -> tuple[Bounds, Workload]:
    """A full batch is raised to `rows`, as far as the model allows."""
    progress = Progress()

    def measure() -> tuple[Bounds, Workload]:
        with ExitStack() as loaded:
            model = _with_most_streams(loaded, target, None, progress)
            workload = choose_workload(model, inputs)
            default = workload.batch_limits[1]
            if workload.batching and default < rows:
                loaded.close()
                model = _with_most_streams(loaded, target, rows, progress)
                workload = choose_workload(model, inputs)
            backend = model.backend
            slots, batch = backend.slots, workload.batch_limits[1]
            launches = ceiling(slots, workload.full, seconds, progress.stop)
            traffic = _traffic(backend, workload.full, batch)
            latency = floor(slots[0], workload.smallest, seconds / 2, progress.stop)
            name, gpu, streams = backend.device_name, backend.gpu, len(slots)
        reclaim.flush()  # The slots may have left no room for the buffers of the copies.
        bus, speed = measure_bus(gpu, traffic) if gpu else None, host_copy_speed()
        bounds = Bounds(
            name, latency, launches * batch, streams, batch, traffic, speed, bus, default
        )
        return bounds, workload

    try:
        return progress.run(measure)
    finally:
        reclaim.flush()


def floor(slot: Slot, sample: Sample, seconds: float, stop: threading.Event) -> float:
    _fill(slot, sample)
    times: list[float] = []
    shapes, end = sample.shapes, perf_counter() + seconds
    while len(times) < _FEWEST_LAUNCHES or perf_counter() < end:
        slot.stage(shapes)
        start = perf_counter()
        slot.launch(None, None, is_alone=True)
        slot.wait()
        times.append(perf_counter() - start)
        if stop.is_set():
            break
    return statistics.median(times)


def ceiling(slots: Sequence[Slot], sample: Sample, seconds: float, stop: threading.Event) -> float:
    """Launches a second, in the best of a few rounds. The first also warms the device up."""
    for slot in slots:
        _fill(slot, sample)
    # A launch that blocks needs a thread for each slot. Quick ones would only fight for the GIL.
    groups = [slots] if slots[0].launch_is_quick(None) else [[slot] for slot in slots]
    best = 0.0
    with ThreadPoolExecutor(len(groups)) as threads:
        for _ in range(_ROUNDS):
            start = perf_counter()
            replays = [
                threads.submit(_replay, group, sample.shapes, start + seconds, stop)
                for group in groups
            ]
            launches = sum(replay.result() for replay in replays)
            best = max(best, launches / (perf_counter() - start))
            if stop.is_set():
                break
    return best


def _replay(slots: Sequence[Slot], shapes: Shapes, end: float, stop: threading.Event) -> int:
    launches = 0
    for slot in itertools.cycle(slots):
        slot.wait()
        if launches and (perf_counter() >= end or stop.is_set()):
            break
        slot.stage(shapes)
        slot.launch(None, None)
        launches += 1
    for slot in slots:
        slot.wait()
    return launches


def _traffic(backend: Backend, full: Sample, batch: int) -> Traffic:
    """The first slot must have just run `full`."""
    inputs = zip(backend.profiles.data, full.arrays, strict=True)
    slot = backend.slots[0]
    sizes = [array.nbytes / batch for array in slot.outputs()]
    return Traffic(
        {spec.name: array.nbytes / batch for spec, array in inputs},
        {spec.name: size for spec, size in zip(backend.outputs, sizes, strict=True)},
        sum(sizes[index] for index in slot.gives_away),
    )


def _fill(slot: Slot, sample: Sample) -> None:
    for buffer, array in zip(slot.stage(sample.shapes), sample.arrays, strict=True):
        buffer[...] = array


def _with_most_streams(
    stack: ExitStack, target: Target, max_batch: int | None, progress: Progress
) -> LoadedModel:
    streams = CEILING_STREAMS
    while True:
        options = Options.of(**target.arguments(streams, max_batch))
        stack.callback((loader := Loader(replace(options, progress=progress))).unload)
        try:
            model = loader.load(target.source)
        except NO_MEMORY:
            if (streams := streams - 1) == 0:
                raise
        else:
            if options.device == ("auto",):  # So that any warning of the CPU comes once.
                target.given["device"] = model.backend.device
            return model
