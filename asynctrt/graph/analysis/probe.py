"""Making symbolic requests of chosen shapes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from asynctrt.findings import Member
from asynctrt.graph.analysis.evaluation import Evaluator, Trace
from asynctrt.graph.analysis.operators.call import Call
from asynctrt.graph.analysis.symbols import Misfit, Symbols
from asynctrt.signature import Axes
from asynctrt.spec import Shape

_NODES_TO_SPEND = 400


@dataclass(frozen=True)
class Probe:
    evaluator: Evaluator
    shapes: Mapping[str, Shape]
    """Those of the data inputs."""
    values: Mapping[str, Symbols]
    """The shape tensors."""
    batch_axes: Mapping[str, int | None]

    @property
    def spare_runs(self) -> int:
        """How many further sizes are worth trying: all for a small graph, and none for a large."""
        nodes = self.evaluator.nodes
        reads_shapes = any(node.op_type in ("Shape", "Size") for node in nodes)
        return _NODES_TO_SPEND // len(nodes) if reads_shapes else 0

    def axes(self, name: str) -> Axes:
        return Axes(self.batch_axes.get(name, 0))

    def with_lengths(self, lengths: Iterable[tuple[Member, int]]) -> "Probe":
        shapes = {name: list(shape) for name, shape in self.shapes.items()}
        for (name, axis), length in lengths:
            shapes[name][axis] = length
        return replace(self, shapes={name: tuple(shape) for name, shape in shapes.items()})

    def with_rows(self, rows: int) -> "Probe":
        shapes = {name: self.axes(name).with_rows(s, rows) for name, s in self.shapes.items()}
        return replace(self, shapes=shapes)

    def feed(self, rows: Sequence[int] | None = None) -> dict[str, Symbols]:
        """`rows` has a number for each row, and rows of one number hold the same values."""
        feed = dict(self.values)
        for name, shape in self.shapes.items():
            axes, marks = self.axes(name), []
            if rows is not None and axes.rows(shape) is not None:
                shape = axes.with_rows(shape, len(rows))
                marks = [np.array(rows, np.uint64).reshape(axes.with_rows((1,) * len(shape), -1))]
            feed[name] = self.evaluator.unknown(name, shape, *marks)
        return feed

    def run(
        self, rows: Sequence[int] | None = None, adjust: Callable[[Call], None] | None = None
    ) -> Trace:
        return self.evaluator.run(self.feed(rows), adjust=adjust)

    def fits(self) -> bool:
        try:
            self.run()
        except Misfit:
            return False
        return True
