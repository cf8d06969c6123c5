"""The few things that the pool needs of asyncio or trio, and anyio does not offer."""

import asyncio
import contextvars
from asyncio import _get_running_loop
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from asynctrt.runtime.threads import Threads

Callback: TypeAlias = Callable[[], None]
Task: TypeAlias = Callable[[], Coroutine[Any, Any, None]]
Ended: TypeAlias = Callable[[BaseException | None], None]
T = TypeVar("T")

_tasks: set[asyncio.Task[None]] = set()  # asyncio holds its tasks only weakly.


class Waiter(Protocol):
    """One task's wait for one wake-up: the part of asyncio.Future that the pool uses."""

    def done(self) -> bool:
        """Whether it has been woken, or its wait has been cancelled."""

    def set_result(self, result: None, /) -> None: ...

    def __await__(self) -> Generator[Any, None, None]: ...


class Loop(Protocol):
    thread: int

    @property
    def waiter(self) -> Callable[[], Waiter]: ...

    @property
    def running(self) -> Callable[[], object]:
        """The function gives one object wherever this loop is running, and others elsewhere."""

    def is_current(self) -> bool:
        """Whether the caller runs on this loop, or in its thread between two of its runs."""

    def call_soon(self, callback: Callback, /) -> None: ...

    def call_from_thread(self, callback: Callback) -> None:
        """Does nothing once the loop has ended."""

    def spawn(self, task: Task, ended: Ended) -> None:
        """Start a task that belongs to no other. `ended` gets what it raised, even if cancelled."""

    def watch_readable(self, fd: int, callback: Callback) -> Callback:
        """Returns the function that stops watching."""


def current_loop() -> Loop:
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return _AsyncioLoop()
    return _TrioLoop()


class Condition:
    """Tasks that wait for something to come true. Unlike anyio's, a callback can notify it."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[Waiter, None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait_until(self, loop: Loop, is_true: Callable[[], bool]) -> None:
        if is_true():
            await checkpoint()
        while not is_true():
            waiter = loop.waiter()
            self._waiters[waiter] = None
            try:
                await waiter
            finally:
                del self._waiters[waiter]


async def result_of(future: Future[T]) -> T:
    """Cancelling this wait leaves the thread's work running."""
    loop, done = current_loop(), Condition()
    future.add_done_callback(lambda _: loop.call_from_thread(done.notify))
    await done.wait_until(loop, future.done)
    if (error := future.exception()) is not None:  # `result` overlooks one that is falsy.
        raise error
    return future.result()


async def in_a_thread(work: Callable[..., T], *arguments: object) -> T:
    """Cancelling this wait leaves the work running, and the process waits for it at exit."""
    thread = Threads(1, "asynctrt-open")
    future = thread.submit(work, *arguments)
    thread.close()
    return await result_of(future)


class _AsyncioLoop:
    def __init__(self) -> None:
        self.thread = get_ident()
        self._loop = asyncio.get_running_loop()
        self.waiter: Callable[[], Waiter] = asyncio.Future
        self.running: Callable[[], object] = _get_running_loop

    def is_current(self) -> bool:
        running: object = _get_running_loop()
        if running is self._loop:
            return True
        return running is None and get_ident() == self.thread and not self._loop.is_closed()

    def call_soon(self, callback: Callback, /) -> None:
        self._loop.call_soon(callback)

    def call_from_thread(self, callback: Callback) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def spawn(self, task: Task, ended: Ended) -> None:
        def report(done: asyncio.Task[None]) -> None:
            _tasks.discard(done)
            ended(asyncio.CancelledError() if done.cancelled() else done.exception())

        _tasks.add(spawned := self._loop.create_task(task()))
        spawned.add_done_callback(report)

    def watch_readable(self, fd: int, callback: Callback) -> Callback:
        def unwatch() -> None:
            self._loop.remove_reader(fd)

        self._loop.add_reader(fd, callback)
        return unwatch


class _TrioLoop:
    def __init__(self) -> None:
        import trio

        self.thread = get_ident()
        self._trio = trio
        self._token = trio.lowlevel.current_trio_token()
        self.waiter: Callable[[], Waiter] = partial(_TrioWaiter, trio.lowlevel)

    def running(self) -> object:
        try:
            return self._trio.lowlevel.current_trio_token()
        except RuntimeError:
            return None

    def is_current(self) -> bool:
        return self.running() is self._token

    def call_soon(self, callback: Callback, /) -> None:
        self.call_from_thread(callback)

    def call_from_thread(self, callback: Callback) -> None:
        with suppress(self._trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def spawn(self, task: Task, ended: Ended) -> None:
        async def run() -> None:
            try:
                await task()
            except BaseException as error:  # Whatever leaves a system task ends the whole run.
                ended(error)
            else:
                ended(None)

        try:
            self._trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())
        except RuntimeError as error:  # The run is ending.
            ended(error)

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
            if self.is_current():  # Otherwise the run has ended, and the watch with it.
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
