"""A rule for each ONNX operator, which gives its outputs' symbols from its inputs'."""

from asynctrt.graph.analysis.operators import elementwise, indexing, layers, movement, reductions

__all__ = ["elementwise", "indexing", "layers", "movement", "reductions"]
