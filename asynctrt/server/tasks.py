"""Starting a request's task."""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any


def start_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Where Python can, it begins at once, and not at the loop's next turn."""
    loop = asyncio.get_running_loop()
    if sys.version_info >= (3, 12):
        return asyncio.Task(work, loop=loop, name="", eager_start=True)
    return loop.create_task(work)
