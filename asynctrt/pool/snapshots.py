"""Private copies of a request's inputs, so that `map`'s source may reuse its buffers."""

from collections.abc import Sequence
from typing import Any

import anyio
import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.memory import blocks, operations, reclaim
from asynctrt.memory.region import Region
from asynctrt.memory.streams import Stream
from asynctrt.pool.arena import LARGEST_ITEM, SMALLEST_ITEM, Arena
from asynctrt.pool.checking import Checker
from asynctrt.pool.job import Job
from asynctrt.pool.produced import Produced, Source
from asynctrt.pool.routing import LARGE_KEEP
from asynctrt.pool.staging import LARGE_ALLOCATION, copy_cost


class Snapshots:
    def __init__(self, checker: Checker, arenas: Sequence[Arena]) -> None:
        self._checker = checker
        self._arenas = arenas
        self._full: Arena | None = None
        self._streams: dict[Device, Stream] = {}

    def take_at_once(self, job: Job) -> bool:
        """For plain arrays of the model's dtypes. Returns False where `take` is needed."""
        arrays: Sequence[Any] = job.sources
        cost = copy_cost(arrays)
        if cost > LARGEST_ITEM:
            return False
        if cost >= SMALLEST_ITEM and self._arenas and not job.cut and job.rows <= job.room:
            for arena, array in zip(self._arenas, arrays, strict=True):
                if not arena.has_room(array.nbytes):
                    break
            else:
                job.sources, job.spots = zip(*map(Arena.copy, self._arenas, arrays), strict=True)
                return True
            if arena.may_grow():
                self._full = arena
                return False
        job.sources = [array.copy() for array in arrays]
        return True

    async def take(self, job: Job) -> None:
        """The originals are no longer read once this returns."""
        while arena := self._full:
            self._full = None
            await arena.grow()
            if self.take_at_once(job):
                return
        sources = job.sources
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
