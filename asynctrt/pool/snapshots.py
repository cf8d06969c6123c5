"""Private copies of a request's inputs, so that `map`'s source may reuse its buffers."""

from collections.abc import Sequence

import anyio
import numpy as np

from asynctrt.memory import blocks, operations, reclaim
from asynctrt.memory.region import Region
from asynctrt.memory.streams import Stream
from asynctrt.pool.batch import LARGE_ALLOCATION, copy_cost
from asynctrt.pool.checking import Checked, Checker
from asynctrt.pool.produced import Produced, Source
from asynctrt.pool.routing import LARGE_KEEP


class Snapshots:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._stream: Stream | None = None

    async def take(self, checked: Checked) -> Checked:
        """The originals are no longer read once this returns."""
        sources = checked.sources
        if checked.produced:
            sources = [await s.snapshot() if isinstance(s, Produced) else s for s in sources]
        if copy_cost(sources) > LARGE_ALLOCATION:
            sources = await anyio.to_thread.run_sync(self._checker.convert, sources, True)
        else:
            sources = self._checker.convert(sources, True)
        if any(type(source) is Region for source in checked.sources):
            sources = await self._copy_on_the_gpu(sources)
        in_place = checked.in_place and not all(isinstance(s, np.ndarray) for s in sources)
        produced = checked.produced and any(isinstance(s, Produced) for s in sources)
        return Checked(sources, checked.layout, in_place=in_place, produced=produced)

    async def _copy_on_the_gpu(self, sources: Sequence[Source]) -> list[Source]:
        gpu = self._checker.gpus[0]
        stream = self._stream = self._stream or await anyio.to_thread.run_sync(Stream, str(gpu))

        def copy() -> list[Source]:
            return [operations.clone(s, gpu, stream) if type(s) is Region else s for s in sources]

        size = sum(source.nbytes for source in sources if type(source) is Region)
        quick = gpu in blocks.heaps and size <= LARGE_KEEP and not reclaim.stalls
        copies = copy() if quick else await anyio.to_thread.run_sync(copy)
        await stream
        return copies
