"""Operators whose every element comes from the same element of each input."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.operators.call import Call, aligned, broadcast, rule
from asynctrt.graph.analysis.sizes import FUNCTIONS, Dim, Size
from asynctrt.graph.analysis.spans import Span
from asynctrt.graph.analysis.symbolic import POSITION, Lost, Misfit, Ramp, Symbolic, is_small

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_TESTS = {*_COMPARISONS, "And", "Or", "Xor", "Not", "IsNaN", "IsInf"}
_OF_SEVERAL = {"Sum": "Add", "Mean": "Add", "Min": "Min", "Max": "Max"}
_OTHERS = """
    Div Pow Neg Abs Sign Floor Ceil Round Sqrt Exp Log Tanh Reciprocal Relu Where Mod
    Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu
    Cos Cosh Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Selu Shrink Sigmoid Sin Sinh
    Softplus Softsign Swish Tan ThresholdedRelu
    com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu com.microsoft.BiasGelu
"""


@rule(" ".join([*_TESTS, _OTHERS]))
def _elementwise(call: Call) -> Symbolic:
    function = "FMod" if call.attribute("fmod") else call.operator
    found = combined(call, function, call.given)
    if function in _COMPARISONS and (ramp := _ramp(call.given, "Sub", found.rank)):
        fills = {
            axis: spans.of_function(function, [own, spans.exactly(0)], found.dtype)
            for axis, own in _beyond(replace(found, ramp=ramp)).items()
        }
        # Only a causal mask leaves each query a place in sight, which is its own.
        diagonal = [Span(*sizes.ends(ramp.start)), spans.exactly(0)]
        is_causal = fills and fills[max(fills)] != spans.of_function(
            function, diagonal, found.dtype
        )
        return _with_fills(found, fills) if is_causal else found
    if function == "Where" and _replaces_nans(call.node):
        fills = {a: m.fill.finite() for a, m in found.marks.items() if m.fill.may_be_nan}
        return replace(_with_fills(found, fills), has_wild_corner=False)
    return found


@rule("Add Sub Mul", follows_shifts=True)
def _arithmetic(call: Call) -> Symbolic:
    if call.operator != "Mul":
        for index, tensor in enumerate(call.inputs):
            is_a_bias = call.inputs[1 - index].span.number is None
            if tensor.marks and is_a_bias:
                call.inputs[index] = call.masking(index, max(tensor.marks))
    (a, b), found = call.given, combined(call, call.operator, call.given)
    shift = a.shift + b.shift if call.operator == "Add" else a.shift - b.shift
    if call.operator == "Mul":
        shift = a.shift * (_scalar(b) or 0) + b.shift * (_scalar(a) or 0)
        if (a.shift != 0 and _scalar(b) is None) or (b.shift != 0 and _scalar(a) is None):
            call.fail(POSITION)
    below = None
    if call.operator != "Sub" and (zero := next((t for t in (a, b) if t.below == 1), None)):
        below = 1 if call.operator == "Mul" else (b if zero is a else a).below
    found = replace(found, shift=shift, below=below, ramp=_ramp([a, b], call.operator, found.rank))
    return _with_fills(found, _beyond(found))


@rule(" ".join(_OF_SEVERAL))
def _of_several(call: Call) -> Symbolic:
    function = _OF_SEVERAL[call.operator]
    found = functools.reduce(lambda a, b: combined(call, function, [a, b]), call.given)
    if call.operator == "Mean":
        return combined(call, "Div", [found, Symbolic.of(len(call.given), found.dtype)])
    return found


@rule("Clip")
def _clip(call: Call) -> Symbolic:
    found = call.x
    for index, name, function in ((1, "min", "Max"), (2, "max", "Min")):
        end = call.attribute(name)
        if limit := call.input(index) or (end is not None and Symbolic.of(end, found.dtype)):
            found = combined(call, function, [found, limit])
    return replace(found, ramp=None, below=None, columns=())


def combined(call: Call, function: str, tensors: Sequence[Symbolic]) -> Symbolic:
    shape = broadcast(*(tensor.shape for tensor in tensors))
    dtype = np.dtype(bool) if function in _TESTS else tensors[function == "Where"].dtype
    if function in ("Div", "Mod", "FMod") and dtype.kind in "iu":
        divisor = tensors[1].values
        if divisor is not None and (divisor == 0).any():
            raise Misfit("it divides an integer by zero")
    if function in FUNCTIONS and is_small(shape) and all(t.values is not None for t in tensors):
        return Symbolic.of(_folded(function, [t.values for t in tensors], dtype), dtype)
    sources = [aligned(tensor, len(shape)) for tensor in tensors]
    span = spans.of_function(function, [tensor.span for tensor in tensors], dtype)
    if function in ("Div", "Reciprocal", "Log", "Sqrt", "Exp", "Pow") or span.may_be_nan:
        span = _of_real_values(function, span, tensors)
    found = call.result(shape, *sources, dtype=dtype, span=span)
    repeats = {
        axis
        for axis in range(len(shape))
        if all(_repeats(tensor, axis - len(shape) + tensor.rank) for tensor in tensors)
    }
    if not call.subject.pads:
        return replace(found, repeats=frozenset(repeats))
    fills = {}
    for axis in found.marks:
        each = [tensor.fill(axis - len(shape) + tensor.rank) for tensor in tensors]
        is_a_square = function == "Mul" and len(set(call.node.inputs)) == 1
        fills[axis] = (
            spans.of_function("Pow", [each[0], spans.exactly(2)], dtype)
            if is_a_square
            else spans.of_function(function, each, dtype)
        )
    is_wild = any(tensor.has_wild_corner for tensor in tensors)
    if len(fills) > 1:
        corner = spans.of_function(
            function, [t.junk if t.marks else t.fill(None) for t in tensors], dtype
        )
        is_wild = (is_wild or corner.may_be_nan) and dtype.kind not in "biu"
    return replace(_with_fills(found, fills), repeats=frozenset(repeats), has_wild_corner=is_wild)


def _of_real_values(function: str, span: Span, tensors: Sequence[Symbolic]) -> Span:
    """What a request itself computes is taken to be finite, unless a constant was not."""
    if function in ("Sqrt", "Exp") or (function == "Div" and min(t.span.low for t in tensors) >= 0):
        return Span(max(span.low, 0), span.high).finite()
    return span.finite()


def _folded(function: str, operands: list[Any], dtype: np.dtype[Any]) -> Any:
    if all(operand.dtype != object for operand in operands):
        if function == "Div" and dtype.kind in "iu":
            return (operands[0] - np.fmod(*operands)) // operands[1]
        return FUNCTIONS[function](*operands)

    def one(*items: Any) -> Any:
        if function == "Where" and not isinstance(items[0], Size):
            return items[1 if items[0] else 2]
        if dtype.kind == "f":
            return sizes.applied(function, *items, dtype=dtype.name)
        if all(map(sizes.is_whole, items)) and (found := _simplified(function, *items)) is not None:
            return found
        return sizes.applied(function, *items, dtype="bool" if dtype.kind == "b" else "int64")

    return np.frompyfunc(one, len(operands), 1)(*(operand.astype(object) for operand in operands))


def _simplified(function: str, a: Any, b: Any = 0, *_: Any) -> Any:
    """On whole numbers, without trying each size."""
    a, b = (n if isinstance(n, Size) else int(n) for n in (a, b))
    if function in _COMPARISONS:
        low, high = sizes.ends(a - b)
        return spans.of_function(
            function, [Span(low, high), spans.exactly(0)], np.dtype(bool)
        ).number
    if function == "Div" and (exact := sizes.quotient(a, b)) is None:
        return a // b if sizes.at_least(a, 0) and sizes.at_least(b, 1) else None
    rules: dict[str, Any] = {
        "Add": lambda: a + b,
        "Sub": lambda: a - b,
        "Mul": lambda: a * b,
        "Div": lambda: exact,
        "Neg": lambda: -a,
        "Abs": lambda: sizes.maximum(a, -a),
        "Min": lambda: sizes.minimum(a, b),
        "Max": lambda: sizes.maximum(a, b),
        "Mod": lambda: None if sizes.quotient(a, b) is None else 0,
    }
    return rules[function]() if function in rules else None


def _repeats(tensor: Symbolic, axis: int) -> bool:
    return axis < 0 or tensor.shape[axis] == 1 or axis in tensor.repeats


def _scalar(tensor: Symbolic) -> Dim | None:
    """The one whole number that it holds."""
    items = set(tensor.items()) if tensor.values is not None and tensor.values.size < 9 else set()
    if len(items) != 1 or not sizes.is_whole(item := items.pop()):
        return None
    return item if isinstance(item, Size) else int(item)


def _ramp(tensors: Sequence[Symbolic], function: str, rank: int) -> Ramp | None:
    ramps: list[list[Dim]] = []
    for tensor in tensors:
        if (number := _scalar(tensor)) is not None:
            ramps.append([number, *[0] * rank])
        elif tensor.ramp and tensor.dtype.kind == "i":
            slopes = zip(tensor.ramp.slopes, tensor.shape, strict=True)
            own = [0 if length == 1 else slope for slope, length in slopes]
            ramps.append([tensor.ramp.start, *[0] * (rank - tensor.rank), *own])
        else:
            return None
    a, b = sorted(ramps, key=lambda ramp: set(ramp[1:]) <= {0}) if function == "Mul" else ramps
    if function == "Mul":
        found = [n * b[0] for n in a] if set(b[1:]) <= {0} else None
    else:
        found = [m + n if function == "Add" else m - n for m, n in zip(a, b, strict=True)]
    return Ramp(found[0], tuple(found[1:])) if found else None


def _beyond(tensor: Symbolic) -> dict[int, Span]:
    """For the difference of two places, as in a causal mask: a padded one is past each real one."""
    if tensor.ramp is None or isinstance(tensor.ramp.start, Size):
        return {}
    sloped = {axis: slope for axis, slope in enumerate(tensor.ramp.slopes) if slope != 0}
    marks = [tensor.marks.get(axis) for axis in sloped]
    if set(sloped.values()) != {1, -1} or len(marks) != 2 or not (marks[0] and marks[1]):
        return {}
    if not (marks[0].is_plain and marks[0].matches(marks[1])):
        return {}
    start = tensor.ramp.start
    return {
        axis: Span(start + 1, sizes.LARGEST) if slope == 1 else Span(-sizes.LARGEST, start - 1)
        for axis, slope in sloped.items()
    }


def _with_fills(tensor: Symbolic, fills: dict[int, Span]) -> Symbolic:
    marks = tensor.marks
    return tensor.with_marks({a: m._replace(fill=fills.get(a, m.fill)) for a, m in marks.items()})


def _replaces_nans(where: ir.Node) -> bool:
    condition, _, other = where.inputs
    test = condition.producer() if condition else None
    return test is not None and test.op_type == "IsNaN" and test.inputs[0] is other


@rule("Cast CastLike", follows_shifts=True)
def _cast(call: Call) -> Symbolic:
    x, like = call.x, call.input(1)
    call.read.add(1)
    dtype = ir.DataType(call.attribute("to")).numpy() if like is None else like.dtype
    if dtype.kind == "O" or x.dtype.kind == "O":
        if x.shift != 0:
            call.fail(POSITION)
        return call.result(x.shape, aligned(x, x.rank), dtype=dtype, span=spans.WILD)
    keeps_indexes = x.dtype.kind in "if" and dtype.kind == "i" and dtype.itemsize > 2
    if x.values is not None:
        found = Symbolic.of(_cast_values(x.values, dtype), dtype)
        return replace(found, ramp=x.ramp) if keeps_indexes else found
    if not keeps_indexes:
        if x.shift != 0:
            call.fail(POSITION)
        x = replace(x, shift=0, below=None, ramp=None, columns=())
    found = replace(x, dtype=dtype, span=spans.rounded(x.span, dtype))
    return _with_fills(found, {a: spans.rounded(m.fill, dtype) for a, m in x.marks.items()})


def _cast_values(values: Any, dtype: np.dtype[Any]) -> Any:
    def one(item: Any) -> Any:
        if dtype.kind == "b":
            return sizes.applied("Not", sizes.applied("Not", item, dtype="bool"), dtype="bool")
        if dtype.itemsize < 4 and dtype.kind != "f":
            raise Lost("it casts a length to a type that may not hold it")
        if dtype.kind == "f":
            is_exact = dtype.itemsize > 2 and sizes.is_whole(item)
            return item if is_exact else sizes.applied("Identity", item, dtype=dtype.name)
        return (
            item
            if isinstance(item, Size) and sizes.is_whole(item)
            else sizes.applied("Trunc", item)
        )

    return np.frompyfunc(one, 1, 1)(values) if values.dtype == object else values.astype(dtype)


@rule("Identity", follows_shifts=True)
def _identity(call: Call) -> Symbolic:
    return call.x


@rule("Dropout")
def _dropout(call: Call) -> list[Symbolic]:
    if (training := call.input(2)) is not None and training.span.number != 0:
        raise Lost("it is in training mode, and so answers at random")
    return [call.x, call.result(call.x.shape, aligned(call.x, call.x.rank), dtype=bool)]


@rule("QuantizeLinear DequantizeLinear")
def _quantise(call: Call) -> Symbolic:
    x = call.x
    axis = x.axis(call.attribute("axis", 1)) if x.rank > 1 else 0
    scales = [
        (t, {0: axis} if t.rank == 1 else dict(enumerate(range(t.rank)))) for t in call.given[1:]
    ]
    dtype = call.inferred()[0][1]
    return call.result(x.shape, aligned(x, x.rank), *scales, dtype=dtype, span=spans.ANY)
