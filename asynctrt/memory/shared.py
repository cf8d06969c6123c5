"""GPU memory that another process has shared by CUDA's IPC."""

import ctypes
from functools import partial
from typing import Any

import numpy as np

from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import api, call, check
from asynctrt.errors import InputError
from asynctrt.memory import reclaim
from asynctrt.memory.blocks import Block, OnRelease
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.spec import Shape

_HANDLE_SIZE, _LAZY_PEER_ACCESS = 64, 1


class SharedMemory:
    """Opening blocks. It stays open while this or any of its tensors lives."""

    def __init__(self, handle: bytes, ordinal: int, size: int) -> None:
        if len(handle) != _HANDLE_SIZE:
            raise InputError(f"a CUDA handle has {_HANDLE_SIZE} bytes, not {len(handle)}")
        device, own = get_device(ordinal), api().CUipcMemHandle()
        ctypes.memmove(own.getPtr(), handle, _HANDLE_SIZE)
        reclaim.start()
        with device:
            address = int(call("cuIpcOpenMemHandle", own, _LAZY_PEER_ACCESS))
            close = partial(call, "cuIpcCloseMemHandle", address)
            owner = OnRelease(reclaim.free_when_quiet, device, close)
            status, base, length = api().cuMemGetAddressRange(address)
            check("cuMemGetAddressRange", status)
        if size > (room := int(base) + length - address):
            raise InputError(f"the handle's memory has {room} bytes, not {size}")
        self._block = Block(address, size, owner, device)

    def tensor(self, offset: int, size: int, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        block = self._block
        return wrap(Region(Buffer(block, block.address + offset, size), shape, dtype))
