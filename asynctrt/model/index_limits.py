"""The limits on the inputs that a model uses as indices, as arrays to compare a batch with."""

import sys
from typing import NamedTuple

import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory.dtypes import integer_limits
from asynctrt.planning.profiles import Profiles
from asynctrt.signature import Axes
from asynctrt.spec import Array


class IndexLimit(NamedTuple):
    """For one data input. The limits broadcast to it, whatever its rows and lengths."""

    input: int
    name: str
    low: Array
    high: Array
    narrowest: tuple[int, bool, int, int]
    """The input, whether its rows come first, and bounds that suit all of it."""

    def holds(self, values: Array) -> bool:
        return not (np.count_nonzero(values < self.low) or np.count_nonzero(values > self.high))

    def error(self, values: Array) -> InputError:
        """For values that break it."""
        place = tuple(np.argwhere((values < self.low) | (values > self.high))[0])
        low, high = (np.broadcast_to(end, values.shape)[place] for end in (self.low, self.high))
        return InputError(
            f"input {self.name!r}: the value {values[place]} is outside {low}..{high}, and the "
            "model uses it as an index; check that the ids were made for this model"
        )


def index_limits(profiles: Profiles) -> list[IndexLimit]:
    bounds: dict[str, list[tuple[int, int, int | None, int, int]]] = {}
    for bound in profiles.findings.bounds:
        bounds.setdefault(bound.input, []).append(bound[1:])
    limits = []
    for number, (spec, axes) in enumerate(
        zip(profiles.data, profiles.signature.inputs, strict=True)
    ):
        own = [b for b in bounds.get(spec.name, ()) if b[2] is None or b[2] != axes.batch]
        if not own:
            continue
        least, most = integer_limits(spec.dtype)
        by_column = {axis for _, _, axis, _, _ in own}
        shape = [length if axis in by_column else 1 for axis, length in enumerate(spec.shape)]
        shape = shape if by_column != {None} else []  # numpy compares with a scalar more quickly.
        lows, highs = np.full(shape, least, spec.dtype), np.full(shape, most, spec.dtype)
        for low, high, axis, start, stop in own:
            part = ... if axis is None else Axes(axis).span(start, stop)
            lows[part] = np.maximum(lows[part], min(max(low, least), most))
            highs[part] = np.minimum(highs[part], min(max(high, least), most))
        narrowest = number, axes.batch == 0, int(lows.max()), min(int(highs.min()), sys.maxsize)
        limits.append(IndexLimit(number, spec.name, lows, highs, narrowest))
    return limits
