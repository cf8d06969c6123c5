"""Copies and fills of regions, at any strides, on a stream whose device is current."""

import numpy as np

from asynctrt.memory import kernels, pins
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.new_regions import device_region
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Array


def is_direct(region: Region) -> bool:
    """Whether a stream can read or write the region at any later time."""
    block = region.buffer.block
    return block.device is not None or (block.pinned and region.contiguous)


def copy_direct(work: LockingStream, target: Region, source: Region) -> None:
    """Both must be direct, and of one shape and dtype, and at least one on the device."""
    work.use(source.buffer)
    work.use(target.buffer)
    if source.device is target.device and target.overlaps(source):
        source = _packed(work, source)
    if target.contiguous and source.contiguous:
        work.copy(target.buffer, source.buffer)
    elif target.device is None:
        work.copy(target.buffer, _packed(work, source).buffer)
    else:
        kernels.copy_strided(work, target, source if source.device else _packed(work, source))


def upload(work: LockingStream, target: Region, source: Region, bounce: Buffer | None) -> None:
    """Copy from host memory that is not direct. It has been read when this returns.

    With a pinned `bounce` buffer to hold the values meanwhile, the stream is not waited for.
    """
    source.buffer.block.settle()
    if bounce is not None:
        bounce.resize(source.nbytes)
        held = Region(bounce, source.shape, source.dtype)
        np.copyto(held.array(), source.array())
    else:
        held = source if _is_plain(source) else Region.of_array(source.array().copy())
    copy_direct(work, target, held)


def download(work: LockingStream, target: Region, source: Region) -> None:
    """Copy to host memory that is not direct. Blocks until the copy has ended."""
    target.buffer.block.settle()
    held = target if _is_plain(target) else Region.of_array(np.empty(target.shape, target.dtype))
    copy_direct(work, held, source)
    if held is not target:
        np.copyto(target.array(), held.array())


def fill(work: LockingStream, target: Region, element: Array) -> None:
    work.use(target.buffer)
    pattern = element.tobytes()
    if target.contiguous and len(set(pattern)) == 1:
        work.fill(target.buffer, pattern[0])
    else:
        kernels.fill_strided(work, target, pattern)


def _packed(work: LockingStream, source: Region) -> Region:
    packed = device_region(work, source.shape, source.dtype)
    if source.contiguous:
        work.copy(packed.buffer, source.buffer)
    else:
        kernels.copy_strided(work, packed, source)
    return packed


def _is_plain(region: Region) -> bool:
    """The driver refuses a copy that starts in a pinned range and runs past its end."""
    buffer = region.buffer
    return region.contiguous and not pins.touching(buffer.address, buffer.address + buffer.size)
