"""Operators that combine the elements along some axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asynctrt.graph.analysis.operators.call import Call, require, rule
from asynctrt.graph.analysis.symbols import Symbols, compact, hidden, known, number_cells, stir
from asynctrt.spec import Array

_BEYOND_ANY_VALUE = 1e9  # What a masked maximum is filled with, or less.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
}
# For each operator, which elements leave its result as it would be without them.
_NEUTRAL: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"], lambda n: n == 0),
    **dict.fromkeys(["ReduceLogSum", "LpNormalization"], lambda n: n == 0),
    **dict.fromkeys(["ReduceMax", "ArgMax", "ReduceLogSumExp"], lambda n: n <= -_BEYOND_ANY_VALUE),
    **dict.fromkeys(["ReduceMin", "ArgMin"], lambda n: n >= _BEYOND_ANY_VALUE),
    "ReduceProd": lambda n: n == 1,
}


def _total(call: Call, axes: Sequence[int], left_out: Array | None = None) -> Array:
    x, neutral = call.x, _NEUTRAL.get(call.step.operator)
    if left_out is None and neutral is not None and call.simplifies:
        left_out = neutral(x.cells.view(np.float64))
    if left_out is None:
        return x.total(axes)
    return x.total(axes, np.where(left_out, np.uint64(0), stir(call.symbol(x.cells))))


@rule("ReduceMean " + " ".join(name for name in _NEUTRAL if name != "LpNormalization"))
def _reduce(call: Call) -> Symbols:
    x, operator = call.x, call.step.operator
    finds_place = operator.startswith("Arg")
    given = [call.attribute("axis", 0)] if finds_place else call.integers("axes", 1)
    if not given and call.attribute("noop_with_empty_axes"):
        return x
    axes = sorted(map(x.axis, given or range(x.rank)))
    if operator in _ON_NUMBERS and x.is_known and 0 not in x.shape:
        numbers = x.spread(axes).view(np.float64)
        cells = number_cells(_ON_NUMBERS[operator](numbers, tuple(axes), keepdims=True))
    else:
        cells = call.symbol(_total(call, axes))
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    kept = x.having(shape, cells, np.int64 if finds_place else None)
    if call.attribute("keepdims", 1):
        return kept
    return kept.reshaped([length for axis, length in enumerate(shape) if axis not in axes])


@rule("Softmax LogSoftmax Hardmax")
def _softmax(call: Call) -> Symbols:
    x, flattens = call.x, call.step.opset < 13
    axis = x.axis(call.attribute("axis", 1 if flattens else -1))
    axes = tuple(range(axis, x.rank if flattens else axis + 1))
    if not call.simplifies:
        return x.having(x.shape, call.symbol(x.cells, x.total(axes)))
    ignored = hidden(x.cells)
    ignored = ignored & ~ignored.all(axes, keepdims=True)
    cells = call.symbol(x.cells, _total(call, axes, ignored))
    if call.step.operator != "LogSoftmax":
        cells = np.where(ignored, np.uint64(0), cells)
    return x.having(x.shape, cells)


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(call: Call) -> list[Symbols]:
    x = call.x
    first = x.axis(call.attribute("axis", -1))
    total = x.total(range(first, x.rank))
    cells = call.symbol(x.cells, total, *(tensor.cells for tensor in call.given[1:]))
    statistic = x.having((*x.shape[:first], *(1,) * (x.rank - first)), call.symbol(total))
    return [x.having(x.shape, cells), statistic, statistic]


@rule("BatchNormalization InstanceNormalization GroupNormalization LRN")
@rule("LpNormalization MeanVarianceNormalization")
def _normalise(call: Call) -> list[Symbols]:
    x = call.x
    is_training = call.attribute("training_mode") or len(call.step.node.outputs) > 1
    axes = {
        "BatchNormalization": [0, *range(2, x.rank)] if is_training else [],
        "InstanceNormalization": range(2, x.rank),
        "GroupNormalization": range(1, x.rank),
        "LRN": [1],
        "LpNormalization": [call.attribute("axis", -1)],
        "MeanVarianceNormalization": call.attribute("axes", [0, 2, 3]),
    }[call.step.operator]
    total = _total(call, list(map(x.axis, axes)))
    cells = call.symbol(x.cells, total, *(tensor.whole() for tensor in call.given[1:]))
    running = x.having(x.shape[1:2], call.symbol(x.whole()).reshape(x.shape[1:2] and 1))
    return [x.having(x.shape, cells), *[running] * 4]


@rule("DynamicQuantizeLinear")
def _quantise_by_range(call: Call) -> list[Symbols]:
    x = call.x
    scale = call.symbol(x.whole())
    quantised = x.having(x.shape, call.symbol(x.cells, scale), np.uint8)
    return [quantised, x.having((), scale), x.having((), scale, np.uint8)]


@rule("CumSum")
def _running_sum(call: Call) -> Symbols:
    x = call.x
    axis = x.axis(call.inputs[1].integers()[0])
    order = (slice(None),) * axis + (slice(None, None, -1 if call.attribute("reverse") else 1),)
    cells = x.spread([axis])[order]
    numbers, terms = cells.view(np.float64), stir(cells)
    sums, hashes = np.cumsum(numbers, axis), np.cumsum(terms, axis)
    if call.attribute("exclusive"):
        sums, hashes = sums - numbers, hashes - terms
    found = number_cells(sums)
    return x.having(x.shape, compact(np.where(known(found), found, call.symbol(hashes))[order]))


@rule("TopK")
def _top(call: Call) -> list[Symbols]:
    x, (count,) = call.x, call.integers("k", 1) or [1]
    axis = x.axis(call.attribute("axis", -1))
    require(count <= x.shape[axis], x)
    shape, cells = x.cut(axis, slice(count)).shape, call.symbol(x.total([axis]))
    return [x.having(shape, cells), x.having(shape, call.symbol(cells), np.int64)]
