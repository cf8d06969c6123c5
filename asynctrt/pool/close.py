"""Closing a pool: stop it, wait for its slots within the watchdog's limit, and free the model."""

import logging

import anyio

from asynctrt.errors import DeviceError, PoolClosedError
from asynctrt.execution.dispatcher import Dispatcher
from asynctrt.model.loader import Loader
from asynctrt.pool import process
from asynctrt.runtime.loop import result_of
from asynctrt.runtime.threads import Threads

logger = logging.getLogger(__name__)

# Even a launch that is overdue gets this long, since it may have ended unseen.
_LAST_CHANCE = 1.0
# A build that is told to stop may take seconds to notice.
_SHORTEST_FREEING = 60.0


async def close(dispatcher: Dispatcher, loader: Loader, thread: Threads) -> DeviceError | None:
    """Returns the error to raise if memory had to be abandoned.

    The thread has all its work before anything is awaited, so a cancellation loses none of it.
    """
    if dispatcher.is_disowned:
        return None
    dispatcher.stop(PoolClosedError("the pool is closed"))
    process.open_pools.discard(dispatcher)
    left = max(dispatcher.time_to_rest(), min(dispatcher.watchdog, _LAST_CHANCE))
    resting = thread.submit(dispatcher.wait_for_slots)
    freeing = thread.submit(_free, dispatcher, loader)
    thread.close()
    stages = [
        (resting, left, dispatcher.complaint),
        (freeing, max(dispatcher.watchdog, _SHORTEST_FREEING), "a swap or a free is not ending"),
    ]
    for future, patience, problem in stages:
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
    logger.info("the pool is closed")
    return None


def _free(dispatcher: Dispatcher, loader: Loader) -> None:
    dispatcher.wait_for_changes()
    loader.unload()
