"""Making a model's inner tensors its outputs, so that they can be compared."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from asynctrt.graph import ir_model
from asynctrt.graph.passes.types import infer_types


def computed_floats(proto: Any) -> dict[str, str]:
    """The float tensors that come from the inputs' values, in order, and the node of each."""
    infer_types(model := ir_model.read(proto))
    from_data, found = {value for value in model.graph.inputs if not value.is_initializer()}, {}
    for node in model.graph:
        if node.op_type not in ("Shape", "Size") and not from_data.isdisjoint(node.inputs):
            from_data.update(node.outputs)
            for value in node.outputs:
                if value.name and value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
                    found[value.name] = ir_model.describe(node)
    return found


def with_outputs(proto: Any, names: Sequence[str]) -> Any:
    infer_types(model := ir_model.read(proto))
    for value in [value for node in model.graph for value in node.outputs]:
        if value.name in names and not value.is_graph_output():
            model.graph.outputs.append(value)
    return ir_model.write(model)
