"""Refits and swaps take turns, in the order of the calls, so that each builds on the last.

Like a batch, a change is carried by callbacks, so that no caller's `await` can leave the pool
paused.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from asynctrt.errors import AsyncTRTError
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.loop import Waiter, wait_until, wake_all
from asynctrt.pool.recovery import for_caller


class Change(ABC):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.ended = False  # For its caller. If it has not been applied by then, it is dropped.
        self.error: AsyncTRTError | None = None
        self.waiters: list[Waiter] = []

    @abstractmethod
    def begin(self, give_way: Callable[[], None]) -> None:
        """Call `give_way` when the next change may begin."""

    def end(self, error: BaseException | None) -> None:
        if not self.ended:
            self.ended = True
            self.error = None if error is None else for_caller(error)
            wake_all(self.waiters)


class Changes:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._line: deque[Change] = deque()
        dispatcher.on_stop.append(self._fail_all)

    async def run(self, change: Change) -> None:
        self._line.append(change)
        if len(self._line) == 1:
            self._next()
        try:
            await wait_until(self._dispatcher.loop, change.waiters, lambda: change.ended)
        finally:
            change.end(None)
        if change.error is not None:
            raise change.error

    def _next(self) -> None:
        while self._line and self._line[0].ended:
            self._line.popleft()
        if self._line:
            self._line[0].begin(self._next)

    def _fail_all(self, reason: AsyncTRTError) -> None:
        while self._line:
            self._line.popleft().end(reason)
