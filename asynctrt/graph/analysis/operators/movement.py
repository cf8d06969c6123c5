"""Operators that make shapes and constants, or rearrange elements without changing them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.operators.call import (
    Call,
    aligned,
    broadcast,
    differ,
    kept,
    require,
    rule,
)
from asynctrt.graph.analysis.sizes import Dim, Size, at_least, equal, product, quotient
from asynctrt.graph.analysis.symbolic import (
    BATCH_SIZE,
    POSITION,
    Lost,
    Mark,
    Ramp,
    Symbolic,
    is_small,
)


def _objects(items: Sequence[Any]) -> Any:
    array = np.empty(len(items), object)
    array[:] = items
    return array


@rule("Shape Size", follows_shifts=True)
def _shape(call: Call) -> Symbolic:
    call.read.add(0)
    shape = call.x.shape[call.attribute("start", 0) : call.attribute("end")]
    found = _objects(shape) if call.operator == "Shape" else _objects([product(shape)]).reshape(())
    return Symbolic.of(found, np.int64)


@rule("ConstantOfShape")
def _filled(call: Call) -> Symbolic:
    shape, given = call.dims("", 0) or [], call.attribute("value")
    require(not any(at_least(-1, length) for length in shape), call.x)
    value = Symbolic.of(np.float32(0) if given is None else given.numpy().reshape(()))
    return expanded(call, value, shape)


@rule("Range")
def _range(call: Call) -> Symbolic:
    start, limit, step = ((call.dims("", index) or [0])[0] for index in range(3))
    dtype, ramp = call.x.dtype, None
    if all(map(sizes.is_whole, (start, limit, step))) and not isinstance(step, Size):
        start, limit, step = (n if isinstance(n, Size) else int(n) for n in (start, limit, step))
        count, ramp = -((start - limit) // step), Ramp(start, (step,))
    else:
        reach = sizes.applied("Sub", limit, start, dtype=dtype.name)
        count = sizes.applied("Ceil", sizes.applied("Div", reach, step, dtype="float64"))
    count = sizes.maximum(count, 0)
    if (
        isinstance(count, int)
        and is_small([count])
        and not any(isinstance(n, Size) for n in (start, step))
    ):
        return replace(Symbolic.of(start + step * np.arange(count), dtype), ramp=ramp)
    if call.follows(start, step):
        call.fail(BATCH_SIZE)
    span = spans.Span(*_reach(ramp, [count])) if ramp else spans.ANY
    below = limit if ramp and step > 0 and at_least(start, 0) else None
    found = Symbolic((count,), dtype, None, span.finite(), below=below, ramp=ramp)
    if not call.follows(count):
        return found
    mark = call.new_mark(count, found.span)
    if call.subject.pads:
        return found.with_marks({0: mark})
    if ramp is None or dtype.kind != "i":
        call.fail(POSITION)
        return found
    below = start + (mark.inner - 1) * step + 1 if step > 0 and at_least(start, 0) else None
    return replace(found, marks={0: mark}, shift=mark.inner * step, below=below)


def _reach(ramp: Ramp, shape: Sequence[Dim]) -> tuple[float, float]:
    """A ramp's least and greatest values."""
    rises = [sizes.ends(slope * (n - 1)) for slope, n in zip(ramp.slopes, shape, strict=True)]
    low, high = sizes.ends(ramp.start)
    return low + sum(min(a, 0) for a, _ in rises), high + sum(max(b, 0) for _, b in rises)


def moved(x: Symbolic, shape: Sequence[Dim], axes: Mapping[int, int]) -> Symbolic:
    """Its axes go to these places. Any other, of it or of the result, is the same throughout."""
    slopes: list[Dim] = [0] * len(shape)
    for axis, place in axes.items() if x.ramp else ():
        slopes[place] = x.ramp.slopes[axis] if x.ramp and x.shape[axis] != 1 else 0
    differing = {
        place for axis, place in axes.items() if x.shape[axis] != 1 and axis not in x.repeats
    }
    return replace(
        x,
        shape=tuple(shape),
        values=None,
        marks={axes[axis]: mark for axis, mark in x.marks.items()},
        repeats=frozenset(range(len(shape))) - differing,
        ramp=x.ramp and Ramp(x.ramp.start, tuple(slopes)),
        columns=(),
    )


def shuffled(x: Symbolic, shape: Sequence[Dim], marks: Mapping[int, Mark]) -> Symbolic:
    """Some of its values in another order, with these marks."""
    alike = range(len(shape)) if x.repeats >= {a for a, n in enumerate(x.shape) if n != 1} else ()
    found = replace(x, shape=tuple(shape), marks=marks, repeats=frozenset(alike))
    return replace(found, values=None, ramp=None, columns=())


def folded(found: Symbolic, values: Any) -> Symbolic:
    return replace(Symbolic.of(values, found.dtype), ramp=found.ramp)


def reshaped(call: Call, x: Symbolic, shape: Sequence[Dim]) -> Symbolic:
    require(not differ(product(shape), product(x.shape)), x)
    old, new = ([axis for axis, n in enumerate(own) if n != 1] for own in (x.shape, shape))
    if [x.shape[a] for a in old] == [shape[a] for a in new] and x.marks.keys() <= set(old):
        found = moved(x, shape, dict(zip(old, new, strict=True)))
    else:
        placed = [_placed(call, x.shape, axis, mark, shape) for axis, mark in x.marks.items()]
        if len(marks := dict(filter(None, placed))) < len(placed):
            call.fail()
        found = shuffled(x, shape, marks)
    return (
        found if x.values is None or not is_small(shape) else folded(found, x.values.reshape(shape))
    )


