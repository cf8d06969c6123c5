"""Integer divisions, of which two kill the process on an x86 CPU.

Those are by zero, which ONNX Runtime checks only in recent versions, and of the least integer by
-1, which it does not check. A guard makes either one fail as an index out of range does.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from asynctrt.graph.ir_model import graphs_in
from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.types import infer_types

_GUARD = "an integer is divided by zero, or the least one by -1"


def trapping_divisions(model: ir.Model) -> list[ir.Node]:
    """Those that the values of a request could make fail. Arithmetic on shapes is left out."""
    nodes = list(model.graph.all_nodes())
    from_data = {value for graph in model.graphs() for value in graph.inputs}
    found = []
    for node in nodes:
        is_fed = bool(graphs_in(node)) or not from_data.isdisjoint(node.inputs)
        if is_fed and node.op_type not in ("Shape", "Size"):
            from_data.update(node.outputs)
            if node.op_type in ("Div", "Mod") and not node.domain and _may_trap(node.inputs[1]):
                found.append(node)
    if found:
        infer_types(model)
    return [node for node in found if (dtype := node.outputs[0].dtype) and dtype.is_integer()]


def guard_divisions(model: ir.Model) -> None:
    """The divisor is multiplied by a 1 from a table, whose index is out of range for a bad pair."""
    for number, node in enumerate(trapping_divisions(model)):
        dtype, added = node.outputs[0].dtype or ir.DataType.INT64, Nodes()
        add, constant = added.add, partial(added.constant, dtype=np.int64)
        left, right = (add("Cast", value, to=ir.DataType.INT64) for value in node.inputs)
        is_bad = add("Equal", right, constant(0))
        if dtype in (ir.DataType.INT32, ir.DataType.INT64):  # Narrower ones are widened first.
            ends = add("Equal", left, constant(dtype.min)), add("Equal", right, constant(-1))
            is_bad = add("Or", is_bad, add("And", *ends))
        one = add("Gather", constant([1]), add("Cast", is_bad, to=ir.DataType.INT64))
        added[-1].name = f"{_GUARD} ({number})"
        node.replace_input_with(1, add("Cast", add("Mul", right, one), to=dtype))
        node.prepend(added)


def _may_trap(divisor: ir.Value | None) -> bool:
    is_fixed = divisor is not None and not divisor.is_graph_input()
    tensor = ir.convenience.get_const_tensor(divisor) if divisor and is_fixed else None
    if tensor is None or not tensor.dtype.is_integer():
        return tensor is None
    return tensor.size > 1 or tensor.numpy().item() in (0, -1)
