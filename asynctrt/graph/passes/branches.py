"""One graph for each value of a flag that chooses between two, as a merged decoder's does."""

import onnx_ir as ir
from onnx_ir.passes import common

from asynctrt.graph.ir_model import graphs_in, with_inner
from asynctrt.graph.passes.edits import forget_shapes

_SAME_FLAG = {"Identity", "Squeeze", "Unsqueeze", "Reshape"}


def find_flag(model: ir.Model) -> str | None:
    """The input that is the condition of an If with weights to work on."""
    for node in model.graph:
        is_heavy = any(own.op_type in ("MatMul", "Gemm", "Conv") for own in with_inner([node]))
        if (flag := _flag_of(node)) and is_heavy:
            return flag
    return None


def take_branch(flag: str, is_set: bool, model: ir.Model) -> None:
    """Inputs that only the other branch needs are left out."""
    graph = model.graph
    for node in [node for node in graph if _flag_of(node) == flag]:
        branch = node.attributes["then_branch" if is_set else "else_branch"].as_graph()
        results, nodes, weights = [*branch.outputs], [*branch], [*branch.initializers.values()]
        branch.outputs.clear()
        branch.initializers.clear()
        branch.remove(nodes)
        for weight in weights:
            graph.register_initializer(weight)
        for result, old in zip(results, node.outputs, strict=True):
            new = ir.Value(name=old.name, type=old.type, shape=old.shape)
            nodes.append(ir.node("Identity", [result], outputs=[new]))
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.insert_before(node, nodes)
        for inner in with_inner(own for left in graphs_in(node) for own in left):
            inner.resize_inputs(0)
        graph.remove(node, safe=True)
    common.RemoveUnusedNodesPass()(model)
    graph.inputs[:] = [v for v in graph.inputs if v.uses() or v.is_graph_output()]
    forget_shapes(model)


def _flag_of(node: ir.Node) -> str | None:
    value = node.inputs[0] if node.op_type == "If" and not node.domain else None
    while value is not None and (earlier := value.producer()) and earlier.op_type in _SAME_FLAG:
        value = earlier.inputs[0]
    is_sent = value is not None and value.is_graph_input() and not value.is_initializer()
    return value.name if value is not None and is_sent else None
