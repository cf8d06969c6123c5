"""Finding how the outputs' lengths follow the padded ones."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from asynctrt.backends.protocol import Backend
from asynctrt.errors import InputError, ModelError
from asynctrt.findings import PaddingPlan
from asynctrt.spec import FREE, Shape, Shapes, matched

_LARGEST_DIVISOR = 1024
_MOST_TRIES = 40
_CONFIRMATIONS = 3
_ADVICE = "say which axes to cut back with Buckets(..., trim={output: axis}), or trim={} for none"


class Trim(NamedTuple):
    """An output's axis has length `(times * length + plus) // over`, as after strides."""

    axis: int
    padded: int
    """Which of the padded lengths that is."""
    times: int = 1
    plus: int = 0
    over: int = 1

    def length(self, own: int) -> int:
        return max((self.times * own + self.plus) // self.over, 0)


class Untrimmable(ModelError):
    """An output's length follows the inputs' in some other way."""


def find_trims(backend: Backend, plan: PaddingPlan) -> dict[str, list[Trim]]:
    """Blocks, and uses the first slot."""
    names = [spec.name for spec in backend.outputs]
    given = None if plan.trim is None else _given(backend, plan.trim)
    trims: dict[str, list[Trim]] = {name: [] for name in names}
    for which in range(len(plan.axes)):
        for (index, axis), trim in _Fitting(backend, plan, which, given).trims().items():
            if any(other.axis == axis for other in trims[names[index]]):
                raise Untrimmable(
                    f"an axis of output {names[index]!r} follows two lengths; {_ADVICE}"
                )
            trims[names[index]].append(trim)
    for index, axis in given or ():  # The axis has one length, so nothing could be seen to follow.
        if len(plan.axes) == 1 and all(trim.axis != axis for trim in trims[names[index]]):
            (longest,) = lengths = plan.axes[0].lengths[-1:]
            shapes = _output_shapes(backend, lengths)
            times = shapes[index][axis] if shapes and len(plan.axes[0].lengths) == 1 else longest
            trims[names[index]].append(Trim(axis, 0, times, longest - 1, longest))
    return {name: found for name, found in trims.items() if found}


def _given(backend: Backend, trim: Mapping[str, Sequence[int]]) -> set[tuple[int, int]]:
    ranks = {spec.name: len(spec.shape) for spec in backend.outputs}
    given = matched("trim=", trim, list(ranks), "outputs")
    for name, axes in given.items():
        if not all(0 <= axis < ranks[name] for axis in axes):
            raise ModelError(
                f"trim= gives output {name!r} the axes {axes}, but it has {ranks[name]}"
            )
    return {(index, axis) for index, name in enumerate(ranks) for axis in given.get(name, ())}


def _output_shapes(backend: Backend, lengths: Shape) -> Shapes | None:
    """None if no profile takes these lengths. Raises InputError if the model does not."""
    for profile in backend.profiles:
        shapes = profile.tuned(max(profile.row_limits[0], 1), lengths)
        if profile.fits(shapes):
            return backend.output_shapes(shapes)
    return None


class _Fitting:
    """A search that varies one padded length, until the rule that it has found holds."""

    def __init__(
        self, backend: Backend, plan: PaddingPlan, which: int, given: set[tuple[int, int]] | None
    ) -> None:
        self._backend, self._which, self._given = backend, which, given
        self._others = [axis.lengths[0] for axis in plan.axes]
        self._ladder, self._is_exact = plan.axes[which].lengths, plan.exact
        self._seen: dict[int, Shapes] = {}
        self._tried: set[int] = set()

    def trims(self) -> dict[tuple[int, int], Trim]:
        """A model that rounds to its stride follows no such rule, except at the buckets."""
        try:
            return self._search()
        except Untrimmable:
            if self._is_exact or len(self._ladder) < 2 or self._ladder[0] not in self._seen:
                raise
        self._seen, self._tried = {}, set()
        while self._look_at_one(iter(self._ladder)):
            pass
        return self._fit()

    def _search(self) -> dict[tuple[int, int], Trim]:
        first, last = self._ladder[0], self._ladder[-1]
        for length in self._ladder[:2]:
            try:
                self._look(length)
            except InputError as error:
                problem = f"buckets= must pad every input that shares the axis: {error}"
                raise Untrimmable(problem) from None
        spare = itertools.chain(
            (first + 1, first - 1, last),
            range(first + 2, first + 5),
            self._ladder,
            range(first)[::-1],
        )
        found, held = None, 0
        for _ in range(_MOST_TRIES):
            if len(self._seen) > 1:
                earlier, found = found, self._fit()
                held = held + 1 if found == earlier else 0
                is_plain = all(trim[2:] == (1, 0, 1) for trim in found.values())
                if held >= (1 if is_plain else _CONFIRMATIONS) and not any(self._telling(found)):
                    break
            if not self._look_at_one(itertools.chain(self._telling(found or {}), spare)):
                break
        if len(self._seen) < 2 and self._given is None:
            raise Untrimmable(f"the padded axis takes one length only, so {_ADVICE}")
        return self._fit()

    def _look(self, length: int) -> bool:
        self._tried.add(length)
        lengths = (*self._others[: self._which], length, *self._others[self._which + 1 :])
        if (shapes := _output_shapes(self._backend, lengths)) is not None:
            self._seen[length] = shapes
        return shapes is not None

    def _look_at_one(self, lengths: Iterator[int]) -> bool:
        for length in lengths:
            try:
                if len(self._tried) > 2 * _MOST_TRIES:
                    break
                if length > 0 and length not in self._tried and self._look(length):
                    return True
            except InputError:
                continue
        return False

    def _telling(self, found: Mapping[tuple[int, int], Trim]) -> Iterator[int]:
        """Lengths whose outputs would settle where a quotient steps up."""
        for place, trim in found.items():
            low, high = _offsets(self._points(place), trim.times, trim.over)
            middle, start = (low + high + 1) // 2, self._ladder[0]
            for length in range(start, start + trim.over) if low < high else ():
                if (trim.times * length + middle) % trim.over == 0 and length not in self._tried:
                    yield length

    def _points(self, place: tuple[int, int]) -> dict[int, int]:
        return {length: shapes[place[0]][place[1]] for length, shapes in self._seen.items()}

    def _fit(self) -> dict[tuple[int, int], Trim]:
        found = {}
        for index, shapes in enumerate(zip(*self._seen.values(), strict=True)):
            for axis, lengths in enumerate(zip(*shapes, strict=False)):
                is_wanted = self._given is None or (index, axis) in self._given
                if is_wanted and len(set(lengths)) > 1:
                    rule = None if FREE in lengths else _rule(self._points((index, axis)))
                    if rule is None:
                        raise Untrimmable(
                            f"output {self._backend.outputs[index].name!r} has shapes {shapes[:4]} "
                            f"for lengths {list(self._seen)[:4]}; {_ADVICE}"
                        )
                    found[index, axis] = Trim(axis, self._which, *rule)
        return found


def _rule(points: Mapping[int, int]) -> tuple[int, int, int] | None:
    """The simplest that fits. Where the points leave it open, a quotient is rounded up."""
    a, b = min(points), max(points)
    for over in range(1, _LARGEST_DIVISOR + 1):
        times = max(round((points[b] - points[a]) * over / (b - a)), 1)
        low, high = _offsets(points, times, over)
        if low <= high:
            return times, high, over
    return None


def _offsets(points: Mapping[int, int], times: int, over: int) -> tuple[int, int]:
    least = [over * found - times * length for length, found in points.items()]
    return max(least), min(least) + over - 1
