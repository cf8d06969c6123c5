"""Counting and timing batches.

A request costs one reading of the clock and one append. The readings are sorted into histograms
in bulk. That is done on the loop, and replaces the totals in one step, so that any thread may
read them without a lock.
"""

import math
from collections import Counter
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from asynctrt.admission.state import RequestState
from asynctrt.admission.table import Tally
from asynctrt.execution.batch import Batch
from asynctrt.execution.rows import times_of
from asynctrt.spec import Array

_MANTISSAS = sorted({round(10 ** (n / 50), 2) for n in range(50)} | {2.5, 5.0})
_BOUNDS = np.array(
    [*(float(f"{digits}e{power}") for power in range(-6, 4) for digits in _MANTISSAS), math.inf]
)
_PUBLISHED = [float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5)]
_PUBLISHED_AT = np.searchsorted(_BOUNDS, [*_PUBLISHED, math.inf])
# Sorting has a fixed cost, and one for each reading that would show as a stall of the loop.
_FEWEST_SORTED, _MOST_UNSORTED, _SORT_EVERY = 1024, 4096, 0.1
_COST_OF_A_RECORD = 16  # In readings.

_TIMINGS = ("request_time", "queue_time", "copy_in_time", "compute_time", "copy_out_time")


class _Totals(NamedTuple):
    within: Array  # For each of the timings and bounds, how many took no longer.
    seconds: Array
    batches: list[list[float]]
    answers: list[tuple[float, list[float], list[float]]]  # An end, the arrivals, and the starts.


class Metrics:
    def __init__(self) -> None:
        self.tally = Tally()
        self._graph_batches = self._padding_rows = 0
        self._sizes: Counter[int] = Counter()
        self._unsorted, self._sort_at = 0, 0.0
        within = np.zeros((len(_TIMINGS), len(_BOUNDS)), np.int64)
        self._totals = _Totals(within, np.zeros(len(_TIMINGS)), [], [])

    def started(self, batch: Batch) -> None:
        rows = batch.rows or batch.launched_rows
        self._padding_rows += batch.launched_rows - rows
        self._graph_batches += batch.slot.has_graph(batch.launch_shapes)
        self.launched(rows, batch.entered["gathering"])

    def launched(self, rows: int, now: float) -> None:
        self._sizes[rows] += 1
        # Here, because the GPU has just been given work and no answer is held up.
        if self._unsorted > (_MOST_UNSORTED if now < self._sort_at else _FEWEST_SORTED):
            self._totals, self._unsorted = _sorted(self._totals), 0
            self._sort_at = now + _SORT_EVERY

    def ran(self, marks: list[float]) -> None:
        """When a batch began to be gathered, launched and scattered, and when that was done."""
        self._totals.batches.append(marks)

    def answered(self, requests: list[RequestState], now: float) -> None:
        self.timed(now, *times_of(requests))

    def timed(self, now: float, arrivals: list[float], starts: list[float]) -> None:
        self._totals.answers.append((now, arrivals, starts))
        self._unsorted += len(arrivals) + _COST_OF_A_RECORD

    def counts(self) -> dict[str, Any]:
        sizes = dict(sorted(dict.copy(self._sizes).items()))
        return {
            **self.tally.counts(),
            "batch_sizes": sizes,
            "batches": sum(sizes.values()),
            "rows": sum(size * count for size, count in sizes.items()),
            "graph_batches": self._graph_batches,
            "padding_rows": self._padding_rows,
        }

    def timings(self) -> dict[str, dict[str, Any]]:
        totals = _sorted(self._totals)
        return dict(zip(_TIMINGS, map(_timing, totals.within, totals.seconds), strict=True))


def _sorted(totals: _Totals) -> _Totals:
    batches, answers = totals.batches[:], totals.answers[:]
    marks = np.fromiter(chain.from_iterable(batches), float).reshape(-1, 4)
    ends, *groups = zip(*answers, strict=True) if answers else ((), (), ())
    arrivals, starts = (np.fromiter(chain.from_iterable(group), float) for group in groups)
    counts = np.fromiter(map(len, groups[0]), np.int64)
    samples = [np.repeat(np.array(ends), counts) - arrivals, starts - arrivals, *np.diff(marks).T]
    within = [np.sort(sample).searchsorted(_BOUNDS, "right") for sample in samples]
    seconds = [sample.sum() for sample in samples]
    return _Totals(totals.within + within, totals.seconds + seconds, [], [])


def _timing(within: Array, seconds: float) -> dict[str, Any]:
    count = int(within[-1])

    def percentile(share: float) -> float:
        index = min(int(np.searchsorted(within, share * count)), len(_BOUNDS) - 2)
        return float(_BOUNDS[max(index - 1, 0)] + _BOUNDS[index]) / 2 if count else 0.0

    return {
        "count": count,
        "total": float(seconds),
        **{f"p{n}": percentile(n / 100) for n in (50, 90, 99)},
        "buckets": tuple((float(_BOUNDS[at]), int(within[at])) for at in _PUBLISHED_AT),
    }
