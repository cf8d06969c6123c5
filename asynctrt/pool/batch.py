"""Moving one batch's rows into a slot and out again. The copies may run on any thread."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import prod
from time import monotonic
from typing import Any

import numpy as np

from asynctrt.backends import protocol
from asynctrt.backends.protocol import Slot
from asynctrt.memory.region import Region
from asynctrt.pool.arena import Uploads
from asynctrt.pool.job import Job
from asynctrt.pool.produced import Produced, Source
from asynctrt.pool.routing import Route, check_joins, check_rows
from asynctrt.scheduling.padding import Padding
from asynctrt.scheduling.queue import Part
from asynctrt.spec import Array

# Copies beyond these sizes, about a millisecond's work, go to a thread. Smaller ones are
# faster on the loop. Fresh memory costs more to fill than a slot's, because it faults.
LARGE_STAGING = 8 << 20
LARGE_ALLOCATION = 2 << 20
# Roughly how much slower numpy copies a strided array than a contiguous one.
_STRIDED_COST = 8
SLICE = 3 << 19  # The loop stages this much, a fifth of a millisecond's work, at a turn.
_SURELY_QUICK = SLICE // _STRIDED_COST // 8  # In elements of the widest dtype.


def copy_cost(sources: Iterable[Source]) -> int:
    """The host's work in copying the arrays, in bytes of a contiguous copy."""
    cost = 0
    for array in sources:
        if isinstance(array, np.ndarray):
            cost += array.nbytes if array.flags.c_contiguous else array.nbytes * _STRIDED_COST
    return cost


