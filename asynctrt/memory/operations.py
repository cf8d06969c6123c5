"""What a tensor's methods do, wherever its memory lies: blocking, or on a user's stream."""

import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory import pins, strided_copies
from asynctrt.memory.dtypes import DType
from asynctrt.memory.new_regions import device_region, pageable_region, pinned_region
from asynctrt.memory.region import Region
from asynctrt.memory.streams import Stream, bounce_buffer, check_stream, operation
from asynctrt.spec import Array, Shape


def allocate(shape: Shape, dtype: DType, device: Device | None, stream: Stream | None) -> Region:
    """On the host with a GPU's stream, the memory is pinned, so that the stream can use it."""
    check_stream(stream, device)
    if device is not None:
        with operation(device, stream) as work:
            return device_region(work, shape, dtype)
    if stream is not None and stream._device is not None:
        return pinned_region(stream._device, shape, dtype)
    return pageable_region(shape, dtype)


def host_array(region: Region) -> Array:
    """A host region's own memory, once no stream has work on it."""
    region = pins.resolve(region)
    region.buffer.block.settle()
    return region.array()


def fill(target: Region, element: Array, stream: Stream | None) -> None:
    _check_writable(target)
    check_stream(stream, target.device)
    if target.device is None:
        host_array(target)[...] = element
    elif target.nbytes:
        with operation(target.device, stream) as work:
            strided_copies.fill(work, target, element)


def copy(target: Region, source: Region, stream: Stream | None) -> None:
    _check_writable(target)
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        raise InputError(
            f"cannot copy {source.dtype} of shape {source.shape} into {target.dtype} of shape "
            f"{target.shape}; both must be equal"
        )
    device = target.device or source.device
    check_stream(stream, device)
    if device is None:
        np.copyto(host_array(target), host_array(source))
        return
    if not target.nbytes:
        return
    if source.device not in (None, device):  # Not every pair of GPUs can reach each other.
        on_host = pageable_region(source.shape, source.dtype)
        copy(on_host, source, None)
        source = on_host
    target, source = pins.resolve(target), pins.resolve(source)
    with operation(device, stream) as work:
        if not strided_copies.is_direct(source):
            strided_copies.upload(
                work, target, source, bounce_buffer(stream, device, source.nbytes)
            )
        elif not strided_copies.is_direct(target):
            strided_copies.download(work, target, source)
        else:
            strided_copies.copy_direct(work, target, source)


def clone(source: Region, device: Device | None, stream: Stream | None) -> Region:
    check_stream(stream, device or source.device)
    target = allocate(source.shape, source.dtype, device, stream)
    copy(target, source, stream)
    return target


def _check_writable(target: Region) -> None:
    if target.read_only:
        raise InputError("this tensor views read-only memory; write to tensor.copy() instead")
