"""Giving warps their files' pixels on the host. Of a large picture, each gets only what it reads.

That part is a frame of its own, and the warp's matrix is moved onto it. It depends on no other
row, so neither does the answer.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from asynctrt.spec import Array
from asynctrt.vision import matrices
from asynctrt.vision.arguments import Size
from asynctrt.vision.encoded import Encoded, Part
from asynctrt.vision.frame import upright
from asynctrt.vision.geometry import stored_matrix
from asynctrt.vision.warp import Warp

MOST_DECODED = 256 << 20
"""The bytes of pictures that one slot decodes before it waits for their warps."""

# A part keeps this many pixels for each of the input's, along each axis. With fewer, a picture's
# last row, which its reduction rounds up to a whole one, would show in the border.
_DETAIL = 3
_PROBES = np.linspace(0, 1, 5)


def in_groups(warps: Sequence[Warp]) -> Iterator[slice]:
    """Runs of them whose pictures may be decoded at once."""
    start = size = 0
    latest = None
    for index, warp in enumerate(warps):
        if (file := warp.frame._encoded) is not None and (file.is_large or file is not latest):
            width, height = _part(file, warp).size if file.is_large else file.size
            latest, own = file, 3 * width * height
            if size and size + own > MOST_DECODED:
                yield slice(start, index)
                start, size = index, 0
            size += own
    yield slice(start, len(warps))


def decoded(warps: Sequence[Warp]) -> Sequence[Warp]:
    """The warps share a frame. If that is a file, Pillow decodes it, which blocks."""
    if not warps or (file := warps[0].frame._encoded) is None:
        return warps
    if not file.is_large:
        frame = upright(file.pixels(), file.orientation)
        return [warp._replace(frame=frame) for warp in warps]
    parts = [_part(file, warp) for warp in warps]
    pixels = file.parts(parts)
    return [_onto(file, warp, part, pixels[part]) for warp, part in zip(warps, parts, strict=True)]


def _part(file: Encoded, warp: Warp) -> Part:
    matrix = stored_matrix(file.size, file.orientation) @ matrices.unpack(warp.matrix)[0]
    places, steps = _probe(matrix, warp.style.size)
    factor = 1 << int(math.log2(np.clip(steps.min() / _DETAIL, 1, min(file.size))))
    margin = steps.max() + 2 * factor  # For the pixels under a sample.
    low = (places.min(axis=0) - margin).clip(0, np.subtract(file.size, 1)) // factor * factor
    high = np.ceil((places.max(axis=0) + margin + 1) / factor).clip(1) * factor
    left, top, right, bottom = map(int, [*low, *np.minimum(high, file.size)])
    return Part(left, top, right, bottom, factor)


def _probe(matrix: Array, size: Size) -> tuple[Array, Array]:
    """Where a grid over the input lands, and the least and most pixels that a step spans there."""
    x, y = np.meshgrid(_PROBES * (size[0] - 1), _PROBES * (size[1] - 1))
    mapped = np.stack([x.ravel(), y.ravel(), np.ones(x.size)], axis=1) @ matrix.T
    depths = mapped[:, 2:]
    if depths.min() <= 0 <= depths.max():  # The horizon is in view, so anything may be.
        return np.zeros((1, 2)), np.array([1, np.inf])
    places = mapped[:, :2] / depths
    slopes = (matrix[:2, :2] - places[..., None] * matrix[2, :2]) / depths[..., None]
    return places, np.linalg.svd(slopes, compute_uv=False)


def _onto(file: Encoded, warp: Warp, part: Part, pixels: Array) -> Warp:
    (left, top, _, _, factor), (width, height) = part, part.size
    box = (left, top, left + factor * width, top + factor * height)
    to_file = matrices.crop_matrix(box, part.size) @ stored_matrix(part.size, file.orientation)
    matrix, crop_width = matrices.unpack(warp.matrix)
    moved = np.linalg.solve(to_file, stored_matrix(file.size, file.orientation) @ matrix)
    (packed,) = matrices.pack_rows(moved[None], [crop_width])
    return Warp(warp.style, upright(pixels, file.orientation), packed, warp.place)
