"""Operators that combine the elements along some axes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.operators.call import Call, aligned, kept, require, rule
from asynctrt.graph.analysis.spans import ANY, POSITIVE, TRUTH, WILD, Span
from asynctrt.graph.analysis.symbolic import BATCH_SIZE, Symbolic

_ON_NUMBERS: dict[str, Any] = {
    "ReduceSum": (np.add, lambda a, b: a + b),
    "ReduceProd": (np.multiply, lambda a, b: a * b),
    "ReduceMax": (np.maximum, sizes.maximum),
    "ReduceMin": (np.minimum, sizes.minimum),
}
_NORMS = ("ReduceL1", "ReduceL2", "ReduceSumSquare")
# For each operator, the value that leaves its result as it would be without it.
_NEUTRAL = {
    **dict.fromkeys([*_NORMS, "ReduceSum", "ReduceLogSum", "LpNormalization"], 0.0),
    **dict.fromkeys(["ReduceMax", "ArgMax", "ReduceLogSumExp"], -math.inf),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], -math.inf),
    **dict.fromkeys(["ReduceMin", "ArgMin"], math.inf),
    "ReduceProd": 1.0,
}


def _without_padding(call: Call, axes: Sequence[int]) -> Symbolic:
    """The first input, less its marks on those of these axes whose padding changes nothing."""
    neutral, x, ignored = _NEUTRAL.get(call.operator), call.x, []
    for axis in [axis for axis in axes if axis in x.marks and call.subject.pads]:
        if neutral is not None and math.isinf(neutral):
            x = call.inputs[0] = call.masking(0, axis)
        fill = x.marks[axis].fill
        is_outdone = not fill.may_be_nan and (
            (call.operator == "ReduceMax" and fill.high <= x.span.low)
            or (call.operator == "ReduceMin" and fill.low >= x.span.high)
        )
        counts_places = call.operator.startswith("Arg")
        is_counted_alike = x.marks[axis].outer == 1 and not call.attribute("select_last_index")
        if (is_outdone or (neutral is not None and fill.number == neutral)) and (
            is_counted_alike or not counts_places
        ):
            ignored.append(axis)
    if len(ignored) > 1:  # What lies in the padding of both is not followed.
        call.fail()
    found = x.unmarked(ignored)
    # Another axis's padding takes in this one's too.
    return replace(found, has_wild_corner=x.has_wild_corner and bool(found.marks))


@rule("ReduceMean " + " ".join(name for name in _NEUTRAL if name[:3] in ("Red", "Arg")))
def _reduce(call: Call) -> Symbolic:
    x, operator = call.x, call.operator
    finds_place = operator.startswith("Arg")
    given = [call.attribute("axis", 0)] if finds_place else call.integers("axes", 1)
    if not given and call.attribute("noop_with_empty_axes"):
        return call.result(x.shape, kept(x), span=WILD if "Log" in operator else ANY)
    axes, keeps = sorted({*map(x.axis, given or range(x.rank))}), call.attribute("keepdims", 1)
    if operator in _ON_NUMBERS and x.values is not None and x.values.size:
        on_numbers, on_sizes = _ON_NUMBERS[operator]
        function = np.frompyfunc(on_sizes, 2, 1) if x.values.dtype == object else on_numbers
        if x.values.dtype != object or x.dtype.kind == "i":
            values = functools.reduce(
                lambda v, a: function.reduce(v, a, keepdims=True), axes, x.values
            )
            return Symbolic.of(values if keeps else values.squeeze(tuple(axes)), x.dtype)
    staying = [axis for axis in range(x.rank) if keeps or axis not in axes]
    shape = [1 if axis in axes else x.shape[axis] for axis in staying]
    places = {axis: n for n, axis in enumerate(staying) if axis not in axes}
    x = _without_padding(call, axes)
    dtype = np.int64 if finds_place else x.dtype
    found = call.result(shape, (x, places), dtype=dtype, span=_reduced(operator, x.span).finite())
    fills = {
        places[a]: _reduced(operator, WILD if x.has_wild_corner else m.fill)
        for a, m in x.marks.items()
        if a in places
    }
    if len(call.x.marks) > len(
        x.marks
    ):  # Each takes in a corner, which is only known to be finite.
        fills = {axis: spans.like(ANY, fill) for axis, fill in fills.items()}
    marks = {axis: mark._replace(fill=fills[axis]) for axis, mark in found.marks.items()}
    return replace(found, marks=marks, below=x.shape[axes[0]] if finds_place else None)


def _reduced(operator: str, span: Span) -> Span:
    if operator.startswith("Arg"):
        return POSITIVE
    if operator in ("ReduceMean", "ReduceMax", "ReduceMin") or span.may_be_nan:
        return span
    if operator == "ReduceLogSum":
        return spans.like(ANY, span) if span.low > 0 else WILD
    if operator == "ReduceLogSumExp":
        return spans.like(ANY, span)
    is_positive = operator in _NORMS or span.low >= 0
    return (
        span
        if span.number == 0 and operator != "ReduceProd"
        else spans.like(POSITIVE if is_positive else ANY, span)
    )


@rule("Softmax LogSoftmax Hardmax")
def _softmax(call: Call) -> Symbolic:
    x, flattens = call.x, call.opset < 13
    axis = x.axis(call.attribute("axis", 1 if flattens else -1))
    axes = range(axis, x.rank if flattens else axis + 1)
    rest, is_log = _without_padding(call, axes), call.operator == "LogSoftmax"
    found = call.result(x.shape, kept(rest, *axes), span=ANY if is_log else TRUTH)
    hidden = spans.exactly(-math.inf if is_log else 0)
    marks = {n: m._replace(fill=hidden) for n, m in call.x.marks.items() if n not in rest.marks}
    if is_log:
        found = (
            found.with_marks({n: m._replace(fill=WILD) for n, m in found.marks.items()})
            if marks
            else found
        )
    is_wild = any(mark.fill.may_be_nan for mark in found.marks.values())
    return replace(found, marks={**found.marks, **marks}, has_wild_corner=is_wild and bool(marks))


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(call: Call) -> list[Symbolic]:
    x = call.x
    first = x.axis(call.attribute("axis", -1))
    span = ANY if call.attribute("epsilon", 1e-5) > 0 else WILD
    sources = [kept(x, *range(first, x.rank)), *(aligned(t, x.rank) for t in call.given[1:])]
    statistic = call.result((*x.shape[:first], *[1] * (x.rank - first)), sources[0], span=span)
    return [call.result(x.shape, *sources, span=span), statistic, statistic]


@rule("BatchNormalization InstanceNormalization GroupNormalization LRN")
@rule("LpNormalization MeanVarianceNormalization")
def _normalise(call: Call) -> list[Symbolic]:
    x, operator = call.x, call.operator
    is_training = call.attribute("training_mode") or len(call.node.outputs) > 1
    given = {
        "BatchNormalization": [0, *range(2, x.rank)] if is_training else [],
        "InstanceNormalization": range(2, x.rank),
        "GroupNormalization": range(1, x.rank),
        "LRN": [1],
        "LpNormalization": [call.attribute("axis", -1)],
        "MeanVarianceNormalization": call.attribute("axes", [0, 2, 3]),
    }[operator]
    axes = list(map(x.axis, given))
    rest = _without_padding(call, axes)
    by_channel = [(tensor, {0: 1}) for tensor in call.given[1:]]
    found = call.result(x.shape, kept(rest, *axes), *by_channel)
    marks = {**x.marks, **found.marks}
    if operator in ("LpNormalization", "MeanVarianceNormalization"):  # These may divide 0 by 0.
        marks = {axis: mark._replace(fill=WILD) for axis, mark in marks.items()}
    return [found.with_marks(marks), *[call.faulty(Symbolic(x.shape[1:2], x.dtype))] * 4]


@rule("DynamicQuantizeLinear")
def _quantise_by_range(call: Call) -> list[Symbolic]:
    x = call.x
    shapes = ((x.shape, np.uint8), ((), x.dtype), ((), np.uint8))
    return [call.result(shape, (x, {}), dtype=dtype) for shape, dtype in shapes]


@rule("CumSum")
def _running_sum(call: Call) -> Symbolic:
    x = call.x
    axis = x.axis((call.integers("", 1) or [0])[0])
    span = _reduced("ReduceSum", x.span)
    is_plain = not (call.attribute("reverse") or call.attribute("exclusive"))
    if is_plain and x.values is not None and (x.values.dtype != object or x.dtype.kind == "i"):
        return Symbolic.of(np.cumsum(x.values, axis), x.dtype)
    mark = x.marks.get(axis)
    if mark and call.subject.pads:
        # Going forwards, a real place comes after padding only if the axis has several runs.
        is_safe = mark.fill.number == 0 or (mark.outer == 1 and not call.attribute("reverse"))
        return call.result(x.shape, kept(x) if is_safe else kept(x, axis), span=span)
    return call.result(x.shape, kept(x, axis), span=span)


@rule("TopK")
def _top(call: Call) -> list[Symbolic]:
    x, (count,) = call.x, call.dims("k", 1) or [1]
    axis = x.axis(call.attribute("axis", -1))
    require(not sizes.at_least(count, x.shape[axis] + 1), x)
    if call.follows(count):
        call.fail(BATCH_SIZE)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    places = call.result(shape, kept(x, axis), dtype=np.int64, span=POSITIVE)
    return [call.result(shape, kept(x, axis), span=x.span), replace(places, below=x.shape[axis])]
