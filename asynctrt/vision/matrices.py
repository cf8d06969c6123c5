"""Matrices that map a model-input pixel to a frame pixel.

As in OpenCV, a whole coordinate is a pixel's centre. A box is measured from pixels' edges, so
that (0, 0, width, height) is a whole picture.
"""

import functools
import math
import struct
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asynctrt.errors import InputError
from asynctrt.spec import Array
from asynctrt.vision.arguments import Size, as_size, real_array

_DOUBLES, _FLOATS = struct.Struct("9d"), struct.Struct("9f")
_DOUBLE = np.dtype(np.float64)
_ROUNDING = 1e-14


def resize_matrix(frame_size: Size, input_size: Size) -> NDArray[np.float64]:
    """Stretch the whole frame over the input. Sizes are (width, height)."""
    return crop_matrix((0, 0, *as_size("frame_size", frame_size)), input_size)


def letterbox_matrix(frame_size: Size, input_size: Size) -> NDArray[np.float64]:
    """Fit the whole frame in the middle of the input, in proportion, on whole pixels."""
    frame, model = as_size("frame_size", frame_size), as_size("input_size", input_size)
    gain = min(model[0] / frame[0], model[1] / frame[1])
    width, height = (max(round(side * gain), 1) for side in frame)
    x_step, y_step = frame[0] / width, frame[1] / height
    left, top = (model[0] - width) // 2, (model[1] - height) // 2
    return _affine(-left * x_step, -top * y_step, x_step, y_step)


def crop_matrix(box: ArrayLike, input_size: Size) -> NDArray[np.float64]:
    """Stretch the frame's box (left, top, right, bottom) over the input."""
    width, height = as_size("input_size", input_size)
    edges = real_array("box", box)
    if edges.shape != (4,) or not np.isfinite(edges).all() or (edges[2:] <= edges[:2]).any():
        raise InputError(f"box must be a finite (left, top, right, bottom) with an area: {box!r}")
    left, top, right, bottom = edges.tolist()
    return _affine(left, top, (right - left) / width, (bottom - top) / height)


def points_to_frame(points: ArrayLike, matrix: ArrayLike) -> NDArray[np.float64]:
    """Where points (..., 2) of the model's input lie in the frame."""
    pack(matrix)
    checked = real_array("matrix", matrix)
    mapped = _with_last_axis("points", points, 2) @ checked[:, :2].T + checked[:, 2]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(mapped[..., :2] / mapped[..., 2:])


def boxes_to_frame(
    boxes: ArrayLike, matrix: ArrayLike, frame_size: Size | None = None
) -> NDArray[np.float64]:
    """The frame's upright boxes around boxes (..., 4) of the input, cut to `frame_size` if given.

    A box is (left, top, right, bottom).
    """
    corners = _with_last_axis("boxes", boxes, 4)[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]
    mapped = points_to_frame(corners - 0.5, matrix) + 0.5
    if frame_size is not None:
        mapped = mapped.clip(0, as_size("frame_size", frame_size))
    return np.concatenate([mapped.min(axis=-2), mapped.max(axis=-2)], axis=-1)


def pack(matrix: ArrayLike) -> bytes:
    """Check a matrix, and return it as nine float32s."""
    is_plain = type(matrix) is np.ndarray and matrix.dtype is _DOUBLE
    array: Any = matrix if is_plain else real_array("matrix", matrix)
    if array.shape != (3, 3):
        hint = "; add the row (0, 0, 1) to an affine one" if array.shape == (2, 3) else ""
        raise InputError(f"the matrix must have shape (3, 3), not {array.shape}{hint}")
    return _pack(array.tobytes())


@functools.lru_cache(256)
def _pack(doubles: bytes) -> bytes:
    values = _DOUBLES.unpack(doubles)
    if not all(map(math.isfinite, values)):
        raise InputError(f"the matrix must be finite: {list(values)}")
    # Any multiple is the same mapping, and a power of two brings it into range without rounding.
    exponent = -math.frexp(max(map(abs, values)))[1]
    a, b, c, d, e, f, g, h, i = scaled = [math.ldexp(value, exponent) for value in values]
    terms = (a * e * i, b * f * g, c * d * h, -c * e * g, -b * d * i, -a * f * h)
    if abs(sum(terms)) <= _ROUNDING * sum(map(abs, terms)):
        raise InputError(f"the matrix is singular: {list(values)}")
    return _FLOATS.pack(*scaled)


def _affine(left: float, top: float, x_step: float, y_step: float) -> NDArray[np.float64]:
    """The input's top left corner lies at (left, top), as measured from the frame's."""
    x, y = left + (x_step - 1) / 2, top + (y_step - 1) / 2
    return np.array([[x_step, 0, x], [0, y_step, y], [0, 0, 1]], np.float64)


def _with_last_axis(name: str, value: ArrayLike, length: int) -> Array:
    array = real_array(name, value)
    if array.shape == (0,):
        return array.reshape(0, length)
    if array.shape[-1:] != (length,):
        raise InputError(f"{name} must have shape (..., {length}), not {array.shape}")
    return array
