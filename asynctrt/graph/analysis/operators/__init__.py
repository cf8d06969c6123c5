"""A rule for each ONNX operator, which gives what is known of its outputs."""

from asynctrt.graph.analysis.operators import (
    elementwise,
    indexing,
    layers,
    lengths,
    making,
    movement,
    reductions,
)

__all__ = ["elementwise", "indexing", "layers", "lengths", "making", "movement", "reductions"]
