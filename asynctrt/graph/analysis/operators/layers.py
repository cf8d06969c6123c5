"""Products, convolutions, recurrences, and whole layers that keep their first axis apart."""

import math
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.operators.call import (
    Call,
    Source,
    aligned,
    broadcast,
    differ,
    kept,
    require,
    rule,
)
from asynctrt.graph.analysis.operators.movement import transposed
from asynctrt.graph.analysis.sizes import Dim, at_least
from asynctrt.graph.analysis.symbolic import POSITION, Lost, Mark, Symbolic

_LETTERS = string.ascii_letters


def _operands(call: Call) -> tuple[Symbolic, Symbolic, list[Source]]:
    """The two that are multiplied, and each other input: a bias, a scale or a zero point."""
    second = 3 if call.operator.startswith("QLinear") else 1
    rest = [t for n, t in enumerate(call.inputs) if t is not None and n not in (0, second)]
    return call.x, call.inputs[second], [(tensor, {}) for tensor in rest]


def _contracted(
    call: Call, terms: Sequence[str], tensors: Sequence[Symbolic], result: str
) -> Symbolic:
    """As Einsum. Padding drops out of a sum where one factor is zero and the others are finite."""
    lengths: dict[str, Dim] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        require(len(term) == tensor.rank, *tensors)
        for letter, length in zip(term, tensor.shape, strict=True):
            (lengths[letter],) = broadcast([lengths.get(letter, 1)], [length])
    tensors, is_quantised = list(tensors), call.operator in ("MatMulInteger", "QLinearMatMul")
    is_wild = any(not tensor.junk.is_finite for tensor in tensors)
    for letter in [
        c for c in lengths if c not in result and call.subject.pads and not is_quantised
    ]:
        places = [(n, term.index(letter)) for n, term in enumerate(terms) if letter in term]
        marks = [tensors[n].marks.get(axis) for n, axis in places]
        known = [mark for mark in marks if mark]
        if (
            len(known) == len(marks)
            and all(mark.matches(known[0]) and mark.fill.is_finite for mark in known)
            and any(mark.fill.number == 0 for mark in known)
            and not any(
                tensors[n].marks.keys()
                - {axis}
                - {terms[n].index(c) for c in result if c in terms[n]}
                for n, axis in places
            )
        ):
            for n, axis in places:
                tensors[n] = tensors[n].unmarked([axis])
    sources = []
    for term, tensor in zip(terms, tensors, strict=True):
        places_of = {
            a: result.index(c) for a, c in enumerate(term) if c in result and term.count(c) == 1
        }
        sources.append((tensor, places_of))
    found = call.result([lengths[letter] for letter in result], *sources)
    marks_of = {}
    for axis, mark in found.marks.items():
        fills = [t.marks[a].fill for t, own in sources for a in t.marks if own.get(a) == axis]
        is_zero = any(fill.number == 0 for fill in fills) and not (is_wild or is_quantised)
        is_zero &= all(
            len(tensor.marks) == len(own.marks)
            for (tensor, _), own in zip(sources, call.given, strict=False)
        )
        marks_of[axis] = mark._replace(
            fill=spans.exactly(0) if is_zero else spans.WILD if is_wild else spans.ANY
        )
    return replace(found, marks=marks_of, has_wild_corner=is_wild and len(marks_of) > 1)


@rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(call: Call) -> Symbolic:
    a, b, rest = _operands(call)
    require(a.rank and b.rank and not differ(a.shape[-1], b.shape[max(b.rank - 2, 0)]), a, b)
    left, right = "ik"[-a.rank :], "kj"[: b.rank]
    batches = [_LETTERS[26 : 24 + tensor.rank][::-1] for tensor in (a, b)]
    result = max(batches, key=len) + (left + right).replace("k", "")
    found = _contracted(call, [batches[0] + left, batches[1] + right], [a, b], result)
    if not rest and call.operator == "MatMul":
        return found
    if (
        any(math.prod(map(bool, (n == 1 for n in t.shape))) == 0 for t in call.given[2:3])
        and found.marks
    ):
        call.fail(POSITION)  # A zero point for each row.
    return call.result(found.shape, kept(found), *rest, dtype=call.inferred()[0][1])


