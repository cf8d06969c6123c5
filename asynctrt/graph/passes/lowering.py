"""Putting standard operators on floats in the place of those that TensorRT lacks."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes import common

from asynctrt.graph.passes import fused, quantised
from asynctrt.graph.passes.pieces import Unfit
from asynctrt.graph.passes.replacement import Replacement, Rule
from asynctrt.graph.passes.types import infer_node

_OLDEST_OPSET = 11  # The first with Round and Range.


def has_any_to_lower(model: ir.Model) -> bool:
    rules = _rules(model)
    return any((node.domain, node.op_type) in rules for node in model.graph.all_nodes())


def lower(model: ir.Model) -> None:
    if not has_any_to_lower(model):
        return
    rules = _rules(model)
    for node in list(model.graph.all_nodes()):
        infer_node(node, model)
        if rule := rules.get((node.domain, node.op_type)):
            new = Replacement(node, model)
            try:
                new.finish(rule(new))
            except Unfit:
                new.abandon()
    common.RemoveUnusedNodesPass()(model)


def _rules(model: ir.Model) -> Mapping[tuple[str, str], Rule]:
    if (opset := model.opset_imports.get("", 0)) < _OLDEST_OPSET:
        return {}
    return fused.rules(opset) | (quantised.RULES if quantised.needs_floats(model) else {})
