"""Common steps for `before=` and `after=`, which become a part of the model's graph.

A step only describes itself, so it can be compared and pickled, and needs no ONNX package.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from asynctrt.errors import InputError

__all__ = ["detections", "mean_pool", "photo", "pixels", "top_k"]

_MOST_KEPT = 3840  # TensorRT's limit for TopK.
_FITS = ("stretch", "crop", "letterbox")
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, repr=False)
class Pixels:
    mean: tuple[float, ...]
    scale: tuple[float, ...]

    def __repr__(self) -> str:
        mean, scale = (list(n) if len(n) > 1 else n[0] for n in (self.mean, self.scale))
        return f"pixels(mean={mean}, scale={scale})"


@dataclass(frozen=True, repr=False)
class TopK:
    k: int
    axis: int

    def __repr__(self) -> str:
        return f"top_k({self.k}, axis={self.axis})"


@dataclass(frozen=True, repr=False)
class MeanPool:
    mask: str
    normalize: bool

    def __repr__(self) -> str:
        return f"mean_pool({self.mask!r}, normalize={self.normalize})"


@dataclass(frozen=True, repr=False)
class Detections:
    score: float
    iou: float
    most: int

    def __repr__(self) -> str:
        return f"detections(score={self.score}, iou={self.iou}, most={self.most})"


@dataclass(frozen=True, repr=False)
class Photo:
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    fit: str
    share: float
    size: tuple[int, int] | None
    channels: str

    def __repr__(self) -> str:
        return f"photo(fit={self.fit!r})"


BuiltIn: TypeAlias = Pixels | TopK | MeanPool | Detections | Photo


def photo(
    mean: float | Sequence[float] = 0,
    scale: float | Sequence[float] = 1,
    fit: str = "stretch",
    share: float = 1,
    size: Sequence[int] | None = None,
    channels: str = "rgb",
) -> Photo:
    """Before a model's one input: take pictures' files, as paths or bytes.

    Each is stretched over the input, cropped to it, or set in a "letterbox". The first two keep
    the middle `share` of each side. `size` is (width, height), for an input that leaves it free.
    The model gets `(pixel - mean) * scale`.

    Up to 32 files are read together. For an input `x`, `outputs=` can ask for `x.size`, each
    picture's width and height. This step is not in the graph, so `build` cannot take it.
    """
    if fit not in _FITS:
        raise InputError(f"photo's fit must be one of {_FITS}, not {fit!r}")
    if isinstance(share, bool) or not (isinstance(share, Real) and 0 < float(share) <= 1):
        raise InputError(f"photo's share must be above 0, and at most 1; not {share!r}")
    if size is not None and np.shape(size) != (2,):
        raise InputError(f"photo's size must be (width, height), not {size!r}")
    sides = None if size is None else (_integer("a width", size[0]), _integer("a height", size[1]))
    return Photo(
        _numbers("mean", mean), _numbers("scale", scale), fit, float(share), sides, channels
    )


def pixels(mean: float | Sequence[float] = 0, scale: float | Sequence[float] = 1) -> Pixels:
    """Before an image input: take uint8 of shape (rows, height, width, channels).

    The model gets `(pixel - mean) * scale`, in its own dtype and layout. Each of the two is one
    number, or one for each channel.

    The layout is taken to be NCHW if a convolution reads the input, and otherwise follows from its
    shape. Options such as `shapes=` refer to the new input, with its channels last.
    """
    step = Pixels(_numbers("mean", mean), _numbers("scale", scale))
    if len({len(step.mean), len(step.scale)} - {1}) > 1:
        raise InputError(f"{step} needs as many means as scales, or a single one of either")
    return step


def top_k(k: int, axis: int = -1) -> TopK:
    """After an output `y`: keep its `k` largest values, largest first.

    Their places along `axis` are the further output `y.indices`. That axis cannot be padded, and
    `k` is at most 3,840.
    """
    step = TopK(_integer("top_k's k", k), _integer("top_k's axis", axis))
    if not 1 <= step.k <= _MOST_KEPT:
        raise InputError(f"top_k's k must be from 1 to {_MOST_KEPT}, TensorRT's limit; not {k!r}")
    return step


def mean_pool(mask: str, normalize: bool = True) -> MeanPool:
    """After an output of shape (rows, length, width): its mean over the places that a mask shows.

    `mask` names a tensor of shape (rows, length), which is 1 at those places and 0 elsewhere.
    With `normalize`, each row is then scaled to length 1.
    """
    if not isinstance(mask, str) or not mask:
        raise InputError(f"mean_pool's mask must be a name, such as 'attention_mask'; not {mask!r}")
    if not isinstance(normalize, bool):
        raise InputError(f"mean_pool's normalize must be True or False, not {normalize!r}")
    return MeanPool(mask, normalize)


def detections(score: float = 0.25, iou: float = 0.45, most: int = 300) -> Detections:
    """After an output `y` of shape (rows, 4 + classes, anchors), as YOLOv8 gives: the best boxes.

    Each anchor has a centre, a width and a height, and counts for its best class if that scores
    over `score`. One that overlaps a better box of its class by more than `iou` is dropped.
    `y` becomes (rows, most, 6): left, top, right, bottom, score and class, the best first and then
    zeros. The further output `y.count` says how many boxes each row has.

    The boxes are those that torchvision's `batched_nms` would keep. The time grows with `most`.
    """
    for name, share in (("score", score), ("iou", iou)):
        if isinstance(share, bool) or not (isinstance(share, Real) and 0 <= float(share) <= 1):
            raise InputError(f"detections' {name} must be a number from 0 to 1, not {share!r}")
    if not 1 <= _integer("detections' most", most) <= _MOST_KEPT:
        raise InputError(f"detections' most must be from 1 to {_MOST_KEPT}, not {most!r}")
    return Detections(float(score), float(iou), operator.index(most))


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    try:
        array = np.squeeze(given)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.dtype.kind in "iuf" and array.ndim <= 1 and array.size:
        numbers = tuple(map(float, array.flat))
        if all(math.isfinite(n) and abs(n) <= _LARGEST for n in numbers):
            return numbers
    raise InputError(
        f"the pixels' {name} must be a finite number, or one for each channel: {given!r}"
    )


def _integer(name: str, given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, int | np.integer):
        raise InputError(f"{name} must be an integer, not {given!r}")
    return operator.index(given)
