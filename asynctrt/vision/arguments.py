"""Checking the numbers and choices that users pass."""

import operator
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from asynctrt.errors import InputError
from asynctrt.spec import Array

Size: TypeAlias = tuple[int, int]
"""A width and a height."""

# Up to here, float32 places a sample to within 1/256 of a pixel.
LONGEST_SIDE = 1 << 16


def whole(name: str, value: Any, low: int = 1, high: int = (1 << 63) - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if not low <= number <= high:
        bound = f"at least {low}" if number < low else f"at most {high}"
        raise InputError(f"{name} must be {bound}, not {number}")
    return number


def as_size(name: str, value: Any) -> Size:
    try:
        width, height = value
    except (TypeError, ValueError):
        raise InputError(f"{name} must be (width, height), not {value!r}") from None
    return whole("width", width, 1, LONGEST_SIDE), whole("height", height, 1, LONGEST_SIDE)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def real_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "iufV":
            return array.astype(np.float64, copy=False)
        reason = f"it holds {array.dtype}"
    except (TypeError, ValueError, RuntimeError) as error:
        reason = str(error)
    raise InputError(f"{name} must be real numbers on the host: {reason}")
