"""The scatters that passes/scatters.py can rewrite at every size that a pool takes."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from asynctrt.graph.analysis.sizes import ends, equal
from asynctrt.graph.analysis.symbolic import Symbolic
from asynctrt.graph.passes.scatters import reducing_scatters

_MOST_CHOICES = 1 << 26


def small_scatters(
    graph: ir.Graph, known: Mapping[ir.Value, Symbolic], most: float = _MOST_CHOICES
) -> dict[str, int]:
    """The rank of each, by its output."""
    found = {}
    for node in reducing_scatters(graph):
        data, indices = (known.get(value) if value else None for value in node.inputs[:2])
        if data is None or indices is None or data.dtype.kind != "f":
            continue
        axis = data.axis(node.attributes.get_int("axis", 0))
        pairs = enumerate(zip(data.shape, indices.shape, strict=True))
        choices = math.prod(ends(length)[1] for length in (*data.shape, indices.shape[axis]))
        if choices <= most and all(n == axis or equal(*pair) for n, pair in pairs):
            found[str(node.outputs[0].name)] = data.rank
    return found
