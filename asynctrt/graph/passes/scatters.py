"""A scatter that reduces, as a choice among all its updates for each place and then a reduction.

That takes work in proportion to the places times the updates, so it is only for small ones.
"""

import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from asynctrt.graph.passes.replacement import Replacement
from asynctrt.graph.passes.types import infer_types

_REDUCTIONS = {
    "add": ("ReduceSum", "Add", 0),
    "mul": ("ReduceProd", "Mul", 1),
    "max": ("ReduceMax", "Max", -math.inf),
    "min": ("ReduceMin", "Min", math.inf),
}


def reducing_scatters(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        if (
            node.op_type == "ScatterElements"
            and node.attributes.get_string("reduction") in _REDUCTIONS
        ):
            yield node


def spread_scatters(ranks: Mapping[str, int], model: ir.Model) -> None:
    """`ranks` is by the output of each that is to change. Its updates span the other axes."""
    infer_types(model)
    for node in [n for n in reducing_scatters(model.graph) if n.outputs[0].name in ranks]:
        new, rank = Replacement(node, model), ranks[str(node.outputs[0].name)]
        (data, indices, updates), axis = new.inputs(3), new.attribute("axis", 0) % rank
        reduction, joining, neutral = _REDUCTIONS[new.attribute("reduction")]
        length = new.length(data, axis)
        places = new.add("Unsqueeze", new.places(length), axes=list(range(1, rank - axis + 1)))
        indices = new.add(
            "Unsqueeze", new.cast(indices, indices.dtype, ir.DataType.INT64), axes=[axis]
        )
        hits = (new.add("Equal", indices, own) for own in (places, new.add("Sub", places, length)))
        spread = new.add("Unsqueeze", updates, axes=[axis])
        chosen = new.add("Where", new.add("Or", *hits), spread, new.like(data, neutral))
        new.finish(
            [new.add(joining, data, new.add(reduction, chosen, axes=[axis + 1], keepdims=0))]
        )
