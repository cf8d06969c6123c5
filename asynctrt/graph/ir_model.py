"""A model in onnx-ir's form, which the analysis and the passes work on."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import onnx_ir as ir
from onnx_ir.passes import common

Pass: TypeAlias = Callable[[ir.Model], None]
"""A rewrite, which changes a model in place."""

REPLACES = "asynctrt.replaces"
"""In a new node's metadata, the user's node in whose place it stands."""


def read(proto: Any, passes: Iterable[Pass] = ()) -> ir.Model:
    """With its functions inlined and its nodes in order, so that they can be told by number."""
    if any(_maps(proto)):  # onnx-ir cannot read their types.
        for value in _maps(proto := copy.deepcopy(proto)):
            value.ClearField("type")
    model = ir.from_proto(proto)
    assert isinstance(model, ir.Model)
    if model.functions:
        common.InlinePass()(model)
    model.graph.sort()
    for rewrite in passes:
        rewrite(model)
    return model


def write(model: ir.Model) -> Any:
    names = set()
    for number, node in enumerate(model.graph.all_nodes()):
        if node.name in names:  # TensorRT wants them distinct across branches too.
            node.name = f"{node.name}_{number}"
        names.add(node.name)
    common.NameFixPass()(model)
    return ir.to_proto(model)


def sent_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Those that have no initializer."""
    return [value for value in graph.inputs if not value.is_initializer()]


def graphs_in(node: ir.Node) -> list[ir.Graph]:
    """The node's branches, or its body."""
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def with_inner(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for graph in graphs_in(node):
            yield from graph.all_nodes()


def operands(node: ir.Node) -> list[ir.Value]:
    """With those that its branches or its body take from the graph around them."""
    inner = [value for own in with_inner([node]) for value in own.inputs]
    inner += [v for own in with_inner([node]) for graph in graphs_in(own) for v in graph.outputs]
    return list(dict.fromkeys(v for v in inner if v is not None and v.graph is node.graph))


def describe(node: ir.Node) -> str:
    """onnx-ir names an unnamed node, but the file's reader knows it by its output."""
    name = node.name or ""
    if REPLACES in node.metadata_props:
        return node.metadata_props[REPLACES]
    if not name or name.startswith(f"node_{node.op_type}_"):
        return f"the {node.op_type} node that makes {node.outputs[0].name!r}"
    return f"node {name!r} ({node.op_type})"


def _maps(proto: Any) -> list[Any]:
    values = (*proto.graph.output, *proto.graph.value_info)
    return [value for value in values if value.type.sequence_type.elem_type.HasField("map_type")]
