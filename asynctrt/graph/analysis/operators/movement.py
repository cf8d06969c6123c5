"""Operators that rearrange or repeat elements without changing them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asynctrt.graph.analysis import sizes
from asynctrt.graph.analysis.operators.call import (
    Call,
    aligned,
    broadcast,
    differ,
    require,
    rule,
)
from asynctrt.graph.analysis.sizes import Dim, Size, at_least, equal, product, quotient
from asynctrt.graph.analysis.symbolic import (
    BATCH_SIZE,
    Lost,
    Mark,
    Ramp,
    Symbolic,
    is_small,
)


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
    x, shape = call.x, call.dims("shape", 1) or []
    if any(isinstance(n, Size) and not at_least(n, 0) for n in shape):
        shape = [_not_a_wildcard(n) for n in shape]
    if not call.attribute("allowzero"):
        shape = [x.shape[x.axis(axis)] if n == 0 else n for axis, n in enumerate(shape)]
    if -1 in shape:
        require((rest := -product(shape)) != 0, x)
        shape[shape.index(-1)] = product(x.shape) // rest
    return reshaped(call, x, shape)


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
        return folded(found, np.broadcast_to(x.values, [n for n in shape if isinstance(n, int)]))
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
