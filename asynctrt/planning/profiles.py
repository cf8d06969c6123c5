"""A model's optimization profiles, and which of them suits a launch.

A launch is described by `Shapes`: the shape of each data input, in the model's order, and then
the values of each shape tensor. So those values are a part of every batch's and graph's key.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asynctrt.findings import Findings
from asynctrt.planning.lengths import with_lengths
from asynctrt.signature import Signature
from asynctrt.spec import Array, InputSpec, Shape, Shapes, is_axis_name

_CACHED = 1024


class Profile(NamedTuple):
    signature: Signature
    inputs: list[InputSpec]
    data: list[InputSpec]
    low: Shapes
    opt: Shapes
    high: Shapes

    @classmethod
    def of(cls, inputs: Sequence[InputSpec], signature: Signature) -> "Profile":
        data = [spec for spec in inputs if spec.min_values is None]
        valued = [spec for spec in inputs if spec.min_values is not None]
        low, opt, high = (
            (
                *(getattr(spec, f"{end}_shape") for spec in data),
                *(getattr(spec, f"{end}_values") for spec in valued),
            )
            for end in ("min", "opt", "max")
        )
        return cls(signature, list(inputs), data, low, opt, high)

    @property
    def rows_vary(self) -> bool:
        return any(self.signature[spec.name].rows_vary(spec) for spec in self.data)

    @property
    def row_limits(self) -> tuple[int, int]:
        """The fewest and most rows in one launch, judged by the inputs whose rows can vary."""
        ends = zip(self.signature.inputs, self.low, self.high, strict=False)
        ranges = [(axes.rows(low), axes.rows(high)) for axes, low, high in ends]
        known = [(low, high) for low, high in ranges if low is not None and high is not None]
        judged = [(low, high) for low, high in known if low != high] or known or [(1, 1)]
        return max(low for low, _ in judged), min(high for _, high in judged)

    def fits(self, shapes: Shapes) -> bool:
        return all(map(within, shapes, self.low, self.high))

    def tuned(self, rows: int, lengths: Sequence[int] = ()) -> Shapes:
        """The opt shapes, with this many rows wherever rows can vary, and any padded lengths."""
        shapes = list(self.opt)
        for index, (axes, spec) in enumerate(zip(self.signature.inputs, self.data, strict=True)):
            if axes.rows_vary(spec):
                shapes[index] = axes.with_rows(shapes[index], rows)
            if lengths:
                shapes[index] = axes.with_lengths(shapes[index], lengths)
        return tuple(shapes)


class Profiles:
    def __init__(self, numbered: Mapping[int, Sequence[InputSpec]], findings: Findings) -> None:
        """The numbers are the engine's own. Narrowing may have left some out."""
        self.inputs = [_hull(specs) for specs in zip(*numbered.values(), strict=True)]
        self.data = [spec for spec in self.inputs if spec.min_values is None]
        self.valued = [spec for spec in self.inputs if spec.min_values is not None]
        self.findings, plan = findings, findings.padding
        self.padding = plan and with_lengths(plan, list(numbered.values()))
        self.signature = Signature.declared(self.data, findings.batch_axes, plan)
        self.numbered = {n: Profile.of(inputs, self.signature) for n, inputs in numbered.items()}
        self.max_rows = max(1, *(profile.row_limits[1] for profile in self))
        self.choose = functools.lru_cache(_CACHED)(self._choose)
        self.row_ranges = functools.lru_cache(_CACHED)(self._row_ranges)

    def __iter__(self) -> Iterator[Profile]:
        return iter(self.numbered.values())

    def __len__(self) -> int:
        return len(self.numbered)

    @property
    def widest(self) -> Profile:
        """The one that shows most of how rows behave: their number varies, and goes highest."""
        return max(self, key=lambda p: (len(set(p.row_limits)), p.row_limits[1]))

    def fewest_rows(self, key: Shapes, rows: int) -> int:
        """The smallest launch that holds these rows. Some profile must reach that far."""
        return min(max(rows, low) for low, high in self.row_ranges(key) if high >= rows)

    def defaults(self) -> dict[str, Array]:
        """The values of the inputs that a request may leave out."""
        return {
            spec.name: np.frombuffer(bytes.fromhex(own.data), spec.dtype).reshape(own.shape)
            for spec in self.inputs
            if (own := self.findings.defaults.get(spec.name))
        }

    def input_size(self, shapes: Shapes) -> int:
        """A launch's, in bytes."""
        pairs = zip(self.data, shapes, strict=False)
        return sum(math.prod(shape) * spec.dtype.itemsize for spec, shape in pairs)

    def buckets(self) -> list[Shape]:
        """Each combination of padded lengths. There are none if the graph rules padding out."""
        if self.padding is None or not self.padding.applies:
            return []
        return list(itertools.product(*(axis.lengths for axis in self.padding.axes)))

    def tied_axes(self) -> list[list[tuple[int, int]]]:
        """Groups of (data input, axis) that ONNX names alike, and the graph does not set apart."""
        groups: dict[object, list[tuple[int, int]]] = {}
        for index, spec in enumerate(self.data):
            for axis, name in enumerate(spec.axis_names):
                if name.isidentifier() and is_axis_name(name):
                    key = (name, spec.min_shape[axis], spec.max_shape[axis], self.tie(index, axis))
                    groups.setdefault(key, []).append((index, axis))
        return [group for group in groups.values() if len(group) > 1]

    def tie(self, index: int, axis: int) -> int | None:
        """Axes for which this differs need not be equal."""
        member, groups = (self.data[index].name, axis), enumerate(self.findings.ties or ())
        return next((number for number, group in groups if member in group), None)

    def row_axes(self) -> list[tuple[int, int]]:
        """The (data input, axis) pairs that must be equal where requests are merged."""
        return [(n, a.batch) for n, a in enumerate(self.signature.inputs) if a.batch is not None]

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
        return [
            p.row_limits for p in self if p.fits(self.signature.with_rows(key, p.row_limits[1]))
        ]


def within(shape: Shape, low: Shape, high: Shape) -> bool:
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
