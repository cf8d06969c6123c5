"""Borrowing other libraries' arrays, ordered after the streams that produce them."""

from contextlib import closing
from typing import Any

from asynctrt.cuda.device import Device, any_device, get_device
from asynctrt.cuda.driver import api, call
from asynctrt.cuda.stream import LEGACY_STREAM, Stream
from asynctrt.errors import AsyncTRTError, DeviceError, InputError
from asynctrt.memory import dlpack, reclaim
from asynctrt.memory.blocks import ForeignStream
from asynctrt.memory.dtypes import as_dtype
from asynctrt.memory.fence import fence_if_busy
from asynctrt.memory.frameworks import Admit, recognise
from asynctrt.memory.geometry import as_integers
from asynctrt.memory.region import Region


def borrow_from_gpu(
    value: Any, admit: Admit = get_device, *, lasting: bool = False
) -> Region | None:
    """The array's memory, or None if it is not on a GPU.

    With `lasting`, later work on the producer's stream is followed too, where that is known.
    """
    try:
        if known := recognise(value, admit):
            region, device, stream = known
            if lasting:
                region.buffer.block.users.append(stream)
            else:
                _order_after(region, device, stream)
            return region
        if hasattr(value, "__dlpack_device__"):
            return _by_dlpack(value, admit)
        interface = getattr(value, "__cuda_array_interface__", None)
        return None if interface is None else _by_interface(value, interface, admit)
    except AsyncTRTError:
        raise
    except Exception as error:  # Producers refuse with errors of every kind.
        raise _unreadable(value, error) from error


def borrow_from_host(value: Any) -> Region:
    """The memory of a host array that speaks DLPack."""
    try:
        if hasattr(value, "resolve_neg"):  # torch exports neither a gradient nor a pending sign.
            value = value.detach().resolve_neg()
        if value.__dlpack_device__()[0] not in (dlpack.CPU, dlpack.CUDA_HOST):
            raise BufferError("it is neither in host memory nor on an NVIDIA GPU")
        capsule = _capsule(value, None)
    except Exception as error:
        raise _unreadable(value, error) from error
    return _region(dlpack.read(capsule), capsule, None)


def _by_dlpack(value: Any, admit: Admit) -> Region | None:
    kind, ordinal = value.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return None
    device = admit(ordinal)
    if reclaim.stalls:  # Making a stream would wait for the stall.
        with device:
            capsule = _capsule(value, LEGACY_STREAM)
        region = _region(dlpack.read(capsule), capsule, device)
        region.buffer.block.users.append((LEGACY_STREAM, None))
        return region
    # The producer makes this stream wait. A shared one would make each array wait for all before.
    with device, closing(Stream()) as gate:
        capsule = _capsule(value, int(gate))
        region = _region(dlpack.read(capsule), capsule, device)
        _order_after(region, device, (int(gate), None), now=True)
    return region


def _capsule(value: Any, stream: int | None) -> object:
    try:
        return value.__dlpack__(stream=stream, max_version=dlpack.VERSION)
    except TypeError:  # The library predates DLPack 1.0.
        return value.__dlpack__(stream=stream)


def _by_interface(value: object, interface: dict[str, Any], admit: Admit) -> Region:
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    address, read_only = interface["data"]
    shape = as_integers("its shape", interface["shape"])
    strides = interface.get("strides")
    strides = None if strides is None else as_integers("its strides", strides)
    if min(shape, default=0) < 0 or (strides is not None and len(strides) != len(shape)):
        raise BufferError(f"the shape {shape} and strides {strides} describe no array")
    dtype = as_dtype(interface["typestr"])
    device = admit(any_device().ordinal if 0 in shape else _ordinal_of(address))
    region = _region(dlpack.Description(address, shape, dtype, strides, read_only), value, device)
    # Before version 3 there is no stream to name, and None means that the data is ready.
    stream = interface.get("stream", LEGACY_STREAM)
    if stream is not None:
        _order_after(region, device, (stream or LEGACY_STREAM, value))
    return region


def _ordinal_of(address: int) -> int:
    with any_device():
        attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            return int(call("cuPointerGetAttribute", attribute, address))
        except DeviceError:
            raise BufferError(f"CUDA does not know its address, {address:#x}") from None


def _region(found: dlpack.Description, owner: object, device: Device | None) -> Region:
    address, shape, dtype, strides, read_only = found
    return Region.borrowed(address, shape, dtype, strides, owner, device, read_only)


def _order_after(
    region: Region, device: Device, stream: ForeignStream, *, now: bool = False
) -> None:
    block = region.buffer.block
    if reclaim.stalls and not now:  # A fence would wait for the stall, so the reader makes it.
        block.users.append(stream)
        return
    with device:
        if fence := fence_if_busy(device, stream[0]):
            block.fences.add(fence)


def _unreadable(value: object, error: Exception) -> InputError:
    return InputError(f"cannot read this {type(value).__name__} in place: {error}")
