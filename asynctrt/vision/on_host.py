"""The warp in numpy. It follows warp.cu step for step, and runs in a thread."""

from collections.abc import Callable, Sequence

import numpy as np

from asynctrt.memory import operations
from asynctrt.memory.region import Region
from asynctrt.spec import Array
from asynctrt.vision.frame import Frame
from asynctrt.vision.geometry import NV12_FULL, PACKED
from asynctrt.vision.history import Entry
from asynctrt.vision.style import Style
from asynctrt.vision.warp import Warp

Reader = Callable[[Array, Array], Array]
"""Given columns and rows inside a plane, returns their values, a channel at a time."""


def fill(warp: Warp, target: Array) -> None:
    style = warp.style
    if warp.place is None:
        images = [_image(style, warp.frame, warp.matrix)]
    else:
        history, entry = warp.place
        image = _kept_image(style, entry)
        for earlier in history.unwarped_before(entry):
            _kept_image(style, earlier)
        images = [*history.past_of(entry), image]
    if style.channels_last:
        planes = target.reshape(style.height, style.width, -1).transpose(2, 0, 1)
    else:
        planes = target.reshape(-1, style.height, style.width)
    for share, held in zip(np.split(planes, style.frames), images, strict=True):
        share[...] = 0 if held is None else held


def _kept_image(style: Style, entry: Entry) -> Array:
    with entry.making:
        image: Array | None = entry.image
        if image is None:
            entry.keep(image := _image(style, entry.frame, entry.matrix))
        return image


def _image(style: Style, frame: Frame, packed: bytes) -> Array:
    """One frame's planes."""
    matrix = np.frombuffer(packed, np.float32).reshape(3, 3)
    pixels, border = _Pixels(frame), style.border
    x = np.arange(style.width, dtype=np.float32)[None]
    y = np.arange(style.height, dtype=np.float32)[:, None]
    if style.channels == "yuv420":
        luma_border, chroma_border = (border[:1], border[1:]) if border else (None, None)
        phases = [_map(matrix, 2 * x + right, 2 * y + down) for right in (0, 1) for down in (0, 1)]
        luma = [_sample(pixels.luma, frame.size, *phase, luma_border) for phase in phases]
        half = [(side + 1) // 2 for side in frame.size]
        u, v = ((axis - 0.5) / 2 for axis in _map(matrix, 2 * x + 0.5, 2 * y + 0.5))
        values = np.concatenate([*luma, _sample(pixels.chroma, half, u, v, chroma_border)])
    else:
        read = {"rgb": pixels.rgb, "bgr": pixels.bgr, "luma": pixels.luma}[style.channels]
        values = _sample(read, frame.size, *_map(matrix, x, y), border)
    with np.errstate(over="ignore"):
        values = (values - _column(style.mean)) * _column(style.scale)
        if style.dtype.kind in "iu":
            limits = np.iinfo(style.dtype)
            values = np.rint(values, dtype=np.float64).clip(limits.min, limits.max)
        return np.asarray(values.astype(style.dtype))


def _column(values: Sequence[float]) -> Array:
    return np.array(values, np.float32)[:, None, None]


def _map(matrix: Array, x: Array, y: Array) -> tuple[Array, Array]:
    u, v, w = (row[0] * x + row[1] * y + row[2] for row in matrix)
    with np.errstate(all="ignore"):
        return u / w, v / w


def _sample(
    read: Reader, size: Sequence[int], x: Array, y: Array, border: Sequence[float] | None
) -> Array:
    width, height = size
    # fmax also turns NaN into a place outside the frame.
    x, y = np.fmin(np.fmax(x, -1), width), np.fmin(np.fmax(y, -1), height)
    left, top = np.floor(x), np.floor(y)

    def tap(right: int, down: int) -> Array:
        column, row = left.astype(np.intp) + right, top.astype(np.intp) + down
        near_column, near_row = column.clip(0, width - 1), row.clip(0, height - 1)
        values = read(near_column, near_row)
        if border is None:
            return values
        return np.where((column == near_column) & (row == near_row), values, _column(border))

    upper, lower = (_blend(tap(0, down), tap(1, down), x - left) for down in (0, 1))
    return _blend(upper, lower, y - top)


def _blend(a: Array, b: Array, share: Array) -> Array:
    return np.asarray(a + (b - a) * share)


class _Pixels:
    def __init__(self, frame: Frame) -> None:
        region = Region(frame._buffer, (frame._buffer.size,), np.dtype(np.uint8))
        self._bytes = operations.host_array(region)
        self._first = frame._first
        self._geometry = frame._geometry

    def rgb(self, x: Array, y: Array) -> Array:
        row_stride, step, channel, _, _, kind, red_share, blue_share = self._geometry
        if kind == PACKED:
            return self._gather(y * row_stride + x * step, 0, channel, 2 * channel)
        luma, (u, v) = self.luma(x, y)[0], self.chroma(x // 2, y // 2) - 128
        if kind != NV12_FULL:
            luma, u, v = np.maximum(luma - 16, 0) * (255 / 219), u * (255 / 224), v * (255 / 224)
        red, blue = 2 * (1 - red_share) * v, 2 * (1 - blue_share) * u
        green = -(red_share * red + blue_share * blue) / (1 - red_share - blue_share)
        return np.asarray((np.stack([red, green, blue]) + luma).clip(0, 255))

    def bgr(self, x: Array, y: Array) -> Array:
        return self.rgb(x, y)[::-1]

    def luma(self, x: Array, y: Array) -> Array:
        if self._geometry.kind != PACKED:
            return self._gather(y * self._geometry.row_stride + x, 0)
        red, green, blue = self.rgb(x, y)
        return np.asarray(green + 0.299 * (red - green) + 0.114 * (blue - green))[None]

    def chroma(self, x: Array, y: Array) -> Array:
        _, stride, offset, *_ = self._geometry
        return self._gather(y * stride + 2 * x, offset, offset + 1)

    def _gather(self, places: Array, *offsets: int) -> Array:
        planes = [self._bytes.take(places + (self._first + offset)) for offset in offsets]
        return np.array(planes, np.float32)
