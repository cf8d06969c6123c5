"""The lock on TensorRT-RTX's runtime cache, which does not guard itself.

Every launch that is no graph's replay reads the cache, and the first launch of a shape writes to
it. In 1.4, a launch that reads while another writes can corrupt the heap, whatever its own shape.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Compiling(Exception):
    """Another launch is writing to the cache, and has been for some time."""


class CacheLock:
    """Many may read, or one may write. A writer that waits holds new readers back."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._one_writer = threading.Lock()
        self._readers = self._writers = 0
        self._closed_at = 0.0

    @contextmanager
    def reading(self, patience: float | None = None) -> Iterator[None]:
        """Raises `Compiling` once the writers have had the cache for `patience` seconds."""
        with self._changed:
            if self._writers:
                left = patience and self._closed_at + patience - time.perf_counter()
                if not self._changed.wait_for(lambda: not self._writers, left):
                    raise Compiling
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._changed:
            if not self._writers:
                self._closed_at = time.perf_counter()
            self._writers += 1
        try:
            with self._one_writer:
                with self._changed:
                    self._changed.wait_for(lambda: not self._readers)
                yield
        finally:
            with self._changed:
                self._writers -= 1
                self._changed.notify_all()
