"""Shapes and strides: where a view's elements lie. Strides are in bytes, as in numpy."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from asynctrt.errors import InputError
from asynctrt.spec import Shape

Strides: TypeAlias = tuple[int, ...]


def as_integers(name: str, given: Any) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    try:
        return tuple(map(operator.index, given if np.iterable(given) else (given,)))
    except TypeError:
        raise InputError(f"{name} must be integers, not {given!r}") from None


@functools.lru_cache(1024)
def packed_strides(shape: Shape, itemsize: int) -> Strides:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


def is_packed(shape: Shape, strides: Strides, itemsize: int) -> bool:
    packed = packed_strides(shape, itemsize)
    if strides == packed or 0 in shape:
        return True
    return all(a == b or n == 1 for a, b, n in zip(strides, packed, shape, strict=True))


def extent(shape: Shape, strides: Strides, itemsize: int) -> tuple[int, int]:
    """The range of bytes that the elements span, relative to the first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize


def merge_axes(shape: Shape, *all_strides: Strides) -> list[tuple[int, ...]]:
    """The fewest axes that visit the same elements, innermost first, as (length, *strides)."""
    axes: list[tuple[int, ...]] = []
    for length, *strides in reversed(list(zip(shape, *all_strides, strict=True))):
        if length == 1:
            continue
        if axes and strides == [axes[-1][0] * inner for inner in axes[-1][1:]]:
            axes[-1] = (axes[-1][0] * length, *axes[-1][1:])
        else:
            axes.append((length, *strides))
    return axes


def index(shape: Shape, strides: Strides, key: object) -> tuple[int, Shape, Strides]:
    """numpy's basic indexing. Returns the view's offset, shape and strides."""
    offset = axis = 0
    axes = []
    for item in _one_for_each_axis(key, len(shape)):
        if item is None:
            axes.append((1, 0))
            continue
        length, stride = shape[axis], strides[axis]
        if isinstance(item, slice):
            chosen = _sliced(item, length) or range(0)
            offset += chosen.start * stride
            axes.append((len(chosen), chosen.step * stride))
        else:
            position = _position(item)
            if not -length <= position < length:
                raise IndexError(f"index {position} is outside axis {axis}, of length {length}")
            offset += position % length * stride
        axis += 1
    return offset, tuple(n for n, _ in axes), tuple(stride for _, stride in axes)


def reshape(shape: Shape, strides: Strides, itemsize: int, wanted: Shape) -> tuple[Shape, Strides]:
    size, known = math.prod(shape), math.prod(n for n in wanted if n != -1)
    new = wanted
    if wanted.count(-1) == 1 and known:
        new = tuple(size // known if n == -1 else n for n in wanted)
    if min(new, default=0) < 0 or math.prod(new) != size:
        raise InputError(f"cannot reshape a tensor of shape {shape} to {wanted}")
    if new == shape:
        return shape, strides
    if not size:
        return new, packed_strides(new, itemsize)

    # Each evenly spaced run of elements must be cut exactly into some of the new axes.
    runs = iter(merge_axes(shape, strides))
    left, stride = 1, itemsize
    found = []
    for length in reversed(new):
        if left == 1 and length > 1:
            left, stride = next(runs)
        if left % length:
            raise InputError(
                f"a tensor of shape {shape} and strides {strides} cannot be viewed as {new}; "
                "use tensor.copy().reshape(...)"
            )
        found.append(stride)
        left, stride = left // length, stride * length
    return new, tuple(reversed(found))


def transpose(shape: Shape, strides: Strides, axes: Sequence[int]) -> tuple[Shape, Strides]:
    rank = len(shape)
    order = [axis + rank if axis < 0 else axis for axis in axes]
    if sorted(order) != list(range(rank)):
        raise InputError(f"{tuple(axes)} does not name each of the tensor's {rank} axes once")
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


def _one_for_each_axis(key: object, rank: int) -> list[object]:
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    named = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("an index may hold only one ellipsis")
    if named > rank:
        raise IndexError(f"{named} indices are too many for a tensor with {rank} axes")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (rank - named)
    return items


def _sliced(item: slice, length: int) -> range:
    try:
        return range(length)[item]
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot slice by {item}: {error}") from None


def _position(item: Any) -> int:
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    raise InputError(
        f"a tensor is indexed by integers, slices, None and ..., not by a {type(item).__name__}; "
        "for other indexing, pass it to numpy, torch or CuPy"
    )
