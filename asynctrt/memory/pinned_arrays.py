"""Pinned arrays, which a GPU reads in place. With no GPU they are ordinary arrays."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from types import TracebackType
from typing import Any, Generic, TypeVar

import anyio
import numpy as np
from numpy.typing import DTypeLike

from asynctrt.cuda.device import Device, any_device
from asynctrt.cuda.driver import api, call, check, release
from asynctrt.errors import AsyncTRTError, DeviceError, InputError
from asynctrt.memory import arena, pins, reclaim
from asynctrt.memory.blocks import PORTABLE, Block, warn_of_pageable_memory
from asynctrt.memory.dtypes import as_dtype
from asynctrt.memory.new_regions import ShapeLike, pinned_region
from asynctrt.runtime.threads import Threads
from asynctrt.spec import Array

A = TypeVar("A", bound=Array)

_PATIENCE_AT_EXIT = 1.0
_READ_ONLY = 8
_ALREADY_REGISTERED = 712
_registering = threading.Lock()


def pinned_empty(shape: ShapeLike, dtype: DTypeLike = np.float32) -> Array:
    """An uninitialised array in pinned memory, which is freed with its last view."""
    return pinned_region(_gpu_if_any(), shape, as_dtype(dtype)).array()


class pinned(Generic[A]):
    """`async with pinned(array):` pins a contiguous array where it lies.

    Leaving waits until the requests and copies that were given any part of it have read it.
    Plain `with` does the same, blocking.

    Only contiguous parts with the model's dtype are uploaded directly, and memory that another
    library has pinned is treated as ordinary. With no GPU, or if the system refuses to pin, the
    array stays ordinary.
    """

    def __init__(self, array: A) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise InputError(f"pinned() takes a numpy array of numbers, not {type(array).__name__}")
        if not (array.flags.c_contiguous or array.flags.f_contiguous):
            raise InputError("only a contiguous array can be pinned; pin the one that it views")
        self._array = array
        self._holds: list[_Hold] = []

    def __enter__(self) -> A:
        self._holds.append(_Hold(self._array))
        return self._array

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        hold = self._holds.pop()
        if not hold.waits_for_this_thread():
            return hold.release()
        _in_a_thread(hold.release)
        if error is None:
            raise AsyncTRTError(
                "requests are still reading this array, and waiting for them here would stop "
                "their event loop; use `async with asynctrt.pinned(array)`"
            )
        return None

    async def __aenter__(self) -> A:
        entering = _in_a_thread(lambda: _Hold(self._array))
        try:
            await _ended(entering)
        except BaseException:
            _in_a_thread(lambda: entering.result().release())
            raise
        self._holds.append(entering.result())
        return self._array

    async def __aexit__(self, *exc_info: object) -> None:
        leaving = _in_a_thread(self._holds.pop().release)
        with anyio.CancelScope(shield=True):
            await _ended(leaving)
        leaving.result()


class _Hold:
    """One entry into `pinned`. Entries share a range, and the last to leave unpins it."""

    def __init__(self, array: Array) -> None:
        self._pin: pins.Pin | None = None
        if not array.size:
            return
        start, end = array.ctypes.data, array.ctypes.data + array.nbytes
        with _registering:
            pin = pins.touching(start, end)
            block = pin.block() if pin else None
            if pin is None or block is None:
                block = Block(start, array.nbytes, array, None, pinned=_register(array))
                pin = pins.add(block)
            elif pin.start <= start and end <= pin.end:
                pin.holders += 1
            else:
                raise InputError("a part of this array is pinned already; pin the whole of it once")
        self._pin, self._block = pin, block

    def waits_for_this_thread(self) -> bool:
        leases = list(self._pin.leases) if self._pin else []
        return any(lease.thread == threading.get_ident() for lease in leases)

    def release(self) -> None:
        pin = self._pin
        if pin is None:
            return
        with _registering:
            pin.holders -= 1
        self._wait_for_readers(pin)
        with _registering:
            # Others may have come and gone meanwhile, and then the last of them unpins.
            if not pin.holders and not pin.leases and pin in pins.pins:
                pins.remove(pin)
                if self._block.pinned:
                    self._block.pinned = False
                    with reclaim.stalling(), any_device():
                        release("cuMemHostUnregister", pin.start)
        del self._block

    def _wait_for_readers(self, pin: pins.Pin) -> None:
        for lease in list(pin.leases):
            lease.wait()
        with suppress(DeviceError):  # A dead stream reads nothing.
            self._block.settle()


def _register(array: Array) -> bool:
    device = _gpu_if_any()
    if device is None or arena.holds(array.ctypes.data):  # A result, which is pinned for now.
        return False
    flags = PORTABLE if array.flags.writeable else PORTABLE | _READ_ONLY
    address = array.ctypes.data
    with device:
        (status,) = api().cuMemHostRegister(address, array.nbytes, flags)
        try:
            check("cuMemHostRegister", status)
        except DeviceError as error:
            if status == _ALREADY_REGISTERED or _is_known_to_cuda(address):
                raise InputError("another library has pinned this array already") from None
            warn_of_pageable_memory(error)
            return False
    return True


def _is_known_to_cuda(address: int) -> bool:
    try:
        call("cuMemHostGetFlags", address)
    except DeviceError:
        return False
    return True


def _gpu_if_any() -> Device | None:
    try:
        return any_device()
    except DeviceError:
        return None


def _in_a_thread(work: Callable[[], Any]) -> Future[Any]:
    """It runs to its end, whatever becomes of the task that waits."""
    thread = Threads(1, "asynctrt-pin", _PATIENCE_AT_EXIT)
    future = thread.submit(work)
    thread.close()
    return future


async def _ended(future: Future[Any]) -> None:
    # A separate limiter, as the shared threads may all be waiting for what this unblocks.
    limiter = anyio.CapacityLimiter(1)
    await anyio.to_thread.run_sync(wait, [future], abandon_on_cancel=True, limiter=limiter)
