"""The ranges to try for a call that no pool takes, from the most generous to the call alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from asynctrt.errors import InputError, ModelError
from asynctrt.findings import Member
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.options import Options
from asynctrt.planning import range_ends
from asynctrt.planning.axes import likely_rows
from asynctrt.planning.axis_names import range_of
from asynctrt.planning.candidates import plans
from asynctrt.planning.open_range import Range, Sizes
from asynctrt.planning.range_ends import Lengths, Move, RangeEnds
from asynctrt.planning.ranges import MissingRange
from asynctrt.planning.stages import StagePlan
from asynctrt.planning.tuning import DEFAULT_MAX_BATCH, rows_that_fit
from asynctrt.spec import FREE, DeclaredTensor, Shape, is_axis_name, matched

if TYPE_CHECKING:
    from asynctrt.planning.shape_check import Fit, ShapeCheck

_FEWEST_ROWS = 2  # With one, a pool cannot tell whether it may split a call.
_ROOMY_BYTES = 16 << 20
_MOST_SHAPE_VALUES = 8


def might_hold_a_shape(tensor: DeclaredTensor) -> bool:
    is_small = len(tensor.shape) <= 1 and 0 < math.prod(tensor.shape) <= _MOST_SHAPE_VALUES
    return tensor.has_rank and is_small and tensor.dtype.name in ("int32", "int64")


def needs_a_call(source: Source, options: Options) -> bool:
    """Whether the model leaves more open than its rows."""
    inputs, _ = source.tensors()
    free = sum(tensor.shape.count(FREE) for tensor in inputs)
    is_open = free > len(_row_axes(source, inputs, options))
    return is_open or any(not t.has_rank or might_hold_a_shape(t) for t in inputs)


def _row_axes(source: Source, inputs: Sequence[DeclaredTensor], options: Options) -> dict[str, int]:
    names = [value.name for value in (*source.outline.graph.input, *source.outline.graph.output)]
    return likely_rows(inputs, matched("batch_axes=", options.batch_axes, names, "tensors"))


def graph_of(source: Source) -> "ShapeCheck":
    onnx_file.require("onnx_ir", "finding the ranges of free axes")
    from asynctrt.planning.shape_check import ShapeCheck

    return ShapeCheck(source)


def check_ends(stage: StagePlan) -> None:
    """TensorRT tries each end of a range, and fails if the model does not take it."""
    with suppress(MissingRange):
        plan = next(plans(stage.source, stage.options))
        graph, count = graph_of(plan.source), len(plan.profiles.data)
        names = [spec.name for spec in (*plan.profiles.data, *plan.profiles.valued)]
        for end in (end for p in plan.profiles for end in (p.low, p.opt, p.high)):
            if plan.findings.is_freed:
                end = plan.profiles.signature.with_rows(end, 1)
            pairs = list(zip(names, end, strict=True))
            shapes = {n: own for n, own in pairs[:count] if n not in plan.findings.defaults}
            if misfit := graph.judge(shapes, dict(pairs[count:])).misfit:
                raise ModelError(f"the model cannot run on {shapes}: {misfit}")


class NotForAGpu(InputError):
    """No range can hold the request, although the model takes it."""


class RangeSearch:
    def __init__(
        self,
        source: Source,
        graph: "ShapeCheck",
        options: Options,
        call: Sizes,
        *,
        is_inner: bool = False,
    ) -> None:
        """Raises InputError if the graph or the options' own ranges reject the call.

        If the graph `is_inner`, most of its nameless axes are free only since nothing could tell.
        """
        self._is_inner = is_inner
        if misfit := graph.judge(call.shapes, call.values).misfit:
            raise InputError(f"the model cannot run on {call}: {misfit}; resize the inputs")
        self._graph, self._options, self._call = graph, options, call
        self._valued = graph.shape_tensors(call.shapes, call.values)
        for name in self._valued:
            if min(call.values[name]) < 0:
                raise NotForAGpu(
                    f"input {name!r} is a shape tensor, whose values cannot be negative on a GPU; "
                    f"pass the lengths that {call.values[name]} stands for"
                )
        self._point = call.shapes | {name: call.values[name] for name in self._valued}
        inputs, _ = source.tensors()
        self._data = [
            t if t.has_rank else replace(t, shape=(FREE,) * len(call.shapes[t.name]))
            for t in inputs
            if t.name not in self._valued
        ]
        self._needed: Lengths = {
            (t.name, axis): call.shapes[t.name][axis]
            for t in self._data
            for axis, length in enumerate(t.shape)
            if length == FREE
        } | {(name, n): own for name in self._valued for n, own in enumerate(call.values[name])}
        self._names = {
            (t.name, axis): name
            for t in self._data
            for axis, name in enumerate(t.axis_names)
            if is_axis_name(name)
        }
        self._rows = _row_axes(source, self._data, options)
        self._stated = self._stated_ranges()
        caps = (self._stated.pop(member, None) for member in self._rows.items())
        self._most_rows = min((ends[1] for ends in list(caps) if ends), default=options.max_batch)
        for (name, axis), (low, high) in self._stated.items():
            if not low <= self._needed[name, axis] <= high:
                raise InputError(
                    f"input {name!r}: the length {self._needed[name, axis]} on axis {axis} is "
                    f"outside {low}..{high}; resize it, or open with wider axes="
                )

    def ranges(self, before: Range | None, *, is_split: bool) -> Iterator[Range]:
        """`is_split` says whether a pool may be expected to cut the call's rows into batches."""
        if before and not self._is_like(before):
            before = None
        rows = self._rows if self._has_a_batch(before) else {}
        tried = []
        for base in [before, None] if before else [None]:
            for found in self._generous_first(base, rows, is_split):
                if found not in tried:
                    tried.append(found)
                    yield found

    def _stated_ranges(self) -> dict[Member, tuple[int, int]]:
        named = {member: range_of(name, self._options.axes) for member, name in self._names.items()}
        found = {m: (ends[0], ends[2]) for m, ends in named.items() if ends and m in self._needed}
        profiles = [
            matched("shapes=", own, list(self._point), "inputs") for own in self._options.ranges
        ]
        for name, axis in self._needed:
            if given := [
                own[name] for own in profiles if name in own and axis < len(own[name].min)
            ]:
                found[name, axis] = min(r.min[axis] for r in given), max(r.max[axis] for r in given)
        return found

    def _is_like(self, other: Range) -> bool:
        ranks = all(len(shape) == len(other.low[name]) for name, shape in self._point.items())
        return ranks and other.valued == self._valued

    def _has_a_batch(self, before: Range | None) -> bool:
        """If not, the rows are lengths like any other."""
        counts = {self._needed[member] for member in self._rows.items()}
        one = dict.fromkeys(self._rows.items(), 1)
        is_batch = len(counts) == 1 and not self._judge(one).misfit
        return is_batch and (before is None or bool(before.rows))

    def _generous_first(
        self, before: Range | None, rows: dict[str, int], is_split: bool
    ) -> Iterator[Range]:
        needed = {m: n for m, n in self._needed.items() if m not in rows.items()}
        one = dict.fromkeys(rows.items(), 1)
        names = {member: name for member, name in self._names.items() if member in needed}
        stretcher = RangeEnds(needed, names, lambda lengths: not self._judge(lengths | one).misfit)
        kept = [m for m in needed if m not in before.rows.items()] if before else []
        was_low, was_high = (
            {(name, axis): ends[name][axis] for name, axis in kept}
            for ends in ((before.low, before.high) if before else ({}, {}))
        )
        if self._is_inner and before is None:
            was_low = {m: n for m, n in needed.items() if m not in self._names and n}
            was_high = dict(was_low)
        was_low |= {member: ends[0] for member, ends in self._stated.items()}
        was_high |= {member: ends[1] for member, ends in self._stated.items()}
        for down, up in self._moves(needed, rows):
            low, high = stretcher.low(was_low, down), stretcher.high(was_high, up)
            if low is None or high is None:
                continue
            if not rows:
                yield self._range(low, high, {})
                continue
            own = self._needed[next(iter(one))]
            most = self._most_rows or self._batch_size(high | one)
            if own > most and not (is_split or self._most_rows):
                yield from self._generous_first(before, {}, is_split)
                return
            fewest = min([own, 1, *(before.low[n][a] for n, a in rows.items() if before)])
            for count in (most, max(min(own, most), 1)):
                yield self._range(
                    low | dict.fromkeys(one, fewest), high | dict.fromkeys(one, count), rows
                )

    def _moves(
        self, needed: Lengths, rows: Mapping[str, int]
    ) -> Iterator[tuple[Sequence[Move], Sequence[Move]]]:
        """The graph picks among one pair's moves. The later pairs are for when a build objects."""
        roomy = {member: range_ends.roomy(length) for member, length in needed.items()}
        has_room = self._input_bytes(roomy | dict.fromkeys(rows.items(), 1)) <= _ROOMY_BYTES
        # Spare rows, or the values of a shape tensor, cost more than the inputs' size shows.
        has_room = has_room and rows == self._rows and not self._valued
        down = [range_ends.one_stride, *range_ends.HALVINGS]
        yield (
            down if self._graph.convolves else range_ends.DOWNWARDS,
            [range_ends.roomy] * has_room + range_ends.UPWARDS,
        )
        yield range_ends.HALVINGS, range_ends.UPWARDS
        yield (), range_ends.DOUBLINGS
        yield (), ()

    def _batch_size(self, row: Lengths) -> int:
        """As a pool chooses it: by the bytes that its longest rows move."""
        moved = self._input_bytes(row) + self._judge(row).output_bytes
        return min(max(rows_that_fit(moved), _FEWEST_ROWS), DEFAULT_MAX_BATCH)

    def _range(self, low: Lengths, high: Lengths, rows: dict[str, int]) -> Range:
        # A pool captures graphs at opt. Images are not padded, so there only a real size pays.
        own = {m: n for m, n in self._needed.items() if m not in rows.items()}
        opt = high | own if self._graph.convolves or self._valued else high
        return Range(self._at(low), self._at(opt), self._at(high), self._valued, rows)

    def _at(self, lengths: Lengths) -> dict[str, Shape]:
        """The call, with these lengths in place of its own."""
        return {
            name: tuple(lengths.get((name, axis), own) for axis, own in enumerate(shape))
            for name, shape in self._point.items()
        }

    def _judge(self, lengths: Lengths) -> "Fit":
        point = self._at(lengths)
        values = {name: point.pop(name) for name in self._valued}
        return self._graph.judge(self._call.shapes | point, self._call.values | values)

    def _input_bytes(self, lengths: Lengths) -> int:
        shapes = self._at(lengths)
        return sum(math.prod(shapes[t.name]) * t.dtype.itemsize for t in self._data)
