"""Checking a request's shapes, and working out how it is scheduled."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from asynctrt.backends.onnx_file import is_axis_name
from asynctrt.backends.profiles import Profiles
from asynctrt.errors import InputError
from asynctrt.pool.bucketing import Bucketing, Cut
from asynctrt.spec import FREE, Decision, InputSpec, Shape, Shapes, format_range

_CACHED = 1024


class Layout(NamedTuple):
    """Only requests with equal keys share a batch, which holds at most `room` rows.

    The key is the shape of one row of each data input, then each shape tensor's values. A
    `whole` request is never merged, split or given more rows: its key has its full shapes, and
    it counts as a full batch.
    """

    key: Shapes
    rows: int
    room: int
    whole: bool
    cut: Cut | None


class Layouts:
    def __init__(self, profiles: Profiles, batching: Decision, bucketing: Bucketing | None) -> None:
        self._profiles = profiles
        self._specs = profiles.data
        self._batching = batching
        self._max_rows = profiles.max_rows
        self._bucketing = bucketing
        self._ties = tied_axes(self._specs)
        self.of = functools.lru_cache(_CACHED)(self._check)

    def _check(self, shapes: Shapes, values: Shapes = ()) -> Layout:
        cut = None
        if self._bucketing is not None:
            shapes, cut = self._bucketing.round_up(shapes)
        whole = not self._batching or any(shape[:1] == (0,) for shape in shapes)
        for spec, shape in zip(self._specs, shapes, strict=True):
            if len(shape) != len(spec.shape) or not fits(spec, shape, 0 if whole else 1):
                raise InputError(
                    f"input {spec.name!r}: shape {shape} is outside "
                    f"{format_range(spec.min_shape, spec.max_shape)}; {self._advice(spec, shape)}"
                )
        for axes in self._ties:
            self._check_equal(shapes, axes, "the model gives these axes one name")
        if whole:
            if self._profiles.choose(key := (*shapes, *values)) is not None:
                return Layout(key, self._max_rows, self._max_rows, True, cut)
        else:
            first_axes = [(index, 0) for index in range(len(shapes))]
            self._check_equal(shapes, first_axes, "if they are not rows, open with batching=False")
            key = (*(shape[1:] for shape in shapes), *values)
            if room := max((high for _, high in self._profiles.row_ranges(key)), default=0):
                return Layout(key, shapes[0][0], room, False, cut)
        offered = (", ".join(map(format_range, p.low, p.high)) for p in self._profiles)
        names = [spec.name for spec in (*self._specs, *self._profiles.valued)]
        raise InputError(
            f"inputs {names}: {', '.join(map(str, (*shapes, *values)))} fits no one profile; "
            f"they take {'; or '.join(offered)}"
        )

    def _check_equal(self, shapes: Shapes, axes: Sequence[tuple[int, int]], why: str) -> None:
        if len({shapes[index][axis] for index, axis in axes}) > 1:
            found = ", ".join(
                f"{shapes[index][axis]} on axis {axis} of {self._specs[index].name!r}"
                for index, axis in axes
            )
            raise InputError(f"inputs disagree in length: {found}; {why}")

    def _advice(self, spec: InputSpec, shape: Shape) -> str:
        rank = len(spec.shape)
        if len(shape) == rank - 1:
            return "for a single item, add the batch axis with array[None]"
        if len(shape) != rank:
            return f"the model takes {rank} axes"
        if not fits(spec, shape, 1):
            wider = FREE in spec.shape[1:]
            return "resize it, or open with wider shapes=" if wider else "resize it"
        if shape[0] == 0:
            return "send at least one row"
        return f"rows are neither split nor padded, because batching is {self._batching}"


def tied_axes(specs: Sequence[InputSpec]) -> list[list[tuple[int, int]]]:
    """Groups of (input, axis) that ONNX names alike, and TensorRT so requires to be equal."""
    groups: dict[tuple[str, int, int], list[tuple[int, int]]] = {}
    for index, spec in enumerate(specs):
        for axis, name in enumerate(spec.axis_names):
            if name.isidentifier() and is_axis_name(name):
                key = (name, spec.min_shape[axis], spec.max_shape[axis])
                groups.setdefault(key, []).append((index, axis))
    return [group for group in groups.values() if len(group) > 1]


def fits(spec: InputSpec, shape: Shape, first_axis: int) -> bool:
    axes = range(first_axis, len(shape))
    return all(spec.min_shape[axis] <= shape[axis] <= spec.max_shape[axis] for axis in axes)
