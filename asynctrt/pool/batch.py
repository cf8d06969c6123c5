"""One batch in one slot, and which way its rows go in and out. The copies may run on any thread."""

from collections.abc import Sequence
from itertools import chain
from math import prod
from time import monotonic
from typing import Any, Literal

import numpy as np

from asynctrt.backends import protocol
from asynctrt.backends.protocol import Slot
from asynctrt.pool import splitting, staging
from asynctrt.pool.arena import Uploads
from asynctrt.pool.bucketing import Cut
from asynctrt.pool.job import Job, finish_reading
from asynctrt.pool.produced import Source
from asynctrt.pool.routing import Route, check_rows
from asynctrt.scheduling.padding import Padding
from asynctrt.scheduling.queue import Part
from asynctrt.spec import Array


class Batch:
    __slots__ = (
        "_cut",
        "_names",
        "_padding",
        "_produced",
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
        self._cut: Cut | None = None  # That of any request that is shorter than its bucket.
        self._produced = self._selective = routed = False
        rows = 0
        for job, start, stop in parts:
            self.jobs.append(job)
            rows += stop - start
            if stop - start == job.rows:
                self._sources.append(job.sources)
            else:
                self._sources.append(self._rows_of(job, start, stop))
            if job.in_place:
                routed = True
                self.in_place.append(job)
            elif job.produced:
                self._produced = True
            if job.cut is not None:
                self._cut = job.cut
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
        elif job.spots and self.entire and not (self._cut or self._produced or sources):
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

    def staging_way(self) -> Literal["at once", "in shares", "in a thread"]:
        if self._produced:
            return "in a thread"
        if sum(map(prod, self.shapes)) <= staging.SURELY_QUICK or type(self._route) is Uploads:
            return "at once"
        cost = staging.copy_cost(chain.from_iterable(self._sources))
        if self.in_place or self._cut:
            return "in a thread" if cost > staging.LARGE_STAGING else "at once"
        return "in shares" if cost > staging.SHARE else "at once"

    def stage(self) -> None:
        sources, buffers = self._sources, self.slot.stage(self.shapes)
        if type(self._route) is Uploads:
            return
        if not self.in_place:
            self._sources = []
        cut, all_arrays = self._cut, not (self.in_place or self._produced)
        if all_arrays and cut is None:
            staging.gather(buffers, sources, self.rows)
        elif all_arrays and cut and len(cut.filled) == 2 and self.rows == len(sources) > 1:
            staging.gather_padded_rows(buffers, sources, cut)
        else:
            spans = None if self.rows is None else self._spans()
            staging.gather_by_part(buffers, sources, self.jobs, spans, cut)

    def stage_in_shares(self) -> list[staging.Share]:
        sources, self._sources = self._sources, []
        return staging.in_shares(self.slot.stage(self.shapes), sources, self.rows)

    def launch_is_quick(self) -> bool:
        return self.slot.launch_is_quick(self._route)

    def launch(self) -> None:
        self.slot.launch(self.rows, self._route)

    def finish_reading(self) -> None:
        """Once the GPU is known to be past the inputs that it reads in place."""
        jobs, self.in_place = self.in_place, []
        self._sources = []
        self._route = None
        if jobs:
            finish_reading(jobs)

    def split(self, outputs: Sequence[Array]) -> None:
        """Give each job a copy of its rows. A ModelError means that there are no such rows."""
        named = dict(zip(self._names, outputs, strict=True))
        if self._is_one_request():
            return splitting.give_all(self.jobs[0], named)
        check_rows(self._names, [output.shape for output in outputs], self.shapes[0][0])
        if self.entire and self.rows == len(self.jobs) and not self._selective:
            return splitting.give_one_row_each(self.jobs, named)
        return splitting.give_by_part(self.parts, self._spans(), named)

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

    def _rows_of(self, job: Job, start: int, stop: int) -> list[Any]:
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
