"""Private copies of a request's inputs, so that `map`'s source may reuse its buffers."""

from collections.abc import Sequence

import anyio

from asynctrt.memory import blocks, operations, reclaim
from asynctrt.memory.region import Region
from asynctrt.memory.streams import Stream
from asynctrt.pool.batch import LARGE_ALLOCATION, copy_cost
from asynctrt.pool.checking import Checked, Checker
from asynctrt.pool.intake import Source
from asynctrt.pool.routing import LARGE_KEEP


class Snapshots:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._stream: Stream | None = None

    async def take(self, checked: Checked) -> Checked:
        """The originals are no longer read once this returns."""
        sources = checked.sources
        if copy_cost(sources) > LARGE_ALLOCATION:
            sources = await anyio.to_thread.run_sync(self._checker.convert, sources, True)
        else:
            sources = self._checker.convert(sources, True)
        if checked.in_place:
            sources = await self._copy_on_the_gpu(sources)
        return Checked(sources, checked.layout, in_place=checked.in_place)

    async def _copy_on_the_gpu(self, sources: Sequence[Source]) -> list[Source]:
        gpu = self._checker.gpu
        stream = self._stream = self._stream or await anyio.to_thread.run_sync(Stream, str(gpu))

        def copy() -> list[Source]:
            return [operations.clone(s, gpu, stream) if type(s) is Region else s for s in sources]

        size = sum(source.nbytes for source in sources)
        quick = gpu in blocks.heaps and size <= LARGE_KEEP and not reclaim.stalls
        copies = copy() if quick else await anyio.to_thread.run_sync(copy)
        await stream
        return copies
