"""Small shapes on which a graph runs: to study it, and to suggest ranges that it takes."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from asynctrt.findings import Member
from asynctrt.graph.analysis.evaluation import Evaluator
from asynctrt.graph.analysis.probe import Probe, Range
from asynctrt.graph.analysis.symbolic import Symbolic
from asynctrt.planning import axes
from asynctrt.planning.axis_names import possible_sums, terms
from asynctrt.planning.lengths import span
from asynctrt.planning.profiles import Profile, Profiles
from asynctrt.planning.ranges import SUGGESTED_RANGE, MissingRange, data_inputs, missing_ranges
from asynctrt.spec import FREE, AxisRange, DeclaredTensor, is_axis_name

_LENGTH = 64  # A convolutional model takes it, and half of it.
_LONGEST_LIMIT = (
    1024  # An engine for longer rows takes much memory, so it waits for such a request.
)
_USUAL_LENGTH = 128


class Trials:
    def __init__(self, inputs: Sequence[DeclaredTensor]) -> None:
        self._inputs = inputs
        self._names = {tensor.name: tensor.axis_names for tensor in inputs}

    def probe(self, evaluator: Evaluator, profiles: Profiles) -> Probe | None:
        """On small shapes that the model takes. A shape tensor is unknown, where it can be."""
        profile = profiles.widest
        rows, names = max(profile.row_limits[0], 1), [spec.name for spec in profile.data]
        free = free_axes(profile, with_rows=False)
        modest = {
            (spec.name, axis): min(max(_LENGTH, spec.min_shape[axis]), spec.max_shape[axis])
            for spec in profile.data
            for axis in range(len(spec.shape))
            if (spec.name, axis) in free
        }
        unknown = {s.name: evaluator.unknown(s.name, s.shape) for s in profiles.valued}
        given = {
            spec.name: Symbolic.of(np.reshape(spec.opt_values or (), spec.shape), spec.dtype)
            for spec in profile.inputs
            if spec.name in unknown
        }
        shapes = dict(zip(names, profile.tuned(rows), strict=False))
        tuned = Probe(evaluator, shapes, unknown, profiles.findings.batch_axes)
        small = tuned.with_lengths(modest.items())
        related = (small.with_lengths(self._members(free, sums)) for sums in self._sums(free))
        for probe in itertools.chain([small], related, [tuned]):
            if given and not (probe.fits() and not probe.run().lost):
                probe = replace(probe, values=given)
            if probe.fits():
                return probe
        return None

    def label(self, member: Member) -> str:
        return self._names[member[0]][member[1]]

    def _sums(self, free: Sequence[Member]) -> Iterator[dict[str, Sequence[str]]]:
        """Ways in which one name may be the sum of two others, as with a mask and a cache."""
        labels = [label for label in dict.fromkeys(map(self.label, free)) if is_axis_name(label)]
        plain = [label for label in labels if len(terms(label)) == 1]
        if len(plain) < len(labels):
            yield {}
        yield from ({total: parts} for total, parts in possible_sums(plain))

    def _members(
        self, free: Sequence[Member], sums: Mapping[str, Sequence[str]]
    ) -> Iterator[tuple[Member, int]]:
        for member in free:
            parts = sums.get(label := self.label(member)) or terms(label)
            yield member, sum(int(part) if part.isdecimal() else _LENGTH // 4 for part in parts)

    def limits(
        self, evaluator: Evaluator, given: axes.BatchAxes, missing: Sequence[Member]
    ) -> AxisRange | None:
        """The range of a model's one free length, if the graph ends it, as positions do."""
        data = data_inputs(self._inputs)
        choice = axes.choices(data, given)[0]
        free = sum(t.shape.count(FREE) - _has_free_rows(t, choice) for t in data)
        has_one_length = len({self.label(m) or m[1] for m in missing}) == 1 and free == len(missing)
        if not (
            has_one_length and len(data) == len(self._inputs) and all(t.has_rank for t in data)
        ):
            return None
        shapes = {t.name: tuple(1 if n == FREE else n for n in t.shape) for t in data}
        probe = Probe(evaluator, shapes, {}, choice)

        def misfits(length: int) -> bool:
            return not probe.with_lengths((member, length) for member in missing).fits()

        if misfits(1) or not all(map(misfits, (_LONGEST_LIMIT + 1, 2 * _LONGEST_LIMIT))):
            return None
        high = bisect.bisect_left(range(1, _LONGEST_LIMIT + 1), True, key=misfits)
        is_a_range = high > 2 and not misfits(high - 1) and misfits(2 * high)
        return (1, min(high, _USUAL_LENGTH), high) if is_a_range else None

    def suggestion(
        self, evaluator: Evaluator, given: axes.BatchAxes, missing: Sequence[Member]
    ) -> MissingRange:
        """Ranges that agree with one another, since TensorRT tries their ends."""
        data, ranges = data_inputs(self._inputs), dict[str, tuple[int, int]]()
        choice = axes.choices(data, given)[0]
        free = [
            (t.name, axis)
            for t in data
            for axis, length in enumerate(t.shape)
            if length == FREE and axis != choice[t.name]
        ]
        if len(data) == len(self._inputs):
            shapes = {t.name: tuple(1 if n == FREE else n for n in t.shape) for t in data}
            probe = Probe(evaluator, shapes, {}, choice)
            ways = [{}, *self._sums(free)]
            sums = next((s for s in ways if probe.with_lengths(self._members(free, s)).fits()), {})
            for label in map(self.label, free):
                is_cache = all(
                    self._is_cache(evaluator, n) for n, a in free if self.label((n, a)) == label
                )
                ranges[label] = (0 if is_cache else SUGGESTED_RANGE[0], SUGGESTED_RANGE[1])
            for total, (a, b) in sums.items():
                ranges[total] = (ranges[a][0] + ranges[b][0], ranges[a][1] + ranges[b][1])
        return missing_ranges(self._inputs, missing, ranges)

    def _is_cache(self, evaluator: Evaluator, name: str) -> bool:
        """Something is only ever appended to it, so it may begin empty."""
        uses = evaluator.inputs[name].uses()
        return len(self._inputs) > 2 and all(
            node.op_type == "Shape" or (node.op_type == "Concat" and not place)
            for node, place in uses
        )


def _has_free_rows(tensor: DeclaredTensor, choice: axes.BatchAxes) -> bool:
    return (axis := choice[tensor.name]) is not None and tensor.shape[axis] == FREE


def free_axes(profile: Profile, *, with_rows: bool) -> list[Member]:
    return [
        (spec.name, axis)
        for spec, own in zip(profile.data, profile.signature.inputs, strict=True)
        for axis, length in enumerate(spec.shape)
        if length == FREE and (with_rows or axis != own.batch)
    ]


def length_ranges(profiles: Profiles) -> list[Range]:
    """Each length but the rows. Axes share a range only if admission holds them equal."""
    rows = set(profiles.row_axes())
    groups = [
        [(n, axis)] for n, spec in enumerate(profiles.data) for axis in range(len(spec.shape))
    ]
    found = []
    for group in [*groups, *profiles.tied_axes()]:
        if members := tuple((profiles.data[n].name, a) for n, a in group if (n, a) not in rows):
            low, _, high = span(profiles.data, members)
            found += [Range(members, low, high)] * (low < high)
    return found


def at_any_values(probe: Probe, profiles: Profiles) -> Probe:
    ends = {s.name: (s.min_values or (), s.max_values or ()) for s in profiles.valued}
    return probe.with_any_values(ends)
