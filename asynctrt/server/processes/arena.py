"""Memory that a front shares with the models' process, so that tensors pass by their offset."""

import ctypes
import mmap
import os
from collections.abc import Iterable
from typing import TypeAlias

from asynctrt.server.calls import Tensor

_SIZE = 64 << 20  # For each direction.
_CLOSE_ON_EXEC = 1
_PAGE = 16 << 10
# Below this, a place and an upload of its own cost more than the copies through the socket.
_SMALLEST = 32 << 10

Spot: TypeAlias = tuple[int, int]


def create() -> int:
    """A descriptor. The memory has no name, so however the server ends, none is left behind."""
    # conda's Python has no `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None).memfd_create(b"asynctrt", _CLOSE_ON_EXEC)
    os.ftruncate(descriptor, 2 * _SIZE)
    return descriptor


def halves(descriptor: int) -> tuple[memoryview, memoryview]:
    """For inputs, and for outputs."""
    memory = memoryview(mmap.mmap(descriptor, 2 * _SIZE))
    return memory[:_SIZE], memory[_SIZE:]


class Arena:
    """The sender's side. What finds no room travels in its ticket, as small tensors do."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._taken = memory, bytearray(len(memory) // _PAGE)

    def put(self, tensors: Iterable[Tensor]) -> list[Spot]:
        spots = []
        for tensor in tensors:
            if (size := len(tensor.data)) >= _SMALLEST:
                pages = -(-size // _PAGE)
                if (first := self._taken.find(bytes(pages))) >= 0:
                    self._taken[first : first + pages] = b"\1" * pages
                    self._memory[first * _PAGE : first * _PAGE + size] = tensor.data
                    tensor.data = spot = first * _PAGE, size
                    spots.append(spot)
        return spots

    def release(self, spots: Iterable[Spot]) -> None:
        for offset, size in spots:
            first, pages = offset // _PAGE, -(-size // _PAGE)
            self._taken[first : first + pages] = bytes(pages)


def look_up(tensors: Iterable[Tensor], memory: memoryview) -> list[Spot]:
    """The receiver's side. Each tensor in the arena becomes a view of it."""
    spots = []
    for tensor in tensors:
        if type(tensor.data) is list:
            offset, size = tensor.data
            tensor.data = memory[offset : offset + size]
            spots.append((offset, size))
    return spots
