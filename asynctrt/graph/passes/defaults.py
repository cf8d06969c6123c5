"""Telling an input with a default from a weight that an exporter listed as an input."""

import onnx_ir as ir

from asynctrt.findings import Default

MOST_BYTES = 1024  # In all, since an engine has little room to remember them.
_FIRST_WITH_PURE_CONSTANTS = 4  # Before this IR version, every initializer had to be an input.
# An operand of any other operator is taken for a weight, or must be constant for TensorRT.
_TAKE_OPTIONS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Clip", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not"),
    *("Neg", "Abs", "Exp", "Log", "Sqrt", "Reciprocal", "Cast", "Identity", "Concat", "If"),
}
_TAKE_AN_OPTION_FIRST = {"Reshape", "Squeeze", "Unsqueeze", "Expand", "Transpose"}


def find_defaults(model: ir.Model) -> dict[str, Default]:
    graph = model.graph
    listed = [value for value in graph.inputs if value.is_initializer()]
    options = [value for value in listed if _is_an_option(value)]
    lists_its_weights = len(options) < len(listed) == len(graph.initializers)
    tensors = {str(v.name): v.const_value for v in options if v.const_value is not None}
    if (
        model.ir_version < _FIRST_WITH_PURE_CONSTANTS
        or lists_its_weights
        or len(listed) == len(graph.inputs)
        or sum(tensor.nbytes for tensor in tensors.values()) > MOST_BYTES
    ):
        return {}
    return {
        name: Default(tuple(tensor.shape.numpy()), tensor.numpy().tobytes().hex())
        for name, tensor in tensors.items()
    }


def _is_an_option(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.nbytes > MOST_BYTES:
        return False
    if tensor.dtype.name not in ("FLOAT", "FLOAT16", "INT32", "INT64", "BOOL"):
        return False
    return bool(value.uses()) and all(
        (node.op_type in _TAKE_OPTIONS or (node.op_type in _TAKE_AN_OPTION_FIRST and not place))
        and not _decides_a_shape(node)
        for node, place in value.uses()
    )


def _decides_a_shape(start: ir.Node) -> bool:
    waiting, seen = [start], {start}
    while waiting:
        for node, place in (use for value in waiting.pop().outputs for use in value.uses()):
            if node.op_type in ("Range", "ConstantOfShape") or (
                place and node.op_type in ("Reshape", "Expand", "Tile", "Slice", "Resize", "TopK")
            ):
                return True
            if node not in seen and node.op_type not in ("Shape", "Size"):
                seen.add(node)
                waiting.append(node)
    return False
