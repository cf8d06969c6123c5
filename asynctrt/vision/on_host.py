"""The warp in numpy. It follows warp.cu step for step, and runs in a thread."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory import operations
from asynctrt.memory.region import Region
from asynctrt.spec import Array
from asynctrt.vision import matrices, parts
from asynctrt.vision.frame import Frame
from asynctrt.vision.geometry import PACKED, YUV_FULL
from asynctrt.vision.history import Entry
from asynctrt.vision.style import Style
from asynctrt.vision.warp import Warp

Reader = Callable[[Array, Array], Array]
"""Given columns and rows inside a plane, returns their values, a channel at a time."""


MOST_TAPS = 128


def fill(warps: Sequence[Warp], target: Array) -> None:
    """The warps share a frame, and the target has a row for each."""
    for group in parts.in_groups(warps):
        own = warps[group]
        # A frame with a place in a history is decoded only if its image is not kept yet.
        for row, warp in enumerate(
            own if own and own[0].place else parts.decoded(own), group.start
        ):
            _fill_row(warp, target[row : row + 1])


def _fill_row(warp: Warp, target: Array) -> None:
    style = warp.style
    if warp.place is None:
        images = [_image(style, warp.frame, warp.matrix)]
    else:
        history, entry = warp.place
        image = _kept_image(style, entry)
        for earlier in history.unwarped_before(entry):
            with suppress(InputError):  # That frame's own request is told.
                _kept_image(style, earlier)
        images = [*history.past_of(entry), image]
    shape = (style.frames, style.planes, style.height, style.width)
    strides = [stride * target.itemsize for stride in style.strides]
    frames = np.ndarray(shape, target.dtype, target.reshape(-1).view(np.uint8), 0, strides)
    for share, held in zip(frames, images, strict=True):
        share[...] = 0 if held is None else held


def _kept_image(style: Style, entry: Entry) -> Array:
    with entry.making:
        image: Array | None = entry.image
        if image is None:
            (warp,) = parts.decoded([Warp(style, entry.frame, entry.matrix)])
            entry.keep(image := _image(style, warp.frame, warp.matrix))
        return image


def _image(style: Style, frame: Frame, packed: bytes) -> Array:
    """One frame's planes."""
    matrix, crop_width = matrices.unpack(packed)
    pixels, border = _Pixels(frame), style.border
    x = np.arange(style.width, dtype=np.float32)[None]
    y = np.arange(style.height, dtype=np.float32)[:, None]

    def sample(read: Reader, x: Array, y: Array, part: slice, is_chroma: bool = False) -> Array:
        own, size = border and border[part], frame.size
        (u, across), (v, down) = _map(matrix, x, y)
        if is_chroma:
            u, v, size = (u - 0.5) / 2, (v - 0.5) / 2, ((size[0] + 1) // 2, (size[1] + 1) // 2)
        if style.antialias:
            values = _average(read, _Window(u, across, size[0]), _Window(v, down, size[1]), own)
        else:
            values = _interpolate(read, size, u, v, own)
        return np.where(x < crop_width, values, _column(own or [0]))

    if style.channels == "yuv420":
        phases = [(2 * x + right, 2 * y + down) for right in (0, 1) for down in (0, 1)]
        luma = [sample(pixels.luma, *phase, slice(1)) for phase in phases]
        chroma = sample(pixels.chroma, 2 * x + 0.5, 2 * y + 0.5, slice(1, 3), is_chroma=True)
        values = np.concatenate([*luma, chroma])
    else:
        read = {"rgb": pixels.rgb, "bgr": pixels.bgr, "luma": pixels.luma}[style.channels]
        values = sample(read, x, y, slice(3))
    with np.errstate(over="ignore"):
        values = (values - _column(style.mean)) * _column(style.scale)
        if style.dtype.kind in "iu":
            limits = np.iinfo(style.dtype)
            values = np.rint(values, dtype=np.float64).clip(limits.min, limits.max)
        return np.asarray(values.astype(style.dtype))


def _column(values: Sequence[float]) -> Array:
    return np.array(values, np.float32)[:, None, None]


def _map(matrix: Array, x: Array, y: Array) -> list[tuple[Array, Array]]:
    """For each axis of the frame: where the points lie, and how many pixels one step spans.

    Where the matrix keeps the axes apart, the first is one row, and the second one column.
    """
    is_upright = not (matrix[0, 1] or matrix[1, 0] or matrix[2, :2].any())
    found = []
    with np.errstate(all="ignore"):
        for row, (a, b) in zip(
            matrix, [(x, y[:1]), (x[:, :1], y)] if is_upright else [(x, y)] * 2, strict=False
        ):
            w = matrix[2, 0] * a + matrix[2, 1] * b + matrix[2, 2]
            at = (row[0] * a + row[1] * b + row[2]) / w
            found.append((at, np.hypot(*((row[n] - matrix[2, n] * at) / w for n in (0, 1)))))
    return found


class _Window:
    """For each point, the pixels of one axis that lie under its triangle."""

    def __init__(self, at: Array, reach: Array, length: int) -> None:
        self.centre = np.fmin(np.fmax(at, -0.5), length - 0.5)
        self.is_outside = self.centre != at
        self.reach = np.where(self.is_outside, 1, np.fmin(np.fmax(reach, 1), 2 * length))
        self.first = np.maximum(np.floor(self.centre - self.reach) + 1, 0).astype(np.intp)
        self.last = np.minimum(np.ceil(self.centre + self.reach) - 1, length - 1).astype(np.intp)

    def mean(self, read: Callable[[Array], Array]) -> Array:
        step = (self.last - self.first) // MOST_TAPS + 1
        sums = total = np.zeros((), np.float32)
        for tap in range(int(((self.last - self.first) // step).max()) + 1):
            place = self.first + tap * step
            weight = 1 - abs(place.astype(np.float32) - self.centre) / self.reach
            weight = np.where(place <= self.last, weight, 0)
            sums, total = sums + read(np.minimum(place, self.last)) * weight, total + weight
        return np.asarray(sums / total)


def _average(read: Reader, across: _Window, down: _Window, border: Sequence[float] | None) -> Array:
    if across.first.shape[0] == down.first.shape[1] == 1:  # Each row is then averaged only once.
        rows = np.arange(top := down.first.min(), down.last.max() + 1)[:, None]
        narrow = across.mean(lambda columns: read(columns, rows))
        values = down.mean(lambda wanted: narrow[:, wanted[:, 0] - top])
    else:
        values = down.mean(lambda rows: across.mean(lambda columns: read(columns, rows)))
    if border is None:
        return values
    return np.where(across.is_outside | down.is_outside, _column(border), values)


def _interpolate(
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
        row_stride, step, channel, _, _, _, kind, red_share, blue_share = self._geometry
        if kind == PACKED:
            return self._gather(y * row_stride + x * step, 0, channel, 2 * channel)
        luma, (u, v) = self.luma(x, y)[0], self.chroma(x // 2, y // 2) - 128
        if kind != YUV_FULL:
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
        _, stride, offset, to_v, *_ = self._geometry
        return self._gather(y * stride + (2 * x if to_v == 1 else x), offset, offset + to_v)

    def _gather(self, places: Array, *offsets: int) -> Array:
        planes = [self._bytes.take(places + (self._first + offset)) for offset in offsets]
        return np.array(planes, np.float32)
