"""Where a frame's pixels lie among an array's bytes. No warp reads beyond what is found here."""

from typing import NamedTuple, TypeAlias

import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory.geometry import Strides, extent, is_packed
from asynctrt.spec import Array, Shape
from asynctrt.vision.arguments import Size, as_size, one_of, whole

# Red's and blue's shares of luma.
_STANDARDS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}

# The EXIF orientations that read the stored columns backwards, and those that read the rows so.
_BACKWARDS = (2, 3, 7, 8), (3, 4, 6, 7)

PACKED, YUV_LIMITED, YUV_FULL = range(3)


class Geometry(NamedTuple):
    """The middle of `Source` in warp.cu. Distances are in bytes, and may be negative."""

    row_stride: int
    second_stride: int
    """From pixel to pixel if packed, and from one chroma row to the next in YUV."""
    second_offset: int
    """From red to green to blue if packed, and from luma to U in YUV."""
    third_offset: int
    """From U to V. Where it is 1, they are interleaved."""
    width: int
    height: int
    kind: int
    red_share: float = 0
    blue_share: float = 0


Described: TypeAlias = tuple[Geometry, int, int]
"""Then, from the array's lowest byte: the top left pixel's luma or red, and the frame's end."""


def describe_nv12(
    shape: Shape,
    strides: Strides,
    width: int | None,
    height: int | None,
    stride: int | None,
    uv_offset: int | None,
    uv_stride: int | None,
    standard: str,
    full_range: bool,
) -> Described:
    shares = _STANDARDS[one_of("standard", standard, _STANDARDS)]
    width, height = _yuv_size(shape, width, height, "NV12")
    uv_width, uv_height = width + width % 2, (height + 1) // 2
    stride = _stride(shape, strides, stride, width)
    if uv_stride is None:
        uv_stride = stride or uv_width
    stride = stride or width
    uv_stride = whole("uv_stride", uv_stride, uv_width)
    if uv_offset is None:
        uv_offset = stride * height
    uv_offset = whole("uv_offset", uv_offset, stride * (height - 1) + width)
    kind = YUV_FULL if full_range else YUV_LIMITED
    geometry = Geometry(stride, uv_stride, uv_offset, 1, width, height, kind, *shares)
    return geometry, 0, uv_offset + uv_stride * (uv_height - 1) + uv_width


def describe_i420(
    shape: Shape,
    strides: Strides,
    width: int | None,
    height: int | None,
    stride: int | None,
    u_offset: int | None,
    v_offset: int | None,
    uv_stride: int | None,
    standard: str,
    full_range: bool,
) -> Described:
    shares = _STANDARDS[one_of("standard", standard, _STANDARDS)]
    width, height = _yuv_size(shape, width, height, "I420")
    if not is_packed(shape, strides, 1):
        raise InputError(f"I420 data with strides {strides} is not one run of bytes; make a copy")
    uv_width, uv_height = (width + 1) // 2, (height + 1) // 2
    stride = _stride(shape, strides, stride, width) or width
    uv_stride = whole("uv_stride", (stride + 1) // 2 if uv_stride is None else uv_stride, uv_width)
    luma, chroma = stride * (height - 1) + width, uv_stride * (uv_height - 1) + uv_width
    u = whole("u_offset", stride * height if u_offset is None else u_offset, luma)
    v = whole("v_offset", u + uv_stride * uv_height if v_offset is None else v_offset, luma)
    if abs(v - u) < uv_width:
        raise InputError(f"U at byte {u} and V at byte {v} overlap; if they alternate, it is NV12")
    kind = YUV_FULL if full_range else YUV_LIMITED
    return (
        Geometry(stride, uv_stride, u, v - u, width, height, kind, *shares),
        0,
        max(u, v) + chroma,
    )


def describe_upright(size: Size, depth: int, orientation: int) -> Described:
    """Packed pixels of this size as they are stored, read in the order that EXIF gives."""
    (width, height), first = size, 0
    down, across = width * depth, depth
    if orientation in _BACKWARDS[0]:
        first, across = first + (width - 1) * across, -across
    if orientation in _BACKWARDS[1]:
        first, down = first + (height - 1) * down, -down
    if orientation > 4:
        width, height, down, across = height, width, across, down
    geometry = Geometry(down, across, int(depth > 1), 0, width, height, PACKED)
    return geometry, first, width * height * depth


def stored_matrix(size: Size, orientation: int) -> Array:
    """The same order as a matrix, from a pixel of the upright picture to the stored one."""
    matrix = np.eye(3)[[1, 0, 2] if orientation > 4 else [0, 1, 2]]
    for axis, length in enumerate(size):
        if orientation in _BACKWARDS[axis]:
            matrix[axis] = (0, 0, length - 1) - matrix[axis]
    return matrix


def describe_packed(
    shape: Shape,
    strides: Strides,
    format: str,
    width: int | None,
    height: int | None,
    stride: int | None,
) -> Described:
    depth = 1 if format == "gray" else 3
    is_picture = shape[2:] == (depth,) or (len(shape) == 2 and depth == 1)
    if len(shape) > 2 and not is_picture:
        raise InputError(
            f"a {format} frame has shape (height, width, {depth}), not {shape}; "
            "a view will do, such as array[..., :3] or a transpose"
        )
    if is_picture:
        width = shape[1] if width is None else width
        height = shape[0] if height is None else height
    width, height = _given_size(shape, width, height)
    if is_picture and (height, width) == shape[:2] and (stride is None or stride == strides[0]):
        low, high = extent(shape, strides, 1)
        first, size = -low, high - low
        stride, step, channel = (*strides, 0)[:3]
    else:
        stride = _stride(shape, strides, stride, width * depth) or width * depth
        first, size = 0, stride * (height - 1) + width * depth
        step, channel = depth, 1
    if format == "gray":
        channel = 0
    elif format == "bgr":
        first, channel = first + 2 * channel, -channel
    return Geometry(stride, step, channel, 0, width, height, PACKED), first, size


def _yuv_size(shape: Shape, width: int | None, height: int | None, format: str) -> Size:
    if width is None and height is None and len(shape) == 2:
        rows, width = shape
        height = rows * 2 // 3
        if height + (height + 1) // 2 != rows:
            raise InputError(f"{rows} rows are no {format} frame's; pass width= and height=")
    return _given_size(shape, width, height)


def _given_size(shape: Shape, width: int | None, height: int | None) -> Size:
    if width is None or height is None:
        raise InputError(f"data of shape {shape} needs both width= and height=")
    return as_size("the frame's size", (width, height))


def _stride(shape: Shape, strides: Strides, given: int | None, least: int) -> int | None:
    """The stride that is given, or else that of the array's rows, if they could be the frame's."""
    if given is not None:
        given = whole("stride", given, least)
    if not is_packed(shape, strides, 1):
        if len(shape) != 2 or strides[1] != 1 or strides[0] < shape[1]:
            raise InputError(f"data with strides {strides} is not rows of bytes; make a copy")
        if given not in (None, strides[0]) or shape[1] < least:
            raise InputError(
                f"the data's rows have {shape[1]} bytes and a stride of {strides[0]}, "
                f"but the frame's need {least} and a stride of {given or strides[0]}"
            )
    has_rows = len(shape) > 1 and shape[0] > 1 and strides[0] >= least
    return given or (strides[0] if has_rows else None)
