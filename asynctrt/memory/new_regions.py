"""New, contiguous regions."""

import math
from collections.abc import Sequence
from typing import SupportsIndex, TypeAlias

from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory import pins, reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.dtypes import DType
from asynctrt.memory.geometry import as_integers
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Shape

ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def as_shape(given: ShapeLike) -> Shape:
    shape = as_integers("a shape", given)
    if min(shape, default=0) < 0:
        raise InputError(f"a shape cannot have a negative length: {shape}")
    return shape


def pageable_region(shape: Shape, dtype: DType) -> Region:
    return Region(Buffer.pageable(math.prod(shape) * dtype.itemsize), shape, dtype)


def pinned_region(device: Device | None, given: ShapeLike, dtype: DType) -> Region:
    """Arrays of it are known to be pinned wherever they turn up. With no device, it is pageable."""
    shape = as_shape(given)
    if device is None:
        return pageable_region(shape, dtype)
    reclaim.start()
    buffer = Buffer.pinned(device, math.prod(shape) * dtype.itemsize)
    if buffer.block.pinned:
        pins.add(buffer.block)
    return Region(buffer, shape, dtype)


def device_region(work: LockingStream, shape: Shape, dtype: DType) -> Region:
    return Region(work.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)
