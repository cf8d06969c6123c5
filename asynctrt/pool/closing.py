"""Closing a pool: stop it, wait for its slots within the watchdog's limit, and free the model."""

import logging
import math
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


async def close(dispatcher: Dispatcher, loader: Loader, thread: Threads) -> DeviceError | None:
    """Returns the error to raise if memory had to be abandoned.

    The thread has all its work before anything is awaited, so a cancellation loses none of it.
    """
    if dispatcher.disowned:
        return None
    dispatcher.stop(PoolClosedError("the pool is closed"))
    process.open_pools.discard(dispatcher)
    watchdog = dispatcher.slots.watchdog
    oldest = min((batch.started for batch in dispatcher.left_running), default=math.inf)
    patience = max(oldest + watchdog - monotonic(), min(watchdog, _LAST_CHANCE))
    thread.patience = patience
    resting = thread.submit(dispatcher.wait_for_slots)
    freeing = thread.submit(_free, dispatcher, loader)
    thread.close()
    with anyio.move_on_after(patience, shield=True):
        await result_of(dispatcher.loop, resting)
    if not resting.done():
        # The thread waits on, and frees the memory if the launch ever ends.
        thread.patience = dispatcher.workers.patience = dispatcher.background.patience = 0
        dispatcher.refusal = error = DeviceError(
            f"{dispatcher.slots.complaint()}, so the pool's memory was abandoned, with any inputs "
            "that it reads in place; restart the process"
        )
        logger.error("%s", error)
        return DeviceError(*error.args)
    with anyio.CancelScope(shield=True):
        await result_of(dispatcher.loop, freeing)
    logger.info("the pool is closed")
    return None


def _free(dispatcher: Dispatcher, loader: Loader) -> None:
    dispatcher.background.join()
    dispatcher.left_running = []
    loader.unload()
