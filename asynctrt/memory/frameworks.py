"""What we know of torch and CuPy. Neither is ever imported from here.

Their arrays are read by their attributes, which costs a tenth of torch's `__dlpack__` and tells
us the producer's stream.
"""

import sys
from typing import Any, NamedTuple

from asynctrt.cuda.stream import LEGACY_STREAM
from asynctrt.memory.blocks import ForeignStream
from asynctrt.memory.dlpack import Description
from asynctrt.memory.dtypes import BY_NAME, DType, as_dtype, unsupported

_torch_dtypes: dict[object, DType] = {}


class KnownArray(NamedTuple):
    ordinal: int
    description: Description
    owner: object
    stream: ForeignStream


def recognise(value: Any) -> KnownArray | None:
    """Describe a GPU array of torch's or CuPy's. Subclasses may mean anything, and are left."""
    kind = type(value)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and (kind is torch.Tensor or kind is torch.nn.Parameter):
        is_plain = value.is_cuda and value.layout is torch.strided and not value.is_nested
        return _from_torch(torch, value) if is_plain else None
    if cupy is not None and kind is cupy.ndarray:
        dtype, ordinal = as_dtype(value.dtype), value.device.id
        description = Description(value.data.ptr, value.shape, dtype, value.strides, False)
        return KnownArray(ordinal, description, value, _cupy_stream(cupy, ordinal))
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


def _from_torch(torch: Any, tensor: Any) -> KnownArray:
    dtype = _torch_dtypes.get(tensor.dtype)
    if dtype is None:
        name = str(tensor.dtype).removeprefix("torch.")
        if name not in BY_NAME:
            raise unsupported(tensor.dtype)
        dtype = _torch_dtypes[tensor.dtype] = BY_NAME[name]
    if tensor.is_neg():  # Its memory holds the values with the other sign.
        tensor = tensor.resolve_neg()
    strides = None
    if not tensor.is_contiguous():
        strides = tuple([step * dtype.itemsize for step in tensor.stride()])
    description = Description(tensor.data_ptr(), tuple(tensor.shape), dtype, strides, False)
    ordinal = tensor.get_device()
    return KnownArray(ordinal, description, tensor.untyped_storage(), _torch_stream(torch, ordinal))


def _torch_stream(torch: Any, ordinal: int) -> ForeignStream:
    """torch never destroys its streams. The public way to ask costs 4 us more."""
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    handle = raw(ordinal) if raw else torch.cuda.current_stream(ordinal).cuda_stream
    return ForeignStream(handle or LEGACY_STREAM)


def _cupy_stream(cupy: Any, ordinal: int) -> ForeignStream:
    stream = cupy.cuda.get_current_stream(ordinal)
    return ForeignStream(stream.ptr or LEGACY_STREAM, stream)
