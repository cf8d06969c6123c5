"""Counting and timing batches.

A request costs one reading of the clock and one append. The readings are sorted into histograms
in bulk. That is done on the loop, and replaces the totals in one step, so that any thread may
read them without a lock.
"""

import math
from collections import Counter
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np

from asynctrt.pool.statistics import Timing
from asynctrt.spec import Array

_STEPS = sorted({round(10 ** (step / 50), 2) for step in range(50)} | {2.5, 5.0})
_BOUNDS = np.array(
    [*(float(f"{step}e{power}") for power in range(-6, 4) for step in _STEPS), math.inf]
)
_PUBLISHED = [float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5)]
_PUBLISHED_AT = np.searchsorted(_BOUNDS, [*_PUBLISHED, math.inf])
# Sorting has a fixed cost, and one for each reading that would show as a stall of the loop.
_FEWEST_SORTED, _MOST_UNSORTED, _SORT_EVERY = 1024, 16384, 0.1
_COST_OF_A_RECORD = 16  # In readings.

_Marks: TypeAlias = tuple[float, float, float, float]
"""When a batch got its slot, was staged, was seen to have ended, and was split."""


class Timings(NamedTuple):
    request: Timing
    queue: Timing
    copy_in: Timing
    compute: Timing
    copy_out: Timing


class _Totals(NamedTuple):
    within: Array  # For each of the timings and bounds, how many took no longer.
    seconds: Array
    batches: list[_Marks]
    answers: list[tuple[float, float, list[float]]]  # A start, an end, and the arrivals.


class Meter:
    def __init__(self) -> None:
        self.graph_batches = self.padding_rows = self.swaps = 0
        self.batch_sizes: Counter[int] = Counter()
        self._unsorted, self._sort_at = 0, 0.0
        kinds = len(Timings._fields)
        self._totals = _Totals(np.zeros((kinds, len(_BOUNDS)), np.int64), np.zeros(kinds), [], [])

    def started(self, rows: int, launched_rows: int, has_graph: bool, now: float) -> None:
        self.batch_sizes[rows] += 1
        self.padding_rows += launched_rows - rows
        self.graph_batches += has_graph
        # Here, because the GPU has just been given work and no answer is held up.
        if self._unsorted > (_MOST_UNSORTED if now < self._sort_at else _FEWEST_SORTED):
            self._totals, self._unsorted = _sorted(self._totals), 0
            self._sort_at = now + _SORT_EVERY

    def ran(self, marks: _Marks) -> None:
        self._totals.batches.append(marks)

    def answered(self, started: float, ended: float, arrivals: list[float]) -> None:
        self._totals.answers.append((started, ended, arrivals))
        self._unsorted += len(arrivals) + _COST_OF_A_RECORD

    def timings(self) -> Timings:
        totals = _sorted(self._totals)
        return Timings(*map(_timing, totals.within, totals.seconds))


def _sorted(totals: _Totals) -> _Totals:
    batches, answers = totals.batches[:], totals.answers[:]
    marks = np.fromiter(chain.from_iterable(batches), float).reshape(-1, 4)
    starts, ends, groups = zip(*answers, strict=True) if answers else ((), (), ())
    counts = np.fromiter(map(len, groups), np.int64)
    arrivals = np.fromiter(chain.from_iterable(groups), float)
    waits = [np.repeat(np.array(times), counts) - arrivals for times in (ends, starts)]
    samples = [*waits, *np.diff(marks).T]
    within = [np.sort(sample).searchsorted(_BOUNDS, "right") for sample in samples]
    seconds = [sample.sum() for sample in samples]
    return _Totals(totals.within + within, totals.seconds + seconds, [], [])


def _timing(within: Array, seconds: float) -> Timing:
    count = int(within[-1])

    def percentile(share: float) -> float:
        index = min(int(np.searchsorted(within, share * count)), len(_BOUNDS) - 2)
        return float(_BOUNDS[max(index - 1, 0)] + _BOUNDS[index]) / 2 if count else 0.0

    return Timing(
        count=count,
        total=float(seconds),
        p50=percentile(0.5),
        p90=percentile(0.9),
        p99=percentile(0.99),
        buckets=tuple((float(_BOUNDS[at]), int(within[at])) for at in _PUBLISHED_AT),
    )
