"""Pinned memory that large outputs are downloaded into, and then handed to callers as they lie.

It is ordinary private memory that CUDA has registered, so a forked child gets a copy of its own,
and results stay valid after the pool has closed and unpinned it.
"""

import logging
import mmap
import platform
import re
import sys
import threading
import weakref

import numpy as np

from asynctrt.cuda.captures import is_alone_with_cuda
from asynctrt.cuda.driver import call, release
from asynctrt.errors import DeviceError
from asynctrt.memory.blocks import PORTABLE, Block, OnRelease
from asynctrt.memory.buffers import Buffer

logger = logging.getLogger(__name__)

# On an earlier Linux, a write after a fork can part a process from the pages that its GPU fills.
_FORKS_SAFELY = (5, 12)

_pinned: weakref.WeakSet["OutputArena"] = weakref.WeakSet()


def is_possible() -> bool:
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return sys.platform == "linux" and version >= _FORKS_SAFELY


def holds(address: int) -> bool:
    return any(0 <= address - arena.address < arena.size for arena in list(_pinned))


class OutputArena:
    """Made and closed with a device current. Any thread may take from it."""

    def __init__(self, size: int) -> None:
        self.size = _whole_pages(size)
        self._memory = mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)  # A private mapping.
        self.address = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._taken: dict[int, int] = {}  # The start and stop of each range that has owners.
        self._taking = threading.Lock()
        try:
            call("cuMemHostRegister", self.address, self.size, PORTABLE)
        except DeviceError as error:
            logger.info("outputs will be copied, because %s", str(error))
        else:
            _pinned.add(self)

    def take(self, size: int) -> Buffer | None:
        """Never blocks. The range is free again once the buffer and its arrays have gone.

        torch uploads pinned memory in the background without holding on to it, so nothing is
        given where such a library is in use.
        """
        if not (self in _pinned and is_alone_with_cuda() and self._taking.acquire(blocking=False)):
            return None
        try:
            for start, stop in self._gaps():
                if start + size <= stop:
                    self._taken[start] = start + _whole_pages(size)
                    owner = OnRelease(self._give_back, start)
                    block = Block(self.address + start, size, owner, None, pinned=True)
                    return Buffer(block, block.address, size)
            return None
        finally:
            self._taking.release()

    def close(self) -> None:
        """Once no stream writes to it. Only the pages that results lie in are kept."""
        if self in _pinned:
            release("cuMemHostUnregister", self.address)
            _pinned.discard(self)
        for start, stop in self._gaps():
            self._discard(start, stop)

    def _gaps(self) -> list[tuple[int, int]]:
        taken = sorted(self._taken.copy().items())
        starts, stops = [0, *(stop for _, stop in taken)], [*(s for s, _ in taken), self.size]
        return [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def _give_back(self, start: int) -> None:
        stop = self._taken.pop(start)
        if self not in _pinned:
            self._discard(start, stop)

    def _discard(self, start: int, stop: int) -> None:
        if sys.platform == "linux":
            self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
