"""The few things that the dispatcher needs of an event loop and anyio does not offer.

The dispatcher runs as callbacks and not as a task, because nothing can cancel a callback.
"""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio
from anyio.lowlevel import checkpoint

Callback: TypeAlias = Callable[[], None]
T = TypeVar("T")


class Waiter(Protocol):
    """One task's wait for one wake-up: the part of asyncio.Future that the pool uses."""

    def done(self) -> bool:
        """Whether it has been woken, or its wait has been cancelled."""

    def set_result(self, result: None, /) -> None: ...

    def __await__(self) -> Generator[Any, None, None]: ...


class Loop(Protocol):
    @property
    def waiter(self) -> Callable[[], Waiter]: ...

    def call_soon(self, callback: Callback, /) -> None: ...

    def call_from_thread(self, callback: Callback) -> None:
        """Does nothing once the loop has ended."""

    def watch_readable(self, fd: int, callback: Callback) -> Callback:
        """Returns the function that stops watching."""


def current_loop() -> Loop:
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return _AsyncioLoop()
    return _TrioLoop()


def wake_all(waiters: list[Waiter]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


async def wait_until(loop: Loop, waiters: list[Waiter], condition: Callable[[], bool]) -> None:
    """Wait until `condition` holds, looking again whenever `waiters` are woken."""
    if condition():
        await checkpoint()
    while not condition():
        waiter = loop.waiter()
        waiters.append(waiter)
        try:
            await waiter
        finally:
            waiters.remove(waiter)


async def result_of(loop: Loop, future: Future[T]) -> T:
    """Cancelling this wait leaves the thread's work running."""
    waiter = loop.waiter()
    future.add_done_callback(lambda _: loop.call_from_thread(partial(wake_all, [waiter])))
    await waiter
    return future.result()


class _AsyncioLoop:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.waiter: Callable[[], Waiter] = partial(asyncio.Future, loop=self._loop)

    def call_soon(self, callback: Callback, /) -> None:
        self._loop.call_soon(callback)

    def call_from_thread(self, callback: Callback) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def watch_readable(self, fd: int, callback: Callback) -> Callback:
        def unwatch() -> None:
            self._loop.remove_reader(fd)

        self._loop.add_reader(fd, callback)
        return unwatch


class _TrioLoop:
    def __init__(self) -> None:
        import trio

        self._trio = trio
        self._token = trio.lowlevel.current_trio_token()
        self.waiter: Callable[[], Waiter] = partial(_TrioWaiter, trio.lowlevel)

    def call_soon(self, callback: Callback, /) -> None:
        self.call_from_thread(callback)

    def call_from_thread(self, callback: Callback) -> None:
        with suppress(self._trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def watch_readable(self, fd: int, callback: Callback) -> Callback:
        trio = self._trio
        scope = trio.CancelScope()

        async def watch() -> None:
            with scope, suppress(trio.ClosedResourceError):
                while not scope.cancel_called:
                    await trio.lowlevel.wait_readable(fd)
                    if not scope.cancel_called:
                        callback()

        def unwatch() -> None:
            scope.cancel()
            trio.lowlevel.notify_closing(fd)

        trio.lowlevel.spawn_system_task(watch)
        return unwatch


class _TrioWaiter:
    __slots__ = ("_done", "_lowlevel", "_task")

    def __init__(self, lowlevel: Any) -> None:
        self._lowlevel = lowlevel
        self._done = False
        self._task = None

    def done(self) -> bool:
        return self._done

    def set_result(self, result: None, /) -> None:
        self._done = True
        if self._task is not None:
            self._lowlevel.reschedule(self._task)

    def __await__(self) -> Generator[Any, None, None]:
        if not self._done:
            self._task = self._lowlevel.current_task()
            yield from self._lowlevel.wait_task_rescheduled(self._abort).__await__()

    def _abort(self, _: object) -> Any:
        self._done, self._task = True, None
        return self._lowlevel.Abort.SUCCEEDED
