"""Seeded inputs that make a model do its work: valid ids, real masks, and shapes to see.

A built engine stores only a seed, so what a seed gives must never change. That is why this uses
`RandomState`, whose streams numpy has frozen.
"""

import math
from collections.abc import Sequence

import numpy as np

from asynctrt.memory.dtypes import integer_limits, is_float
from asynctrt.planning.profiles import Profiles
from asynctrt.signature import Signature
from asynctrt.spec import Array, InputSpec, Shape, Shapes

STYLES = 3
"""A seed's remainder says whether floats are from -2 to 2, from 0 to 1, or from -6 to 6. Booleans
are mostly false in the second, and otherwise mostly true."""
_GRAINS = (3, 12, 48)  # Noise alone looks like nothing to a model of pictures or sound.


def exercise(profiles: Profiles, shapes: Shapes, seed: int) -> list[Array]:
    """The data inputs. Each depends on its name, so their order does not matter."""
    defaults, arrays = profiles.defaults(), []
    for spec, shape in zip(profiles.data, shapes, strict=False):
        random = np.random.RandomState([seed, *spec.name.encode()])
        if spec.name in defaults and defaults[spec.name].shape == shape:
            arrays.append(defaults[spec.name])
        else:
            values = _values(random, profiles, spec, shape, seed % STYLES)
            arrays.append(np.asarray(values).astype(spec.dtype))
    return arrays


def take_rows(signature: Signature, arrays: Sequence[Array], rows: Array) -> list[Array]:
    """These rows of each data input that has any. A number past the end starts over."""
    pairs = zip(arrays, signature.inputs, strict=True)
    return [a if x.batch is None else a.take(rows, x.batch, mode="wrap") for a, x in pairs]


def _values(
    random: np.random.RandomState,
    profiles: Profiles,
    spec: InputSpec,
    shape: Shape,
    style: int,
) -> Array:
    if bounds := [bound for bound in profiles.findings.bounds if bound.input == spec.name]:
        low, high = max(b.low for b in bounds), min(b.high for b in bounds)
        low, high = (
            max(low, min(high, 0)),
            min(high, integer_limits(spec.dtype)[1] if spec.dtype.kind in "iu" else high),
        )
        return np.asarray(low + np.floor(random.random_sample(shape) * (high - low + 1)))
    if "mask" in spec.name.lower() or not (
        is_float(spec.dtype) or spec.dtype.name.endswith("int8")
    ):
        return _mask(shape, style != 1 or spec.dtype.kind != "b")
    picture = _picture(random, shape)
    if is_float(spec.dtype):
        return np.asarray(picture if style == 1 else (picture * 4 - 2) * (1 + style))
    low, high = integer_limits(spec.dtype)
    return np.asarray(low + picture * (high - low))


def _mask(shape: Shape, is_shown: bool) -> Array:
    """Ones and zeros are also valid as most indices and lengths. The last row's end is hidden."""
    values = np.full(shape, float(is_shown))
    if len(shape) > 1 and values.size:
        values[-1, ..., shape[-1] - shape[-1] // 3 :] = not is_shown
    return values


def _picture(random: np.random.RandomState, shape: Shape) -> Array:
    """Values from 0 to 1: sharp patches of several sizes on the last two axes, and some noise."""
    total = random.random_sample(shape).astype(np.float32)
    if not math.prod(shape) or (first := max(len(shape) - 2, 1)) >= len(shape):
        return total
    for grain in _GRAINS:
        coarse = [-(-n // grain) if axis >= first else n for axis, n in enumerate(shape)]
        patches = (random.random_sample(coarse) < 0.5).astype(np.float32)
        for axis in range(first, len(shape)):
            patches = patches.take(np.arange(shape[axis]) // grain, axis)
        total += patches
    return total / (len(_GRAINS) + 1)
