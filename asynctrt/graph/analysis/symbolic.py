"""A tensor as the analysis knows it: at every size at once, and for any values.

A run follows one free axis of the inputs, which is either the rows or a padded length. Wherever
that axis turns up in a tensor, the tensor has a `Mark`. Unless it has a `Fault`, this holds:

- **Rows.** Its part for each row is the tensor that the row would have by itself.
- **Padding.** Cut back along its marks, it is the tensor that the request would have unpadded.

So a tensor with neither marks nor a fault does not depend on that axis at all.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from asynctrt.graph.analysis import spans
from asynctrt.graph.analysis.sizes import Dim, Size, axes_in, ends, equal, product
from asynctrt.graph.analysis.spans import ANY, Span
from asynctrt.spec import Array

MOST_VALUES = 1 << 14
OTHER_ROWS, POSITION, BATCH_SIZE = (
    "the other rows",
    "its position in the batch",
    "the size of the batch",
)


class Misfit(Exception):
    """The model cannot run on these shapes."""


class Lost(Exception):
    """A node's outputs cannot be worked out."""


class Fault(NamedTuple):
    node: ir.Node
    cause: str
    """What a row comes to depend on there."""


class Mark(NamedTuple):
    """An axis that is `outer` runs, each of `length` rows or places, each of `inner` elements."""

    length: Dim
    outer: Dim = 1
    inner: Dim = 1
    fill: Span = ANY
    """The values that lie in this axis's padding, and in no other's."""

    @property
    def is_plain(self) -> bool:
        return self.outer == self.inner == 1

    def matches(self, other: "Mark") -> bool:
        return all(map(equal, self[:3], other[:3]))


class Ramp(NamedTuple):
    """Each value is `start`, plus its place along each axis times that axis's slope."""

    start: Dim
    slopes: tuple[Dim, ...]


@dataclass(frozen=True, slots=True)
class Symbolic:
    shape: tuple[Dim, ...]
    dtype: np.dtype[Any]
    values: Array | None = None
    """If they are known. An array of objects has sizes in it."""
    span: Span = ANY
    """Of the values that are not padding."""
    marks: Mapping[int, Mark] = field(default_factory=dict)
    has_wild_corner: bool = False
    """Whether a value that lies in the padding of two axes may be NaN."""
    repeats: frozenset[int] = frozenset()
    """The axes along which it is the same throughout."""
    fault: Fault | None = None
    varies: bool = False
    """Whether it is computed from an input's values."""
    # The rest follow the index arithmetic that exporters write.
    shift: Dim = 0
    """Each row's part is what it would be alone, plus the row's number times this."""
    below: Dim | None = None
    """Apart from the shift, each value is from 0 to just under this."""
    ramp: Ramp | None = None
    columns: tuple["Symbolic", ...] = ()
    """Tensors of width one that were joined on the last axis to make it."""

    @classmethod
    def of(cls, values: Any, dtype: Any = None) -> "Symbolic":
        array = np.asarray(values)
        dtype = np.dtype(dtype or array.dtype)
        if array.dtype != object or not any(isinstance(n, Size) for n in array.flat):
            array = array.astype(dtype, copy=False)
            numbers = array.astype(np.float64)
        else:
            numbers = np.array([ends(n) for n in array.flat], np.float64)
        span = ANY
        if array.size:
            span = spans.hull(*map(spans.exactly, map(float, (numbers.min(), numbers.max()))))
        alike = range(array.ndim) if array.dtype != object and span.number is not None else ()
        return cls(array.shape, dtype, array, span, repeats=frozenset(alike))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        """How many values it has, at the least."""
        return math.prod(n if isinstance(n, int) else int(max(ends(n)[0], 0)) for n in self.shape)

    @property
    def junk(self) -> Span:
        """All that its padding may hold."""
        fills = [mark.fill for mark in self.marks.values()]
        return spans.WILD if self.has_wild_corner else spans.hull(*fills) if fills else ANY

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise Misfit(f"shape {self.shape} has no axis {axis}")
        return axis % self.rank

    def items(self) -> list[Any]:
        if self.values is None:
            raise Lost("it takes a shape or an index from the data")
        return list(self.values.ravel().tolist())

    def fill(self, axis: int | None) -> Span:
        """What it puts into the padding of another tensor's axis, which this one lines up with.

        Without a mark there, it gives the padding what it gives the real places. An infinity that
        made the padding NaN would do the same to those.
        """
        if axis in self.marks:
            return self.marks[axis or 0].fill
        return self.span if self.span.number is not None else self.span.finite()

    def with_marks(self, marks: Mapping[int, Mark]) -> "Symbolic":
        return replace(self, marks=marks)

    def unmarked(self, axes: Iterable[int]) -> "Symbolic":
        gone = set(axes)
        return self.with_marks({a: mark for a, mark in self.marks.items() if a not in gone})


def is_small(shape: Sequence[Dim]) -> bool:
    """Whether a tensor's values are worth working out."""
    count = product(shape)
    return isinstance(count, int) and count <= MOST_VALUES and not any(map(axes_in, shape))
