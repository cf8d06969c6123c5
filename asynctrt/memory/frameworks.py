"""What we know of torch and CuPy. Neither is ever imported from here.

Their arrays are read by their attributes, which costs a tenth of torch's `__dlpack__` and tells
us the producer's stream.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from asynctrt.cuda.device import Device
from asynctrt.cuda.stream import LEGACY_STREAM
from asynctrt.memory.blocks import ForeignStream
from asynctrt.memory.dtypes import BY_NAME, DLPACK_CODES, DType, unsupported
from asynctrt.memory.region import Region

Admit: TypeAlias = Callable[[int], Device]
"""Turns a GPU's ordinal into the device, or raises if an array may not be there."""
Produced: TypeAlias = tuple[Region, Device, ForeignStream]

_torch_dtypes: dict[object, DType] = {}


def recognise(value: Any, admit: Admit) -> Produced | None:
    """Borrow a GPU array of torch's or CuPy's. A subclass may mean anything, and is left."""
    kind = type(value)
    torch = sys.modules.get("torch")
    if torch is not None and (kind is torch.Tensor or kind is torch.nn.Parameter):
        is_plain = value.is_cuda and value.layout is torch.strided and not value.is_nested
        return _from_torch(torch, value, admit) if is_plain else None
    cupy = sys.modules.get("cupy")
    if cupy is not None and kind is cupy.ndarray:
        return _from_cupy(cupy, value, admit)
    return None


def current_streams(ordinal: int) -> list[ForeignStream]:
    """The streams that torch and CuPy would use now, with handles that will stay valid."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    streams = []
    if torch is not None and torch.cuda.is_initialized():
        streams.append(_torch_stream(torch, ordinal))
    if cupy is not None:
        streams.append(_cupy_stream(cupy, ordinal))
    return streams


def _from_torch(torch: Any, tensor: Any, admit: Admit) -> Produced:
    device = admit(tensor.get_device())
    dtype = _torch_dtypes.get(tensor.dtype)
    if dtype is None:
        name = str(tensor.dtype).removeprefix("torch.")
        if name not in BY_NAME:
            raise unsupported(tensor.dtype)
        dtype = _torch_dtypes[tensor.dtype] = BY_NAME[name]
    if tensor.is_neg():  # The tensor's memory holds the values with the other sign.
        tensor = tensor.resolve_neg()
    strides = None
    if not tensor.is_contiguous():
        strides = tuple([step * dtype.itemsize for step in tensor.stride()])
    shape, storage = tuple(tensor.shape), tensor.untyped_storage()
    region = Region.borrowed(tensor.data_ptr(), shape, dtype, strides, storage, device)
    return region, device, _torch_stream(torch, device.ordinal)


def _from_cupy(cupy: Any, array: Any, admit: Admit) -> Produced:
    pointer, dtype = array.data, array.dtype
    device = admit(pointer.device_id)
    if dtype not in DLPACK_CODES:
        raise unsupported(dtype)
    strides = None if array.flags.c_contiguous else array.strides
    region = Region.borrowed(pointer.ptr, array.shape, dtype, strides, array, device)
    return region, device, _cupy_stream(cupy, device.ordinal)


def _torch_stream(torch: Any, ordinal: int) -> ForeignStream:
    """torch never destroys its streams. The public way to ask costs 4 us more."""
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    handle = raw(ordinal) if raw else torch.cuda.current_stream(ordinal).cuda_stream
    return handle or LEGACY_STREAM, None


def _cupy_stream(cupy: Any, ordinal: int) -> ForeignStream:
    stream = cupy.cuda.get_current_stream(ordinal)
    return stream.ptr or LEGACY_STREAM, stream
