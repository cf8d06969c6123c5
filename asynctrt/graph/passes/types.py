"""The element type of each tensor, which a file need not state."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from asynctrt.graph.ir_model import graphs_in


def infer_types(model: ir.Model) -> None:
    """One node at a time, since ONNX's inference of a whole model would copy the weights."""
    for node in model.graph.all_nodes():
        infer_node(node, model)


def infer_node(node: ir.Node, model: ir.Model) -> None:
    node.version = node.version or model.opset_imports.get(node.domain)
    schema = schema_of(node)
    if schema is None or all(value.dtype is not None for value in node.outputs):
        return
    bound = {
        parameter_of(schema.inputs, place): value.dtype
        for place, value in enumerate(node.inputs)
        if value is not None and value.dtype is not None
    }
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    for place, value in enumerate(node.outputs):
        parameter = parameter_of(schema.outputs, place)
        dtype = _stated_type(node, place) or (None if graphs_in(node) else bound.get(parameter))
        if dtype is None and len(only := allowed.get(parameter, [parameter])) == 1:
            dtype = ir.DataType.__members__.get(only[0][len("tensor(") : -1].upper())
        if value.dtype is None and dtype is not None:
            value.dtype = dtype


def _stated_type(node: ir.Node, place: int) -> ir.DataType | None:
    attributes = node.attributes
    if (
        node.op_type == "Constant"
        and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None
    ):
        return tensor.dtype
    if node.op_type == "ConstantOfShape":
        return attributes["value"].as_tensor().dtype if "value" in attributes else ir.DataType.FLOAT
    if node.op_type == "Cast":
        return ir.DataType(attributes["to"].as_int())
    if node.op_type in ("If", "Loop", "Scan"):  # A loop's body first gives its condition.
        return graphs_in(node)[0].outputs[place + (node.op_type == "Loop")].dtype
    return None


def schema_of(node: ir.Node) -> onnx.defs.OpSchema | None:
    """After `infer_types`."""
    try:
        return onnx.defs.get_schema(node.op_type, node.version or 0, node.domain)
    except onnx.defs.SchemaError:
        return None


def parameter_of(formal: Sequence[onnx.defs.OpSchema.FormalParameter], place: int) -> str:
    return formal[min(place, len(formal) - 1)].type_str if formal else ""
