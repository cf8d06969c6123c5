"""Operators that TensorRT gets wrong, or crashes on, as they are exported."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from asynctrt.graph.onnx_file import IN_PLACE_OF
from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.types import infer_types, schema_of

MENDED = "LogSoftmax", "ReduceLogSumExp", "Attention", "Tile"
_MOST_COPIES = 8
_ONE_AXIS, _AXES_AS_AN_INPUT = 13, 18  # From these opsets on.


def steady_logarithms(model: ir.Model) -> None:
    """TensorRT takes the logarithm of exponentials, which is infinite for scores 100 apart."""
    nodes = [n for n in model.graph.all_nodes() if n.op_type in ("LogSoftmax", "ReduceLogSumExp")]
    if nodes:
        infer_types(model)
    for node in nodes:
        x, opset, added = node.inputs[0], model.opset_imports.get("", 0), Nodes()
        if node.domain or x is None or x.dtype is None or not x.dtype.is_floating_point():
            continue
        if node.op_type == "ReduceLogSumExp":
            result = _of_a_sum(added, x, node)
        elif (axes := _axes(node, opset)) is not None:
            operands = [added.constant(axes, np.int64)] * (opset >= _AXES_AS_AN_INPUT)
            settings = {} if operands else {"axes": axes}
            shifted = added.add("Sub", x, added.add("ReduceMax", x, *operands, **settings))
            total = added.add("ReduceLogSumExp", shifted, *operands, **settings)
            result = added.add("Sub", shifted, total)
        else:
            continue
        _replace(node, added, result)


def join_copies(model: ir.Model) -> None:
    """TensorRT's Tile ends the process for some lengths of a free axis, and its Concat does not."""
    for node in [n for n in model.graph.all_nodes() if n.op_type == "Tile" and not n.domain]:
        result, added = node.inputs[0], Nodes()
        times = node.inputs[1] and ir.convenience.get_const_tensor(node.inputs[1])
        if (
            times
            and not isinstance(times, ir.ExternalTensor)
            and 1 < times.numpy().prod() <= _MOST_COPIES
        ):
            for axis, count in enumerate(times.numpy().tolist()):
                result = added.add("Concat", *[result] * count, axis=axis) if count > 1 else result
            _replace(node, added, result)


def spell_out_attention(model: ir.Model) -> None:
    """By ONNX's own body. TensorRT-RTX's Attention ends the process for some sizes."""
    if nodes := [n for n in model.graph.all_nodes() if n.op_type == "Attention" and not n.domain]:
        infer_types(model)
    for number, node in enumerate(nodes):
        schema, dtypes = schema_of(node), [v.dtype if v else ir.DataType.BOOL for v in node.inputs]
        if schema is None or None in dtypes:
            continue
        types = [onnx.helper.make_tensor_type_proto(int(own or 0), None) for own in dtypes]
        body = schema.get_context_dependent_function(  # type: ignore[attr-defined]
            ir.to_proto(node).SerializeToString(), [own.SerializeToString() for own in types]
        )
        proto = onnx.FunctionProto.FromString(body)
        del proto.output[len(node.outputs) :]  # It names all, but computes only those in use.
        for place, value in enumerate(node.outputs):
            if not value.name:
                proto.node.append(onnx.helper.make_node("Identity", ["Q"], [f"unused{place}"]))
                proto.output[place] = f"unused{place}"
        if any(own.op_type == "ReduceMax" for own in proto.node):  # It looks for hidden rows.
            _hide_wholly(node)
        function = ir.serde.deserialize_function(proto)
        function.opset_imports.update(model.opset_imports)
        function.name = node.op_type = f"Attention{IN_PLACE_OF}{number}"
        model.functions[function.identifier()] = function
    if model.functions:
        common.InlinePass()(model)
        common.RemoveUnusedNodesPass()(model)


def _hide_wholly(node: ir.Node) -> None:
    """ONNX Runtime takes a mask's least number for an infinity, so a row of them gives zeros."""
    mask, added = node.inputs[3] if node.inputs[3:] else None, Nodes()
    if mask is not None and mask.dtype is not None and mask.dtype.is_floating_point():
        least, hidden = (added.constant(n, mask.dtype.numpy()) for n in (mask.dtype.min, -np.inf))
        node.replace_input_with(
            3, added.add("Where", added.add("Equal", mask, least), hidden, mask)
        )
        node.prepend(added)


def _replace(node: ir.Node, added: Nodes, result: ir.Value | None) -> None:
    """The node stays, so that its output keeps its name and its uses."""
    node.prepend(added)
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, result)


def _axes(node: ir.Node, opset: int) -> list[int] | None:
    axis = node.attributes.get_int("axis", -1 if opset >= _ONE_AXIS else 1)
    if opset >= _ONE_AXIS or axis < 0:
        return [axis] if opset >= _ONE_AXIS else list(range(axis, 0))
    shape = node.inputs[0] and node.inputs[0].shape
    shape = shape or node.outputs[0].shape
    return list(range(axis, len(shape))) if shape else None


def _of_a_sum(added: Nodes, x: ir.Value, node: ir.Node) -> ir.Value:
    """The shift is kept finite, so that a sum of nothing but hidden places gives minus infinity."""
    assert x.dtype is not None
    settings = {name: own.value for name, own in node.attributes.items()}
    ends = [added.constant(end, x.dtype.numpy()) for end in (x.dtype.min, x.dtype.max)]

    def shift(**changed: int) -> ir.Value:
        largest = added.add("ReduceMax", x, *node.inputs[1:], **settings | changed)
        return added.add("Min", added.add("Max", largest, ends[0]), ends[1])

    shifted = added.add("Sub", x, shift(keepdims=1))
    return added.add(
        "Add", added.add("ReduceLogSumExp", shifted, *node.inputs[1:], **settings), shift()
    )
