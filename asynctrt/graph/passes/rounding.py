"""Adding random errors where a GPU rounds, to see how far a model's answers follow them."""

import math

import onnx_ir as ir

from asynctrt.graph.ir_model import sent_inputs
from asynctrt.graph.passes.fp16 import FLOAT, HALF, PRODUCTS
from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.types import infer_types

# Four times the most that fp16 and TF32 round by, and the same for a few steps in float32.
_COARSE, _FINE = 2.0**-9, 2.0**-19
_NO_UNIFORM = 22  # From this opset on, ONNX Runtime lacks RandomUniformLike.


def add_rounding(model: ir.Model, *, is_halved: bool) -> None:
    """What does not follow from a product stays exact, as masks and indices must."""
    infer_types(model)
    nodes = list(model.graph.all_nodes())
    has_products = any(node.op_type in PRODUCTS for node in nodes)
    inexact = (
        set() if has_products else {v for v in sent_inputs(model.graph) if v.dtype in (FLOAT, HALF)}
    )
    for seed, node in enumerate(nodes):
        is_product = node.op_type in PRODUCTS and not node.domain
        if node.op_type in ("Shape", "Size") or not (
            is_product or inexact.intersection(node.inputs)
        ):
            continue
        for place, value in enumerate(node.inputs):
            if value is None or value.dtype not in (FLOAT, HALF):
                continue
            is_a_factor = is_product and place < 2 and not value.is_initializer()
            size = _COARSE if is_a_factor or is_halved or value.dtype == HALF else _FINE
            if (is_a_factor or value in inexact) and not (has_products and size == _FINE):
                added = Nodes(model.opset_imports.get("", 0))
                rounded = _rounded(added, value, size, 8 * seed + place)
                node.prepend(added)
                node.replace_input_with(place, rounded)
        inexact.update(value for value in node.outputs if value.dtype in (FLOAT, HALF, None))


def _rounded(added: Nodes, value: ir.Value, size: float, seed: int) -> ir.Value:
    if added.opset < _NO_UNIFORM:
        ends = {"low": 1 - size, "high": 1 + size}
        factors = added.add("RandomUniformLike", value, dtype=int(FLOAT), seed=float(seed), **ends)
    else:  # Each is too small or too large, with the same variance.
        low, high = (added.constant(1 + n * size / math.sqrt(3), "f") for n in (-1, 1))
        ones = added.add("Expand", high, added.add("Shape", value))
        added.add("Dropout", ones, added.constant(0.5, "f"), added.constant(True), seed=seed)
        factors = added.add("Where", added[-1].outputs[1], low, high)
    return added.add("Mul", value, added.cast(factors, FLOAT, value.dtype or FLOAT))
