"""Private copies of a request's inputs, so that `map`'s source may reuse its buffers."""

from collections.abc import Sequence
from typing import Any

import anyio
import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.memory import blocks, operations, reclaim
from asynctrt.memory.region import Region
from asynctrt.memory.streams import Stream
from asynctrt.pool.arena import SMALLEST_ITEM, Arena
from asynctrt.pool.batch import LARGE_ALLOCATION, copy_cost
from asynctrt.pool.checking import Checker
from asynctrt.pool.job import Job
from asynctrt.pool.produced import Produced, Source
from asynctrt.pool.routing import LARGE_KEEP


class Snapshots:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._arenas = [Arena(gpu) for gpu in checker.gpus[:1] for _ in checker.specs]
        self._streams: dict[Device, Stream] = {}

    async def take(self, job: Job) -> None:
        """The originals are no longer read once this returns."""
        sources = job.sources
        if self._suits_an_arena(job):
            return await self._copy_to_arenas(job)
        in_regions = job.in_place and any(type(source) is Region for source in sources)
        if job.produced:
            sources = [await s.snapshot() if isinstance(s, Produced) else s for s in sources]
            job.produced = any(isinstance(source, Produced) for source in sources)
        if copy_cost(sources) > LARGE_ALLOCATION:
            sources = await anyio.to_thread.run_sync(self._checker.convert, sources, True)
        else:
            sources = self._checker.convert(sources, True)
        if job.in_place:
            job.place = self._checker.place(sources)
            if in_regions:
                gpus = self._checker.gpus
                gpu = next((g for g in gpus if g.ordinal == job.place), self._checker.any_gpu())
                sources = await self._copy_on(gpu, sources)
                job.place = self._checker.place(sources)
            job.in_place = not all(isinstance(source, np.ndarray) for source in sources)
        job.sources, job.pins = sources, ()
        return None

    def close(self) -> None:
        self._arenas = []

    def _suits_an_arena(self, job: Job) -> bool:
        if not self._arenas or job.in_place or job.foreign or job.cut or job.rows > job.room:
            return False
        return SMALLEST_ITEM <= copy_cost(job.sources) <= LARGE_ALLOCATION

    async def _copy_to_arenas(self, job: Job) -> None:
        arrays: Sequence[Any] = job.sources
        sources, spots = [], []
        for arena, array in zip(self._arenas, arrays, strict=True):
            if not arena.has_room(array.nbytes):
                await anyio.to_thread.run_sync(arena.grow)
            own, spot = arena.copy(array)
            sources.append(own)
            spots.append(spot)
        job.sources, job.spots, job.pins = sources, spots, ()

    async def _copy_on(self, gpu: Device, sources: Sequence[Source]) -> list[Source]:
        if gpu not in self._streams:
            self._streams[gpu] = await anyio.to_thread.run_sync(Stream, str(gpu))
        stream = self._streams[gpu]

        def copy() -> list[Source]:
            return [operations.clone(s, gpu, stream) if type(s) is Region else s for s in sources]

        size = sum(source.nbytes for source in sources if type(source) is Region)
        quick = gpu in blocks.heaps and size <= LARGE_KEEP and not reclaim.stalls
        copies = copy() if quick else await anyio.to_thread.run_sync(copy)
        await stream
        return copies
