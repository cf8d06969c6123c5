"""What becomes of the pools that are open when the process forks or exits."""

import atexit
import os

from asynctrt.cuda import fault
from asynctrt.errors import AsyncTRTError, PoolClosedError
from asynctrt.execution.dispatcher import Dispatcher

open_pools: set[Dispatcher] = set()


def _disown_all(reason: AsyncTRTError) -> None:
    while open_pools:
        dispatcher = open_pools.pop()
        dispatcher.disown(reason)
        # Destructors must never run: in a child they would call the parent's CUDA, and at
        # exit they would run in any order, under work in flight. The system frees everything.
        fault.kept.append(dispatcher)


def _after_fork() -> None:
    _disown_all(
        AsyncTRTError(
            "this pool belongs to the process that was forked, and neither threads nor CUDA "
            "survive a fork; open the pool in each worker, after forking"
        )
    )


atexit.register(_disown_all, PoolClosedError("the process is exiting"))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
