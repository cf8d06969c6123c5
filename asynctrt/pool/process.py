"""What becomes of the pools that are open when the process forks or exits."""

import atexit
import os
from typing import Protocol

from asynctrt.cuda import fault
from asynctrt.errors import AsyncTRTError, PoolClosedError


class Owned(Protocol):
    def disown(self, reason: AsyncTRTError) -> None: ...


open_pools: set[Owned] = set()


def _disown_all(reason: AsyncTRTError) -> None:
    while open_pools:
        owned = open_pools.pop()
        owned.disown(reason)
        # Destructors must never run: in a child they would call the parent's CUDA, and at
        # exit they would run in any order, under work in flight. The system frees everything.
        fault.kept.append(owned)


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
