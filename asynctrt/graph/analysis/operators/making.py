"""Operators that make shapes, constants and ranges."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.operators.call import (
    Call,
    require,
    rule,
)
from asynctrt.graph.analysis.operators.movement import expanded
from asynctrt.graph.analysis.sizes import Dim, Size, at_least, product
from asynctrt.graph.analysis.symbolic import (
    BATCH_SIZE,
    POSITION,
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
