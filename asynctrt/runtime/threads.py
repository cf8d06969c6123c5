"""Threads for a pool's slow work.

Python waits at exit for those of a ThreadPoolExecutor, however long, and one of these may be
inside a launch that never ends. So they are daemons, which are waited for within a limit.
An executor also refuses all work once the main thread has ended, while others may still need it.
"""

import atexit
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

from asynctrt.runtime.failures import attempt

T = TypeVar("T")
Then: TypeAlias = Callable[[Any, Exception | None], None]
"""What the loop is to call with the result, or the error, of a thread's work."""
Post: TypeAlias = Callable[[Callable[[], None]], None]
"""Has the loop make a call. Any thread may use it."""

_all: weakref.WeakSet["Threads"] = weakref.WeakSet()


class Threads:
    """Up to `most` threads, started as they are needed."""

    def __init__(self, most: int, name: str, patience: float = math.inf) -> None:
        self.most = most
        self.patience = patience  # In seconds, at exit.
        self._name = name
        self._threads: list[threading.Thread] = []
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.unfinished: deque[None] = deque()  # A counter that needs no lock.
        _all.add(self)

    def start(self, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        if len(self.unfinished) >= len(self._threads) < self.most:
            name = f"{self._name}-{len(self._threads)}"
            thread = threading.Thread(target=self._run, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self.unfinished.append(None)
        self._work.put(work)

    def offload(self, work: Callable[[], Any], then: Then, post: Post) -> None:
        self.start(lambda: post(partial(then, *attempt(work))))

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work(*arguments))
            except BaseException as error:
                future.set_exception(error)

        self.start(run)
        return future

    def close(self) -> None:
        """The threads end once the work so far is done."""
        self._work.put(None)

    def join(self, timeout: float = math.inf) -> None:
        self.close()
        deadline = perf_counter() + timeout
        for thread in self._threads:
            thread.join(
                None if timeout > threading.TIMEOUT_MAX else max(deadline - perf_counter(), 0)
            )

    def _run(self) -> None:
        while (work := self._work.get()) is not None:
            work()
            del work
            self.unfinished.pop()
        self._work.put(None)


def side_by_side(work: Callable[[Any], T], items: Iterable[Any], most: int, name: str) -> list[T]:
    """Blocks until all have ended, and then raises the first item's error, if any has one."""
    threads = Threads(most, name)
    try:
        futures = [threads.submit(work, item) for item in items]
    finally:
        threads.join()
    return [future.result() for future in futures]


@atexit.register
def _wait_at_exit() -> None:
    """A thread that is inside TensorRT or the driver while they unload can crash the process."""
    for threads in list(_all):
        threads.join(threads.patience)
