"""Operators that run a graph of their own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.operators.call import Call, differ, kept
from asynctrt.graph.analysis.operators.lengths import joined
from asynctrt.graph.analysis.operators.movement import moved, reshaped
from asynctrt.graph.analysis.sizes import Dim, Size
from asynctrt.graph.analysis.symbolic import BATCH_SIZE, POSITION, Lost, Mark, Misfit, Symbolic

Found: TypeAlias = Sequence[Symbolic | None]
Run: TypeAlias = Callable[..., Found]
"""From a graph, and its inputs if it has any, to its outputs."""

_MOST_TURNS_FOLLOWED = 32
_MOST_ROUNDS = 8


def _branch(call: Call, run: Run) -> Found:
    """Where the data decides, both count, unless the shapes rule one out."""
    branches = [call.attribute("else_branch"), call.attribute("then_branch")]
    if differ(sizes.product(call.x.shape), 1):
        raise Misfit(f"its condition has shape {call.x.shape}")
    if call.x.values is not None and call.x.span.number is not None:
        call.read.add(0)
        return run(branches[bool(call.x.span.number)])
    if call.x.marks:
        call.fail()
    try:
        no = run(branches[0])
    except Misfit:
        no = run(branches[1])
    try:
        yes = run(branches[1])
    except Misfit:
        yes = no
    return [a and b and _either(call, a, b) for a, b in zip(no, yes, strict=True)]


def _either(call: Call, a: Symbolic, b: Symbolic) -> Symbolic:
    if a.rank != b.rank or any(map(differ, a.shape, b.shape)):
        raise Lost("its graphs give different shapes")
    pairs = list(zip(a.shape, b.shape, strict=True))
    if any(call.follows(m, n) and not sizes.equal(m, n) for m, n in pairs):
        call.fail(BATCH_SIZE)
    shape = [m if sizes.equal(m, n) else sizes.unknown() for m, n in pairs]
    if a.shift != 0 or b.shift != 0:
        call.fail(POSITION)
    found = call.result(shape, kept(a), kept(b), span=spans.hull(a.span, b.span))
    marks = {n: m._replace(fill=spans.hull(a.fill(n), b.fill(n))) for n, m in found.marks.items()}
    is_wild = a.has_wild_corner or b.has_wild_corner
    return replace(
        found, marks=marks, fault=a.fault or b.fault, varies=True, has_wild_corner=is_wild
    )


def _at_any_turn(
    call: Call, carried: Sequence[Symbolic], turn: Callable[[Sequence[Symbolic]], list[Symbolic]]
) -> tuple[list[Symbolic], list[Symbolic]]:
    """What is carried, as it is after any number of turns; and what one turn gives besides."""
    for _ in range(_MOST_ROUNDS):
        found = turn(carried)
        widened = [_widened(_either(call, a, b)) for a, b in zip(carried, found, strict=False)]
        if list(map(_gist, widened)) == list(map(_gist, carried)):
            return widened, found[len(carried) :]
        carried = widened
    raise Lost("what it carries changes its shape")


def _gist(tensor: Symbolic) -> object:
    """All that a turn could make use of."""
    is_special = tensor.values is not None or tensor.ramp or tensor.columns or tensor.repeats
    plain = tensor.shape, tensor.span, tensor.marks, tensor.fault, tensor.has_wild_corner
    return (*plain, tensor.shift, tensor.below, tensor.varies, bool(is_special))


def _widened(tensor: Symbolic) -> Symbolic:
    marks = {n: m._replace(fill=spans.like(spans.ANY, m.fill)) for n, m in tensor.marks.items()}
    return replace(
        tensor, span=spans.rounded(spans.ANY, tensor.dtype), marks={} if tensor.fault else marks
    )


def _stacked(
    call: Call, part: Symbolic, axis: int, turns: Dim, mark: Mark | None = None
) -> Symbolic:
    axis %= part.rank + 1
    shape = (*part.shape[:axis], turns, *part.shape[axis:])
    if part.shift != 0:
        call.fail(POSITION)
    found = call.result(shape, (part, {n: n + (n >= axis) for n in range(part.rank)}))
    marks = {**found.marks, **({axis: mark._replace(fill=spans.WILD)} if mark else {})}
    return replace(found, marks=marks, fault=part.fault, varies=part.varies)


def _whole(found: Found) -> list[Symbolic]:
    if None in found:
        raise Lost("its body cannot be followed")
    return [tensor for tensor in found if tensor is not None]


def _loop(call: Call, run: Run) -> Found:
    count, going, *carried = call.inputs
    body, going = call.attribute("body"), going or Symbolic.of(True)
    most: Any = count.items()[0] if count and count.values is not None else None
    if isinstance(most, int) and 0 < most <= _MOST_TURNS_FOLLOWED and going.span.number == 1:
        now, turns = carried, []
        for number in range(most):
            still, *rest = _whole(run(body, [Symbolic.of(number, np.int64), going, *now]))
            now = rest[: len(carried)]
            turns.append([reshaped(call, part, [1, *part.shape]) for part in rest[len(now) :]])
            if still.span.number != 1:
                break
        else:
            scans = [list(parts) for parts in zip(*turns, strict=True)]
            faults = [next((part.fault for part in parts if part.fault), None) for parts in scans]
            stacks = [joined(call, parts, 0) for parts in scans]
            return [*now, *(replace(s, fault=f) for s, f in zip(stacks, faults, strict=True))]
    any_turn, ends = Symbolic((), np.dtype(np.int64), span=spans.POSITIVE), []

    def turn(given: Sequence[Symbolic]) -> list[Symbolic]:
        still, *rest = _whole(run(body, [any_turn, Symbolic.of(True), *given]))
        ends.append(still)
        return rest

    carried, parts = _at_any_turn(call, carried, turn)
    if any(tensor.marks or tensor.fault for tensor in (going, ends[-1], count or going)):
        call.fail()
    is_counted = most is not None and going.span.number == ends[-1].span.number == 1
    if parts and not is_counted:
        raise Lost("the data decides how many turns it takes")
    return [*carried, *(_stacked(call, part, 0, sizes.maximum(most, 0)) for part in parts)]


def _scan(call: Call, run: Run) -> Found:
    if call.opset < 9:
        raise Lost("its opset is older than 9")
    count = call.attribute("num_scan_inputs")
    carried, scanned = call.given[:-count], call.given[-count:]
    axes = [
        t.axis(a)
        for t, a in zip(scanned, call.attribute("scan_input_axes") or [0] * count, strict=True)
    ]
    along = [t.marks.get(axis) for t, axis in zip(scanned, axes, strict=True)]
    mark, turns = along[0], scanned[0].shape[axes[0]]
    is_reversed = any(any(call.attribute(f"scan_{end}put_directions", ())) for end in ("in", "out"))
    if any(along) and not (
        call.subject.pads
        and not is_reversed
        and all(m and mark and m.is_plain and m.matches(mark) for m in along)
    ):
        call.fail()
    slices = []
    for tensor, axis in zip(scanned, axes, strict=True):
        rest = [n for n in range(tensor.rank) if n != axis]
        part = moved(
            tensor.unmarked([axis]),
            [tensor.shape[n] for n in rest],
            {n: k for k, n in enumerate(rest)},
        )
        slices.append(replace(part, ramp=None))
    body = call.attribute("body")
    carried, parts = _at_any_turn(call, carried, lambda given: _whole(run(body, [*given, *slices])))
    places = call.attribute("scan_output_axes") or [0] * len(parts)
    if mark or (isinstance(turns, Size) and call.follows(turns)):
        carried = list(map(call.faulty, carried))
    return [
        *carried,
        *(_stacked(call, p, a, turns, mark) for p, a in zip(parts, places, strict=True)),
    ]


RULES: dict[str, Callable[[Call, Run], Found]] = {"If": _branch, "Loop": _loop, "Scan": _scan}
