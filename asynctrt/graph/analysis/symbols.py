"""Tensors whose elements are numbers where those are known, and otherwise symbols.

A symbol is a hash of how its element was computed. So two runs that end in the same symbol compute
the same thing, whatever the inputs' values. Each element is a 64-bit cell: a float64, or a NaN that
carries the hash. An axis along which all cells are alike is stored with length one, which makes a
run of a large model cost about as much as one of its tokens.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from asynctrt.findings import HIDDEN_BELOW
from asynctrt.spec import Array, Shape

MOST_CELLS = 1 << 22

_NAN = np.uint64(0x7FF8 << 48)
_SIGN = np.uint64(1 << 63)
_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_LARGEST_INTEGER = 1 << 62


class Misfit(Exception):
    """The model cannot run on these shapes."""


class Lost(Exception):
    """A node's outputs cannot be worked out."""


class TooLarge(Lost):
    """The symbols would take more than MOST_CELLS."""


@dataclass(frozen=True, slots=True)
class Symbols:
    shape: Shape
    dtype: np.dtype[Any]
    cells: Array
    """This broadcasts to `shape`, and has that rank."""
    varies: bool = False
    """Whether it is computed from an input's values."""

    @classmethod
    def of(cls, values: Any, dtype: Any = None) -> "Symbols":
        array = np.asarray(values, dtype)
        return cls(array.shape, array.dtype, compact(number_cells(array)))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_known(self) -> bool:
        return 0 in self.shape or bool(known(self.cells).all())

    @property
    def is_weight(self) -> bool:
        """One symbol stands for all its elements, so whatever picks some must mark which."""
        return not (self.varies or self.is_known)

    def having(self, shape: Iterable[int], cells: Array, dtype: Any = None) -> "Symbols":
        shape = tuple(shape)
        if 0 in shape:
            cells = np.zeros((1,) * len(shape), np.uint64)
        return replace(
            self, shape=shape, cells=np.asarray(cells), dtype=np.dtype(dtype or self.dtype)
        )

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise Misfit(f"shape {self.shape} has no axis {axis}")
        return axis % self.rank

    def spread(self, axes: Iterable[int]) -> Array:
        """The cells, with these axes at their full length."""
        chosen = set(axes)
        lengths = enumerate(zip(self.shape, self.cells.shape, strict=True))
        shape = [full if axis in chosen else own for axis, (full, own) in lengths]
        check_size(shape)
        return np.broadcast_to(self.cells, shape)

    def numbers(self) -> Array:
        if not self.is_known:
            raise Lost("it takes a shape or an index from the data")
        return self.spread(range(self.rank)).view(np.float64)

    def integers(self) -> list[int]:
        return list(map(int, as_integers(self.numbers()).flat))

    def ranked(self, rank: int) -> Array:
        return self.cells.reshape((1,) * (rank - self.rank) + self.cells.shape)

    def reshaped(self, shape: Sequence[int]) -> "Symbols":
        """Only the runs of axes that are cut up afresh, and are not all alike, are spread."""
        if math.prod(shape) != math.prod(self.shape) or min(shape, default=0) < 0:
            raise Misfit(f"shape {self.shape} cannot become {tuple(shape)}")
        if 0 in shape:
            return self.having(shape, self.cells)
        spread: list[int] = []
        stored: list[int] = []
        old = new = 0
        while len(stored) < len(shape):
            first, have, want = old, 1, shape[new]
            new += 1
            while have != want:
                if have < want:
                    have, old = have * self.shape[old], old + 1
                else:
                    want, new = want * shape[new], new + 1
            if math.prod(self.cells.shape[first:old]) > 1:
                spread += range(first, old)
                stored += shape[len(stored) : new]
            else:
                stored += [1] * (new - len(stored))
        return self.having(shape, compact(self.spread(spread).reshape(stored)))

    def total(self, axes: Iterable[int], terms: Array | None = None) -> Array:
        """A hash of the cells along these axes, in their order. A term of zero is left out."""
        terms = stir(self.cells + _ODD[0]) if terms is None else terms
        for axis in axes:
            along = places(self.shape[axis], axis, self.rank)
            weights: Array = stir(along + _ODD[1]) | np.uint64(1)
            if terms.shape[axis] == 1:
                weights = weights.sum(axis, keepdims=True)
            terms = stir((terms * weights).sum(axis, keepdims=True))
        return terms

    def whole(self) -> Array:
        """One hash for all of it."""
        return self.total(range(self.rank)).reshape(())

    def equals(self, other: "Symbols") -> bool:
        return self.shape == other.shape and (
            0 in self.shape or bool((self.cells == other.cells).all())
        )

    def cut(self, axis: int, index: slice) -> "Symbols":
        shape = list(self.shape)
        shape[axis] = len(range(*index.indices(shape[axis])))
        if self.cells.shape[axis] == 1:
            return self.having(shape, self.cells)
        return self.having(shape, self.cells[(slice(None),) * axis + (index,)])


def check_size(shape: Iterable[int]) -> None:
    if math.prod(shape) > MOST_CELLS:
        raise TooLarge("its tensors are too large to follow")


def salt(*parts: object) -> Array:
    digest = hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()
    return np.array(int.from_bytes(digest, "little"), np.uint64)


def stir(cells: Array) -> Array:
    """Scrambles the bits. Only zero gives zero."""
    for odd in _ODD:
        cells = (cells ^ cells >> np.uint64(32)) * odd
    return np.asarray(cells ^ cells >> np.uint64(29))


def symbol(first: Array, *rest: Array) -> Array:
    """The cells for some function of these, which broadcast together."""
    check_size(np.broadcast_shapes(first.shape, *(cells.shape for cells in rest)))
    for cells in rest:
        first = stir(first * _ODD[1] + cells)
    return np.asarray(first >> np.uint64(13) | _NAN)


def places(length: int, axis: int, rank: int) -> Array:
    check_size([length])
    return np.arange(length, dtype=np.uint64).reshape(
        [length if n == axis else 1 for n in range(rank)]
    )


def number_cells(values: Any) -> Array:
    numbers = np.asarray(np.asarray(values).astype(np.float64) + 0.0)  # The sum turns -0 into 0.
    return np.where(np.isnan(numbers), _NAN, numbers.view(np.uint64))


def as_integers(numbers: Array) -> Array:
    return np.asarray(np.clip(numbers, -_LARGEST_INTEGER, _LARGEST_INTEGER)).astype(np.int64)


def known(cells: Array) -> Array:
    return np.asarray(~np.isnan(cells.view(np.float64)))


def hidden(cells: Array) -> Array:
    """Which are so low that a softmax ignores them: such numbers, and sums with one."""
    return np.asarray((cells.view(np.float64) <= HIDDEN_BELOW) | (cells >= (_NAN | _SIGN)))


def hide(cells: Array, where: Array) -> Array:
    return np.where(where & ~known(cells), cells | _SIGN, cells)


def compact(cells: Array) -> Array:
    for axis, length in enumerate(cells.shape):
        if length > 1:
            first, last = (cells[(slice(None),) * axis + (end,)] for end in np.s_[:1, -1:])
            if (first == last).all() and (cells == first).all():
                cells = first
    return cells
