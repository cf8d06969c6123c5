"""`Frame`: a picture's bytes, where they lie."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory.blocks import Block
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import Tensor
from asynctrt.spec import Array
from asynctrt.vision import pictures
from asynctrt.vision.arguments import Size
from asynctrt.vision.encoded import Encoded
from asynctrt.vision.geometry import (
    Described,
    Geometry,
    describe_i420,
    describe_nv12,
    describe_packed,
    describe_upright,
    stored_matrix,
)

Describe: TypeAlias = Callable[..., Described]

MAKERS = "Frame.nv12, .i420, .rgb, .bgr, .gray, .encoded or .image"

_NOTHING = Buffer(Block(0, 0, None, None), 0, 0)
_BYTE = np.dtype(np.uint8)
_RAW = (bytes, bytearray, memoryview, mmap.mmap)


class Frame:
    """8-bit pixels in host or GPU memory. Making one from pixels copies nothing.

    Strides and offsets are in bytes. A frame belongs to no pool, so its upload is outside any
    memory plan. Each GPU keeps up to 256 MiB for uploads. A running batch takes 32 MiB more, and up
    to 256 MiB for decoded files.
    """

    __slots__ = ("_buffer", "_encoded", "_first", "_format", "_geometry", "_is_ours")
    _buffer: Buffer  # From the lowest byte of any pixel to the highest.
    _encoded: Encoded | None  # Until this is decoded, the buffer is empty.
    _first: int  # Where in it the top left pixel's luma or red lies.
    _format: str
    _geometry: Geometry
    _is_ours: bool  # If so, nobody else has its pixels, and they never change.
    time: float | None = None
    """In seconds, for a video's frame."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError(f"make a Frame with {MAKERS}")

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

        `standard` is "bt601", "bt709" or "bt2020".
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
    def i420(
        cls,
        data: Any,
        *,
        width: int | None = None,
        height: int | None = None,
        stride: int | None = None,
        u_offset: int | None = None,
        v_offset: int | None = None,
        uv_stride: int | None = None,
        standard: str = "bt601",
        full_range: bool = False,
    ) -> "Frame":
        """A luma plane, then U, then V, both at half size: what PyAV and OpenCV call yuv420p.

        An array of shape (height * 3 / 2, width) needs no other argument.
        """
        layout = (width, height, stride, u_offset, v_offset, uv_stride)
        return _make("i420", data, describe_i420, *layout, standard, full_range)

    @classmethod
    def encoded(cls, source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> "Frame":
        """A JPEG, a PNG or the like, as a path or as its bytes. It is turned as its EXIF says.

        This reads the file and its header. The pixels are decoded when a request needs them.

        Values of more than 8 bits are scaled by the first of these rules that fits. NaN is black.

        - Grey floats that are all from 0 to 1, or integers from 0 to 255, span those bounds.
        - Unsigned integers of up to 16 bits span all that their depth allows.
        - Values from 0 to 255 or to 65,535 span that range, if they reach over a sixteenth of it.
        - Any others span the picture's least and greatest.

        A JPEG is refused if its data is cut short, lost, repeated or zeroed, or its restart markers
        are out of order. It gives the same picture as a clean file if it has only a few spare bytes
        before a marker, padding before its end, data after its end, no end marker, or stray bytes
        in its header. Pillow's `MAX_IMAGE_PIXELS` neither applies nor changes.

        Above 2^25 pixels, each row gets only the part that its matrix reads. That part is shrunk by
        averaging, as far as leaves three pixels a side for each of the input's, so a small crop
        keeps its full detail. `size` and the matrices still refer to the whole picture. Such a JPEG
        is decoded at down to an eighth of each side, and other formats are decoded whole. Large
        decodes take turns across the process, and the latest pictures are kept, in up to 1 GiB, for
        further crops of the same frame.
        """
        return of_file(Encoded(source))

    @classmethod
    def image(cls, image: Any) -> "Frame":
        """A copy of one of Pillow's images, in any mode. It is turned as its EXIF says."""
        try:
            return upright(*pictures.from_image(image))
        except InputError as error:
            name = getattr(image, "filename", "")
            raise InputError(f"cannot use {repr(name) if name else 'the image'}: {error}") from None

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


class VideoFrame(Frame):
    """YUV is read only as it is stored, so a projector turns it by its matrix."""

    __slots__ = ("_size", "_stored", "_turn", "time")

    def __init__(self, stored: Frame, time: float | None, orientation: int) -> None:
        self._stored, self._format, self._buffer = stored, stored._format, stored._buffer
        self._size, self.time = stored.size[::-1] if orientation > 4 else stored.size, time
        self._turn = stored_matrix(stored.size, orientation) if orientation > 1 else None
        stored._is_ours = True

    @property
    def size(self) -> Size:
        return self._size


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
    return _new(format, buffer if size == buffer.size else buffer.view(0, size), first, geometry)


def of_file(file: Encoded) -> Frame:
    geometry, first, _ = _remembered(describe_upright, file.size, 3, file.orientation)
    return _new("encoded", _NOTHING, first, geometry, file)


def on_a_gpu(buffer: Buffer, size: Size, *layout: object) -> Frame:
    """NV12 that is ready to be read. The layout is as `Frame.nv12` takes it."""
    geometry, first, _ = _remembered(describe_nv12, (buffer.size,), (1,), *size, *layout)
    return _new("nv12", buffer, first, geometry)


def with_pixels(frame: Frame, buffer: Buffer) -> Frame:
    """The same picture elsewhere. For an encoded one, the buffer has RGB as it is stored."""
    return _new(frame._format, buffer, frame._first, frame._geometry)


def upright(pixels: Array, orientation: int) -> Frame:
    """Packed RGB or grey as it is stored, to be read in the order that EXIF gives."""
    depth, buffer = 3 if pixels.ndim == 3 else 1, Region.of_array(pixels).buffer
    geometry, first, _ = _remembered(describe_upright, pixels.shape[1::-1], depth, orientation)
    return _new("rgb" if depth == 3 else "gray", buffer, first, geometry)


def _new(
    format: str, buffer: Buffer, first: int, geometry: Geometry, file: Encoded | None = None
) -> Frame:
    frame = object.__new__(Frame)
    frame._format, frame._buffer, frame._first, frame._geometry = format, buffer, first, geometry
    frame._encoded, frame._is_ours = file, False
    return frame


@functools.lru_cache(256, typed=True)
def _remembered(describe: Describe, *arguments: object) -> Described:
    return describe(*arguments)


def _as_region(data: Any) -> Region:
    return Tensor.from_dlpack(
        np.asarray(memoryview(data)) if isinstance(data, _RAW) else data
    )._region
