"""What a model wants of a warp: its size, layout, dtype, channels and normalisation."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from asynctrt.admission.layouts import fits_but_for_rows
from asynctrt.errors import InputError
from asynctrt.memory.dtypes import DType
from asynctrt.signature import Axes
from asynctrt.spec import InputSpec, Shape, format_range
from asynctrt.vision.arguments import Size, as_size, one_of, real_array

# Both are in the order of their enums in warp.cu.
PLANES = {"rgb": 3, "bgr": 3, "luma": 1, "yuv420": 6}
DTYPES = ("uint8", "int8", "int32", "float16", "bfloat16", "float32")

_LAYOUTS = {"nchw": 1, "nhwc": 3}
_NO_CHROMA = 128.0
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Style:
    """Frames of one style share a launch. It is hashed by identity, which is quick."""

    shape: Shape
    dtype: DType
    width: int
    height: int
    channels_last: bool
    channels: str
    frames: int
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    border: tuple[float, ...] | None
    """One value for each colour, in the input's order. None repeats the frame's edge."""

    @property
    def planes(self) -> int:
        """The channels of one frame."""
        return PLANES[self.channels]

    @functools.cached_property
    def image_size(self) -> int:
        """The bytes of one frame."""
        return self.planes * self.width * self.height * self.dtype.itemsize

    @functools.cached_property
    def frame_offset(self) -> int:
        """The bytes from one frame's first channel to the next frame's, in the model's input."""
        return self.planes * self.dtype.itemsize if self.channels_last else self.image_size

    @property
    def size(self) -> Size:
        """Of the picture that a matrix maps from."""
        zoom = 2 if self.channels == "yuv420" else 1
        return zoom * self.width, zoom * self.height


_shared_style = functools.lru_cache(256)(Style)


def choose_style(
    spec: InputSpec,
    *,
    frames: int,
    channels: str,
    layout: str | None,
    size: Size | None,
    mean: Any,
    scale: Any,
    border: Any,
) -> Style:
    planes = PLANES[one_of("channels", channels, PLANES)]
    if spec.dtype.name not in DTYPES:
        raise InputError(f"it takes {spec.dtype}, and a warp writes only {', '.join(DTYPES)}")
    if size is not None:
        size = as_size("size", size)
        if channels == "yuv420":
            if size[0] % 2 or size[1] % 2:
                raise InputError(f"size must be even for channels='yuv420', not {size}")
            size = size[0] // 2, size[1] // 2
    shape, (width, height), channels_last = _arrange(spec, planes * frames, layout, size)
    if not fits_but_for_rows(spec, Axes(), shape):
        raise InputError(f"size= gives it shape {shape}, which is outside {_range(spec)}")
    return _shared_style(
        shape,
        spec.dtype,
        width,
        height,
        channels_last,
        channels,
        frames,
        _for_each("mean", mean, planes),
        _for_each("scale", scale, planes),
        _border(border, channels),
    )


def _arrange(
    spec: InputSpec, depth: int, layout: str | None, size: Size | None
) -> tuple[Shape, Size, bool]:
    """One row's shape, a plane's size, and whether the channels come last."""
    names = list(_LAYOUTS) if layout is None else [one_of("layout", layout, _LAYOUTS)]
    tuned = spec.opt_shape
    if len(tuned) == 2 and size is not None:
        return (1, depth * size[0] * size[1]), size, layout == "nhwc"
    if len(tuned) == 3 and depth == 1:
        width, height = size = as_size("its size", size or (tuned[2], tuned[1]))
        return (1, height, width), size, False
    if len(tuned) != 4:
        raise InputError(
            f"its shape {_range(spec)} is not a batch of pictures; a flat one needs size="
        )
    found = [
        n for n in names if spec.min_shape[_LAYOUTS[n]] <= depth <= spec.max_shape[_LAYOUTS[n]]
    ]
    if not found:
        raise InputError(
            f"its shape {_range(spec)} has no axis of {depth} channels in {' or '.join(names)}; "
            f"history= frames are stacked, and channels= gives each frame {PLANES}"
        )
    if len(found) > 1:
        found = [name for name in found if spec.shape[_LAYOUTS[name]] == depth]
        if len(found) != 1:
            raise InputError(f"its shape {_range(spec)} suits both layouts; pass layout=")
    last = found == ["nhwc"]
    height, width = tuned[1:3] if last else tuned[2:]
    width, height = size = as_size("its size", size or (width, height))
    return (1, height, width, depth) if last else (1, depth, height, width), size, last


def _range(spec: InputSpec) -> str:
    return format_range(spec.min_shape, spec.max_shape)


def _for_each(name: str, given: Any, count: int) -> tuple[float, ...]:
    values = real_array(name, given).reshape(-1)
    if values.size not in (1, count) or not (abs(values) <= _LARGEST).all():
        raise InputError(f"{name} must be one finite number, or {count} of them: {given!r}")
    return tuple(np.broadcast_to(values, count).tolist())


def _border(given: Any, channels: str) -> tuple[float, ...] | None:
    if isinstance(given, str):
        one_of("a border that is no number", given, ["edge"])
        return None
    values = _for_each("border", given, 1 if channels == "luma" else 3)
    if not all(0 <= value <= 255 for value in values):
        raise InputError(f"border is a pixel's value, from 0 to 255, not {given!r}")
    if channels == "yuv420" and np.size(given) == 1:
        return values[0], _NO_CHROMA, _NO_CHROMA
    return values
