"""Operators that read or write at indexes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.operators.call import Call, differ, kept, require, rule
from asynctrt.graph.analysis.operators.lengths import sliced
from asynctrt.graph.analysis.operators.movement import expanded, reshaped, transposed
from asynctrt.graph.analysis.sizes import Dim, Size, at_least, equal
from asynctrt.graph.analysis.symbolic import POSITION, Lost, Misfit, Symbolic, is_small


@rule("Gather", follows_shifts=True)
def _gather(call: Call) -> Symbolic:
    x, index = call.given
    axis = x.axis(call.attribute("axis", 0))
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    _check_bounds(index, x.shape[axis])
    places = index.values if index.values is not None and index.values.dtype != object else None
    if x.values is not None and places is not None and is_small(shape):
        return Symbolic.of(x.values.take(places, axis), x.dtype)
    if x.shift != 0:
        call.fail(POSITION)
    if axis in x.marks and (found := _along_ramps(call, x, axis, index)):
        call.read.add(1)
        return found
    others = {n: n if n < axis else n + index.rank - 1 for n in range(x.rank) if n != axis}
    sources = (
        (_reached(call, x, axis, index), others),
        (index, {n: axis + n for n in range(index.rank)}),
    )
    return _picked(call, call.result(shape, *sources, span=x.span), x, others, axis)


def _check_bounds(index: Symbolic, length: Dim) -> None:
    """Only where the indexes are known, so that their span is tight."""
    is_known = index.values is not None or (index.ramp and not index.varies)
    if is_known and not sizes.axes_in(length) and 0 not in index.shape:
        is_tight = not any(isinstance(n, Size) for n in (*index.shape, *(index.ramp or ())[:1]))
        is_tight &= index.values is None or index.values.dtype != object
        if (
            is_tight
            and not -sizes.ends(length)[0]
            <= index.span.low
            <= index.span.high
            < sizes.ends(length)[0]
        ):
            raise Misfit("an index is out of bounds")


def _reached(call: Call, x: Symbolic, axis: int, index: Symbolic) -> Symbolic:
    """`x` without its mark on that axis, if each index keeps to its own row, or to real places."""
    mark = x.marks.get(axis)
    if mark is None or (axis in x.repeats and index.shift == 0):
        if index.shift != 0:
            call.fail(POSITION)
        return x.unmarked([axis])
    if call.subject.pads:
        # One from the end would count from the padding's. A real one past the end is an error,
        # which only an index from the data must not get away with.
        is_within = _is_below(index, x.shape[axis]) or not (index.varies or index.span.low < 0)
        is_safe = mark.outer == 1 and is_within
    else:
        is_within = _is_below(index, mark.inner) or not (index.varies or _may_be_negative(index))
        is_safe = mark.outer == 1 and equal(index.shift, mark.inner) and is_within
    if not is_safe:
        call.fail()
    return x.unmarked([axis])


def _is_below(index: Symbolic, length: Dim) -> bool:
    if index.below is not None and at_least(length, index.below):
        return True
    return index.shift == 0 and index.span.low >= 0 and index.span.high < sizes.ends(length)[0]


def _may_be_negative(index: Symbolic) -> bool:
    return index.below is None and index.span.low < 0


def _picked(
    call: Call, found: Symbolic, x: Symbolic, others: dict[int, int], *axes: int
) -> Symbolic:
    """Its padding holds `x`'s own, or for a padded index any of `x`'s values."""
    own = {others[axis]: mark.fill for axis, mark in x.marks.items() if axis in others}
    anything = spans.hull(x.span, *(x.marks[axis].fill for axis in axes if axis in x.marks))
    marks = {n: mark._replace(fill=own.get(n, anything)) for n, mark in found.marks.items()}
    return replace(found, marks=marks, has_wild_corner=x.junk.may_be_nan and len(marks) > 1)


def _sloped(index: Symbolic) -> dict[int, Dim] | None:
    """The slope of each axis that has one, for a ramp from zero."""
    if index.ramp is None or index.ramp.start != 0:
        return None
    slopes = enumerate(index.ramp.slopes)
    return {axis: slope for axis, slope in slopes if slope != 0 and index.shape[axis] != 1}


def _along_ramps(call: Call, x: Symbolic, axis: int, index: Symbolic) -> Symbolic | None:
    """Indexes that count through the whole axis only reshape it."""
    sloped, order, reach = _sloped(index), list[int](), 1
    while sloped and (found := [n for n in sloped if n not in order and sloped[n] == reach]):
        order.insert(0, found[0])
        reach = reach * index.shape[found[0]]  # type: ignore[assignment]
    if not sloped or len(order) < len(sloped) or not equal(reach, x.shape[axis]):
        return None
    lengths = [index.shape[n] for n in order]
    x = reshaped(call, x, [*x.shape[:axis], *lengths, *x.shape[axis + 1 :]])
    return _spread(call, x, axis, order, index.shape)


def _spread(
    call: Call, x: Symbolic, first: int, order: list[int], shape: Sequence[Dim]
) -> Symbolic:
    """Its axes from `first` on become these axes of `shape`, and it repeats along the rest."""
    last = first + len(order)
    turned = sorted(range(first, last), key=lambda n: order[n - first])
    x = transposed(x, [*range(first), *turned, *range(last, x.rank)])
    before, after = x.shape[:first], x.shape[last:]
    thin = [length if n in order else 1 for n, length in enumerate(shape)]
    return expanded(call, reshaped(call, x, [*before, *thin, *after]), [*before, *shape, *after])


@rule("GatherND", follows_shifts=True)
def _gather_by_coordinates(call: Call) -> Symbolic:
    x, index = call.given
    leading, depth, rank = call.attribute("batch_dims", 0), index.shape[-1], index.rank - 1
    if isinstance(depth, Size):
        raise Lost("the number of its coordinates is free")
    require(leading + depth <= x.rank, x, index)
    shape = (*index.shape[:-1], *x.shape[leading + depth :])
    if x.shift != 0:
        call.fail(POSITION)
    columns = index.columns if len(index.columns) == depth else (index,) * depth
    call.read.add(1)
    counted = [
        list((_sloped(column) or {}).items()) if index.columns or depth == 1 else []
        for column in columns
    ]
    order = [own[0][0] for own in counted if len(own) == 1 and own[0][1] == 1]
    if not leading and len(set(order)) == depth:
        for axis, place in enumerate(order):
            if sizes.ends(index.shape[place] - x.shape[axis])[0] > 0:
                raise Misfit("an index is out of bounds")
            x = sliced(call, x, axis, 0, index.shape[place])
        return _spread(call, x, 0, order, index.shape[:-1])
    others = {n: n for n in range(leading)}
    others |= {n: n + rank - leading - depth for n in range(leading + depth, x.rank)}
    table = x
    for axis, column in enumerate(columns, leading):
        if index.columns or depth == 1:
            _check_bounds(column, x.shape[axis])
        table = _reached(call, table, axis, column)
        if column.fault:
            call.read.discard(1)
    sources = [(table, others), *(kept(column, rank) for column in columns)]
    found = call.result(shape, *sources, span=x.span)
    return _picked(call, found, x, others, *range(leading, leading + depth))


@rule("GatherElements")
def _gather_elements(call: Call) -> Symbolic:
    x, index = call.given
    require(x.rank == index.rank, x, index)
    axis = x.axis(call.attribute("axis", 0))
    _check_bounds(index, x.shape[axis])
    for other, length in enumerate(index.shape):
        if other != axis:
            require(not at_least(length, x.shape[other] + 1), x, index)
            x = sliced(call, x, other, 0, length)
    source = kept(_reached(call, x, axis, index), axis)
    found = call.result(index.shape, source, kept(index), span=x.span)
    return _picked(call, found, x, dict(source[1]), axis)


@rule("ScatterND", follows_shifts=True)
def _scatter_by_coordinates(call: Call) -> Symbolic:
    x, index, updates = call.given
    depth, rank = index.shape[-1], index.rank - 1
    if isinstance(depth, Size):
        raise Lost("the number of its coordinates is free")
    wanted = (*index.shape[:-1], *x.shape[depth:])
    require(
        len(wanted) == updates.rank and not any(map(differ, wanted, updates.shape)),
        x,
        index,
        updates,
    )
    places, is_plain = index.values, call.attribute("reduction", "none") == "none"
    if is_plain and not (
        x.values is None or updates.values is None or places is None or places.dtype == object
    ):
        values = x.values.astype(object)
        values[tuple(np.moveaxis(places, -1, 0))] = updates.values
        return Symbolic.of(values, x.dtype)
    if x.shift != 0 or updates.shift != 0:
        call.fail(POSITION)
    # An axis that the indexes count through is kept apart, as in `x[:, 1:3] = y`.
    apart: dict[int, int] = {}
    columns = index.columns if len(index.columns) == depth else (index,) * depth
    others = []
    for axis, column in enumerate(columns):
        sloped = list((_sloped(column) or {}).items()) if index.columns or depth == 1 else []
        if (
            len(sloped) == 1
            and sloped[0][1] == 1
            and equal(index.shape[sloped[0][0]], x.shape[axis])
        ):
            apart[sloped[0][0]] = axis
        else:
            others.append(column)
    if not any(column.fault for column in others):
        call.read.add(1)
    if any(column.shift != 0 for column in others):
        call.fail(POSITION)
    trailing = {n: n - rank + depth for n in range(rank, updates.rank)}
    table = x, {n: n for n in range(x.rank) if n >= depth or n in apart.values()}
    return call.result(x.shape, table, (updates, apart | trailing), *((c, apart) for c in others))


@rule("ScatterElements Scatter")
def _scatter_elements(call: Call) -> Symbolic:
    x, index, updates = call.given
    require(x.rank == index.rank, x, index)
    axis = x.axis(call.attribute("axis", 0))
    for other, mark in (x.marks | dict(index.marks) | dict(updates.marks)).items():  # type: ignore[operator]
        if not (equal(x.shape[other], index.shape[other]) and mark):
            call.fail()
    return call.result(x.shape, *(kept(tensor, axis) for tensor in (x, index, updates)))


@rule("OneHot")
def _one_hot(call: Call) -> Symbolic:
    index, _, values = call.given
    (depth,) = call.dims("", 1) or [0]
    axis = call.attribute("axis", -1) % (index.rank + 1)
    shape = (
        *index.shape[:axis],
        depth if isinstance(depth, Size) else int(depth),
        *index.shape[axis:],
    )
    places = {n: n + (n >= axis) for n in range(index.rank)}
    return call.result(shape, (values, {}), (index, places), span=values.span)
