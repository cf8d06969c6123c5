"""Operators that read or write at indexes."""

import math

import numpy as np

from asynctrt.graph.analysis.operators.call import Call, require, rule
from asynctrt.graph.analysis.operators.movement import transposed
from asynctrt.graph.analysis.symbols import Lost, Misfit, Symbols, as_integers, check_size, compact
from asynctrt.spec import Array

_NEARBY = 6


@rule("Gather")
def _gather(call: Call) -> Symbols:
    x, index = call.given
    axis = x.axis(call.attribute("axis", 0))
    if not index.is_known and x.cells.shape[axis] > 1 and x.varies and _adds_offsets(call):
        raise Lost("it looks up rows at offsets that the data gives")
    return _taken(call, x, axis, index)


def _adds_offsets(call: Call) -> bool:
    """Whether the index is like `arange(rows) * length + place`, which may keep to its own row."""
    values = [call.step.node.inputs[1]]
    for _ in range(_NEARBY):
        nodes = {node for value in values if value is not None and (node := value.producer())}
        if any(node.op_type == "Range" for node in nodes):
            return True
        values = [value for node in nodes for value in node.inputs]
    return False


def _taken(call: Call, x: Symbols, axis: int, index: Symbols) -> Symbols:
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if 0 in shape:
        return x.having(shape, x.cells)
    if index.is_known:
        found = _in_bounds(index.cells.view(np.float64), x.shape[axis])
        if not x.is_weight:
            if x.cells.shape[axis] == 1:
                found = np.zeros((1,) * index.rank, np.int64)
            check_size([x.cells.size // x.cells.shape[axis], found.size])
            return x.having(shape, compact(np.asarray(x.cells.take(found, axis))))
    table = x.total([axis]).take(np.zeros((1,) * index.rank, np.int64), axis)
    placed = index.cells.reshape(index.cells.shape + (1,) * (x.rank - axis - 1))
    return x.having(shape, call.symbol(np.asarray(table), placed))


def _in_bounds(numbers: Array, length: int | Array) -> Array:
    found = as_integers(numbers)
    if ((found < -length) | (found >= length)).any():
        raise Misfit("an index is out of bounds")
    return np.asarray(found % length)


@rule("GatherND")
def _gather_by_coordinates(call: Call) -> Symbols:
    x, index = call.given
    leading, depth = call.attribute("batch_dims", 0), index.shape[-1]
    lengths = x.shape[leading : leading + depth]
    found = _in_bounds(index.numbers(), np.array(lengths))
    rows = np.indices(index.shape[:-1], sparse=True)[:leading]
    flat = np.ravel_multi_index((*rows, *np.moveaxis(found, -1, 0)), x.shape[: leading + depth])
    table = x.reshaped([math.prod(x.shape[: leading + depth]), *x.shape[leading + depth :]])
    return _taken(call, table, 0, Symbols.of(flat))


@rule("GatherElements")
def _gather_elements(call: Call) -> Symbols:
    x, index = call.given
    axis = x.axis(call.attribute("axis", 0))
    for other, length in enumerate(index.shape):
        if other != axis:
            require(length <= x.shape[other], x, index)
            x = x.cut(other, slice(length))
    if not index.is_known or x.is_weight:
        return x.having(index.shape, call.symbol(x.total([axis]), index.cells))
    found = _in_bounds(index.cells.view(np.float64), x.shape[axis])
    return x.having(index.shape, compact(np.take_along_axis(x.spread([axis]), found, axis)))


@rule("ScatterND")
def _scatter_by_coordinates(call: Call) -> Symbols:
    x, index, updates = call.given
    depth = index.shape[-1]
    require(updates.shape == (*index.shape[:-1], *x.shape[depth:]), x, index, updates)
    if call.attribute("reduction", "none") != "none":
        raise Lost("it accumulates at indexes")
    found = _in_bounds(index.numbers(), np.array(x.shape[:depth]))
    cells = x.spread(range(x.rank)).copy()
    cells[tuple(np.moveaxis(found, -1, 0))] = updates.cells
    return x.having(x.shape, compact(cells))


@rule("ScatterElements Scatter")
def _scatter_elements(call: Call) -> Symbols:
    x, index, updates = call.given
    axis = x.axis(call.attribute("axis", 0))
    if any(a != b for n, (a, b) in enumerate(zip(x.shape, index.shape, strict=True)) if n != axis):
        raise Lost("it writes to a part of its input")
    return x.having(x.shape, call.symbol(x.cells, index.total([axis]), updates.total([axis])))


@rule("OneHot")
def _one_hot(call: Call) -> Symbols:
    index, depth, values = call.given
    cells = call.symbol(index.cells, values.whole())[..., None]
    hot = values.having((*index.shape, *depth.integers()), cells)
    order = list(range(index.rank))
    order.insert(hot.axis(call.attribute("axis", -1)), index.rank)
    return transposed(hot, order)
