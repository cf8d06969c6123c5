"""`Frame`: a picture's bytes, where they lie."""

import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory.blocks import Block
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import Tensor
from asynctrt.vision.arguments import Size
from asynctrt.vision.geometry import Described, Geometry, describe_nv12, describe_packed

Describe: TypeAlias = Callable[..., Described]

_BYTE = np.dtype(np.uint8)
_RAW = (bytes, bytearray, memoryview, mmap.mmap)


class Frame:
    """8-bit pixels in host or GPU memory. Making a frame copies nothing."""

    __slots__ = ("_buffer", "_first", "_format", "_geometry")
    _buffer: Buffer  # From the lowest byte of any pixel to the highest.
    _first: int  # Where in it the top left pixel's luma or red lies.
    _format: str
    _geometry: Geometry

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError("make a Frame with Frame.nv12, Frame.rgb, Frame.bgr or Frame.gray")

    @classmethod
    def nv12(
        cls,
        data: Any,
        *,
        width: int | None = None,
        height: int | None = None,
        stride: int | None = None,
        uv_offset: int | None = None,
        uv_stride: int | None = None,
        standard: str = "bt601",
        full_range: bool = False,
    ) -> "Frame":
        """A luma plane, and `uv_offset` bytes after its start, U and V interleaved at half size.

        An array of shape (height * 3 / 2, width) needs no other argument.
        """
        return _make(
            "nv12",
            data,
            describe_nv12,
            width,
            height,
            stride,
            uv_offset,
            uv_stride,
            standard,
            full_range,
        )

    @classmethod
    def rgb(
        cls,
        data: Any,
        *,
        width: int | None = None,
        height: int | None = None,
        stride: int | None = None,
    ) -> "Frame":
        """An array of shape (height, width, 3) at any strides, or bytes with their geometry."""
        return _make("rgb", data, describe_packed, "rgb", width, height, stride)

    @classmethod
    def bgr(
        cls,
        data: Any,
        *,
        width: int | None = None,
        height: int | None = None,
        stride: int | None = None,
    ) -> "Frame":
        """Like `rgb`, in OpenCV's order."""
        return _make("bgr", data, describe_packed, "bgr", width, height, stride)

    @classmethod
    def gray(
        cls,
        data: Any,
        *,
        width: int | None = None,
        height: int | None = None,
        stride: int | None = None,
    ) -> "Frame":
        """An array of shape (height, width) at any strides, or bytes with their geometry."""
        return _make("gray", data, describe_packed, "gray", width, height, stride)

    @property
    def size(self) -> Size:
        """(width, height)."""
        return self._geometry.width, self._geometry.height

    @property
    def format(self) -> str:
        return self._format

    @property
    def device(self) -> str:
        return str(self._buffer.block.device or "cpu")

    def __repr__(self) -> str:
        width, height = self.size
        return f"<Frame {self._format} {width}x{height} on {self.device}>"


def _make(format: str, data: Any, describe: Describe, *arguments: object) -> Frame:
    """A camera's frames are all alike, so their geometry is checked once and remembered."""
    is_array = type(data) is np.ndarray
    if is_array and data.dtype is _BYTE and data.flags.carray and data.size:
        # This takes a third of the time of `data.ctypes.data`, but needs a writable array.
        address, size = ctypes.addressof(ctypes.c_char.from_buffer(data)), data.size
        buffer = Buffer(Block(address, size, data, None), address, size)
    else:
        data = data._region if type(data) is Tensor else _as_region(data)
        if data.dtype != _BYTE:
            raise InputError(f"a frame's data must be uint8, not {data.dtype}")
        buffer = data.buffer
    try:
        geometry, first, size = _remembered(describe, data.shape, data.strides, *arguments)
    except TypeError:  # An argument cannot be hashed.
        geometry, first, size = describe(data.shape, data.strides, *arguments)
    if size > buffer.size:
        raise InputError(
            f"a {geometry.width}x{geometry.height} frame with stride {geometry.row_stride} "
            f"reaches byte {size}, but its data has {buffer.size}; check its geometry"
        )
    frame = object.__new__(Frame)
    frame._format, frame._first, frame._geometry = format, first, geometry
    frame._buffer = buffer if size == buffer.size else buffer.view(0, size)
    return frame


@functools.lru_cache(256, typed=True)
def _remembered(describe: Describe, *arguments: object) -> Described:
    return describe(*arguments)


def _as_region(data: Any) -> Region:
    return Tensor.from_dlpack(
        np.asarray(memoryview(data)) if isinstance(data, _RAW) else data
    )._region
