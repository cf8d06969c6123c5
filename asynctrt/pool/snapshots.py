"""Private copies of a request's inputs, so that `map`'s source may reuse its buffers.

On a GPU, host arrays are copied into pinned memory and uploaded from there. So an item is copied
once on the host, as the input of `infer` is, and not twice.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import anyio
import numpy as np

from asynctrt.admission.checker import Checker
from asynctrt.admission.conversion import copy_cost
from asynctrt.admission.produced import Produced, Source
from asynctrt.admission.state import RequestState, Spot
from asynctrt.cuda.device import Device
from asynctrt.execution.rows import join
from asynctrt.memory import blocks, operations, reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.streams import Stream
from asynctrt.policy import POLICY
from asynctrt.signature import Signature
from asynctrt.spec import Array

_CHUNK = 8 << 20
_MOST_CHUNKS = 32


class Snapshots:
    def __init__(self, checker: Checker, signature: Signature) -> None:
        self._checker = checker
        gpus = checker.gpus[:1] if signature.has_rows_first else ()
        self._arenas = [_Arena(gpu) for gpu in gpus for _ in signature.inputs]
        self._streams: dict[Device, Stream] = {}

    def take_at_once(self, request: RequestState) -> bool:
        """For plain arrays of the model's dtypes. Returns False where `take` is needed."""
        arrays: Sequence[Any] = request.sources
        if (cost := copy_cost(arrays)) > POLICY.large_allocation:
            return False
        is_cut = request.padding is not None or request.rows > request.room
        if cost < POLICY.smallest_pinned_item or is_cut or not self._arenas:
            request.sources = [array.copy() for array in arrays]
            return True
        for arena, array in zip(self._arenas, arrays, strict=True):
            if not arena.has_room(array.nbytes):
                return False
        request.sources, request.spots = zip(*map(_Arena.copy, self._arenas, arrays), strict=True)
        return True

    async def take(self, request: RequestState, *, is_plain: bool) -> None:
        """The originals are no longer read once this returns."""
        checker, sources = self._checker, request.sources
        if is_plain and copy_cost(sources) <= POLICY.large_allocation:
            for arena in self._arenas:
                await arena.grow()
            if self.take_at_once(request):
                return
        in_regions = any(type(source) is Region for source in sources)
        if request.produced:
            sources = [await s.snapshot() if isinstance(s, Produced) else s for s in sources]
        if copy_cost(sources) > POLICY.large_allocation:
            sources = await anyio.to_thread.run_sync(checker.copy_arrays, sources)
        else:
            sources = checker.copy_arrays(sources)
        if in_regions:
            place = checker.place(sources)
            gpu = next((gpu for gpu in checker.gpus if gpu.ordinal == place), checker.any_gpu())
            sources = await self._copy_on(gpu, sources)
        checker.use_copies(request, sources)

    def close(self, reason: object) -> None:
        for arena in self._arenas:
            arena.close()
        self._streams.clear()

    async def _copy_on(self, gpu: Device, sources: Sequence[Source]) -> list[Source]:
        stream = self._streams.get(gpu) or await anyio.to_thread.run_sync(Stream, str(gpu))
        self._streams[gpu] = stream

        def copy() -> list[Source]:
            return [operations.clone(s, gpu, stream) if type(s) is Region else s for s in sources]

        size = sum(source.nbytes for source in sources if type(source) is Region)
        is_small = size <= POLICY.large_device_allocation
        quick = gpu in blocks.heaps and is_small and not reclaim.stalls
        copies = copy() if quick else await anyio.to_thread.run_sync(copy)
        await stream
        return copies


class _Arena:
    """Pinned memory for one input. The arrays in a chunk own it, and it goes with the last."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._chunk: Buffer | None = None
        self._bytes: Any = None
        self._used = 0
        self._blocks: WeakSet[blocks.Block] = WeakSet()
        self._growing = anyio.Lock()
        self._closed = False

    def has_room(self, size: int) -> bool:
        """Never blocks."""
        if self._chunk is not None and self._used + size <= _CHUNK:
            return True
        block = blocks.spare_pinned_block(_CHUNK) if self._may_grow() else None
        if block is not None:
            self._begin(block)
        return block is not None

    async def grow(self) -> None:
        def allocate() -> blocks.Block:
            reclaim.start()
            return blocks.pinned_block(self._gpu, _CHUNK)

        async with self._growing:  # Another map may be doing the same.
            if self._may_grow() and not self.has_room(POLICY.large_allocation):
                block = await anyio.to_thread.run_sync(allocate)
                if not block.pinned:  # The system will pin no more.
                    self.close()
                elif self._may_grow():
                    self._begin(block)

    def copy(self, array: Array) -> tuple[Array, Spot]:
        """After `has_room`."""
        assert self._chunk is not None
        start = self._used
        self._used += array.nbytes
        own: Array = np.ndarray(array.shape, array.dtype, self._bytes, start)
        join(own, (array,), 0, POLICY.smallest_streamed <= _CHUNK)
        return own, (self._chunk, start, self._used)

    def close(self) -> None:
        self._chunk = self._bytes = None
        self._closed = True

    def _may_grow(self) -> bool:
        return not self._closed and len(self._blocks) < _MOST_CHUNKS

    def _begin(self, block: blocks.Block) -> None:
        self._chunk = Buffer(block, block.address, _CHUNK)
        self._bytes, self._used = self._chunk.bytes(), 0
        self._blocks.add(block)
