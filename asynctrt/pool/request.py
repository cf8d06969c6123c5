"""A caller's ticket for a submitted request."""

from collections.abc import Callable
from typing import Any

from asynctrt.admission.state import RequestState
from asynctrt.pool.router import Router
from asynctrt.pool.way import Way
from asynctrt.runtime.loop import Condition


class Request:
    """Returned by `Pool.submit`. The request runs whether or not anyone waits for it."""

    __slots__ = ("_router", "_state", "_way")

    def __init__(self, router: Router, way: Way, state: RequestState) -> None:
        self._router, self._way, self._state = router, way, state

    async def result(self) -> dict[str, Any]:
        """Wait for the outputs. Cancelling this wait leaves the request running."""
        await self._wait(lambda: self._state.ended)
        return self._state.answer()

    async def consumed(self) -> None:
        """Wait until the inputs are no longer read, whether the request succeeds or not."""
        await self._wait(lambda: self._state.consumed)

    def cancel(self) -> bool:
        """End the request with `RequestCancelledError`. Returns False if it had already ended."""
        self._router.check_loop()
        return self._way.cancel(self._state, "cancel() was called")

    async def _wait(self, is_true: Callable[[], bool]) -> None:
        self._router.check_loop()
        changed = self._state.changed = self._state.changed or Condition()
        await changed.wait_until(self._router.loop, is_true)

    def __repr__(self) -> str:
        state = self._state
        if state.error is not None:
            return f"<Request {type(state.error).__name__}>"
        return f"<Request {'in flight' if state.phase == 'running' else state.phase}>"


def state_of(request: Request) -> RequestState:
    """For the blocking client, which is told of the end by `on_end`, with no task."""
    return request._state


def withdraw(request: Request) -> None:
    """For the blocking client, on the pool's loop."""
    request._way.cancel(request._state)
