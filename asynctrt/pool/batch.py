"""Moving one batch's rows into a slot and out again. The copies may run on any thread."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from asynctrt.backends.protocol import Slot
from asynctrt.memory.region import Region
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


def copy_cost(sources: Sequence[Source]) -> int:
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
        "_sources",
        "ended",
        "in_place",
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
        self.in_place: list[Job] = []  # Those whose inputs the GPU itself has yet to read.
        self._padding = padding
        self._names = output_names
        self._sources: list[Sequence[Any]] = sources or []  # Each part's rows of each input.
        rows, routed, is_cut = 0, False, False
        for job, start, stop in parts:
            if sources is None:
                own: Sequence[Any] = job.sources
                if stop - start < job.rows:
                    own = [source[start:stop] for source in own]
                    if not start:
                        job.started = self.started
                self._sources.append(own)
            if job.in_place:
                routed = True
                self.in_place.append(job)
            elif job.selection is not None and job.selection.routed:
                routed = True
            if job.cut is not None or job.produced:
                is_cut = True
            rows += stop - start
        self.rows = None if job.whole else rows
        self.shapes = job.key if job.whole else padding.launch_shapes(job.key, rows)
        self._by_part = is_cut or bool(self.in_place)
        self._route = None
        if routed:
            launched = None if self._is_one_request() else self.shapes[0][0]
            self._route = Route(parts, self._sources, launched, output_names)

    @property
    def size(self) -> int:
        """Its requests' rows. One that runs whole has as many as its first input's first axis."""
        return self.padded_size if self.rows is None else self.rows

    @property
    def padded_size(self) -> int:
        return self.shapes[0][0] if self.shapes[0] else 1

    def stages_quickly(self) -> bool:
        if self._by_part and any(job.produced and not job.in_place for job, _, _ in self.parts):
            return False
        return sum(map(copy_cost, self._sources)) <= LARGE_STAGING

    def stage(self) -> None:
        sources = self._sources
        staged = self.slot.stage(self.shapes)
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
        named = list(zip(self._names, outputs, strict=True))
        if self._is_one_request():
            job = self.parts[0][0]
            for name, output in named:
                if job.selection is None or name in job.selection.downloaded:
                    job.outputs[name] = output.copy()
            return
        check_rows(self._names, [output.shape for output in outputs], self.shapes[0][0])
        offset = 0
        for job, start, stop in self.parts:
            end = offset + stop - start
            if job.ended:
                pass
            elif stop - start == job.rows and job.selection is None:
                job.outputs = {name: output[offset:end].copy() for name, output in named}
            else:
                for name, output in named:
                    if job.selection is None or name in job.selection.downloaded:
                        _rejoin(job, name, output[offset:end], start)
            offset = end

    def each_part_alone(self) -> list["Batch"] | None:
        """A batch for each part, on the same slot; or None if the inputs can no longer be had.

        Staged inputs are copied from the slot, because the callers may have reused theirs.
        """
        if self.rows is None or any(job.in_place and not self.in_place for job, *_ in self.parts):
            return None
        unpadded = self._padding.without_graphs()
        staged = self.slot.stage(self.shapes)
        batches = []
        for index, (part, rows) in enumerate(zip(self.parts, self._spans(), strict=True)):
            given = self._sources[index] if self.in_place else staged
            sources = [
                buffer[rows].copy() if isinstance(source, np.ndarray) else source
                for source, buffer in zip(given, staged, strict=True)
            ]
            batches.append(Batch([part], self.slot, unpadded, self._names, [sources]))
        return batches

    def _is_one_request(self) -> bool:
        """Whether the launch is one request, all of it, and no padding."""
        job, start, stop = self.parts[0]
        return job.whole or stop - start == job.rows == self.shapes[0][0]

    def _spans(self) -> list[slice]:
        spans, first = [], 0
        for _, start, stop in self.parts:
            spans.append(slice(first, first := first + stop - start))
        return spans

    def _stage_by_part(self, staged: Sequence[Array], sources: list[Sequence[Any]]) -> None:
        """Leave out what the GPU reads in place, and pad what is shorter than its bucket."""
        spans = None
        for index, buffer in enumerate(staged):
            column = [own[index] for own in sources]
            if set(map(type, column)) == {Region}:
                continue
            spans = spans or self._spans()
            for (job, _, _), source, rows in zip(self.parts, column, spans, strict=True):
                if job.in_place and not isinstance(source, np.ndarray):
                    continue
                target = buffer if self.rows is None else buffer[rows]
                if job.produced and isinstance(source, Produced):
                    source.fill(target)
                else:
                    if job.cut is not None and target.shape != source.shape:
                        target[...] = job.cut.pads[index]
                        target = target[job.cut.filled]
                    target[...] = source


def _rejoin(job: Job, name: str, rows: Array, start: int) -> None:
    shape = (job.rows, *rows.shape[1:])
    # Two threads may bring the first rows at once, and setdefault is atomic.
    joined = job.outputs.get(name)
    if joined is None:
        joined = job.outputs.setdefault(name, np.empty(shape, rows.dtype))
    check_joins(name, joined.shape, shape)
    joined[start : start + len(rows)] = rows
