"""Buffers: a share in a block of memory, and a range within it."""

import sys
from collections.abc import Callable
from functools import partial

from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory.blocks import Block, device_block, pageable_block, pinned_block
from asynctrt.spec import Array

# The buffer's own reference to its block, and the one that getrefcount is given.
_SOLE_OWNER = 2


class Buffer:
    """A buffer's views, its arrays and the stream locks on it are further owners of its block.

    `LockingStream.allocate` makes the stream-ordered kind, and `Region.borrowed` the borrowed.
    """

    __slots__ = ("_allocate", "address", "block", "size")

    def __init__(
        self, block: Block, address: int, size: int, allocate: Callable[[int], Block] | None = None
    ) -> None:
        self.block = block
        self.address = address
        self.size = size
        self._allocate = allocate

    @classmethod
    def allocated(cls, allocate: Callable[[int], Block], size: int) -> "Buffer":
        block = allocate(_checked(size))
        return cls(block, block.address, size, allocate)

    @classmethod
    def pageable(cls, size: int) -> "Buffer":
        return cls.allocated(pageable_block, size)

    @classmethod
    def pinned(cls, device: Device, size: int) -> "Buffer":
        """Pageable after all, if pinning fails."""
        return cls.allocated(partial(pinned_block, device), size)

    @classmethod
    def on_device(cls, device: Device, size: int) -> "Buffer":
        return cls.allocated(partial(device_block, device), size)

    @property
    def capacity(self) -> int:
        return self.block.address + self.block.size - self.address

    def view(self, offset: int, size: int) -> "Buffer":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise InputError(f"{size} bytes at offset {offset} are outside a buffer of {self.size}")
        return Buffer(self.block, self.address + offset, size)

    def bytes(self) -> Array:
        if self.block.device is not None:
            raise InputError(f"a buffer on {self.block.device} cannot be read as a host array")
        start = self.address - self.block.address
        return self.block.bytes()[start : start + self.size]

    def resize(self, size: int) -> None:
        """Contents are kept only if the block is: when it is large enough, and ours alone.

        Other owners keep the old block. The capacity never shrinks, and a failure changes nothing.
        """
        if self._allocate is None:
            raise InputError("a view, or borrowed memory, cannot be resized")
        if _checked(size) > self.capacity or sys.getrefcount(self.block) > _SOLE_OWNER:
            self.block = self._allocate(max(size, self.capacity))
            self.address = self.block.address
        self.size = size

    def close(self) -> None:
        """Give up this share now. The buffer is then empty."""
        self.block = Block(0, 0, None, None)
        self.address = self.size = 0
        self._allocate = None


def _checked(size: int) -> int:
    if not 0 <= size <= sys.maxsize // 2:
        raise InputError(f"cannot allocate {size} bytes")
    return size
