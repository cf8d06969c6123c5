"""A call under way in the models' process. Its end goes to a callback, so it needs no task.

Whatever begins a job either raises, or calls `done` exactly once, even after `cancel`. That call
comes from the loop, and never from within the beginning or `cancel`.
"""

import asyncio
import logging
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeAlias, TypeVar

from asynctrt import RequestCancelledError
from asynctrt.server.calls import Answer, Call, Service

logger = logging.getLogger(__name__)

T = TypeVar("T")
Outcome: TypeAlias = Answer | Exception
Done: TypeAlias = Callable[[Outcome], None]


class Job(Protocol):
    def cancel(self) -> object: ...


class Models(Service, Protocol):
    def begin(self, call: Call, done: Done) -> Job: ...


class Endings:
    """The jobs that end together are told together, at the loop's next turn."""

    def __init__(self) -> None:
        self._due: list[tuple[Callable[[Any], None], Any]] = []

    def add(self, done: Callable[[T], None], outcome: T) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._tell)
        self._due.append((done, outcome))

    def _tell(self) -> None:
        due, self._due = self._due, []
        for done, outcome in due:
            try:
                done(outcome)
            except Exception:
                logger.exception("a request failed inside the server")


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Where Python can, it begins at once, and not at the loop's next turn."""
    loop = asyncio.get_running_loop()
    if sys.version_info >= (3, 12):
        return asyncio.Task(work, loop=loop, name="", eager_start=True)
    return loop.create_task(work)


def job_for(work: Coroutine[Any, Any, T], done: Callable[[T | Exception], None]) -> Job:
    """For work that has more to wait for than one answer."""

    def ended(task: asyncio.Future[Any]) -> None:
        error: Any = RequestCancelledError() if task.cancelled() else task.exception()
        done(task.result() if error is None else error)

    (task := start_task(work)).add_done_callback(ended)
    return task


async def answer_of(begin: Callable[[Done], Job]) -> Answer:
    """Cancelling this cancels the job, and waits for its end."""
    loop, outcomes = asyncio.get_running_loop(), list[Outcome]()

    def done(outcome: Outcome) -> None:
        outcomes.append(outcome)
        if not ended.done():
            ended.set_result(None)

    job, ended = begin(done), loop.create_future()
    try:
        await ended
    except asyncio.CancelledError:
        if not outcomes:
            job.cancel()
            await (ended := loop.create_future())
        raise
    if isinstance(outcomes[0], Answer):
        return outcomes[0]
    raise outcomes.pop()  # type: ignore[misc]
