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
_ALIGNMENT = 64
_FIRST, _LATER = b"\2", b"\1"  # The pages of a run.
SMALLEST = 32 << 10
"""Below this, a place and an upload of its own cost more than the copies through the socket."""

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
    """The sender's side. What finds no room travels in its ticket, as small tensors do.

    A run of pages is free once every spot that was given out in it has been released.
    """

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._pages = memory, bytearray(len(memory) // _PAGE)
        self._owner, self._start = memory.obj, _address(memory) if memory else 0
        self._runs: dict[int, list[int]] = {}  # By the first page: the pages, and the spots.

    def lend(self, size: int, aligned_at: int) -> tuple[Spot, memoryview] | None:
        """For bytes that are yet to come. Stalled clients can so take only half of the arena."""
        skew = -aligned_at % _ALIGNMENT
        if size < SMALLEST or (start := self._take(skew + size, len(self._pages) // 2)) < 0:
            return None
        return (start + skew, size), self._memory[start + skew : start + skew + size]

    def put(self, tensors: Iterable[Tensor]) -> list[Spot]:
        """One that lies in lent memory stays there, if it can. No view of that is left."""
        spots = []
        for tensor in tensors:
            data, start = tensor.data, -1
            is_inside = type(data) is memoryview and data.obj is self._owner
            if (size := len(data)) >= SMALLEST:
                if is_inside and (start := self._offset_of(data)) >= 0:
                    self._runs[self._run_at(start)][1] += 1
                elif (start := self._take(size, len(self._pages))) >= 0:
                    self._memory[start : start + size] = data
            if start >= 0:
                tensor.data = spot = start, size
                spots.append(spot)
            elif is_inside:
                tensor.data = bytes(data)
        return spots

    def release(self, spots: Iterable[Spot]) -> None:
        for start, _ in spots:
            run = self._runs[first := self._run_at(start)]
            run[1] -= 1
            if not run[1]:
                self._pages[first : first + run[0]] = bytes(run[0])
                del self._runs[first]

    def _take(self, size: int, within: int) -> int:
        pages = -(-size // _PAGE)
        if pages > within or (first := self._pages.find(bytes(pages), 0, within)) < 0:
            return -1
        self._pages[first : first + pages] = _FIRST + _LATER * (pages - 1)
        self._runs[first] = [pages, 1]
        return first * _PAGE

    def _run_at(self, start: int) -> int:
        return self._pages.rfind(_FIRST, 0, start // _PAGE + 1)

    def _offset_of(self, view: memoryview) -> int:
        """Negative unless it is aligned, and in this half of the memory."""
        start = _address(view) - self._start
        return -1 if start % _ALIGNMENT or start >= len(self._memory) else start


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def look_up(tensors: Iterable[Tensor], memory: memoryview) -> list[Spot]:
    """The receiver's side. Each tensor in the arena becomes a view of it."""
    spots = []
    for tensor in tensors:
        if type(tensor.data) is list:
            offset, size = tensor.data
            tensor.data = memory[offset : offset + size]
            spots.append((offset, size))
    return spots
