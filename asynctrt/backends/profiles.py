"""A model's optimization profiles, and which of them suits a launch.

A launch is described by `Shapes`: the shape of each data input, in the model's order, and then
the values of each shape tensor. So those values are a part of every batch's and graph's key.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from asynctrt.spec import Buckets, InputSpec, Shape, Shapes

_CACHED = 1024


class Profile(NamedTuple):
    inputs: list[InputSpec]
    data: list[InputSpec]
    low: Shapes
    opt: Shapes
    high: Shapes

    @classmethod
    def of(cls, inputs: Sequence[InputSpec]) -> "Profile":
        data = [spec for spec in inputs if spec.min_values is None]
        valued = [spec for spec in inputs if spec.min_values is not None]
        low, opt, high = (
            (
                *(getattr(spec, f"{end}_shape") for spec in data),
                *(getattr(spec, f"{end}_values") for spec in valued),
            )
            for end in ("min", "opt", "max")
        )
        return cls(list(inputs), data, low, opt, high)

    def fits(self, shapes: Shapes) -> bool:
        return all(map(_within, shapes, self.low, self.high))

    def tuned(self, rows: int, buckets: Buckets | None = None, length: int = 0) -> Shapes:
        """The opt shapes, with this many rows wherever rows can vary, and this padded length."""
        shapes = [list(shape) for shape in self.opt]
        for shape, spec in zip(shapes, self.data, strict=False):
            if spec.min_shape[:1] != spec.max_shape[:1]:
                shape[0] = rows
            if buckets and spec.name in buckets.pad:
                shape[buckets.axis] = length
        return tuple(map(tuple, shapes))


class Profiles:
    def __init__(self, numbered: Mapping[int, Sequence[InputSpec]]) -> None:
        """The numbers are the engine's own. Narrowing may have left some out."""
        self.numbered = {number: Profile.of(inputs) for number, inputs in numbered.items()}
        self.inputs = [_hull(specs) for specs in zip(*numbered.values(), strict=True)]
        self.data = [spec for spec in self.inputs if spec.min_values is None]
        self.valued = [spec for spec in self.inputs if spec.min_values is not None]
        self.max_rows = max(1, *(row_limits(profile.data)[1] for profile in self))
        self.choose = functools.lru_cache(_CACHED)(self._choose)
        self.row_ranges = functools.lru_cache(_CACHED)(self._row_ranges)

    def __iter__(self) -> Iterator[Profile]:
        return iter(self.numbered.values())

    def __len__(self) -> int:
        return len(self.numbered)

    def _choose(self, shapes: Shapes) -> int | None:
        """Of those that fit, the one tuned nearest to these shapes, and then the narrowest."""
        ranked = [
            (_distance(shapes, profile.opt), _distance(profile.low, profile.high), number)
            for number, profile in self.numbered.items()
            if profile.fits(shapes)
        ]
        return min(ranked)[-1] if ranked else None

    def _row_ranges(self, key: Shapes) -> list[tuple[int, int]]:
        """The fewest and most rows of each profile that takes rows with this batch key."""
        count, ranges = len(self.data), []
        for profile in self:
            low, high = row_limits(profile.data)
            if profile.fits((*((high, *shape) for shape in key[:count]), *key[count:])):
                ranges.append((low, high))
        return ranges


def with_varying_rows(inputs: Sequence[InputSpec]) -> list[InputSpec]:
    return [spec for spec in inputs if spec.min_shape[:1] != spec.max_shape[:1]]


def row_limits(inputs: Sequence[InputSpec]) -> tuple[int, int]:
    """The fewest and most rows in one launch, judged by the data inputs that can vary."""
    batched = with_varying_rows(inputs) or [spec for spec in inputs if spec.shape]
    return (
        max((spec.min_shape[0] for spec in batched), default=1),
        min((spec.max_shape[0] for spec in batched), default=1),
    )


def _within(shape: Shape, low: Shape, high: Shape) -> bool:
    return all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True))


def _distance(a: Shapes, b: Shapes) -> float:
    """By ratio on each axis, since kernels suit a scale and not a length."""
    pairs = (pair for x, y in zip(a, b, strict=True) for pair in zip(x, y, strict=True))
    return round(sum(abs(math.log((abs(m) + 1) / (abs(n) + 1))) for m, n in pairs), 9)


def _hull(specs: Sequence[InputSpec]) -> InputSpec:
    """The range that spans all the profiles, with the first one's opt."""
    fields = {}
    for name in ("min_shape", "max_shape", "min_values", "max_values"):
        if getattr(specs[0], name) is not None:
            axes = zip(*(getattr(spec, name) for spec in specs), strict=True)
            fields[name] = tuple(map(min if name.startswith("min") else max, axes))
    return dataclasses.replace(specs[0], **fields)  # type: ignore[arg-type]
