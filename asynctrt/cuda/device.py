"""A GPU and its primary context."""

import threading
from typing import Any

from asynctrt.cuda.driver import api, call, check, initialise
from asynctrt.cuda.inventory import describe
from asynctrt.errors import DeviceError

opened: dict[int, "Device"] = {}
_opening = threading.Lock()


class _Earlier(threading.local):
    def __init__(self) -> None:
        self.modes: list[Any] = []


_earlier = _Earlier()


class Device:
    """`with device:` makes it current in this thread, then restores what was current.

    By default an allocation, a free or a wait ends any graph capture that torch has under way in
    another thread. So the block also sets the capture mode that ignores other threads' captures.

    The calls in the rest of this package expect their device to be current.
    """

    def __init__(self, ordinal: int) -> None:
        initialise()
        count = call("cuDeviceGetCount")
        if ordinal >= count:
            raise DeviceError(
                f"there is no device 'cuda:{ordinal}': this process sees {count} GPU(s); "
                "check nvidia-smi and CUDA_VISIBLE_DEVICES"
            )
        self.ordinal = ordinal
        self.name, self.capability, self.has_memory_pools = describe(ordinal)
        self._context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))
        self._mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL

    def free_memory(self) -> int:
        """In bytes. The device must be current."""
        return int(call("cuMemGetInfo"))

    def __str__(self) -> str:
        return f"cuda:{self.ordinal}"

    def __enter__(self) -> None:
        # Not through `call`, because this is done for each GPU array that a pool is given.
        driver = api()
        if status := driver.cuCtxPushCurrent(self._context)[0]:
            check("cuCtxPushCurrent", status)
        status, mode = driver.cuThreadExchangeStreamCaptureMode(self._mode)
        _earlier.modes.append(None if status else mode)  # The exchange may fail after a fault.

    def __exit__(self, *exc_info: object) -> None:
        driver = api()
        if (mode := _earlier.modes.pop()) is not None:
            driver.cuThreadExchangeStreamCaptureMode(mode)
        if status := driver.cuCtxPopCurrent()[0]:
            check("cuCtxPopCurrent", status)


def get_device(ordinal: int) -> Device:
    """The device, for the life of the process.

    Its context is never released: TensorRT keeps process-wide state in it, which would
    dangle when the next pool opened.
    """
    if ordinal not in opened:
        with _opening:
            if ordinal not in opened:
                opened[ordinal] = Device(ordinal)
    return opened[ordinal]


def any_device() -> Device:
    """One that is in use already, if there is one, because a context costs much GPU memory."""
    return get_device(next(iter(opened), 0))
