"""A range that was found from requests, for a model that leaves its sizes open."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from asynctrt.cache import entry_name
from asynctrt.graph.source import Source
from asynctrt.options import Options
from asynctrt.planning.profiles import within
from asynctrt.signature import Axes
from asynctrt.spec import Shape, ShapeRange, format_range

_RULES = 1  # Raise this when the same calls would lead to other ranges.


@dataclass
class Sizes:
    """One request's."""

    shapes: dict[str, Shape]
    """Of the inputs that have no default."""
    values: dict[str, Shape]
    """Of those that might be shape tensors."""

    def __str__(self) -> str:
        return f"shapes {self.shapes}" + f" and values {self.values}" * bool(self.values)

    @property
    def is_empty(self) -> bool:
        shapes = list(filter(None, self.shapes.values()))
        return any(not shape[0] for shape in shapes) or bool(shapes and all(0 in s for s in shapes))

    def reaches(self, other: "Sizes") -> bool:
        """Whether it is at least as large in every way."""
        ours, theirs = ([*own.shapes.values(), *own.values.values()] for own in (self, other))
        is_alike = list(map(len, ours)) == list(map(len, theirs))
        return is_alike and all(map(within, theirs, theirs, ours))


@dataclass(frozen=True)
class Range:
    """By input, as in `shapes=`: its shape, or a shape tensor's values."""

    low: dict[str, Shape]
    opt: dict[str, Shape] = field(compare=False)
    high: dict[str, Shape]
    valued: list[str]
    """The shape tensors."""
    rows: dict[str, int]
    """The axes that were sized as a batch. The other free ones were sized by the calls."""

    def __str__(self) -> str:
        return ", ".join(f"{n!r} {format_range(low, self.high[n])}" for n, low in self.low.items())

    def added_to(self, options: Options) -> Options:
        shapes = {n: ShapeRange(low, self.opt[n], self.high[n]) for n, low in self.low.items()}
        return dataclasses.replace(options, shapes=shapes, profiles=None)

    def point(self, call: Sizes) -> dict[str, Shape]:
        return call.shapes | {name: call.values.get(name, ()) for name in self.valued}

    def holds(self, point: Mapping[str, Shape], but_for: Mapping[str, int]) -> bool:
        """`but_for` has the axes that may be of any length."""
        for name, shape in point.items():
            low, high = self.low[name], self.high[name]
            if name in but_for:
                shape = Axes(but_for[name]).with_rows(shape, low[but_for[name]])
            if len(shape) != len(low) or not within(shape, low, high):
                return False
        return True

    def covers(self, other: "Range") -> bool:
        ends = (other.low, other.high)
        return self.valued == other.valued and all(self.holds(end, other.rows) for end in ends)


class LastRange:
    """The cache keeps it, so that a new process goes straight to the last engine."""

    def __init__(self, source: Source, options: Options) -> None:
        self._cache, key = options.cache, options.having("plan", "engine")
        self._name = entry_name(
            "range", _RULES, source.outline_digest, key, options.device, options.streams
        )

    def read(self) -> Range | None:
        if not (entry := self._cache and self._cache.read(self._name)):
            return None
        notes = entry[0]
        low, opt, high = (
            {name: tuple(shape) for name, shape in notes[end].items()}
            for end in ("low", "opt", "high")
        )
        return Range(low, opt, high, notes["valued"], notes["rows"])

    def write(self, last: Range) -> None:
        if self._cache:
            self._cache.write(self._name, dataclasses.asdict(last), b"")
