"""The kernel that copies and fills strided device memory.

It is written in PTX, which the driver compiles, so that tensors need no CUDA toolkit or NVRTC.
"""

import itertools
import math
import sys
import threading
from importlib.resources import files

import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.cuda.kernel import THREADS, Kernel
from asynctrt.errors import InputError
from asynctrt.memory import reclaim
from asynctrt.memory.geometry import merge_axes
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream

_MOST_AXES = 32
_WORDS = 6 + 3 * _MOST_AXES
_MOST_BLOCKS = 1 << 14

kernels: dict[Device, Kernel] = {}
_loading = threading.Lock()


def load(device: Device) -> Kernel:
    """Slow the first time. The device must be current."""
    if device not in kernels:
        with _loading, reclaim.stalling():
            if device not in kernels:
                text = (files("asynctrt.memory") / "strided.ptx").read_bytes()
                kernels[device] = Kernel(text, "strided_copy")
    return kernels[device]


def copy(work: LockingStream, target: Region, source: Region) -> None:
    axes = merge_axes(target.shape, target.strides, source.strides)
    work.lock(source.buffer)
    _launch(work, target, source.address, 0, axes)


def fill(work: LockingStream, target: Region, element: bytes) -> None:
    axes = merge_axes(target.shape, target.strides, (0,) * len(target.shape))
    _launch(work, target, 0, int.from_bytes(element, sys.byteorder, signed=True), axes)


def _launch(
    work: LockingStream, target: Region, source: int, value: int, axes: list[tuple[int, ...]]
) -> None:
    if len(axes) > _MOST_AXES:
        raise InputError(f"cannot copy a tensor with more than {_MOST_AXES} strided axes")
    count = math.prod(target.shape)
    words = [target.address, source, value, target.dtype.itemsize, count, len(axes)]
    words += itertools.chain.from_iterable(axes)
    job = np.zeros(_WORDS, np.int64)
    job[: len(words)] = words
    work.lock(target.buffer)
    load(work.device).launch(work.stream, min(math.ceil(count / THREADS), _MOST_BLOCKS), job)
