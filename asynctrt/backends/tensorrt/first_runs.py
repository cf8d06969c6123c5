"""The shapes that TensorRT-RTX has compiled for an engine, and the host memory that they hold.

TensorRT-RTX 1.4 builds a plan for each layer in a shape's first launch, in the runtime cache that
the contexts share. Another context that meets such a plan half built fails. Shapes that differ may
still agree at some layer, so they all take one lock. The plans last as long as the cache does.
"""

import ctypes
import platform
import statistics
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import psutil

MOST_SHAPES = 1024
FEWEST_SHAPES = 4


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


class FirstRuns:
    def __init__(self, memory_limit: int) -> None:
        self.lock = threading.Lock()
        self._captured: set[Hashable] = set()
        self._plain: set[Hashable] = set()
        # The first cache also serves the graphs from the open, and so is never freed.
        self._limit = memory_limit // 2
        self._growth: list[int] | None = []
        self._most = MOST_SHAPES

    @property
    def are_too_many(self) -> bool:
        return len(self._plain) >= self._most

    def has_run(self, kind: Hashable) -> bool:
        return kind in self._plain

    def forget(self) -> None:
        """Later shapes may reuse freed memory, so their growth would not show what they hold."""
        self._plain, self._growth = set(), None
        if platform.libc_ver()[0] == "glibc":  # It would keep the holes that the plans leave.
            ctypes.CDLL(None).malloc_trim(0)

    @contextmanager
    def launching(self, kind: Hashable, *, for_graphs: bool) -> Iterator[None]:
        known = self._captured if for_graphs else self._plain
        if kind not in known:
            with self.lock:
                if kind not in known:
                    before = resident_memory()
                    yield
                    known.add(kind)
                    if self._growth is not None and not for_graphs:
                        self._growth.append(resident_memory() - before)
                        each = max(statistics.median_low(self._growth), 1)  # Others allocate too.
                        self._most = min(max(self._limit // each, FEWEST_SHAPES), MOST_SHAPES)
                    return
        yield
