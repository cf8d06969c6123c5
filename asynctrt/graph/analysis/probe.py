"""Requests to run a graph on: one of chosen shapes, or all that a pool takes at once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from asynctrt.findings import Member
from asynctrt.graph.analysis.evaluation import Evaluator, Trace
from asynctrt.graph.analysis.operators.call import Call
from asynctrt.graph.analysis.sizes import Axis, Dim
from asynctrt.graph.analysis.symbolic import Mark, Misfit, Symbolic
from asynctrt.signature import Axes
from asynctrt.spec import Shape


class Range(NamedTuple):
    """Axes that have one length in any request, and the least and the most that it may be."""

    members: tuple[Member, ...]
    low: int
    high: int


@dataclass(frozen=True)
class Probe:
    evaluator: Evaluator
    shapes: Mapping[str, Shape]
    """Those of the data inputs."""
    values: Mapping[str, Symbolic]
    """The shape tensors."""
    batch_axes: Mapping[str, int | None]

    def axes(self, name: str) -> Axes:
        return Axes(self.batch_axes.get(name, 0))

    @property
    def row_axes(self) -> tuple[Member, ...]:
        found = ((name, self.axes(name).batch) for name in self.shapes)
        return tuple((n, axis) for n, axis in found if axis is not None and self.shapes[n])

    def with_lengths(self, lengths: Iterable[tuple[Member, int]]) -> "Probe":
        shapes = {name: list(shape) for name, shape in self.shapes.items()}
        for (name, axis), length in lengths:
            shapes[name][axis] = length
        return replace(self, shapes={name: tuple(shape) for name, shape in shapes.items()})

    def with_rows(self, rows: int) -> "Probe":
        return self.with_lengths((member, rows) for member in self.row_axes)

    def with_any_values(self, ends: Mapping[str, tuple[Shape, Shape]]) -> "Probe":
        """Each shape tensor whose values are needed takes all from its least to its greatest."""
        values = dict(self.values)
        for name, tensor in self.values.items():
            if tensor.values is not None:
                items = [a if a == b else Axis(a, b).size for a, b in zip(*ends[name], strict=True)]
                values[name] = Symbolic.of(
                    np.array(items, object).reshape(tensor.values.shape), tensor.dtype
                )
        return replace(self, values=values)

    def feed(
        self, lengths: Mapping[Member, Dim] = {}, marks: Mapping[Member, Mark] = {}
    ) -> dict[str, Symbolic]:
        """With these lengths in place of its own."""
        feed = dict(self.values)
        for name, shape in self.shapes.items():
            own = [lengths.get((name, axis), length) for axis, length in enumerate(shape)]
            marked = {axis: mark for (other, axis), mark in marks.items() if other == name}
            feed[name] = self.evaluator.unknown(name, own).with_marks(marked)
        return feed

    def run(self, adjust: Callable[[Call], None] | None = None) -> Trace:
        return self.evaluator.run(self.feed(), adjust=adjust)

    def fits(self) -> bool:
        try:
            self.run()
        except Misfit:
            return False
        return True


def any_lengths(ranges: Sequence[Range]) -> dict[Member, Dim]:
    """A new variable for each range. A later range takes its members from an earlier one."""
    lengths: dict[Member, Dim] = {}
    for members, low, high in ranges:
        length = low if low >= high else Axis(low, high, members[0]).size
        lengths |= dict.fromkeys(members, length)
    return lengths
