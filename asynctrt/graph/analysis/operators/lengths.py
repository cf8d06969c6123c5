"""Operators that join, cut, pad or resize along an axis."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.operators.call import (
    Call,
    differ,
    kept,
    require,
    rule,
)
from asynctrt.graph.analysis.operators.movement import folded
from asynctrt.graph.analysis.sizes import Dim, Size, at_least, equal, quotient
from asynctrt.graph.analysis.symbolic import (
    BATCH_SIZE,
    POSITION,
    Lost,
    Ramp,
    Symbolic,
    is_small,
)


@rule("Concat", follows_shifts=True)
def _concat(call: Call) -> Symbolic:
    found = joined(call, call.given, call.attribute("axis"))
    is_last = found.axis(call.attribute("axis")) == found.rank - 1
    if is_last and found.dtype.kind == "i" and all(part.shape[-1:] == (1,) for part in call.given):
        return replace(found, columns=tuple(call.given))
    return found


def joined(call: Call, parts: list[Symbolic], axis: int) -> Symbolic:
    parts = [part for part in parts if part.shape != (0,)] or parts
    first, *_, last = parts[0], parts[-1]
    axis, shape = first.axis(axis), list(first.shape)
    for part in parts:
        require(part.rank == first.rank, *parts)
        for other in [n for n in range(first.rank) if n != axis]:
            require(not differ(shape[other], part.shape[other]), *parts)
            if call.follows(shape[other], part.shape[other]) and not equal(
                shape[other], part.shape[other]
            ):
                call.fail(BATCH_SIZE)
    shape[axis] = sum(part.shape[axis] for part in parts)
    known = [part.values for part in parts if part.values is not None]
    if is_small(shape) and len(known) == len(parts):
        return Symbolic.of(np.concatenate(known, axis), first.dtype)
    if any(part.shift != 0 for part in parts):
        call.fail(POSITION)
    span = spans.hull(*(part.span for part in parts))
    found = call.result(shape, *(kept(part.unmarked([axis]), axis) for part in parts), span=span)
    marks = {
        n: mark._replace(fill=spans.hull(*(part.fill(n) for part in parts)))
        for n, mark in found.marks.items()
    }
    along = [part.marks[axis] for part in parts if axis in part.marks]
    if along and call.subject.pads:  # Only what comes last can be cut back.
        if len(along) > 1 or axis not in last.marks or not along[0].is_plain:
            call.fail()
        marks[axis] = along[-1]._replace(length=shape[axis])
    elif along:
        if (
            len(along) < len(parts)
            or marks
            or not all(equal(m.inner, along[0].inner) for m in along)
        ):
            call.fail()
        marks[axis] = along[0]._replace(outer=sum(mark.outer for mark in along))
    return replace(found, marks=marks, has_wild_corner=any(part.has_wild_corner for part in parts))


@rule("Split", follows_shifts=True)
def _split(call: Call) -> list[Symbolic]:
    x, count = call.x, len(call.node.outputs)
    length = x.shape[axis := x.axis(call.attribute("axis", 0))]
    even = -(-length // count)
    widths = call.dims("split", 1) or [even] * (count - 1) + [length - even * (count - 1)]
    require(not differ(sum(widths), length), x)
    ends = zip(widths, accumulate(widths), strict=True)
    return [sliced(call, x, axis, end - width, width) for width, end in ends]


@rule("Slice", follows_shifts=True)
def _slice(call: Call) -> Symbolic:
    x, starts, ends = call.x, call.dims("starts", 1) or [], call.dims("ends", 2) or []
    axes = call.integers("axes", 3) or range(len(starts))
    steps = call.integers("steps", 4) or [1] * len(starts)
    for axis, start, end, step in zip(map(x.axis, axes), starts, ends, steps, strict=True):
        length, is_back = x.shape[axis], step < 0
        start = _clamped(start, length, 0, length - is_back)
        end = _clamped(end, length, -is_back, length - is_back)
        x = sliced(call, x, axis, start, sizes.maximum(-((start - end) // step), 0), step)
    return x


def _clamped(place: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
    if not isinstance(place, Size) and abs(place) >= sizes.LARGEST:
        return high if place > 0 else low
    if at_least(-1, place):
        place = place + length
    elif not at_least(place, 0):
        place = sizes.applied(
            "Where", sizes.applied("Less", place, 0, dtype="bool"), place + length, place
        )
    return sizes.minimum(sizes.maximum(place, low), high)


def sliced(call: Call, x: Symbolic, axis: int, start: Dim, count: Dim, step: int = 1) -> Symbolic:
    if start == 0 and step == 1 and equal(count, x.shape[axis]):
        return x
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    ramp = None
    if x.ramp:
        slopes = [slope * step if n == axis else slope for n, slope in enumerate(x.ramp.slopes)]
        ramp = Ramp(x.ramp.start + start * x.ramp.slopes[axis], tuple(slopes))
    found = replace(x.unmarked([axis]), shape=shape, values=None, ramp=ramp, columns=())
    if x.values is not None and not isinstance(start, Size) and not isinstance(count, Size):
        return folded(found, x.values.take(start + step * np.arange(count), axis))
    mark, is_alike = x.marks.get(axis), axis in x.repeats
    if (call.follows(start) and not is_alike) or (
        mark and not (mark.is_plain and call.subject.pads) and not is_alike
    ):
        call.fail()
    elif call.follows(count):
        if not (is_alike or call.subject.pads):
            call.fail(POSITION)
        fill = spans.hull(x.span, mark.fill) if mark else x.span
        if mark and at_least(start + count * step, x.shape[axis]) and step > 0:
            fill = mark.fill
        found = found.with_marks({**found.marks, axis: call.new_mark(count, fill)})
    return found


@rule("Pad")
def _pad(call: Call) -> Symbolic:
    x, pads, mode = call.x, call.dims("pads", 1) or [], call.attribute("mode", "constant")
    value = call.input(2) or Symbolic.of(call.attribute("value", 0), x.dtype)
    if value.marks:
        call.fail()
    axes = list(map(x.axis, call.integers("axes", 3) or range(x.rank)))
    require(len(pads) == 2 * len(axes), x)
    shape, marks = list(x.shape), dict(x.marks)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before == after == 0:
            continue
        shape[axis] = shape[axis] + before + after
        require(not at_least(-1, shape[axis]), x)
        added = value.span if mode == "constant" else x.span
        marks = {
            n: m._replace(fill=spans.hull(m.fill, added)) if n != axis and mode == "constant" else m
            for n, m in marks.items()
        }
        if (mark := x.marks.get(axis)) is None:
            if call.follows(before, after):
                call.fail(BATCH_SIZE)
            continue
        # What is added at the end must be what the padding holds there already.
        is_same = mode == "constant" and added.number is not None and added == marks[axis].fill
        has_room = mode == "constant" or (mode != "wrap" and at_least(x.shape[axis], before + 1))
        if not (
            call.subject.pads and mark.is_plain and has_room and (is_same or at_least(0, after))
        ) or call.follows(before):
            call.fail()
        elif call.follows(shape[axis]):
            fill = (
                added
                if is_same and at_least(after, 0)
                else spans.hull(marks[axis].fill, x.span, added)
            )
            marks[axis] = call.new_mark(shape[axis], fill)
        else:
            del marks[axis]
    span = spans.hull(x.span, value.span)
    return Symbolic(tuple(shape), x.dtype, None, span, marks, x.has_wild_corner)


@rule("Trilu")
def _triangle(call: Call) -> Symbolic:
    x, (offset,) = call.x, call.dims("k", 1) or [0]
    is_upper, (rows, columns) = call.attribute("upper", 1), (x.rank - 2, x.rank - 1)
    if x.values is not None and x.values.dtype != object and not isinstance(offset, Size):
        return Symbolic.of((np.triu if is_upper else np.tril)(x.values, offset))
    own = [x.marks[axis] for axis in (rows, columns) if axis in x.marks]
    if call.follows(offset) or not all(call.subject.pads and mark.is_plain for mark in own):
        call.fail(POSITION)
    zero = spans.exactly(0)
    marks = {
        axis: mark._replace(fill=spans.hull(mark.fill, zero)) for axis, mark in x.marks.items()
    }
    # A padded column is past each real row. Only a causal mask leaves each row a place in sight.
    if len(own) == 2 and own[0].matches(own[1]) and offset == (1 if is_upper else 0):
        marks[columns] = own[1] if is_upper else own[1]._replace(fill=zero)
    return Symbolic(x.shape, x.dtype, None, spans.hull(x.span, zero), marks, x.has_wild_corner)


@rule("Resize Upsample")
def _resize(call: Call) -> Symbolic:
    x, is_old = call.x, call.opset < 11
    placing = call.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = call.attribute("nearest_mode", "round_prefer_floor")
    repeats = call.attribute("mode", "nearest") == "nearest" and (
        is_old
        or (placing, rounding) == ("asymmetric", "floor")
        or (placing.endswith("half_pixel") and "tf" not in placing and rounding.startswith("round"))
    )
    if (
        placing.startswith("tf_")
        or call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        raise Lost("it crops, or keeps an aspect ratio")
    call.read.add(1)
    axes, shape = map(x.axis, call.attribute("axes") or range(x.rank)), list(x.shape)
    lengths = None if is_old else call.dims("", 3)
    scales = lengths or call.dims("scales", 1 if is_old else 2) or []
    ratios: dict[int, Any] = {}
    for axis, given in zip(axes, scales, strict=True):
        if lengths:
            shape[axis], ratios[axis] = given, quotient(given, x.shape[axis])
        elif sizes.is_whole(given) and not isinstance(given, Size):
            shape[axis], ratios[axis] = x.shape[axis] * int(given), int(given)
        else:
            scaled = sizes.applied("Mul", x.shape[axis], given, dtype="float32")
            shape[axis], ratios[axis] = sizes.applied("Trunc", scaled), None
    if call.follows(*scales) and not lengths:
        call.fail(BATCH_SIZE)
    if not repeats and call.subject.pads and not x.junk.is_finite:
        call.fail()  # A neighbour's weight may be zero, but not its product.
    marks = dict(x.marks)
    for axis, ratio in ratios.items():
        if ratio != 1 and (mark := marks.get(axis)):
            if not (repeats and call.subject.pads and mark.is_plain and isinstance(ratio, int)):
                call.fail()
            marks[axis] = mark._replace(length=shape[axis])
    if not repeats:
        marks = {
            a: m if m.fill.number == 0 else m._replace(fill=spans.like(spans.ANY, m.fill))
            for a, m in marks.items()
        }
    return Symbolic(
        tuple(shape), x.dtype, None, x.span if repeats else spans.ANY, marks, x.has_wild_corner
    )
