"""Hiding the pool's own padding exactly, in a model whose mask only adds a large number.

One input is padded with a sentinel. The graph turns that back into the pad value, and puts an
infinity in the mask wherever it was. So a place that the caller hid stays as the model has it.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from asynctrt.findings import Hidden, Masking
from asynctrt.graph.passes.nodes import Nodes

SENTINELS = {
    **dict.fromkeys(["int32", "int64"], -2_147_483_629),
    **dict.fromkeys(["float32", "float64"], -1_234_567.875),
}


def mask_padding(maskings: Sequence[Masking], model: ir.Model) -> None:
    graph, nodes = model.graph, list(model.graph.all_nodes())
    for masking in maskings:
        carrier = next(value for value in graph.inputs if value.name == masking.input)
        dtype, uses, added = (carrier.dtype or ir.DataType.FLOAT).numpy(), carrier.uses(), Nodes()
        is_padding = _equal(added, carrier, added.constant(masking.sentinel, dtype))
        restored = added.add("Where", is_padding, added.constant(masking.pad, dtype), carrier)
        for node, place in uses:
            if node.op_type not in ("Shape", "Size"):
                node.replace_input_with(place, restored)
        graph.insert_before(graph[0], added)
        made: dict[object, ir.Value] = {}
        for hidden in masking.hidden:
            node, added = nodes[hidden.node], Nodes(model.opset_imports[""])
            if (key := (mask := node.inputs[hidden.operand], *hidden[2:])) not in made:
                places = _lined_up(added, is_padding, len(carrier.shape or ()), masking, hidden)
                infinity = added.constant(math.inf if hidden.is_high else -math.inf, hidden.dtype)
                made[key] = added.add("Where", places, infinity, mask)
                node.prepend(added)
            node.replace_input_with(hidden.operand, made[key])


def _equal(added: Nodes, a: ir.Value, b: ir.Value) -> ir.Value:
    """Before opset 11, Equal takes no floats."""
    if a.dtype is None or not a.dtype.is_floating_point():
        return added.add("Equal", a, b)
    return added.add("Not", added.add("Or", added.add("Less", a, b), added.add("Greater", a, b)))


def _lined_up(
    added: Nodes, places: ir.Value, rank: int, masking: Masking, hidden: Hidden
) -> ir.Value:
    """`places`, with its rows and its length on the axes where the mask has them."""
    targets = {masking.axis: hidden.axis}
    if masking.rows is not None and hidden.rows is not None:
        targets[masking.rows] = hidden.rows
    for axis in reversed(range(rank)):
        if axis not in targets:
            places = added.add("Gather", places, added.constant(0, np.int64), axis=axis)
    if (kept := [targets[axis] for axis in sorted(targets)]) != sorted(kept):
        places = added.add("Transpose", places, perm=[1, 0])
    if not (axes := [axis for axis in range(hidden.rank) if axis not in kept]):
        return places
    return added.add("Unsqueeze", places, axes=axes)
