"""What follows from steps that choose among values, as a ranking does."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from asynctrt.errors import ModelError
from asynctrt.findings import Member
from asynctrt.graph.analysis.evaluation import NodeMisfit, sources
from asynctrt.graph.analysis.probe import Probe
from asynctrt.graph.ir_model import graphs_in
from asynctrt.graph.passes.pieces import AFTER, RANKS_A_FREE_AXIS
from asynctrt.graph.passes.types import infer_types

_CHOOSING = {
    *("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "Floor", "Ceil", "Round", "Sign"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}


def chosen_outputs(model: ir.Model) -> tuple[str, ...]:
    """Those that a rounding error in the model can change outright, through a step after it."""
    nodes = list(model.graph.all_nodes())
    if not any(node.doc_string in (AFTER, RANKS_A_FREE_AXIS) for node in nodes):
        return ()
    infer_types(model)
    from_data = {value for graph in model.graphs() for value in graph.inputs}
    chosen: set[ir.Value] = set()
    for node in _inner_first(model.graph):
        if node.op_type in ("Shape", "Size") or from_data.isdisjoint(sources(node)):
            continue
        from_data.update(node.outputs)
        if not chosen.isdisjoint(sources(node)):
            chosen.update(node.outputs)
        elif node.doc_string in (AFTER, RANKS_A_FREE_AXIS):
            chosen.update(_choices(node))
    return tuple(str(value.name) for value in model.graph.outputs if value in chosen)


def _inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for inner in graphs_in(node):
            yield from _inner_first(inner)
        yield node


def _choices(node: ir.Node) -> Sequence[ir.Value]:
    def is_exact(value: ir.Value | None) -> bool:
        return value is not None and value.dtype is not None and not value.dtype.is_floating_point()

    if not node.inputs or is_exact(node.inputs[0]):
        return ()
    if node.op_type == "TopK":  # The values are as near as what they were taken from.
        return node.outputs[1:]
    truncates = node.op_type == "Cast" and is_exact(node.outputs[0])
    return node.outputs if truncates or node.op_type in _CHOOSING else ()


def rankings(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Those of `top_k` along an axis that the model does not fix."""
    return [node for node in nodes if node.doc_string == RANKS_A_FREE_AXIS]


def check_enough_to_rank(probe: Probe) -> None:
    """The probe has the smallest shapes that the pool is to take."""
    try:
        probe.run()
    except NodeMisfit as misfit:
        if misfit.node.doc_string == RANKS_A_FREE_AXIS:
            raise ModelError(
                f"top_k's k is more than there are values for inputs {dict(probe.shapes)}, "
                f"at {misfit}; lower k, or raise the least length in axes= or shapes="
            ) from None


def ranked_axes(probe: Probe, groups: Sequence[Sequence[Member]]) -> tuple[Member, ...]:
    """The inputs' axes whose length may decide how many values a `top_k` chooses among."""

    def lengths(tried: Probe) -> tuple[object, ...] | None:
        try:
            values = tried.run().values
            return tuple(
                values[next(sources(node))].shape[node.attributes["axis"].as_int()]
                for node in rankings(probe.evaluator.nodes)
            )
        except (KeyError, NodeMisfit):
            return None

    expected, ranked = lengths(probe), list[Member]()
    for group in groups:
        longer = probe.with_lengths(((n, axis), 2 * probe.shapes[n][axis]) for n, axis in group)
        if expected is None or lengths(longer) != expected:
            ranked += group
    return tuple(ranked)
