"""How long a padded request's outputs are: by the graph's shape inference, or else the engine's."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asynctrt.backends.protocol import Backend
from asynctrt.errors import InputError, ModelError
from asynctrt.findings import Cut, Member, PaddingPlan
from asynctrt.graph.analysis.sizes import computed
from asynctrt.planning.lengths import span
from asynctrt.spec import FREE, Shape, Shapes, matched

_MOST_ASKED = 20_000
_ADVICE = "say which axes to cut back with Buckets(..., trim={output: axis}), or trim={} for none"


class Table(NamedTuple):
    """The engine's word. Between two of these lengths, the output's is the same throughout."""

    member: Member
    lengths: tuple[int, ...]
    outputs: tuple[int | None, ...]


class Untrimmable(ModelError):
    """Nothing gives an output's length."""


def length_of(cut: Cut, shapes: Mapping[str, Shape]) -> int:
    """For a request whose inputs have these shapes."""
    if not isinstance(table := cut.length, Table):
        return max(int(computed(cut.length, shapes)), 0)
    name, axis = table.member
    place = bisect.bisect_right(table.lengths, own := shapes[name][axis])
    if not place or (length := table.outputs[place - 1]) is None:
        raise InputError(
            f"input {name!r}: the engine cannot say how long its outputs are for a length of "
            f"{own}; build it with a range that has that length, or {_ADVICE}"
        )
    return length


def same_as(member: Member) -> object:
    return ("Axis", *member)


def find_trims(backend: Backend, plan: PaddingPlan) -> dict[str, Sequence[Cut]]:
    """Blocks, and uses the first slot."""
    given = None if plan.trim is None else _given(backend, plan.trim)
    trims: dict[str, list[Cut]] = {spec.name: [] for spec in backend.outputs}
    for which in range(len(plan.axes)) if plan.asked else ():
        _Inference(backend, plan, which).check_buckets()
    if plan.cuts is not None:
        for name in trims:
            trims[name] = [
                c for c in plan.cuts.get(name, ()) if given is None or (name, c.axis) in given
            ]
    for which in range(len(plan.axes)) if plan.cuts is None and given != set() else ():
        for name, cut in _Inference(backend, plan, which).cuts(given):
            if any(other.axis == cut.axis for other in trims[name]):
                raise Untrimmable(f"an axis of output {name!r} follows two lengths; {_ADVICE}")
            trims[name].append(cut)
    return {name: found for name, found in trims.items() if found}


def _given(backend: Backend, trim: Mapping[str, Sequence[int]]) -> set[Member]:
    ranks = {spec.name: len(spec.shape) for spec in backend.outputs}
    given = matched("trim=", trim, list(ranks), "outputs")
    for name, axes in given.items():
        if not all(0 <= axis < ranks[name] for axis in axes):
            raise ModelError(
                f"trim= gives output {name!r} the axes {axes}, but it has {ranks[name]}"
            )
    return {(name, axis) for name in ranks for axis in given.get(name, ())}


class _Inference:
    """The outputs' shapes as one padded length varies. They are taken not to shrink as it grows."""

    def __init__(self, backend: Backend, plan: PaddingPlan, which: int) -> None:
        self._backend, self._which = backend, which
        self._others = [axis.lengths[0] for axis in plan.axes]
        self._members, self._ladder = plan.axes[which]
        self._seen: dict[int, Shapes | None] = {}

    def check_buckets(self) -> None:
        try:
            for length in self._ladder[:2]:
                self._ask(length)
        except InputError as error:
            problem = f"buckets= must pad every input that shares the axis: {error}"
            raise Untrimmable(problem) from None

    def cuts(self, given: set[Member] | None) -> list[tuple[str, Cut]]:
        for length in [n for bucket in self._ladder for n in (bucket, bucket - 1) if n]:
            self._look(length)
        if given is None or not all(map(self._is_as_long, given)):
            for profile in self._backend.profiles:
                low, _, high = span(profile.inputs, self._members)
                self._look_between(max(low, 1), min(high, self._ladder[-1]))
                self._seen.setdefault(high + 1, None)
        if given is None and len(self._known()) < 2:
            raise Untrimmable(f"the padded axis takes one length only, so {_ADVICE}")
        places = [(s.name, axis) for s in self._backend.outputs for axis in range(len(s.shape))]
        rules = (
            (p, self._rule(p, given is not None)) for p in places if given is None or p in given
        )
        return [(name, Cut(axis, rule)) for (name, axis), rule in rules if rule is not None]

    def _rule(self, place: Member, is_given: bool) -> object:
        known, member = self._lengths(place), self._members[0]
        if FREE in known.values():
            raise Untrimmable(f"the shape of output {place[0]!r} depends on the values; {_ADVICE}")
        if len(set(known.values())) < 2 and not (is_given and len(known) == len(self._others) == 1):
            return None
        if self._is_as_long(place):
            return same_as(member)
        (own, output), *_ = known.items()
        if (
            is_given
            and known.keys() <= {*self._ladder}
            and all(n * output == m * own for n, m in known.items())
        ):
            # The engine takes the buckets alone, and the user says that this axis follows them.
            scaled = ("Add", "int64", ("Mul", "int64", same_as(member), output), own - 1)
            return ("FloorDiv", "int64", scaled, own)
        lengths = tuple(sorted(self._seen))
        return Table(member, lengths, tuple(map(known.get, lengths)))

    def _is_as_long(self, place: Member) -> bool:
        return all(length == own for length, own in self._lengths(place).items())

    def _known(self) -> dict[int, Shapes]:
        return {length: shapes for length, shapes in self._seen.items() if shapes is not None}

    def _lengths(self, place: Member) -> dict[int, int]:
        index = [spec.name for spec in self._backend.outputs].index(place[0])
        return {length: shapes[index][place[1]] for length, shapes in self._known().items()}

    def _look_between(self, low: int, high: int) -> None:
        first, last = self._look(low), self._look(high)
        if high - low > 1 and (first is None or first != last):
            self._look_between(low, middle := (low + high) // 2)
            self._look_between(middle, high)

    def _look(self, length: int) -> Shapes | None:
        if len(self._seen) > _MOST_ASKED:
            raise Untrimmable(f"the outputs take too many shapes to list; {_ADVICE}")
        if self._seen.get(length) is None:
            try:
                self._seen[length] = self._ask(length)
            except InputError:
                self._seen[length] = None
        return self._seen[length]

    def _ask(self, length: int) -> Shapes | None:
        """None if no profile takes this length. Raises InputError if the model does not."""
        lengths = (*self._others[: self._which], length, *self._others[self._which + 1 :])
        for profile in self._backend.profiles:
            shapes = profile.tuned(max(profile.row_limits[0], 1), lengths)
            if profile.fits(shapes):
                return self._backend.output_shapes(shapes)
        return None
