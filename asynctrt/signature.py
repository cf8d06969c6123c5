"""Where each tensor's rows lie, and which of its axes are padded.

Whatever counts, joins or cuts rows asks a `Signature`, and assumes no axis of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from asynctrt.findings import PaddingPlan
from asynctrt.spec import FREE, Array, InputSpec, Shape, Shapes, TensorSpec

Index: TypeAlias = tuple[slice, ...]

_ALL = slice(None)


@dataclass(frozen=True, slots=True)
class Axes:
    """One tensor's. It has no rows if `batch` is None, or if its rank is too low for that axis."""

    batch: int | None = 0
    padded: tuple[tuple[int, int], ...] = ()
    """Each padded axis, and which of the model's padded lengths it has."""

    def rows(self, shape: Shape) -> int | None:
        return shape[self.batch] if self.batch is not None and self.batch < len(shape) else None

    def with_rows(self, shape: Shape, rows: int) -> Shape:
        axis = self.batch
        if axis is None or axis >= len(shape):
            return shape
        return (*shape[:axis], rows, *shape[axis + 1 :])

    def with_lengths(self, shape: Shape, lengths: Sequence[int]) -> Shape:
        own = {axis: lengths[which] for axis, which in self.padded}
        return tuple(own.get(axis, length) for axis, length in enumerate(shape))

    def rows_vary(self, spec: InputSpec) -> bool:
        return self.rows(spec.min_shape) != self.rows(spec.max_shape)

    def rows_are_contiguous(self, shape: Shape) -> bool:
        """Whether a run of rows is one range of bytes, in a row-major tensor of this shape."""
        return not self.batch or set(shape[: self.batch]) == {1}

    def span(self, start: int, stop: int) -> Index:
        """The index of these rows."""
        return (_ALL,) * (self.batch or 0) + (slice(start, stop),)

    def each_row(self, array: Array) -> Iterable[Array]:
        """Views of one row each, which keep the batch axis. It is quicker than a `span` each."""
        if not self.batch:
            return array[:, None]
        return np.moveaxis(np.expand_dims(array, self.batch + 1), self.batch, 0)

    def filled(self, shape: Shape) -> Index:
        """The index of what a request of this shape fills, once it is padded."""
        return tuple(_ALL if axis == self.batch else slice(n) for axis, n in enumerate(shape))


_ROWS_FIRST = Axes()


class Signature:
    """A model's axes, by the name of any input or output.

    A launch's `Shapes` begin with those of the data inputs. What follows them has no rows.
    """

    def __init__(self, data_inputs: Sequence[TensorSpec], axes: Mapping[str, Axes]) -> None:
        self._axes = axes
        self.inputs = [self[spec.name] for spec in data_inputs]
        self.shared = [index for index, axes in enumerate(self.inputs) if axes.batch is None]
        """The data inputs that have no rows."""
        self.has_rows_first = all(axes.batch == 0 for axes in self.inputs)

    @classmethod
    def declared(
        cls,
        data_inputs: Sequence[TensorSpec],
        batch_axes: Mapping[str, int | None],
        padding: PaddingPlan | None = None,
    ) -> "Signature":
        """Rows lie on the first axis, except in the tensors that `batch_axes` names."""
        axes = {name: Axes(axis) for name, axis in batch_axes.items()}
        axes |= {spec.name: Axes(None) for spec in data_inputs if not spec.shape}
        for which, padded in enumerate(padding.axes if padding else ()):
            for name, axis in padded.members:
                own = axes.get(name, _ROWS_FIRST)
                axes[name] = Axes(own.batch, (*own.padded, (axis, which)))
        return cls(data_inputs, axes)

    def __getitem__(self, name: str) -> Axes:
        return self._axes.get(name, _ROWS_FIRST)

    def rows(self, shapes: Shapes) -> int:
        """A launch's rows, by its first input that has any. With none, it counts as one row."""
        for axes, shape in zip(self.inputs, shapes, strict=False):
            if (rows := axes.rows(shape)) is not None:
                return rows
        return 1

    def with_rows(self, shapes: Shapes, rows: int) -> Shapes:
        data = [
            axes.with_rows(shape, rows) for axes, shape in zip(self.inputs, shapes, strict=False)
        ]
        return (*data, *shapes[len(data) :])

    def key(self, shapes: Shapes) -> Shapes:
        """What requests must agree in to share a batch: everything but the number of rows."""
        return self.with_rows(shapes, FREE)

    def batch_sizes(self, launches: Iterable[Shapes]) -> dict[Shapes, list[int]]:
        """For each key among these launches, their rows in rising order."""
        sizes: dict[Shapes, list[int]] = {}
        for shapes in sorted(launches, key=self.rows):
            sizes.setdefault(self.key(shapes), []).append(self.rows(shapes))
        return sizes
