"""Finding the operands that tie a graph to one row. Whether they were enough is checked later."""

import numpy as np
import onnx_ir as ir

from asynctrt.findings import Repair
from asynctrt.graph.analysis.evaluation import Trace
from asynctrt.graph.analysis.operators.call import Call, Subject
from asynctrt.graph.analysis.operators.movement import moved, reshaped
from asynctrt.graph.analysis.probe import Probe
from asynctrt.graph.analysis.symbolic import Mark, Misfit, Symbolic

_ROWS = 3
_SIZES, _STATES = 3, (5, 6)  # Operands of Resize, and of a recurrence.


def find_repairs(probe: Probe) -> tuple[Repair, ...] | None:
    """None if the graph cannot be made to run on several rows, or cannot be followed."""
    finder = _Finder(probe)
    try:
        feed = probe.with_rows(_ROWS).feed(marks=dict.fromkeys(probe.row_axes, Mark(_ROWS)))
        batch = probe.evaluator.run(feed, adjust=finder.adjust)
    except Misfit:
        return None
    return None if batch.lost or finder.alone.lost else tuple(dict.fromkeys(finder.repairs))


class _Finder:
    def __init__(self, probe: Probe) -> None:
        self.alone: Trace = probe.run()
        self.repairs: list[Repair] = []
        self._numbers = {node: n for n, node in enumerate(probe.evaluator.graph.all_nodes())}

    def adjust(self, call: Call) -> None:
        node, operator = call.node, call.operator
        grown = {
            index: axis
            for index, (value, tensor) in enumerate(zip(node.inputs, call.inputs, strict=True))
            if tensor is not None and (axis := self._grown_axis(value, tensor)) is not None
        }
        result = self.alone.values.get(node.outputs[0])
        if not grown or result is None:
            return
        if operator == "Reshape" and 0 in grown and call.input(1):
            self._scale(call, 1, _axis_for_rows(call, result), result)
        elif operator == "Resize" and 0 in grown and call.input(_SIZES):
            self._scale(call, _SIZES, grown[0], result)
        elif operator in ("Concat", "LSTM", "GRU", "RNN"):
            axis = next(iter(grown.values()))
            for index in range(len(call.inputs)) if operator == "Concat" else _STATES:
                tensor = call.input(index)
                if tensor and index not in grown and tensor.shape[axis : axis + 1] == (1,):
                    shape = (*tensor.shape[:axis], _ROWS, *tensor.shape[axis + 1 :])
                    call.inputs[index] = moved(tensor, shape, {n: n for n in range(tensor.rank)})
                    self._note(node, index, "Expand", axis, tensor.rank)

    def _grown_axis(self, value: ir.Value | None, tensor: Symbolic) -> int | None:
        before = self.alone.values.get(value) if value is not None else None
        pairs = zip(before.shape if before else (), tensor.shape, strict=False)
        return next((axis for axis, (a, b) in enumerate(pairs) if a != b), None)

    def _scale(self, call: Call, operand: int, axis: int, result: Symbolic) -> None:
        lengths = call.inputs[operand].items()
        if len(lengths) == result.rank and lengths[axis] == result.shape[axis]:
            lengths[axis] *= _ROWS
            call.inputs[operand] = Symbolic.of(lengths, np.int64)
            self._note(call.node, operand, "Mul", axis, result.rank)

    def _note(self, node: ir.Node, operand: int, operator: str, axis: int, rank: int) -> None:
        self.repairs.append(Repair(self._numbers[node], operand, operator, axis, rank))


def _axis_for_rows(call: Call, alone: Symbolic) -> int:
    """The axis of a Reshape's result that can take the rows and leave the first one as it was.

    Several may. Exporters fold rows into heads or steps, outermost if they can, and not into the
    last axis, which has the features.
    """
    ways = []
    for axis, length in enumerate(alone.shape):
        shape = (*alone.shape[:axis], length * _ROWS, *alone.shape[axis + 1 :])
        if mark := reshaped(Call(call.node, call.opset, [], Subject()), call.x, shape).marks.get(
            axis
        ):
            ways.append((length != 1, axis == alone.rank - 1, mark.outer != 1, axis))
    if not ways:
        raise Misfit("its rows cannot be kept apart")
    return min(ways)[-1]
