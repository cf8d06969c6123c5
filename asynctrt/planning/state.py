"""Which of a model's tensors are state, and how a step's shapes become a launch's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asynctrt.errors import ModelError
from asynctrt.findings import Member
from asynctrt.memory.pages import PageLayout, StateTensor
from asynctrt.options import Options
from asynctrt.planning.lengths import doublings
from asynctrt.planning.links import find_links
from asynctrt.planning.profiles import Profile, Profiles
from asynctrt.signature import Axes
from asynctrt.spec import FREE, Array, InputSpec, Shape, Shapes, State, TensorSpec, is_axis_name

_SHORTEST_STATE = 32  # Attention over fewer positions takes no less time.
_LARGEST_TENSOR = 1 << 31  # The kernel counts a sequence's bytes in 32 bits.


class Filled(NamedTuple):
    """The mask or the positions."""

    input: int
    axis: int | None
    rows: int | None
    """The input's batch axis."""


class StatePlan:
    """Inputs are numbered as in `Profiles.data`. A step's shapes are those of the `given` ones,
    followed by the values of any shape tensors."""

    def __init__(
        self, state: State, profiles: Profiles, outputs: Sequence[TensorSpec], *, by_row: bool
    ) -> None:
        """With `by_row`, the model's rows are independent."""
        self._profiles, data = profiles, profiles.data
        numbers = {spec.name: number for number, spec in enumerate(data)}
        names = [spec.name for spec in outputs]
        self.links = links = find_links(state, data, outputs)
        self.inputs = [numbers[name] for name in links]
        self.outputs = [names.index(name) for name in links.values()]
        self.resident = {*links, *links.values()}
        self.shown = [number for number in range(len(names)) if number not in self.outputs]
        self._axes = profiles.signature.inputs
        self.by_row = by_row and all(_has_rows(data[n], self._axes[n]) for n in self.inputs)
        self.batch_axes = [self._axes[n].batch if self.by_row else None for n in self.inputs]
        self.tensors = [self._tensor(number) for number in self.inputs]

        ranges = [
            (data[number].min_shape[axis], data[number].max_shape[axis])
            for number, tensor in zip(self.inputs, self.tensors, strict=True)
            if (axis := tensor.growing_axis) is not None
        ]
        self.grows = bool(ranges)
        self.shortest = max((low for low, _ in ranges), default=0)
        self.longest = min((high for _, high in ranges), default=0)
        self.mask, self.positions = (
            None if name is None else self._filled(option, numbers[name])
            for option, name in (("mask", state.mask), ("positions", state.positions))
        )
        self._own = {f.input: f for f in (self.mask, self.positions) if f is not None}
        self.filled_names = {*links, *(data[number].name for number in self._own)}
        self.given = [n for n in range(len(data)) if n not in self.inputs and n not in self._own]
        self.most_in_all = self._range(self.mask)[1] if self.mask else math.inf
        places = [b.high + 1 for b in profiles.findings.bounds if b.input == state.positions]
        self._most_positions = min(places, default=math.inf)
        self.step_axes = self._find_step_axes()
        """The axes of the given inputs that have the step's length, which the state gains."""
        self.step_range = self._find_step_range()
        self._step_places = [(self.given.index(numbers[n]), axis) for n, axis in self.step_axes]

    @property
    def may_pad(self) -> bool:
        are_apart = not self.by_row or None not in [filled.rows for filled in self._own.values()]
        return self.mask is not None and are_apart

    def likely_layout(self) -> PageLayout:
        """Before a run has shown how far the state can grow."""
        return PageLayout(
            self.tensors, int(min(self.longest + self.step_range[1], self.most_in_all))
        )

    def step_length(self, step: Sequence[Shape]) -> int:
        for number, axis in self._step_places:
            return step[number][axis]
        return self.step_range[0]

    def longest_before(self, count: int) -> int:
        """The longest state that takes a step of this length."""
        return int(min(self.longest, min(self.most_in_all, self._most_positions) - count))

    def lengths(self, count: int) -> list[int]:
        """Those that state is padded to, for a step of this length."""
        return doublings(max(self.shortest, _SHORTEST_STATE), self.longest_before(count))

    def step_of(self, shapes: Shapes, count: int | None = None) -> Shapes:
        """The step within a launch's shapes, with another length if one is given."""
        step = [list(shapes[number]) for number in self.given]
        for number, axis in self._step_places:
            step[number][axis] = step[number][axis] if count is None else count
        return (*map(tuple, step), *shapes[len(self._axes) :])

    def launch_of(self, step: Shapes, rows: int | None, length: int) -> Shapes:
        """The state is padded to `length`. With no `rows`, it is a whole request's launch."""
        shapes, count = dict(zip(self.given, step, strict=False)), self.step_length(step)
        for number, tensor in zip(self.inputs, self.tensors, strict=True):
            shapes[number] = tensor.at_length(length)
        for filled, own in ((self.mask, length + count), (self.positions, count)):
            if filled is not None:
                least = self._one_row(filled.input)
                shapes[filled.input] = tuple(
                    own if a == filled.axis else n for a, n in enumerate(least)
                )
        for number in (*self.inputs, *self._own) if rows is not None and self.by_row else ():
            shapes[number] = self._axes[number].with_rows(shapes[number], rows or 0)
        return (*(shapes[number] for number in range(len(shapes))), *step[len(self.given) :])

    def tuned(self, profile: Profile, rows: int, length: int, count: int | None = None) -> Shapes:
        """A launch with the profile's opt shapes in all else. By default the step is shortest."""
        step = self.step_of(profile.tuned(rows), count or self.step_range[0])
        return self.launch_of(step, rows, length)

    def fill(self, buffers: Sequence[Array], padded: int, lengths: Array, counts: Array) -> None:
        """Write the mask and the positions. Each row's state ends at `padded`, where its step
        begins, so that the distances between its positions are as they would be alone."""
        for filled in self._own.values():
            target = buffers[filled.input]
            size = 1 if filled.axis is None else target.shape[filled.axis]
            at = _along(np.arange(size), filled.axis, target)
            before = _along(lengths, filled.rows, target)
            if size == (padded + 1 if filled is self.mask else 1):  # No step is padded.
                target[...] = at >= padded - before if filled is self.mask else before
            elif filled is self.mask:
                ends = padded + _along(counts, filled.rows, target)
                target[...] = (at >= padded - before) & (at < ends)
            else:
                target[...] = before + np.minimum(at, _along(counts, filled.rows, target) - 1)

    def _one_row(self, number: int) -> Shape:
        shape, axes = self._profiles.data[number].min_shape, self._axes[number]
        return axes.with_rows(shape, 1 if self.by_row else max(axes.rows(shape) or 1, 1))

    def _varying(self, number: int) -> list[int]:
        spec, batch = self._profiles.data[number], self._axes[number].batch
        ends = enumerate(zip(spec.min_shape, spec.max_shape, strict=True))
        return [axis for axis, (low, high) in ends if low < high and axis != batch]

    def _tensor(self, number: int) -> StateTensor:
        spec, varying = self._profiles.data[number], self._varying(number)
        if len(varying) > 1:
            raise ModelError(
                f"state can grow along one axis, but input {spec.name!r} may vary on {varying}; "
                "fix the others with axes= or shapes="
            )
        shape = tuple(FREE if a in varying else n for a, n in enumerate(self._one_row(number)))
        tensor = StateTensor(spec.name, spec.dtype, shape)
        if tensor.size * max([spec.max_shape[a] for a in varying], default=1) >= _LARGEST_TENSOR:
            raise ModelError(f"input {spec.name!r} would be over 2 GiB of state for one sequence")
        return tensor

    def _filled(self, option: str, number: int) -> Filled:
        spec, batch, varying = (
            self._profiles.data[number],
            self._axes[number].batch,
            self._varying(number),
        )
        named = f"State's {option}= names {spec.name!r}"
        if not self.grows:
            raise ModelError(
                f"{named}, but no state has an axis whose length may vary; leave it out"
            )
        if len(varying) > 1 or (option == "mask" and not varying):
            raise ModelError(
                f"{named}, which must vary on one axis besides its rows, not on {varying}"
            )
        others = [axis for axis in range(len(spec.shape)) if axis != batch]
        return Filled(number, max(varying or others, default=None), batch if self.by_row else None)

    def _range(self, filled: Filled) -> tuple[int, int]:
        spec, axis = self._profiles.data[filled.input], filled.axis
        return (1, 1) if axis is None else (spec.min_shape[axis], spec.max_shape[axis])

    def _find_step_axes(self) -> list[Member]:
        """The positions' fellows; or else what the mask has beyond the state; or else the first."""
        data, groups = self._profiles.data, dict[object, list[tuple[int, int]]]()
        for number in (*self.given, *([self.positions.input] if self.positions else ())):
            for axis in self._varying(number):
                spec = data[number]
                label = spec.axis_names[axis] if spec.axis_names else ""
                ends = (spec.min_shape[axis], spec.max_shape[axis])
                tie = self._profiles.tie(number, axis)
                key = tie if tie is not None else label if is_axis_name(label) else ends
                groups.setdefault(key, []).append((number, axis))
        found = list(groups.values()) if self.grows else []
        if self.positions:
            found = [group for group in found if self.positions[:2] in group]
        elif self.mask:
            beyond = self.most_in_all - self.longest
            fitting = [g for g in found if data[g[0][0]].max_shape[g[0][1]] == beyond]
            found = fitting or (found if beyond != 1 else [])
        return [(data[n].name, axis) for group in found[:1] for n, axis in group if n in self.given]

    def _find_step_range(self) -> tuple[int, int]:
        specs = {spec.name: spec for spec in self._profiles.data}
        for name, axis in self.step_axes:
            return max(specs[name].min_shape[axis], 1), specs[name].max_shape[axis]
        if self.positions:
            return (max(self._range(self.positions)[0], 1),) * 2
        return (max(int(self.most_in_all - self.longest), 1) if self.mask else 1,) * 2


def plan_state(
    options: Options, profiles: Profiles, outputs: Sequence[TensorSpec], *, by_row: bool = True
) -> StatePlan | None:
    return StatePlan(options.state, profiles, outputs, by_row=by_row) if options.state else None


def _has_rows(spec: InputSpec, axes: Axes) -> bool:
    """A vector of fixed length is one sequence's, even where its elements are independent."""
    return axes.batch is not None and (len(spec.shape) > 1 or spec.shape in ((FREE,), (1,)))


def _along(values: Array, axis: int | None, target: Array) -> Array:
    """To broadcast against the target. The last value serves for any rows that only pad."""
    if axis is None:
        return np.asarray(values[0])
    if len(values) < target.shape[axis]:
        values = values.take(np.arange(target.shape[axis]), mode="clip")
    return values.reshape([-1 if own == axis else 1 for own in range(target.ndim)])