class Batch:
    __slots__ = (
        "_by_part",
        "_names",
        "_padding",
        "_route",
        "_selective",
        "_sources",
        "ended",
        "entire",
        "in_place",
        "jobs",
        "parts",
        "rows",
        "shapes",
        "slot",
        "staged",
        "started",
    )
    staged: float
    ended: float

    def __init__(
        self,
        parts: list[Part[Job]],
        slot: Slot,
        padding: Padding,
        output_names: Sequence[str],
        sources: list[Sequence[Source]] | None = None,
    ) -> None:
        self.started = monotonic()
        self.parts = parts
        self.slot = slot
        self.jobs: list[Job] = []
        self.in_place: list[Job] = []  # Those whose inputs the GPU itself has yet to read.
        self.entire = True  # Whether no request has rows elsewhere.
        self._padding = padding
        self._names = output_names
        self._sources: list[Sequence[Any]] = []  # Each part's rows of each input.
        self._by_part = self._selective = routed = False
        rows = 0
        for job, start, stop in parts:
            self.jobs.append(job)
            rows += stop - start
            if stop - start == job.rows:
                self._sources.append(job.sources)
            else:
                self._sources.append(self._cut(job, start, stop))
            if job.in_place:
                self._by_part = routed = True
                self.in_place.append(job)
            elif job.cut is not None or job.produced:
                self._by_part = True
            if job.selection is not None:
                self._selective = True
                routed = routed or job.selection.routed
        self._sources = sources or self._sources
        self.rows = None if job.whole else rows
        self.shapes = job.key if job.whole else padding.launch_shapes(job.key, rows)
        self._route: protocol.Route | None = None
        if routed:
            launched = None if self._is_one_request() else self.shapes[0][0]
            self._route = Route(parts, self._sources, launched, output_names)
        elif job.spots and self.entire and not (self._by_part or sources):
            spots = [job.spots for job in self.jobs]
            if all(spots):
                self._route = Uploads(spots, self.rows, self.padded_size)

    @property
    def size(self) -> int:
        """Its requests' rows. One that runs whole has as many as its first input's first axis."""
        return self.padded_size if self.rows is None else self.rows

    @property
    def padded_size(self) -> int:
        return self.shapes[0][0] if self.shapes[0] else 1

    def count_slices(self) -> int:
        """In how many turns of the loop to stage it, or 0 if that is work for a thread."""
        if self._by_part and any(job.produced and not job.in_place for job in self.jobs):
            return 0
        if sum(map(prod, self.shapes)) <= _SURELY_QUICK or type(self._route) is Uploads:
            return 1
        cost = copy_cost(chain.from_iterable(self._sources))
        if cost > LARGE_STAGING:
            return 0
        return 1 if self._by_part else min(cost // SLICE + 1, len(self.parts))

    def stage_in_slices(self, count: int) -> Iterator[bool]:
        """Like `stage`, but it yields True between slices."""
        sources, staged = self._sources, self.slot.stage(self.shapes)
        step, row = -(-len(sources) // count), 0
        for first in range(0, len(sources), step):
            if first:
                yield True
            for buffer, column in zip(
                staged, zip(*sources[first : first + step], strict=True), strict=True
            ):
                end = row + sum(map(len, column))
                np.concatenate(column, out=buffer[row:end], casting="no")
            row = end
        self._sources = []

    def stage(self) -> None:
        sources = self._sources
        staged = self.slot.stage(self.shapes)
        if type(self._route) is Uploads:
            return None
        if not self.in_place:
            self._sources = []
        if self._by_part:
            return self._stage_by_part(staged, sources)
        for index, buffer in enumerate(staged):
            filled = buffer if self.rows is None else buffer[: self.rows]
            if len(sources) == 1:
                filled[...] = sources[0][index]
            else:
                np.concatenate([arrays[index] for arrays in sources], out=filled, casting="no")
        return None

    def launch_is_quick(self) -> bool:
        return self.slot.launch_is_quick(self._route)

    def launch(self) -> None:
        self.slot.launch(self.rows, self._route)

    def finish_reading(self) -> None:
        """Once the GPU is known to be past the inputs that it reads in place."""
        jobs, self.in_place = self.in_place, []
        self._sources = []
        self._route = None
        for job in jobs:
            job.finish_reading()

    def split(self, outputs: Sequence[Array]) -> None:
        """Give each job a copy of its rows. A ModelError means that there are no such rows."""
        named = zip(self._names, outputs, strict=True)
        if self._is_one_request():
            job = self.jobs[0]
            for name, output in named:
                if job.selection is None or name in job.selection.downloaded:
                    job.outputs[name] = output.copy()
            return
        check_rows(self._names, [output.shape for output in outputs], self.shapes[0][0])
        for name, output in named:
            if self.entire and self.rows == len(self.jobs) and not self._selective:
                self._split_single_rows(name, output)
                continue
            for (job, start, stop), span in zip(self.parts, self._spans(), strict=True):
                if job.ended or not (job.selection is None or name in job.selection.downloaded):
                    pass
                elif stop - start == job.rows:
                    job.outputs[name] = output[span].copy()
                else:
                    _rejoin(job, name, output[span], start)

    def each_part_alone(self) -> list["Batch"] | None:
        """A batch for each part, on the same slot; or None if the inputs can no longer be had.

        Staged inputs are copied from the slot, because the callers may have reused theirs.
        """
        if self.rows is None or any(job.in_place and not self.in_place for job in self.jobs):
            return None
        unpadded = self._padding.without_graphs()
        staged = self.slot.stage(self.shapes)
        batches = []
        for index, (part, rows) in enumerate(zip(self.parts, self._spans(), strict=True)):
            sources = given = self._sources[index] if self._sources else staged
            if type(self._route) is not Uploads:
                sources = [
                    buffer[rows].copy() if isinstance(source, np.ndarray) else source
                    for source, buffer in zip(given, staged, strict=True)
                ]
            batches.append(Batch([part], self.slot, unpadded, self._names, [sources]))
        return batches

    def _cut(self, job: Job, start: int, stop: int) -> list[Any]:
        self.entire = False
        if not job.started:
            job.started = self.started
        sources: Sequence[Any] = job.sources
        return [source[start:stop] for source in sources]

    def _is_one_request(self) -> bool:
        """Whether the launch is one request, all of it, and no padding."""
        job, start, stop = self.parts[0]
        return job.whole or stop - start == job.rows == self.shapes[0][0]

    def _spans(self) -> list[slice]:
        spans, first = [], 0
        for _, start, stop in self.parts:
            spans.append(slice(first, first := first + stop - start))
        return spans

    def _split_single_rows(self, name: str, output: Array) -> None:
        for job, row in zip(self.jobs, output[:, None], strict=False):
            if job.cut is not None and name in job.cut.kept:
                row = row[job.cut.kept[name]]
            job.outputs[name] = row.copy()

    def _stage_by_part(self, staged: Sequence[Array], sources: list[Sequence[Any]]) -> None:
        """Leave out what the GPU reads in place, and pad what is shorter than its bucket."""
        spans = None
        cut = next((job.cut for job in self.jobs if job.cut is not None), None)
        for index, buffer in enumerate(staged):
            column = [own[index] for own in sources]
            kinds = set(map(type, column))
            if kinds == {Region}:
                continue
            spans = spans or ([slice(None)] if self.rows is None else self._spans())
            if cut is not None and cut.pads[index] is not None:
                buffer[: self.rows] = cut.pads[index]
                if kinds == {np.ndarray} and len(cut.filled) == 2:
                    for source, rows in zip(column, spans, strict=True):
                        buffer[rows, : source.shape[1]] = source
                    continue
            for job, source, rows in zip(self.jobs, column, spans, strict=True):
                if job.in_place and not isinstance(source, np.ndarray):
                    continue
                target = buffer if self.rows is None else buffer[rows]
                if job.produced and isinstance(source, Produced):
                    source.fill(target)
                elif job.cut is not None and target.shape != source.shape:
                    target[job.cut.filled] = source
                else:
                    target[...] = source


def _rejoin(job: Job, name: str, rows: Array, start: int) -> None:
    shape = (job.rows, *rows.shape[1:])
    # Two threads may bring the first rows at once, and setdefault is atomic.
    joined = job.outputs.get(name)
    if joined is None:
        joined = job.outputs.setdefault(name, np.empty(shape, rows.dtype))
    check_joins(name, joined.shape, shape)
    joined[start : start + len(rows)] = rows
