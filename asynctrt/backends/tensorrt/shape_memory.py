"""The host memory that TensorRT-RTX holds for the shapes that an engine has met.

It builds a plan for each layer in a shape's first launch, and keeps it in the runtime cache.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from asynctrt.runtime.heap import trim_heap

MOST_SHAPES = 1024
# Of the limit. The first cache also serves the graphs from the open, so it is never freed and two
# may be full at once. The rest is for a last shape that is larger than the others.
_SHARE = 0.45


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


class ShapeMemory:
    """What the shapes since the open, or since they were last forgotten, have taken."""

    def __init__(self, limit: int) -> None:
        self._room = limit * _SHARE
        self._growth: list[int] = []
        self._held = 0
        self._each = self._largest = 0.0
        self._is_first_cache = True

    @property
    def is_full(self) -> bool:
        """Later caches may reuse freed memory, so their shapes count as the first one's did."""
        count = len(self._growth)
        held = max(self._held, self._largest + (count - 1) * self._each)
        return count >= MOST_SHAPES or (count > 0 and held + self._each > self._room)

    @contextmanager
    def counting(self) -> Iterator[None]:
        before = resident_memory()
        yield
        self._growth.append(growth := max(resident_memory() - before, 0))
        self._held += growth
        if self._is_first_cache:  # The largest may be a one-off, or another thread's.
            *others, largest = sorted(self._growth)
            self._each, self._largest = (
                statistics.fmean(others or [0]),
                min(largest, self._room / 2),
            )

    def forget(self) -> None:
        self._growth, self._held, self._is_first_cache = [], 0, False
        trim_heap()
