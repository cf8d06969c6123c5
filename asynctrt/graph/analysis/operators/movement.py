"""Operators that make shapes and constants, or rearrange elements without changing them."""

import math
from itertools import accumulate

import numpy as np

from asynctrt.graph.analysis.operators.call import Call, broadcast, require, rule
from asynctrt.graph.analysis.symbols import (
    Lost,
    Symbols,
    check_size,
    compact,
    number_cells,
    places,
    symbol,
)


@rule("Shape")
def _shape(call: Call) -> Symbols:
    return Symbols.of(call.x.shape[call.attribute("start", 0) : call.attribute("end")], np.int64)


@rule("Size")
def _size(call: Call) -> Symbols:
    return Symbols.of(math.prod(call.x.shape), np.int64)


@rule("ConstantOfShape")
def _filled(call: Call) -> Symbols:
    shape, given = call.x.integers(), call.attribute("value")
    require(min(shape, default=0) >= 0, call.x)
    value = Symbols.of(np.float32(0) if given is None else given.numpy().reshape(()))
    return value.having(shape, value.ranked(len(shape)))


@rule("Range")
def _range(call: Call) -> Symbols:
    start, limit, step = (tensor.numbers().item() for tensor in call.given)
    check_size([count := max(math.ceil((limit - start) / step), 0)])
    return Symbols.of(start + step * np.arange(count), call.x.dtype)


@rule("Reshape")
def _reshape(call: Call) -> Symbols:
    return call.x.reshaped(reshape_target(call))


def reshape_target(call: Call) -> list[int]:
    x, shape = call.x, call.integers("shape", 1) or []
    if not call.attribute("allowzero"):
        shape = [length or x.shape[x.axis(axis)] for axis, length in enumerate(shape)]
    if -1 in shape:
        require(rest := -math.prod(shape), x)
        shape[shape.index(-1)] = math.prod(x.shape) // rest
    return shape


@rule("Flatten")
def _flatten(call: Call) -> Symbols:
    shape, axis = call.x.shape, call.attribute("axis", 1)
    return call.x.reshaped([math.prod(shape[:axis]), math.prod(shape[axis:])])


@rule("Squeeze")
def _squeeze(call: Call) -> Symbols:
    x, given = call.x, call.integers("axes", 1)
    axes = set(map(x.axis, given)) if given else {a for a, n in enumerate(x.shape) if n == 1}
    return x.reshaped([length for axis, length in enumerate(x.shape) if axis not in axes])


@rule("Unsqueeze")
def _unsqueeze(call: Call) -> Symbols:
    x, given = call.x, call.integers("axes", 1) or []
    shape = list(x.shape)
    for axis in sorted(axis % (x.rank + len(given)) for axis in given):
        shape.insert(axis, 1)
    return x.having(shape, np.expand_dims(x.cells, tuple(given)))


@rule("Transpose")
def _transpose(call: Call) -> Symbols:
    return transposed(call.x, call.attribute("perm") or range(call.x.rank)[::-1])


def transposed(x: Symbols, order: range | list[int]) -> Symbols:
    require(len(order) == x.rank, x)
    return x.having([x.shape[axis] for axis in order], x.cells.transpose(order))


@rule("Expand")
def _expand(call: Call) -> Symbols:
    shape = broadcast(call.x.shape, call.inputs[1].integers())
    return call.x.having(shape, call.x.ranked(len(shape)))


@rule("Tile")
def _tile(call: Call) -> Symbols:
    x, repeats = call.x, call.inputs[1].integers()
    stored = [times if own > 1 else 1 for times, own in zip(repeats, x.cells.shape, strict=True)]
    check_size([x.cells.size, *stored])
    shape = [length * times for length, times in zip(x.shape, repeats, strict=True)]
    return x.having(shape, np.tile(x.cells, stored))


@rule("Concat")
def _concat(call: Call) -> Symbols:
    return joined(call.given, call.attribute("axis"))


