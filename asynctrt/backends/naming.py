"""Matching the names in options with a model's tensors and axes."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import TypeVar

from asynctrt.errors import ModelError

T = TypeVar("T")
AxisRange = tuple[int, int | None, int]


def matched(option: str, given: Mapping[str, T], names: Sequence[str], kind: str) -> dict[str, T]:
    """A key may be a pattern. An exact name wins, and then the earliest pattern."""
    found = {name: value for name, value in given.items() if name in names}
    for key in [key for key in given if key not in names]:
        matches = [name for name in names if fnmatch.fnmatchcase(name, str(key))]
        if not matches:
            raise ModelError(f"{option} names {key!r}, but the model's {kind} are {list(names)}")
        found = dict.fromkeys(matches, given[key]) | found
    return found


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
