"""The nodes that follow a transformer. This needs onnx-ir, so it is imported where it is used."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from asynctrt.graph import ir_model
from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.opsets import opset_of
from asynctrt.text.folder import TextModel
from asynctrt.text.graph import LOGIT, WEIGHTS

FLOAT = ir.DataType.FLOAT
_TINY = 1e-12  # As torch's normalize has it.


def with_head(outline: Any, text: TextModel) -> Any:
    """The first output is the tokens' states, or a reranker's logits. It drops the others."""
    model = ir_model.read(outline)
    graph, nodes = model.graph, Nodes(opset_of(model))
    inputs = ir_model.sent_inputs(graph)
    for value in inputs:
        value.shape = ir.Shape(["batch", "length"])
    first = graph.outputs[0]
    add, result = nodes.add, nodes.cast(first, first.dtype, FLOAT)
    width = first.shape[-1] if first.shape else None
    if text.pooling:
        graph.inputs.append(weights := ir.val(WEIGHTS, FLOAT, ["batch", "length"]))
        result = add(
            "Squeeze", add("MatMul", add("Unsqueeze", weights, axes=[1]), result), axes=[1]
        )
    results = {}
    if not text.pooling:
        result = add("Squeeze", result, axes=[1]) if width == 1 else add("Identity", result)
        results[LOGIT] = result
    for operator, weight, bias in text.layers:
        if weight is not None:
            result, width = (
                add("MatMul", result, nodes.constant(weight.copy(), "f")),
                weight.shape[1],
            )
        if bias is not None:
            result = add("Add", result, nodes.constant(bias, "f"))
        if operator == "Normalize":
            size = add("ReduceL2", result, axes=[1], keepdims=1)
            result = add("Div", result, add("Clip", size, min=_TINY))
        else:
            result = add(operator, result)
    if text.width and text.pooling:
        result = nodes.slice(result, 1, 0, text.width)
        width = min(width, text.width) if isinstance(width, int) else None
    graph.extend(nodes)
    results = {"embedding" if text.pooling else "score": result} | results
    for value in (value for node in graph for value in node.outputs if value.name in results):
        value.name = f"{value.name} as computed"
    for name, value in results.items():
        value.name, value.dtype = name, FLOAT
        value.shape = ir.Shape(["batch", width] if text.pooling or width != 1 else ["batch"])
    graph.outputs[:] = results.values()
    common.RemoveUnusedNodesPass()(model)
    return ir_model.write(model)