@rule("Gemm")
def _gemm(call: Call) -> Symbolic:
    terms = [
        own[:: -1 if call.attribute(flag) else 1]
        for own, flag in (("ik", "transA"), ("kj", "transB"))
    ]
    a, b = call.inputs[:2]
    require(
        a.rank == b.rank == 2
        and not differ(a.shape[terms[0].index("k")], b.shape[terms[1].index("k")]),
        a,
        b,
    )
    found, bias = _contracted(call, terms, [a, b], "ij"), call.input(2)
    if bias is None:
        return found
    require(not any(map(differ, broadcast(found.shape, bias.shape), found.shape)), found, bias)
    return call.result(found.shape, kept(found), aligned(bias, 2))


@rule("Einsum")
def _einsum(call: Call) -> Symbolic:
    equation = call.attribute("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    spare = "".join(letter for letter in _LETTERS if letter not in equation)
    terms, widest = [], 0
    for term, tensor in zip(left.split(","), call.given, strict=True):
        widest = max(widest, count := tensor.rank - len(term.replace("...", "")))
        terms.append(term.replace("...", spare[:count][::-1]))
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return _contracted(call, terms, call.given, result.replace("...", spare[:widest][::-1]))


@rule("Conv ConvInteger QLinearConv")
def _convolution(call: Call) -> Symbolic:
    x, kernel, rest = _operands(call)
    channels = kernel.shape[1] * call.attribute("group", 1)
    require(x.rank == kernel.rank and not differ(x.shape[1], channels), x)
    outside = 0.0 if call.operator == "Conv" else None
    lengths, marks = _windows(call, kernel.shape[2:], outside)
    dtype = x.dtype if call.operator == "Conv" else call.inferred()[0][1]
    shape, source = (x.shape[0], kernel.shape[0], *lengths), (x.unmarked(marks), {0: 0})
    return _with_windows(call.result(shape, source, (kernel, {}), *rest, dtype=dtype), x, marks)


@rule("MaxPool AveragePool LpPool")
def _pool(call: Call) -> list[Symbolic]:
    x = call.x
    counts_pads = call.attribute("count_include_pad") and not call.attribute("ceil_mode")
    outside = {"MaxPool": -math.inf, "LpPool": 0.0}.get(call.operator, 0.0 if counts_pads else None)
    lengths, marks = _windows(call, call.attribute("kernel_shape"), outside)
    found = call.result((*x.shape[:2], *lengths), (x.unmarked(marks), {0: 0, 1: 1}))
    places = Symbolic(found.shape, np.dtype(np.int64))  # They count through the whole tensor.
    return [_with_windows(found, x, marks), call.faulty(places, POSITION) if x.marks else places]


def _windows(
    call: Call, kernel: Sequence[Any], outside: float | None
) -> tuple[list[Dim], dict[int, Mark]]:
    """The output's lengths, and its marks on the axes where no real window can tell the padding
    from what lies `outside` the input."""
    x, count = call.x, len(kernel)
    require(x.rank == count + 2, x)
    strides, dilations = (call.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads, mode = call.attribute("pads") or [0] * 2 * count, call.attribute("auto_pad", "NOTSET")
    lengths, marks, reading = [], {}, 0
    for n, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        length, reach = x.shape[n + 2], (size - 1) * dilation + 1
        before, after = (0, 0) if mode == "VALID" else (pads[n], pads[n + count])
        # ONNX Runtime's pools treat these cases in ways of their own.
        is_unusual = "Pool" in call.operator and (
            reach < stride
            if mode.startswith("SAME")
            else not at_least(length + before + after, reach)
        )
        if mode.startswith("SAME"):
            own = -(-length // stride)
            spare = sizes.maximum((own - 1) * stride + reach - length, 0)
            before = spare // 2 if mode == "SAME_UPPER" else spare - spare // 2
        elif call.attribute("ceil_mode"):  # But no window begins beyond the input.
            own = -((reach - length - before - after) // stride) + 1
            own = sizes.minimum(own, (length + before - 1) // stride + 1)
        else:
            own = (length + before + after - reach) // stride + 1
        if is_unusual and not (mode.startswith("SAME") or call.attribute("ceil_mode")):
            steps = sizes.applied("Div", length + before + after - reach, stride, dtype="float64")
            own = sizes.applied("Trunc", steps) + 1
        require(not at_least(0, own) or 0 in x.shape, x)
        lengths.append(own)
        mark = x.marks.get(n + 2)
        if (
            mark
            and mark.is_plain
            and call.subject.pads
            and not (is_unusual or call.follows(before))
        ):
            is_inside = at_least(length, (own - 1) * stride - before + reach)
            reading += not is_inside
            if is_inside or (outside is not None and mark.fill.number == outside and reading == 1):
                marks[n + 2] = call.new_mark(own)
    return lengths, marks


def _with_windows(found: Symbolic, x: Symbolic, marks: dict[int, Mark]) -> Symbolic:
    fill = spans.like(spans.ANY, x.junk)
    own = {
        a: mark._replace(fill=fill)
        for a, mark in marks.items()
        if isinstance(mark.length, sizes.Size)
    }
    return found.with_marks({**found.marks, **own})


@rule("LSTM GRU RNN")
def _recurrence(call: Call) -> list[Symbolic]:
    """The work is done with the steps first and the rows second, as in the default layout."""
    is_turned = call.attribute("layout", 0)
    order = [1, 0, 2] if is_turned else [0, 1, 2]
    x, (directions, _, width) = transposed(call.x, order), call.given[2].shape
    steps, rows, features = x.shape
    require(not differ(features, call.given[1].shape[2]), x)
    sources: list[Source] = [(t, {}) for t in map(call.input, (1, 2, 3, 7)) if t is not None]
    for state in filter(None, map(call.input, (5, 6))):
        state = transposed(state, order)
        require(not any(map(differ, state.shape, (directions, rows, width))), x, state)
        sources.append((state, {1: 1}))
    if (lengths := call.input(4)) is not None:
        require(lengths.rank == 1 and not differ(lengths.shape[0], rows), x, lengths)
        sources.append((lengths, {0: 1}))
    mark = x.marks.get(0)
    is_forward = call.attribute("direction", "forward") == "forward"
    begins_alike = bool(mark and call.subject.pads and mark.is_plain and is_forward)
    last = call.result(
        (directions, rows, width), (x.unmarked([0] * begins_alike), {1: 1}), *sources
    )
    marks = {2: last.marks[1]} if 1 in last.marks else {}
    if mark and begins_alike:
        marks[0] = mark._replace(fill=spans.like(spans.ANY, x.junk))
    y = Symbolic((steps, directions, rows, width), x.dtype, marks=marks)
    last = transposed(call.faulty(last) if begins_alike else last, order)
    return [transposed(y, [2, 0, 1, 3]) if is_turned else y, last, last]


@rule("Attention")
def _attention(call: Call) -> list[Symbolic]:
    """With three axes, the heads are a part of the last, and with four they come second."""
    query, key, value, mask = *call.inputs[:3], call.input(3)
    along, outputs = query.rank - 2, call.inferred()
    shape = (*query.shape[:-1], outputs[0][0][-1])
    rest = [tensor for tensor in call.inputs[4:] if tensor is not None]
    keys, values = key.marks.get(along), value.marks.get(along)
    if call.subject.pads and keys and values and keys.matches(values) and not rest:
        own = query.marks.get(along)
        is_hidden = bool(call.attribute("is_causal") and own and own.is_plain and own.matches(keys))
        if mask is not None and (last := mask.rank - 1) in mask.marks:
            hiding = call.masking(3, last).marks[last]
            is_hidden |= hiding.fill.number == (0 if mask.dtype.kind == "b" else -math.inf)
            is_hidden &= hiding.matches(keys)
            mask = mask.unmarked([last] * is_hidden)
        if is_hidden and key.junk.is_finite and value.junk.is_finite:
            key, value = key.unmarked([along]), value.unmarked([along])
    if call.attribute("is_causal") and along in query.marks and not call.subject.pads:
        call.fail(POSITION)
    sources: list[Source] = [
        (query, {0: 0, along: along}),
        *((t, {0: 0}) for t in (key, value, *rest)),
    ]
    if mask is not None:
        finite = mask.with_marks(
            {a: m._replace(fill=m.fill.finite()) for a, m in mask.marks.items()}
        )
        places = {mask.rank - 4: 0, mask.rank - 2: along}
        sources.append((finite, {axis: place for axis, place in places.items() if axis >= 0}))
    found = call.result(shape, *sources)
    if call.subject.pads:
        return [found, *(call.faulty(Symbolic(*output)) for output in outputs[1:])]
    return [
        found,
        *(call.result((shape[0], *own[1:]), (found, {0: 0})) for own, _ in outputs[1:] if own),
    ]


@rule("RotaryEmbedding")
def _rotary(call: Call) -> Symbolic:
    x, along = call.x, call.x.rank - 2
    by_place = {0: 0, 1: along}
    if (places := call.input(3)) is None:
        return call.result(
            x.shape, (x, {0: 0, along: along}), *((t, by_place) for t in call.given[1:])
        )
    tables: list[Source] = [(table, {}) for table in call.given[1:3]]
    return call.result(x.shape, (x, {0: 0, along: along}), *tables, (places, by_place))


@rule("ConvTranspose")
def _transposed_convolution(call: Call) -> Symbolic:
    x, kernel, rest = _operands(call)
    count = x.rank - 2
    require(x.rank == kernel.rank and not differ(x.shape[1], kernel.shape[0]), x)
    strides, dilations = (call.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads, more = (
        call.attribute("pads") or [0] * 2 * count,
        call.attribute("output_padding") or [0] * count,
    )
    lengths: list[Dim] = []
    for n, (length, size) in enumerate(zip(x.shape[2:], kernel.shape[2:], strict=True)):
        whole = (length - 1) * strides[n] + (size - 1) * dilations[n] + 1 + more[n]
        is_same = call.attribute("auto_pad", "").startswith("SAME")
        lengths.append(length * strides[n] if is_same else whole - pads[n] - pads[n + count])
    given = call.attribute("output_shape") or ()
    shape = (x.shape[0], kernel.shape[1] * call.attribute("group", 1), *(given[-count:] or lengths))
    return call.result(shape, (x, {0: 0}), (kernel, {}), *rest)


@rule("DepthToSpace SpaceToDepth")
def _blocks(call: Call) -> Symbolic:
    (rows, channels, *sides), block = call.x.shape, call.attribute("blocksize")
    if call.operator == "DepthToSpace":
        shape = (rows, channels // block**2, *(side * block for side in sides))
    else:
        shape = (rows, channels * block**2, *(side // block for side in sides))
    return call.result(shape, (call.x, {0: 0}), span=call.x.span)


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(call: Call) -> Symbolic:
    return call.result((*call.x.shape[:2], *[1] * (call.x.rank - 2)), (call.x, {0: 0, 1: 1}))


@rule("GridSample")
def _grid_sample(call: Call) -> Symbolic:
    x, grid = call.given
    require(x.rank == grid.rank and not differ(x.shape[0], grid.shape[0]), x, grid)
    places = {0: 0} | {axis: axis + 1 for axis in range(1, grid.rank - 1)}
    return call.result((*x.shape[:2], *grid.shape[1:-1]), (x, {0: 0, 1: 1}), (grid, places))


@rule("AffineGrid")
def _affine_grid(call: Call) -> Symbolic:
    _, _, *sides = call.dims("", 1) or []
    return call.result((call.x.shape[0], *sides, len(sides)), (call.x, {0: 0}))


@rule("Col2Im STFT DFT")
@rule("ai.onnx.ml.LinearClassifier ai.onnx.ml.LinearRegressor ai.onnx.ml.TreeEnsemble")
@rule("ai.onnx.ml.TreeEnsembleClassifier ai.onnx.ml.TreeEnsembleRegressor")
def _by_first_axis(call: Call) -> list[Symbolic]:
    """Each row of an output comes from that row of the input, in a way that is not followed."""
    x = call.x
    if x.rank < 2 or (
        call.operator == "DFT" and (call.integers("axis", 2) or [1])[0] % x.rank == 0
    ):
        raise Lost("its rows cannot be told")
    sources: list[Source] = [(x, {0: 0}), *((tensor, {}) for tensor in call.given[1:])]
    return [call.result((x.shape[0], *s[1:]), *sources, dtype=t) for s, t in call.inferred()]


@rule("ai.onnx.ml.Normalizer ai.onnx.ml.Scaler ai.onnx.ml.Imputer ai.onnx.ml.Binarizer")
def _by_first_axis_in_place(call: Call) -> Symbolic:
    if call.x.rank < 2:
        raise Lost("its rows cannot be told")
    return call.result(call.x.shape, (call.x, {0: 0}), dtype=np.float32, span=spans.WILD)
