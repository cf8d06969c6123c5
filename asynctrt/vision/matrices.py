"""Matrices that map a model-input pixel to a frame pixel.

As in OpenCV, a whole coordinate is a pixel's centre. A box is measured from pixels' edges, so
that (0, 0, width, height) is a whole picture.
"""

import functools
import itertools
import math
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asynctrt.errors import InputError
from asynctrt.spec import Array
from asynctrt.vision.arguments import LONGEST_SIDE, Size, as_size, real_array

_DOUBLES, _FLOATS, _END = struct.Struct("9d"), struct.Struct("9f"), struct.Struct("i")
_NOWHERE = (-2 * LONGEST_SIDE, -2 * LONGEST_SIDE, 1, 1)
_DOUBLE = np.dtype(np.float64)
_ROUNDING = 1e-14


def resize_matrix(frame_size: Size, input_size: Size) -> NDArray[np.float64]:
    """Stretch the whole frame over the input. Sizes are (width, height)."""
    return _cropping((0, 0, *as_size("frame_size", frame_size)), *as_size("input_size", input_size))


def letterbox_matrix(frame_size: Size, input_size: Size) -> NDArray[np.float64]:
    """Fit the whole frame in the middle of the input, in proportion, on whole pixels."""
    frame, model = as_size("frame_size", frame_size), as_size("input_size", input_size)
    gain = min(model[0] / frame[0], model[1] / frame[1])
    width, height = (max(round(side * gain), 1) for side in frame)
    x_step, y_step = frame[0] / width, frame[1] / height
    left, top = (model[0] - width) // 2, (model[1] - height) // 2
    return _affine(-left * x_step, -top * y_step, x_step, y_step)


def crop_matrix(box: ArrayLike, input_size: Size) -> NDArray[np.float64]:
    """Stretch the frame's box (left, top, right, bottom) over the input; or each of (n, 4) boxes.

    A box is measured from pixels' edges. One with no area gets a matrix that leads outside any
    frame.
    """
    width, height = as_size("input_size", input_size)
    edges = real_array("box", box)
    edges = edges.reshape(0, 4) if edges.shape == (0,) else edges
    if edges.shape == (4,):
        return _cropping(edges.tolist(), width, height)
    if edges.ndim != 2:
        raise InputError(f"box must be (left, top, right, bottom), or (n, 4) of those: {box!r}")
    return np.array([_cropping(own, width, height) for own in edges.tolist()]).reshape(-1, 3, 3)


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


def pack_rows(matrices: ArrayLike, widths: Sequence[int] | None = None) -> list[bytes]:
    """One matrix, or (n, 3, 3) of them. Among several, a singular one leads outside the frame."""
    array = _as_doubles(matrices)
    if array.ndim == 3 and array.shape[1:] == (3, 3):
        data = array.tobytes()
        each = (data[start : start + _DOUBLES.size] for start in range(0, len(data), _DOUBLES.size))
        packed = [_pack(doubles) or pack(_affine(*_NOWHERE)) for doubles in each]
    else:
        packed = [pack(array)]
    if widths is None:
        return packed
    if len(widths) not in (1, len(packed)):
        raise InputError(f"width has {len(widths)} values for {len(packed)} matrices")
    ends = itertools.cycle(map(_END.pack, widths))
    return [own[: -_END.size] + end for own, end in zip(packed, ends, strict=False)]


def unpack(packed: bytes) -> tuple[Array, int]:
    return np.frombuffer(packed, np.float32, 9).reshape(3, 3), _END.unpack(packed[-_END.size :])[0]


def pack(matrix: ArrayLike) -> bytes:
    """Check a matrix. Returns it as nine float32s, and then the column at which the crop ends."""
    array = _as_doubles(matrix)
    if array.shape != (3, 3):
        hint = "; add the row (0, 0, 1) to an affine one" if array.shape == (2, 3) else ""
        raise InputError(f"the matrix must have shape (3, 3), not {array.shape}{hint}")
    if not (packed := _pack(array.tobytes())):
        raise InputError(f"the matrix is singular: {array.flatten().tolist()}")
    return packed


def _as_doubles(matrix: ArrayLike) -> Array:
    if type(matrix) is np.ndarray and matrix.dtype is _DOUBLE:
        return matrix
    return real_array("matrix", matrix)


@functools.lru_cache(256)
def _pack(doubles: bytes) -> bytes:
    """Empty for a singular one."""
    values = _DOUBLES.unpack(doubles)
    if not all(map(math.isfinite, values)):
        raise InputError(f"the matrix must be finite: {list(values)}")
    # Any multiple is the same mapping, and a power of two brings it into range without rounding.
    exponent = -math.frexp(max(map(abs, values)))[1]
    a, b, c, d, e, f, g, h, i = scaled = [math.ldexp(value, exponent) for value in values]
    terms = (a * e * i, b * f * g, c * d * h, -c * e * g, -b * d * i, -a * f * h)
    if abs(sum(terms)) <= _ROUNDING * sum(map(abs, terms)):
        return b""
    return _FLOATS.pack(*scaled) + _END.pack(LONGEST_SIDE)


def _cropping(box: Sequence[float], width: int, height: int) -> NDArray[np.float64]:
    if len(box) != 4 or not (
        all(map(math.isfinite, box)) and box[0] <= box[2] and box[1] <= box[3]
    ):
        raise InputError(f"box must be a finite (left, top, right, bottom), in that order: {box!r}")
    left, top, right, bottom = box
    if left == right or top == bottom:
        return _affine(*_NOWHERE)
    return _affine(left, top, (right - left) / width, (bottom - top) / height)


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
