"""The nodes that no engine should have, whatever TensorRT's parser says of them."""

import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from asynctrt.graph.ir_model import operands, with_inner

# TensorRT-RTX builds none of these, and with standard TensorRT they would end all batching.
_SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
# A stage with one of these could not be compared with ONNX Runtime.
_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Multinomial", "Bernoulli"),
}
_SHAPE_OPERANDS = {
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Split", "Pad", "OneHot"), slice(1, 2)),
    **dict.fromkeys(("Slice", "Resize", "Upsample", "Squeeze", "Unsqueeze"), slice(1, None)),
}
_TAKEN = {
    f"tensor({name})"
    for name in [
        "float",
        "float16",
        "bfloat16",
        "float8e4m3fn",
        "int4",
        "int8",
        "uint8",
        "int32",
        "int64",
        "bool",
    ]
}
_MOST_SHAPE_VALUES = 8


def unfit_nodes(
    graph: ir.Graph, types: Mapping[str, str], *, needs_float64: bool
) -> Iterator[tuple[ir.Node, str]]:
    """Each with the reason. `types` is by tensor, in ONNX Runtime's words.

    Exports of float32 models have stray doubles, which TensorRT may compute in float32.
    """
    taken = _TAKEN if needs_float64 else {*_TAKEN, "tensor(double)"}
    from_data = {v for v in graph.inputs if not (v.is_initializer() or _may_be_a_shape(v))}
    for node in graph:
        used, inner = operands(node), {own.op_type for own in with_inner([node])}
        kinds = {types[v.name] for v in (*used, *node.outputs) if v.name and v.name in types}
        sizing = node.inputs[_SHAPE_OPERANDS.get(node.op_type, slice(0))]
        if inner & _SIZED_BY_DATA or from_data.intersection(sizing):
            yield node, "its size depends on the data"
        elif inner & _RANDOM:
            yield node, "it is random"
        elif kinds - taken:
            yield node, f"TensorRT has no {min(kinds - taken)}"
        if node.op_type not in ("Shape", "Size") and from_data.intersection(used):
            from_data.update(node.outputs)


def _may_be_a_shape(value: ir.Value) -> bool:
    is_small = value.shape is not None and len(value.shape) <= 1 and value.shape.is_static()
    return (
        is_small
        and value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
        and math.prod(value.shape.numpy() if value.shape else ()) <= _MOST_SHAPE_VALUES
    )
