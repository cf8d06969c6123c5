"""Destroying TensorRT-RTX's contexts, at a moment when that is safe.

Each has threads of its own, which call CUDA in the global capture mode as they end. During another
library's capture those calls fail, and 1.4 then corrupts the heap.
"""

from functools import partial
from typing import Any

from asynctrt.cuda import fault
from asynctrt.cuda.captures import is_any_capture_under_way
from asynctrt.cuda.device import Device
from asynctrt.memory import reclaim

waiting: dict[int, list[Any]] = {}
"""Those that a capture has held up."""
fault.kept.append(waiting)


def dispose(device: Device, owners: list[Any]) -> None:
    """`owners` has the only reference to a context, last, after all that must outlive it.

    The device must be current. It never waits, as the thread that captures may be waiting for it.
    """
    if fault.seen or not is_any_capture_under_way():
        fault.keep_if_faulted(*owners)
        while owners:
            owners.pop()
        waiting.pop(id(owners), None)
    else:
        waiting[id(owners)] = owners
        reclaim.start()
        reclaim.free_when_quiet(device, partial(dispose, device, owners))
