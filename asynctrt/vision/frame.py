"""`Frame`: where a picture's bytes lie, checked once so that no warp can read outside them."""

import mmap
from typing import Any, NamedTuple

import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import Tensor
from asynctrt.vision.arguments import Size, as_size, one_of, whole

# Red's and blue's shares of luma.
_STANDARDS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
_BYTES = (bytes, bytearray, memoryview, mmap.mmap)

PACKED, NV12_LIMITED, NV12_FULL = range(3)


class Geometry(NamedTuple):
    """The middle of `Source` in warp.cu. Distances are in bytes, and may be negative."""

    row_stride: int
    second_stride: int
    """From pixel to pixel if packed, and from one chroma row to the next in NV12."""
    second_offset: int
    """From red to green to blue if packed, and from luma to chroma in NV12."""
    width: int
    height: int
    kind: int
    red_share: float = 0
    blue_share: float = 0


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
        region = _as_region(data)
        shares = _STANDARDS[one_of("standard", standard, _STANDARDS)]
        if width is None and height is None and len(region.shape) == 2:
            rows, width = region.shape
            height = rows * 2 // 3
            if height + (height + 1) // 2 != rows:
                raise InputError(f"{rows} rows are no NV12 frame's; pass width= and height=")
        width, height = _given_size(region, width, height)
        uv_width, uv_height = width + width % 2, (height + 1) // 2
        stride = _stride(region, stride, width)
        if uv_stride is None:
            uv_stride = uv_width if stride is None else stride
        stride = width if stride is None else stride
        uv_stride = whole("uv_stride", uv_stride, uv_width)
        if uv_offset is None:
            uv_offset = stride * height
        uv_offset = whole("uv_offset", uv_offset, stride * (height - 1) + width)
        kind = NV12_FULL if full_range else NV12_LIMITED
        geometry = Geometry(stride, uv_stride, uv_offset, width, height, kind, *shares)
        size = uv_offset + uv_stride * (uv_height - 1) + uv_width
        return _make("nv12", _first_bytes(region, size, geometry), 0, geometry)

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
        return _packed("rgb", _as_region(data), width, height, stride)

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
        return _packed("bgr", _as_region(data), width, height, stride)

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
        return _packed("gray", _as_region(data), width, height, stride)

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


def _make(format: str, buffer: Buffer, first: int, geometry: Geometry) -> Frame:
    frame = object.__new__(Frame)
    frame._format, frame._buffer, frame._first, frame._geometry = format, buffer, first, geometry
    return frame


def _packed(
    format: str, region: Region, width: int | None, height: int | None, stride: int | None
) -> Frame:
    depth, shape = 1 if format == "gray" else 3, region.shape
    is_picture = shape[2:] == (depth,) or (len(shape) == 2 and depth == 1)
    if is_picture and stride is None and width in (None, shape[1]) and height in (None, shape[0]):
        width, height = as_size("the frame's size", (shape[1], shape[0]))
        buffer, first = region.buffer, region.address - region.buffer.address
        stride, step, channel = (*region.strides, 0)[:3]
    else:
        if len(shape) > 2 and not is_picture:
            raise InputError(
                f"a {format} frame has shape (height, width, {depth}), not {shape}; "
                "a view will do, such as array[..., :3] or a transpose"
            )
        width, height = _given_size(region, width, height)
        stride = _stride(region, stride, width * depth) or width * depth
        first, step, channel = 0, depth, 1
        size = stride * (height - 1) + width * depth
        buffer = _first_bytes(region, size, Geometry(stride, 0, 0, width, height, PACKED))
    if format == "gray":
        channel = 0
    elif format == "bgr":
        first, channel = first + 2 * channel, -channel
    return _make(format, buffer, first, Geometry(stride, step, channel, width, height, PACKED))


def _as_region(data: Any) -> Region:
    if type(data) is np.ndarray and data.dtype == np.uint8:
        return Region.of_array(data)
    if isinstance(data, _BYTES):
        data = np.asarray(memoryview(data))
    region = Tensor.from_dlpack(data)._region
    if region.dtype != np.uint8:
        raise InputError(f"a frame's data must be uint8, not {region.dtype}")
    return region


def _given_size(region: Region, width: int | None, height: int | None) -> Size:
    if width is None or height is None:
        raise InputError(f"data of shape {region.shape} needs both width= and height=")
    return as_size("the frame's size", (width, height))


def _stride(region: Region, given: int | None, least: int) -> int | None:
    """The stride that is given, or else that of the array's rows, if they could be the frame's."""
    shape, strides = region.shape, region.strides
    if not region.contiguous:
        if len(shape) != 2 or strides[1] != 1 or strides[0] < shape[1]:
            raise InputError(f"data with strides {strides} is not rows of bytes; make a copy")
        if given not in (None, strides[0]) or shape[1] < least:
            raise InputError(
                f"the data's rows have {shape[1]} bytes and a stride of {strides[0]}, "
                f"but the frame's need {least} and a stride of {given or strides[0]}"
            )
    if given is not None:
        return whole("stride", given, least)
    return strides[0] if len(shape) > 1 and shape[0] > 1 and strides[0] >= least else None


def _first_bytes(region: Region, size: int, geometry: Geometry) -> Buffer:
    if size > region.buffer.size:
        raise InputError(
            f"a {geometry.width}x{geometry.height} frame with stride {geometry.row_stride} "
            f"reaches byte {size}, but its data has {region.buffer.size}; check its geometry"
        )
    return region.buffer.view(0, size)
