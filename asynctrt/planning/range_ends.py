"""Moving one end of a range outwards, to lengths that the model still takes.

TensorRT tries both ends, so each must be a valid request. Powers of two keep equal axes equal, and
are multiples of any usual stride. Doubling keeps whatever else is linear. An axis that is the sum
of two others, as a mask is of a cache and a step, is worked out from them.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from asynctrt.findings import Member
from asynctrt.planning.axis_names import Sum, possible_sums, terms
from asynctrt.planning.lengths import power_above, power_below

Lengths: TypeAlias = dict[Member, int]
Move: TypeAlias = Callable[[int], int]

_ROOMY = 128
_STRIDE = 32


def roomy(length: int) -> int:
    return max(power_above(length), _ROOMY)


def one_stride(length: int) -> int:
    """An image that is smaller than a network's strides runs, if at all, by broadcasting."""
    return _STRIDE if length >= _STRIDE else min(length, 1)


def _towards_the_power(shift: int) -> Move:
    return lambda length: length + (power_above(length) - length >> shift)


def _at_most(bound: int) -> Move:
    return lambda length: min(length, bound)


# Each list runs from the boldest move to the most careful. The last ones are for a model with a
# limit, such as a table of 77 positions.
DOUBLINGS: list[Move] = [lambda n: 2 * n, lambda n: 2 * n - 1]
DOUBLINGS += map(_towards_the_power, range(1, 9))
UPWARDS: list[Move] = [power_above, *DOUBLINGS]
HALVINGS: list[Move] = [power_below, lambda n: (n + 1) // 2]
DOWNWARDS: list[Move] = [*map(_at_most, (1, 8, _STRIDE)), *HALVINGS]


class RangeEnds:
    def __init__(
        self, needed: Lengths, names: Mapping[Member, str], fits: Callable[[Lengths], bool]
    ) -> None:
        """`needed` has a call's lengths, and `names` those of its axes that have one."""
        self._needed, self._names, self._fits = needed, names, fits
        self._sums = [*_sums({name: needed[member] for member, name in names.items()}), None]

    def high(self, before: Lengths, moves: Sequence[Move]) -> Lengths | None:
        return self._end(before, moves, operator.gt)

    def low(self, before: Lengths, moves: Sequence[Move]) -> Lengths | None:
        return self._end(before, moves, operator.lt)

    def _end(
        self, before: Lengths, moves: Sequence[Move], is_past: Callable[[int, int], bool]
    ) -> Lengths | None:
        """The new end takes in both the call and the old end. Only axes that were passed move."""
        passed = {m: n for m, n in self._needed.items() if m not in before or is_past(n, before[m])}
        least = before | passed

        def valid(lengths: Lengths) -> Lengths | None:
            for summed in (self._summed(lengths, way) for way in self._sums):
                if not any(is_past(least[m], n) for m, n in summed.items()) and self._fits(summed):
                    return summed
            return None

        end, left = least, list(dict.fromkeys(passed.values()))
        for move in moves:  # Axes of one length move together, since they may have to be equal.
            for group in [left[:], *([length] for length in left if len(left) > 1)]:
                moved = {m: move(n) for m, n in passed.items() if n in group and n in left}
                if moved and (found := valid(end | moved)):
                    end, left = found, [length for length in left if length not in group]
        return valid(end) if end is least and least else end

    def _summed(self, lengths: Lengths, way: Sum | None) -> Lengths:
        if way is None:
            return lengths
        total, parts = way
        length = _added(parts, {name: lengths[member] for member, name in self._names.items()})
        return lengths | {member: length for member, name in self._names.items() if name == total}


def _sums(lengths: Mapping[str, int]) -> Iterator[Sum]:
    """Those that hold for these lengths: first as the names spell them, and then any."""
    ways: list[Sum] = [
        (name, parts)
        for name in lengths
        if len(parts := terms(name)) > 1 and all(p in lengths or p.isdecimal() for p in parts)
    ]
    ways += possible_sums(list(lengths)[::-1])
    return (way for way in ways if _added(way[1], lengths) == lengths[way[0]])


def _added(parts: Sequence[str], lengths: Mapping[str, int]) -> int:
    return sum(lengths[part] if part in lengths else int(part) for part in parts)