def joined(parts: list[Symbols], axis: int) -> Symbols:
    parts = [part for part in parts if part.shape != (0,)] or parts
    axis = parts[0].axis(axis)
    require(len({(*p.shape[:axis], *p.shape[axis + 1 :], p.rank) for p in parts}) == 1, *parts)
    uneven = {n for part in parts for n, own in enumerate(part.cells.shape) if own > 1}
    pieces = [part.spread({axis, *uneven}) for part in parts]
    check_size([sum(piece.size for piece in pieces)])
    cells, shape = np.concatenate(pieces, axis), list(parts[0].shape)
    shape[axis] = cells.shape[axis]
    return parts[0].having(shape, compact(cells))


@rule("Split")
def _split(call: Call) -> list[Symbols]:
    x, count = call.x, len(call.step.node.outputs)
    length = x.shape[axis := x.axis(call.attribute("axis", 0))]
    even = math.ceil(length / count)
    sizes = call.integers("split", 1) or [even] * (count - 1) + [length - even * (count - 1)]
    require(sum(sizes) == length, x)
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [_sliced(x, axis, slice(end - size, end)) for size, end in ends]


@rule("Slice")
def _slice(call: Call) -> Symbols:
    x, starts, ends = call.x, call.integers("starts", 1) or [], call.integers("ends", 2) or []
    axes = call.integers("axes", 3) or range(len(starts))
    steps = call.integers("steps", 4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _sliced(x, x.axis(axis), slice(start, end, step))
    return x


def _sliced(x: Symbols, axis: int, index: slice) -> Symbols:
    if x.is_weight:
        x = x.having(x.shape, symbol(x.cells, places(x.shape[axis], axis, x.rank)))
    x = x.cut(axis, index)
    return x.having(x.shape, compact(x.cells))


@rule("Pad")
def _pad(call: Call) -> Symbols:
    x, pads, mode = call.x, call.integers("pads", 1) or [], call.attribute("mode", "constant")
    given = call.input(2)
    value = number_cells(call.attribute("value", 0)) if given is None else given.cells.flat[0]
    axes = list(map(x.axis, call.integers("axes", 3) or range(x.rank)))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        x = x.cut(axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
        if max(before, after) > 0:
            widths = [
                (max(before, 0), max(after, 0)) if n == axis else (0, 0) for n in range(x.rank)
            ]
            # As a place in a table, since numpy would round a cell that is passed as a constant.
            order = np.arange(1, x.shape[axis] + 1)
            table = np.insert(x.spread([axis]), 0, value, axis)
            cells = table.take(np.pad(order, widths[axis], mode), axis)
            shape = [*x.shape[:axis], cells.shape[axis], *x.shape[axis + 1 :]]
            x = x.having(shape, compact(cells))
    return x


@rule("Trilu")
def _triangle(call: Call) -> Symbols:
    x, (offset,) = call.x, call.integers("k", 1) or [0]
    cells = x.spread([x.rank - 2, x.rank - 1])
    return x.having(x.shape, (np.triu if call.attribute("upper", 1) else np.tril)(cells, offset))


@rule("Resize Upsample")
def _resize(call: Call) -> Symbols:
    x, ((shape, _),) = call.x, call.inferred()
    placing = call.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = call.attribute("nearest_mode", "round_prefer_floor")
    repeats = call.attribute("mode", "nearest") == "nearest" and (
        call.step.opset < 11
        or (placing, rounding) == ("asymmetric", "floor")
        or (placing.endswith("half_pixel") and rounding.startswith("round"))
    )
    if placing == "tf_crop_and_resize":
        raise Lost("it crops")
    cells = x.cells
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if repeats and new % old == 0:
            check_size([cells.size, new // old])
            cells = np.repeat(cells, new // old, axis) if cells.shape[axis] > 1 else cells
        elif new != old:
            cells = call.symbol(x.having(x.shape, cells).total([axis]), number_cells(new))
    return x.having(shape, cells)
