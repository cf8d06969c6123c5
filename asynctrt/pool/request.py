"""A caller's ticket for a submitted request."""

from collections.abc import Awaitable, Callable
from typing import Any

from asynctrt.errors import RequestCancelledError
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.job import Job
from asynctrt.pool.loop import wait_until


class Request:
    """Returned by `Pool.submit`. The request runs whether or not anyone waits for it."""

    __slots__ = ("_dispatcher", "_job")

    def __init__(self, dispatcher: Dispatcher, job: Job) -> None:
        self._dispatcher = dispatcher
        self._job = job

    async def result(self) -> dict[str, Any]:
        """Wait for the outputs. Cancelling this wait leaves the request running."""
        job = self._job
        self._dispatcher.check_thread()
        await self._wait(lambda: job.ended)
        return job.answer()

    async def consumed(self) -> None:
        """Wait until the inputs are no longer read, whether the request succeeds or not."""
        job = self._job
        self._dispatcher.check_thread()
        await self._wait(lambda: job.consumed)

    def cancel(self) -> bool:
        """End the request with `RequestCancelledError`. Returns False if it had already ended."""
        self._dispatcher.check_thread()
        return self._dispatcher.ledger.end(self._job, RequestCancelledError("cancel() was called"))

    def _wait(self, condition: Callable[[], bool]) -> Awaitable[None]:
        job = self._job
        if job.waiters is None:
            job.waiters = []
        return wait_until(self._dispatcher.loop, job.waiters, condition)

    def __repr__(self) -> str:
        job = self._job
        if not job.ended:
            return f"<Request {'in flight' if job.taken else 'queued'}>"
        return f"<Request {'answered' if job.error is None else type(job.error).__name__}>"
