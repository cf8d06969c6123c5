"""Whether each row of the outputs comes from that row of the inputs alone, and where it lies.

Two runs settle it for one size of batch. If the first row is as it is alone, and moving every row
on by one place moves every answer with it, then each place in turn is as good as the first.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from asynctrt.findings import Verdict
from asynctrt.graph.analysis.evaluation import Trace, culprit, lacks
from asynctrt.graph.analysis.probe import Probe
from asynctrt.graph.analysis.symbols import Misfit, Symbols
from asynctrt.graph.ir_model import describe

_MOST_ROWS = 1024
# Each takes one scale from a whole tensor. They are looked for where the graph cannot be followed.
_QUANTISERS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}


class Rows(NamedTuple):
    output_axes: Mapping[str, int]
    verdict: Verdict


class _Mixed(Exception):
    pass


def study_rows(probe: Probe, low: int, high: int) -> Rows:
    """The model must run on `low` rows."""
    study, high = _Study(probe, low), min(high, _MOST_ROWS)
    try:
        for size in sorted({min(low + 1, high), high, *range(low + 1, high)[: probe.spare_runs]}):
            study.compare(size)
    except _Mixed as reason:
        return Rows(study.axes, Verdict("refuted", str(reason)))
    return Rows(study.axes, Verdict("open" if study.gap else "proven", study.gap))


class _Study:
    def __init__(self, probe: Probe, low: int) -> None:
        self._probe, self._low = probe, low
        self._alone = self._among_strangers(0, low)
        self.axes: dict[str, int] = {}
        self.gap = self._alone.gap()

    def compare(self, size: int) -> None:
        rows = list(range(size))
        try:
            batch, moved = self._probe.run(rows), self._probe.run(rows[-1:] + rows[:-1])
        except Misfit as reason:
            raise _Mixed(f"the model cannot run on {size} rows: {reason}") from None
        self.gap = self.gap or batch.gap()
        for name, value in self._probe.evaluator.outputs.items():
            alone, first, second = (t.values.get(value) for t in (self._alone, batch, moved))
            if not (alone and first and second):
                continue
            axis = self.axes[name] = self._axis(name, alone, first, size)
            follows = second.equals(first.having(first.shape, np.roll(first.cells, 1, axis)))
            if not (follows and _row(first, axis, 0).equals(_row(alone, axis, 0))):
                cause = "the size of the batch" if follows else "its position in the batch"
                for place in (0, size - 1):
                    other = self._among_strangers(place, size).values[value]
                    if not _row(other, axis, place).equals(_row(first, axis, place)):
                        cause = "the other rows"
                where = self._where(value, moved if size > self._low else batch)
                raise _Mixed(f"a row of output {name!r} changes with {cause}{where}")
        if batch.lost:
            self._check_what_was_not_followed(batch)

    def _among_strangers(self, place: int, size: int) -> Trace:
        return self._probe.run([n if n == place else _MOST_ROWS + n for n in range(size)])

    def _axis(self, name: str, alone: Symbols, batch: Symbols, size: int) -> int:
        axes = [
            axis
            for axis, length in enumerate(batch.shape)
            if length == size
            and alone.shape == (*batch.shape[:axis], self._low, *batch.shape[axis + 1 :])
        ]
        given = self._probe.batch_axes.get(name, -1)
        if not axes or given not in (-1, *axes):
            node = self._probe.evaluator.outputs[name].producer()
            raise _Mixed(
                f"output {name!r} has shape {batch.shape} for {size} rows, so it cannot be split "
                f"by row{f'; it comes from {describe(node)}' if node else ''}"
            )
        return max(axes, key=lambda axis: (axis == given, batch.cells.shape[axis] > 1))

    def _where(self, value: ir.Value, batch: Trace) -> str:
        """Beside strangers, only a row's own symbols are known to belong in a value."""
        own = self._alone
        if self._low > 1:
            again = self._probe.run([0, *range(2 * _MOST_ROWS, 2 * _MOST_ROWS + self._low - 1)])
            node = culprit(value, lambda v: _shares_nothing(again, own, v))
        else:
            node = culprit(value, lambda v: lacks(batch, own, v))
        return f", at {describe(node)}" if node else ""

    def _check_what_was_not_followed(self, batch: Trace) -> None:
        evaluator = self._probe.evaluator
        for node in evaluator.nodes:
            unseen = node in batch.lost or any(v and v not in batch.values for v in node.inputs)
            if unseen and node.op_type in _QUANTISERS and node.graph is evaluator.graph:
                raise _Mixed(f"{describe(node)} takes one scale from all the rows")
            for value in node.inputs if unseen and self._low == 1 else ():
                if value is not None and lacks(batch, self._alone, value):
                    raise _Mixed(f"a row changes with the batch{self._where(value, batch)}")


def _row(tensor: Symbols, axis: int, place: int) -> Symbols:
    return tensor.cut(axis, slice(place, place + 1))


def _shares_nothing(a: Trace, b: Trace, value: ir.Value) -> bool:
    first, second = a.values.get(value), b.values.get(value)
    return bool(first and second and not np.isin(first.cells, second.cells).any())
