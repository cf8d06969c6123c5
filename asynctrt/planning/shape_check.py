"""Asking a model's graph which shapes it takes, which is far quicker than a build.

It needs onnx-ir, so it is imported only where it is used.
"""

import functools
import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from asynctrt.graph import ir_model
from asynctrt.graph.analysis.evaluation import Evaluator
from asynctrt.graph.analysis.symbolic import Misfit, Symbolic
from asynctrt.graph.source import Source
from asynctrt.spec import DeclaredTensor, Shape

logger = logging.getLogger(__name__)

_CACHED = 256

_Items = tuple[tuple[str, Shape], ...]


class Fit(NamedTuple):
    misfit: str = ""
    """Where the shapes go wrong. Past a node that cannot be followed, nothing is found."""
    followed: int = 0
    """How many tensors were worked out."""
    output_bytes: int = 0


class ShapeCheck:
    def __init__(self, source: Source) -> None:
        self.convolves = any("Conv" in node.op_type for node in source.outline.graph.node)
        try:
            evaluator = Evaluator(ir_model.read(source.outline), lambda: None)
        except Exception as error:  # onnx-ir has no one class for a malformed graph.
            logger.info("only builds can try a range, as the graph cannot be read: %s", repr(error))
            evaluator = None
        declared = {tensor.name: tensor for tensor in source.tensors()[0]}
        self._run = functools.lru_cache(_CACHED)(functools.partial(_run, evaluator, declared))

    def judge(self, shapes: Mapping[str, Shape], values: Mapping[str, Shape]) -> Fit:
        """The inputs in `values` hold those numbers, and the others anything."""
        return self._run(tuple(shapes.items()), tuple(values.items()))

    def shape_tensors(self, shapes: Mapping[str, Shape], values: Mapping[str, Shape]) -> list[str]:
        """Those of these inputs without whose values the graph cannot be followed as far."""
        whole = self.judge(shapes, values).followed
        others = {name: {n: own for n, own in values.items() if n != name} for name in values}
        return [name for name in values if self.judge(shapes, others[name]).followed < whole]


def _run(
    evaluator: Evaluator | None,
    declared: Mapping[str, DeclaredTensor],
    shapes: _Items,
    values: _Items,
) -> Fit:
    if evaluator is None:
        return Fit()
    feed = {name: evaluator.unknown(name, shape) for name, shape in shapes}
    for name, own in values:
        feed[name] = Symbolic.of(np.reshape(own, declared[name].shape), declared[name].dtype)
    try:
        found = evaluator.run(feed).values
    except Misfit as misfit:
        return Fit(str(misfit))
    outputs = [found[value] for value in evaluator.outputs.values() if value in found]
    return Fit("", len(found), sum(t.count * t.dtype.itemsize for t in outputs))
