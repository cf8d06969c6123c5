"""What the names of axes say: which are sums of others, as a mask is of a cache and a step."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from asynctrt.spec import AxisRange

Sum: TypeAlias = tuple[str, Sequence[str]]
"""An axis's name, and its terms: other names, or numbers."""

_MOST_NAMES_RELATED = 6


def range_of(axis: str, ranges: Mapping[str, AxisRange]) -> AxisRange | None:
    """A name such as "past + length" has the sum of its terms' ranges."""
    if axis in ranges:
        return ranges[axis]
    parts = [(int(t), None, int(t)) if t.isdecimal() else ranges.get(t) for t in terms(axis)]
    known = [part for part in parts if part is not None]
    if len(parts) < 2 or len(known) < len(parts):
        return None
    low, opt, high = map(
        sum, zip(*((a, c if b is None else b, c) for a, b, c in known), strict=True)
    )
    return low, opt, high


def terms(axis: str) -> list[str]:
    return [term.strip() for term in axis.split("+")]


def possible_sums(names: Sequence[str]) -> Iterator[Sum]:
    """Each way in which one of a few names could be the sum of two others."""
    for total in names if len(names) <= _MOST_NAMES_RELATED else ():
        others = [name for name in names if name != total]
        yield from ((total, two) for two in itertools.combinations(others, 2))
