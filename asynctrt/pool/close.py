"""Closing a runner: stop it, wait for its slots within the watchdog's limit, and free the model."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import partial

import anyio

from asynctrt.errors import DeviceError, PoolClosedError
from asynctrt.execution.dispatcher import Dispatcher
from asynctrt.model.loader import Loader
from asynctrt.pool import process
from asynctrt.pool.runner import Runner
from asynctrt.runtime.loop import result_of
from asynctrt.runtime.threads import Threads

logger = logging.getLogger(__name__)

# Even a launch that is overdue gets this long, since it may have ended unseen.
_LAST_CHANCE = 1.0
# A build that is told to stop may take seconds to notice.
SHORTEST_FREEING = 60.0


def begin_closing(runner: Runner) -> Callable[[], Awaitable[DeviceError | None]]:
    """Returns the wait, which gives the error to raise if memory had to be abandoned.

    The thread has all its work before anything is awaited, so a cancellation loses none of it.
    """
    dispatcher, thread = runner.dispatcher, runner.thread
    dispatcher.stop(PoolClosedError("the pool is closed"))
    process.open_pools.discard(dispatcher)
    left = max(dispatcher.time_to_rest(), min(dispatcher.watchdog, _LAST_CHANCE))
    resting = thread.submit(dispatcher.wait_for_slots)
    freeing = thread.submit(_free, dispatcher, runner.loader)
    thread.close()
    waits = [
        (resting, left, dispatcher.complaint),
        (freeing, max(dispatcher.watchdog, SHORTEST_FREEING), "a swap or a free is not ending"),
    ]
    return partial(_wait, dispatcher, thread, waits)


async def _wait(
    dispatcher: Dispatcher, thread: Threads, waits: Sequence[tuple[Future[None], float, str]]
) -> DeviceError | None:
    for future, patience, problem in waits:
        thread.patience = patience
        with anyio.move_on_after(patience, shield=True):
            await result_of(future)
        if not future.done():
            # The thread waits on, and frees the memory if that ever ends.
            thread.patience = 0
            error = DeviceError(
                f"{problem}, so the pool's memory was abandoned, with any inputs that it reads in "
                "place; restart the process"
            )
            dispatcher.give_up(error)
            logger.error("%s", error)
            return DeviceError(*error.args)
    return None


def _free(dispatcher: Dispatcher, loader: Loader) -> None:
    dispatcher.wait_for_changes()
    loader.unload()
