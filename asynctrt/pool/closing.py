"""Closing a pool: stop it, wait for its slots within the watchdog's limit, and free the model."""

import logging
from time import monotonic

import anyio

from asynctrt.errors import DeviceError, PoolClosedError
from asynctrt.pool import process
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.loop import result_of
from asynctrt.pool.serving import Loader
from asynctrt.pool.threads import Threads

logger = logging.getLogger(__name__)

# Even a launch that is overdue gets this long, since it may have ended unseen.
_LAST_CHANCE = 1.0
# A build that is told to stop may take seconds to notice.
_SHORTEST_FREEING = 60.0


async def close(dispatcher: Dispatcher, loader: Loader, thread: Threads) -> DeviceError | None:
    """Returns the error to raise if memory had to be abandoned.

    The thread has all its work before anything is awaited, so a cancellation loses none of it.
    """
    if dispatcher.disowned:
        return None
    dispatcher.stop(PoolClosedError("the pool is closed"))
    process.open_pools.discard(dispatcher)
    watchdog = dispatcher.slots.watchdog
    left = max(dispatcher.rest_by - monotonic(), min(watchdog.limit, _LAST_CHANCE))
    resting = thread.submit(dispatcher.wait_for_slots)
    freeing = thread.submit(_free, dispatcher, loader)
    thread.close()
    stages = [
        (resting, left, watchdog.complaint()),
        (freeing, max(watchdog.limit, _SHORTEST_FREEING), "a swap or a free is not ending"),
    ]
    for future, patience, problem in stages:
        thread.patience = patience
        with anyio.move_on_after(patience, shield=True):
            await result_of(dispatcher.loop, future)
        if not future.done():
            # The thread waits on, and frees the memory if that ever ends.
            thread.patience = 0
            dispatcher.stop_waiting_at_exit()
            dispatcher.refusal = error = DeviceError(
                f"{problem}, so the pool's memory was abandoned, with any inputs that it reads in "
                "place; restart the process"
            )
            logger.error("%s", error)
            return DeviceError(*error.args)
    logger.info("the pool is closed")
    return None


def _free(dispatcher: Dispatcher, loader: Loader) -> None:
    dispatcher.background.join()
    dispatcher.left_running = []
    loader.unload()
