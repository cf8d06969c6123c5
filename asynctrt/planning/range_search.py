"""The ranges to try for a call that no pool takes, from the most generous to the call alone."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from asynctrt.errors import InputError
from asynctrt.graph.source import Source
from asynctrt.options import Options
from asynctrt.planning import range_ends
from asynctrt.planning.axes import likely_rows
from asynctrt.planning.open_range import Range, Sizes
from asynctrt.planning.range_ends import Lengths, Move, RangeEnds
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


class RangeSearch:
    def __init__(
        self,
        source: Source,
        graph: "ShapeCheck",
        options: Options,
        call: Sizes,
        is_on_cpu: Callable[[], bool],
    ) -> None:
        """Raises InputError if the graph shows that the model rejects the call."""
        if misfit := graph.judge(call.shapes, call.values).misfit:
            raise InputError(f"the model cannot run on {call}: {misfit}; resize the inputs")
        self._graph, self._options, self._call = graph, options, call
        deciding = graph.shape_tensors(call.shapes, call.values)
        self._valued = [name for name in deciding if min(call.values[name]) >= 0]
        for name in deciding:  # A range cannot hold a negative value, but the CPU needs no range.
            if name not in self._valued and not is_on_cpu():
                raise InputError(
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
        self._has_ranks = all(tensor.has_rank for tensor in inputs)

    def ranges(self, before: Range | None, *, is_split: bool) -> Iterator[Range | None]:
        """None stands for the pool's own range, which it tunes.

        `is_split` says whether a pool may be expected to cut the call's rows into batches.
        """
        if before and not self._is_like(before):
            before = None
        rows = self._rows if self._has_a_batch(before) else {}
        only_rows = self._needed.keys() == set(rows.items())
        if only_rows and is_split and self._has_ranks and all(self._needed.values()) and not before:
            yield None
        tried = []
        for base in [before, None] if before else [None]:
            for found in self._generous_first(base, rows, is_split):
                if found not in tried:
                    tried.append(found)
                    yield found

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
        for down, up in self._moves(needed, rows):
            low, high = stretcher.low(was_low, down), stretcher.high(was_high, up)
            if low is None or high is None:
                continue
            if not rows:
                yield self._range(low, high, {})
                continue
            own = self._needed[next(iter(one))]
            most = self._options.max_batch or self._batch_size(high | one)
            if own > most and not is_split:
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
