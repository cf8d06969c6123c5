"""Carrying calls from any thread to a pool's event loop, and their outcomes back.

Calls that arrive together share one wake-up of the loop, and a request needs no task there.
`run_coroutine_threadsafe` and anyio's portals spend a wake-up, a task and two futures on each.
From 32 threads, anyio's serves a third as many calls as this (the benchmarks' `--only portals`).
"""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock, get_ident
from typing import Any

import anyio

from asynctrt.errors import AsyncTRTError, PoolClosedError
from asynctrt.pool.pool import Pool, router_of
from asynctrt.pool.request import Request, state_of, withdraw
from asynctrt.pool.router import Router
from asynctrt.runtime.failures import for_caller

# A waiting thread looks up this often: the loop may have ended before it saw the call, and on
# Windows Ctrl-C does not interrupt a wait.
LOOK_UP_EVERY = 0.2


class Call:
    """Something that one thread waits for. `begin` and `cancel` run on the loop."""

    __slots__ = ("_unclaimed", "ended", "error", "result", "wakeups")

    def __init__(self) -> None:
        self.ended = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self._unclaimed = Lock()

    def claim(self) -> bool:
        """True only once: for the loop as it begins the call, or the caller who withdraws it."""
        return self._unclaimed.acquire(blocking=False)

    def begin(self, router: Router) -> None:
        raise NotImplementedError

    def cancel(self, router: Router) -> None:
        raise NotImplementedError

    def end(self, result: Any, error: BaseException | None) -> None:
        if not self.ended:
            self.result, self.error = result, error
            self.ended = True
            self.wake()

    def wake(self) -> None:
        if self.wakeups.empty():
            self.wakeups.put(None)

    def outcome(self) -> Any:
        if self.error is None:
            return self.result
        try:
            raise self.error
        finally:
            self.error = None  # Or the traceback's frames, and the inputs, would be in a cycle.


class RequestCall(Call):
    __slots__ = ("_request", "_submit")

    def __init__(self, submit: Callable[[], Request]) -> None:
        Call.__init__(self)
        self._submit = submit
        self._request: Request | None = None

    def begin(self, router: Router) -> None:
        if not self.claim():
            return
        try:
            self._request = self._submit()
        except Exception as error:
            self.end(None, error)
            return
        except BaseException:  # Ctrl-C, where a shared pool's loop is in the main thread.
            self.end(None, AsyncTRTError("the pool's event loop was interrupted"))
            raise
        state = state_of(self._request)
        if state.ended:
            self.end(state.outputs, state.error)
        else:
            state.on_end = lambda: self.end(state.outputs, state.error)

    def cancel(self, router: Router) -> None:
        if self._request is not None:
            withdraw(self._request)


class PlainCall(Call):
    __slots__ = ("_function",)

    def __init__(self, function: Callable[[], None]) -> None:
        Call.__init__(self)
        self._function = function

    def begin(self, router: Router) -> None:
        try:
            self._function()
        finally:
            self.end(None, None)


class TaskCall(Call):
    __slots__ = ("_cancelled", "_function", "_scope")

    def __init__(self, function: Callable[[], Awaitable[Any]]) -> None:
        Call.__init__(self)
        self._function = function
        self._scope: anyio.CancelScope | None = None
        self._cancelled = False

    def begin(self, router: Router) -> None:
        if self.claim():
            router.loop.spawn(self._run, self._ran)

    def cancel(self, router: Router) -> None:
        self._cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    async def _run(self) -> None:
        with anyio.CancelScope() as self._scope:
            if not self._cancelled:
                self.end(await self._function(), None)

    def _ran(self, error: BaseException | None) -> None:
        """Unless it has its result or its own error, it was cut short."""
        self.end(
            None, error if isinstance(error, Exception) else PoolClosedError("the pool is closed")
        )


class Portal:
    def __init__(self, pool: Pool) -> None:
        self.closed = False
        self._router = router_of(pool)
        self._inbox: deque[Callable[[], None]] = deque()
        self._rung = False

    def check_open(self) -> None:
        if self.closed:
            raise PoolClosedError("the pool is closed")
        if (refusal := self._router.refusal) is not None:
            raise for_caller(refusal)
        if self._is_on_the_loop():
            raise AsyncTRTError(
                "a BlockingPool was called on the event loop of its own pool, which would wait "
                "for ever; there, await the Pool, or make this call in a thread"
            )

    def run(self, call: Call) -> Any:
        """After `check_open`. An exception in the waiting thread, as by Ctrl-C, cancels it."""
        try:
            self.begin(call)
            while not call.ended:
                self.wait(call)
        except BaseException:
            self.cancel(call)
            raise
        return call.outcome()

    def run_regardless(self, call: PlainCall) -> None:
        """For tidying up: even on a pool that is closing, and even if the wait is interrupted."""
        self.begin(call)
        while not (call.ended or self._router.refusal or self._is_on_the_loop()):
            self.wait(call)

    def begin(self, call: Call) -> None:
        self.post(partial(call.begin, self._router))

    def post(self, callback: Callable[[], None]) -> None:
        self._inbox.append(callback)
        if not self._rung:
            self._ring()

    def wait(self, call: Call) -> None:
        """Block until there may be news of the call."""
        try:
            call.wakeups.get(timeout=LOOK_UP_EVERY)
        except Empty:
            refusal = self._router.refusal
            if refusal is not None and (call.claim() or self._router.is_disowned):
                call.end(None, for_caller(refusal))

    def cancel(self, call: Call) -> None:
        """Block until the loop has let go of the call."""
        if call.claim():
            call.end(None, None)
        self._inbox.append(partial(call.cancel, self._router))
        self._ring()  # Even if `_rung`: the exception may have come between that and the ring.
        # The garbage collector may leave an abandoned map's block in any thread, even the loop's.
        while not (call.ended or self._is_on_the_loop()):
            self.wait(call)

    def _is_on_the_loop(self) -> bool:
        return get_ident() == self._router.loop.thread

    def _ring(self) -> None:
        self._rung = True
        self._router.loop.call_from_thread(self._empty_the_inbox)

    def _empty_the_inbox(self) -> None:
        self._rung = False
        for _ in range(len(self._inbox)):  # Later ones ring again, so other tasks get a turn.
            self._inbox.popleft()()
