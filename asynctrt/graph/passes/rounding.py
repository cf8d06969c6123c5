"""Adding random errors where a GPU rounds, to see how far a model's answers follow them."""

import onnx_ir as ir

from asynctrt.graph.ir_model import sent_inputs
from asynctrt.graph.passes.fp16 import FLOAT, HALF, PRODUCTS
from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.types import infer_types

# Four times the most that fp16 and TF32 round by, and the same for a few steps in float32.
_COARSE, _FINE = 2.0**-9, 2.0**-19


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
                added, ends = Nodes(), {"low": 1 - size, "high": 1 + size}
                factors = added.add(
                    "RandomUniformLike",
                    value,
                    dtype=int(FLOAT),
                    seed=float(8 * seed + place),
                    **ends,
                )
                rounded = added.add("Mul", value, added.add("Cast", factors, to=int(value.dtype)))
                node.prepend(added)
                node.replace_input_with(place, rounded)
        inexact.update(value for value in node.outputs if value.dtype in (FLOAT, HALF, None))
