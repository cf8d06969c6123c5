"""Letting one context at a time launch a shape that is new to its engine.

TensorRT-RTX 1.4 builds a plan for each layer in that launch, in the runtime cache that the contexts
share. Another context that meets such a plan half built fails. Shapes that differ may still agree
at some layer, so they all take one lock.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

_MOST_KNOWN = 1024  # A shape that is forgotten only waits for the lock again.


class FirstRuns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Hashable, None] = {}  # The oldest first.

    @contextmanager
    def launching(self, kind: Hashable) -> Iterator[None]:
        if kind not in self._known:
            with self._lock:
                if kind not in self._known:
                    yield
                    self._known[kind] = None
                    if len(self._known) > _MOST_KNOWN:
                        del self._known[next(iter(self._known))]
                    return
        yield