def _placed(
    call: Call, old: Sequence[Dim], axis: int, mark: Mark, new: Sequence[Dim]
) -> tuple[int, Mark] | None:
    """A mark is found again by all that lies before it, or else by all that lies after it."""
    before, after = product(old[:axis]) * mark.outer, product(old[axis + 1 :]) * mark.inner
    for place, length in enumerate(new):
        if (rest := quotient(length, mark.length)) is None or call.follows(rest):
            continue
        outer, inner = (
            quotient(before, product(new[:place])),
            quotient(after, product(new[place + 1 :])),
        )
        inner = quotient(rest, outer) if outer is not None else inner
        outer = quotient(rest, inner) if inner is not None else None
        if outer is not None and inner is not None:
            return place, mark._replace(outer=outer, inner=inner)
    return None


@rule("Reshape", follows_shifts=True)
def _reshape(call: Call) -> Symbolic:
    return reshaped(call, call.x, reshape_target(call))


def reshape_target(call: Call) -> list[Dim]:
    x, shape = call.x, call.dims("shape", 1) or []
    if any(isinstance(n, Size) and not at_least(n, 0) for n in shape):
        shape = [_not_a_wildcard(n) for n in shape]
    if not call.attribute("allowzero"):
        shape = [x.shape[x.axis(axis)] if n == 0 else n for axis, n in enumerate(shape)]
    if -1 in shape:
        require((rest := -product(shape)) != 0, x)
        shape[shape.index(-1)] = product(x.shape) // rest
    return shape


def _not_a_wildcard(length: Dim) -> Dim:
    """A convolution's length is negative for inputs that it refuses, but a given one may be -1."""
    if any(axis.ends[0] < 0 for axis in sizes.axes_in(length)):
        raise Lost("a length that it is given may be negative")
    return length


@rule("Flatten", follows_shifts=True)
def _flatten(call: Call) -> Symbolic:
    shape, axis = call.x.shape, call.attribute("axis", 1)
    return reshaped(call, call.x, [product(shape[:axis]), product(shape[axis:])])


@rule("Squeeze", follows_shifts=True)
def _squeeze(call: Call) -> Symbolic:
    x, given = call.x, call.integers("axes", 1)
    if not given and any(isinstance(n, Size) and not at_least(n, 2) for n in x.shape):
        raise Lost("it has no axes, so the rank that it gives depends on the lengths")
    axes = set(map(x.axis, given)) if given else {a for a, n in enumerate(x.shape) if n == 1}
    require(not any(differ(x.shape[axis], 1) for axis in axes), x)
    if axes & x.marks.keys():
        call.fail(BATCH_SIZE)
    rest = [axis for axis in range(x.rank) if axis not in axes]
    shape = [x.shape[axis] for axis in rest]
    found = moved(x.unmarked(axes), shape, {axis: n for n, axis in enumerate(rest)})
    return found if x.values is None else folded(found, x.values.reshape(shape))


@rule("Unsqueeze", follows_shifts=True)
def _unsqueeze(call: Call) -> Symbolic:
    x, given = call.x, call.integers("axes", 1) or []
    shape = list(x.shape)
    for axis in sorted(axis % (x.rank + len(given)) for axis in given):
        shape.insert(axis, 1)
    return reshaped(call, x, shape)


@rule("Transpose", follows_shifts=True)
def _transpose(call: Call) -> Symbolic:
    return transposed(call.x, call.attribute("perm") or range(call.x.rank)[::-1])


def transposed(x: Symbolic, order: Sequence[int]) -> Symbolic:
    require(len(order) == x.rank, x)
    found = moved(x, [x.shape[axis] for axis in order], {axis: n for n, axis in enumerate(order)})
    return found if x.values is None else folded(found, x.values.transpose(order))


@rule("Expand", follows_shifts=True)
def _expand(call: Call) -> Symbolic:
    return expanded(call, call.x, call.dims("", 1) or [])


def expanded(call: Call, x: Symbolic, target: Sequence[Dim]) -> Symbolic:
    shape = broadcast(x.shape, target)
    axes = aligned(x, len(shape))[1]
    found = moved(x, shape, axes)
    if x.values is not None and is_small(shape):
        return folded(found, np.broadcast_to(x.values, shape))  # type: ignore[arg-type]
    marks = dict(found.marks)
    for axis, place in axes.items():
        if x.shape[axis] != 1 and not equal(x.shape[axis], shape[place]):
            found = replace(found, ramp=None)
            if call.follows(x.shape[axis], shape[place]):
                call.fail(BATCH_SIZE)
    for place in [p for p in found.repeats if p not in marks and call.follows(shape[p])]:
        marks[place] = call.new_mark(shape[place], x.span)
    if len(marks) > 1 and not call.subject.pads:
        call.fail(BATCH_SIZE)
    is_wild = x.has_wild_corner or (len(marks) > len(x.marks) and x.junk.may_be_nan)
    return replace(found, marks=marks, has_wild_corner=is_wild)


@rule("Tile")
def _tile(call: Call) -> Symbolic:
    x, times = call.x, call.dims("", 1) or []
    require(len(times) == x.rank, x)
    shape = [length * n for length, n in zip(x.shape, times, strict=True)]
    if x.values is not None and is_small(shape):
        return Symbolic.of(np.tile(x.values, times), x.dtype)
    apart = [length for own in x.shape for length in (1, own)]
    copies = [length for pair in zip(times, x.shape, strict=True) for length in pair]
    return reshaped(call, expanded(call, reshaped(call, x, apart), copies), shape)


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
    if is_small(shape) and all(part.values is not None for part in parts):
        return Symbolic.of(np.concatenate([part.values for part in parts], axis), first.dtype)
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
