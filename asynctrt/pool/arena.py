"""Pinned memory for `map`'s private copies, which the GPU then uploads where they lie.

So an item is copied once on the host, as the input of `infer` is, and not twice.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias
from weakref import WeakSet

import anyio
import numpy as np

from asynctrt.backends.protocol import Port
from asynctrt.cuda.device import Device
from asynctrt.memory import blocks, reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Array, Shapes

# For a smaller item, a second copy costs less than keeping track of where it lies.
SMALLEST_ITEM = 32 << 10
LARGEST_ITEM = 2 << 20
_CHUNK = 8 << 20
_MOST_CHUNKS = 32

Spot: TypeAlias = tuple[Buffer, int, int]
"""A chunk, and the start and stop of an array's bytes in it."""


class Arena:
    """For one input of a pool. The arrays in a chunk own it, and it goes back with the last."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._chunk: Buffer | None = None
        self._used = 0
        self._blocks: WeakSet[blocks.Block] = WeakSet()
        self._bytes: Any = None
        self._growing = anyio.Lock()
        self._closed = False

    def has_room(self, size: int) -> bool:
        """Never blocks."""
        if self._chunk is not None and self._used + size <= _CHUNK:
            return True
        block = blocks.spare_pinned_block(_CHUNK) if self.may_grow() else None
        if block is not None:
            self._begin(Buffer(block, block.address, _CHUNK))
        return block is not None

    def may_grow(self) -> bool:
        return not self._closed and len(self._blocks) < _MOST_CHUNKS

    async def grow(self) -> None:
        def allocate() -> Buffer:
            reclaim.start()
            return Buffer.pinned(self._gpu, _CHUNK)

        async with self._growing:  # Another map may be doing the same.
            if self.may_grow() and not self.has_room(LARGEST_ITEM):
                chunk = await anyio.to_thread.run_sync(allocate)
                if self.may_grow():
                    self._begin(chunk)

    def close(self, reason: object) -> None:
        self._chunk = self._bytes = None
        self._closed = True

    def copy(self, array: Any) -> tuple[Array, Spot]:
        """After `has_room`."""
        assert self._chunk is not None
        start = self._used
        self._used += array.nbytes
        own: Array = np.ndarray(array.shape, array.dtype, self._bytes, start)
        own[...] = array
        return own, (self._chunk, start, self._used)

    def _begin(self, chunk: Buffer) -> None:
        self._chunk, self._bytes, self._used = chunk, chunk.bytes(), 0
        self._blocks.add(chunk.block)


class Uploads:
    """The route of a batch whose inputs all lie in arenas. Neighbours there are one copy."""

    def __init__(self, spots: Sequence[Sequence[Spot]], rows: int | None, launched: int) -> None:
        self._rows, self._launched = rows, launched
        self._runs = list(map(_merged, zip(*spots, strict=True)))

    def is_quick(self, device: Device, output_size: int) -> bool:
        return all(chunk.block.pinned for runs in self._runs for chunk, _, _ in runs)

    def check(self, output_shapes: Shapes) -> None:
        return

    def send(self, work: LockingStream, ports: Sequence[Port]) -> None:
        for port, runs in zip(ports, self._runs, strict=True):
            offset = 0
            for chunk, start, stop in runs:
                work.copy(port.device.view(offset, stop - start), chunk.view(start, stop - start))
                offset += stop - start

    def fetch(self, work: LockingStream, ports: Sequence[Port]) -> None:
        for port in ports:
            size = port.device.size
            if self._rows is not None and port.shape[:1] == (self._launched,):
                size = size // self._launched * self._rows
            work.copy(port.host, port.device, size)


def _merged(spots: Sequence[Spot]) -> list[Spot]:
    runs = []
    chunk, start, stop = spots[0]
    for spot in spots[1:]:
        if spot[0] is chunk and spot[1] == stop:
            stop = spot[2]
        else:
            runs.append((chunk, start, stop))
            chunk, start, stop = spot
    return [*runs, (chunk, start, stop)]
