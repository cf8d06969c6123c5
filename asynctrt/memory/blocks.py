"""Blocks of memory. Python counts a block's owners, and the last to let go frees it."""

import functools
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.cuda.driver import call
from asynctrt.cuda.heap import Heap
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError
from asynctrt.memory import reclaim
from asynctrt.memory.fence import Fence, fence_if_busy
from asynctrt.spec import Array

logger = logging.getLogger(__name__)

DEBUG_VARIABLE = "ASYNCTRT_DEBUG_FILL"
DEBUG_BYTE = 0xCC
PORTABLE = 1  # Pinned for every GPU, and not only for the current one.

# TensorRT refuses a null address even for an empty tensor, and JAX a misaligned one.
_ALIGNMENT = 256
_IDLE_HEAP = 64 << 20
_MOST_SPARE_PINNED = 256 << 20

heaps: dict[Device, Heap] = {}
# Pinning is slow and unpinning stalls the GPU, so freed blocks wait here for another use.
_spare_pinned: list[tuple[int, int, Device]] = []


ForeignStream: TypeAlias = tuple[int, object]
"""The handle of another library's stream, and whatever keeps it valid."""


class Block:
    """Memory that is valid as long as `owner` lives, and the work that later work must follow."""

    __slots__ = ("__weakref__", "address", "device", "fences", "owner", "pinned", "size", "users")

    def __init__(
        self, address: int, size: int, owner: object, device: Device | None, pinned: bool = False
    ) -> None:
        self.address = address
        self.size = size
        self.owner = owner
        self.device = device
        self.pinned = pinned
        self.fences: set[Fence] = set()
        self.users: list[ForeignStream] = []  # Streams that may be given work on it at any time.

    def pending(self) -> list[Fence]:
        """Fences after all known work on the block. Its device must be current."""
        fences = list(self.fences)
        if self.users and self.device:
            users = list(self.users)  # This keeps their handles valid meanwhile.
            for handle in {handle for handle, _ in users}:
                if fence := fence_if_busy(self.device, handle):
                    fences.append(fence)
        return fences

    def settle(self) -> None:
        """Block until our own streams' work on the block has ended."""
        for fence in list(self.fences):
            fence.wait()
            self.fences.discard(fence)

    def bytes(self) -> Array:
        """A host block as an array, which is one of its owners."""
        return np.asarray(_Exposed(self))


class _Exposed:
    def __init__(self, block: Block) -> None:
        self.block = block
        data = (block.address, False)
        self.__array_interface__ = {"shape": (block.size,), "typestr": "|u1", "data": data}


class OnRelease:
    """An owner, which makes a call when the block has gone."""

    __slots__ = ("_arguments", "_give_back")

    def __init__(self, give_back: Callable[..., None], *arguments: Any) -> None:
        self._give_back, self._arguments = give_back, arguments

    def __del__(self) -> None:
        try:  # noqa: SIM105 - At exit, the module's names may be gone.
            self._give_back(*self._arguments)
        except Exception:
            pass


def debug_fill() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "0") not in ("", "0")


def pageable_block(size: int) -> Block:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    address = memory.ctypes.data
    return _fresh(Block(address + -address % _ALIGNMENT, size, memory, None))


def pinned_block(device: Device, size: int) -> Block:
    """Pinned memory, or pageable memory where pinning fails."""
    size = max(size, _ALIGNMENT)
    if block := spare_pinned_block(size):
        return block
    try:
        with device:
            return _pinned((size, int(call("cuMemHostAlloc", size, PORTABLE)), device))
    except DeviceError as error:
        warn_of_pageable_memory(error)
        return pageable_block(size)


def spare_pinned_block(size: int) -> Block | None:
    """One that is pinned already. This never blocks."""
    for spare in sorted(_spare_pinned, key=lambda spare: spare[0]):
        if size <= spare[0] <= 2 * size:
            with suppress(ValueError):  # Another thread was first.
                _spare_pinned.remove(spare)
                return _pinned(spare)
    return None


def device_block(device: Device, size: int) -> Block:
    size = max(size, _ALIGNMENT)
    with device:
        address = int(call("cuMemAlloc", size))
    free = partial(call, "cuMemFree", address)
    return Block(address, size, OnRelease(reclaim.free_when_quiet, device, free), device)


def stream_ordered_block(device: Device, size: int, stream: Stream) -> Block:
    """Memory for the work that follows on `stream`. The device must be current."""
    reclaim.start()
    if not device.has_memory_pools:
        return device_block(device, size)
    heap = heaps.get(device) or _make_heap(device)
    size = max(size, _ALIGNMENT)
    try:
        address = heap.allocate(size, stream)
    except DeviceError:
        reclaim.catch_up(sys.maxsize)
        address = heap.allocate(size, stream)
    free = partial(heap.free, address)
    return Block(address, size, OnRelease(reclaim.free_soon, device, free), device)


def warn_of_pageable_memory(error: DeviceError) -> None:
    logger.info("%s", str(error))
    _warn_once()


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "CUDA could not pin host memory, so copies go through pageable memory and are slower; "
        "free some RAM, or lower streams=, max_batch= or shapes="
    )


def _fresh(block: Block) -> Block:
    if debug_fill():
        block.bytes()[:] = DEBUG_BYTE
    return block


def _make_heap(device: Device) -> Heap:
    made = Heap(device)
    heap = heaps.setdefault(device, made)
    if heap is not made:  # Another thread was first.
        made.close()
    return heap


def _pinned(spare: tuple[int, int, Device]) -> Block:
    size, address, _ = spare
    return _fresh(Block(address, size, OnRelease(_give_back_pinned, spare), None, pinned=True))


def _give_back_pinned(spare: tuple[int, int, Device]) -> None:
    _spare_pinned.append(spare)
    _shrink_spare_pinned(_MOST_SPARE_PINNED)


def _shrink_spare_pinned(keep: int) -> None:
    with suppress(IndexError):
        while sum(size for size, _, _ in tuple(_spare_pinned)) > keep:
            _, address, device = _spare_pinned.pop(0)
            reclaim.free_when_quiet(device, partial(call, "cuMemFreeHost", address))


def _trim(completely: bool) -> None:
    if completely:
        _shrink_spare_pinned(0)
    for device, heap in list(heaps.items()):
        with reclaim.stalling(), device:
            heap.trim(0 if completely else _IDLE_HEAP)


reclaim.trimmers.append(_trim)
