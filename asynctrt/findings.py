"""What was learnt from a model's graph. An engine carries it, and the cache keeps it, as JSON."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from asynctrt.spec import Shape

VERSION = 2
_READABLE = (1, VERSION)  # Version 1 lacks the last two fields.
SMALL_CONSTANT = 64 << 10
"""The study of a graph reads constants of up to this many bytes."""
HIDDEN_BELOW = -1e4
"""Exporters add this, or less, to a score that a softmax is to ignore."""

Member: TypeAlias = tuple[str, int]
"""An input's name, and one of its axes."""


class PaddedAxis(NamedTuple):
    members: tuple[Member, ...]
    """They have one length in a request."""
    lengths: tuple[int, ...] = ()
    """If there are none, they are chosen from the range."""


@dataclass(frozen=True)
class PaddingPlan:
    axes: tuple[PaddedAxis, ...]
    values: Mapping[str, float]
    asked: bool = False
    """Whether it came from `Buckets`, and is not the pool's own idea."""
    exact: bool = True
    trim: Mapping[str, tuple[int, ...]] | None = None
    proven: bool = False
    masks: tuple[Member, ...] = ()
    """The proof holds only while each of these leaves something in sight."""
    objection: str = ""
    """How the graph shows that padding changes the answer, or fails to show that it does not."""
    shortest: int = 1
    """After an objection to `Buckets`: the length at which the inputs' range is to begin."""

    @property
    def applies(self) -> bool:
        return not (self.exact and self.objection)


class Repair(NamedTuple):
    """An operand that was written for one row, and is to follow the number of rows."""

    node: int
    operand: int
    operator: str
    """Mul for a shape, and Expand for a tensor."""
    axis: int
    rank: int


@dataclass(frozen=True)
class Edits:
    """What is changed in the graph before it is built or run."""

    unzips: bool = False
    optional: tuple[str, ...] = ()
    ranks: Mapping[str, int] = field(default_factory=dict)
    freed: Mapping[str, int] = field(default_factory=dict)
    """For each input with rows, its batch axis, if that is freed or there are repairs."""
    repairs: tuple[Repair, ...] = ()
    untied: tuple[tuple[Member, ...], ...] = ()
    """Each group gets an axis name of its own, since TensorRT holds like-named axes equal."""


class Default(NamedTuple):
    shape: Shape
    data: str
    """Its bytes, in hex."""


class Bound(NamedTuple):
    """The least and the greatest value in an input that the graph uses as an index."""

    input: str
    low: int
    high: int
    axis: int | None = None
    """With this, it holds only from `start` to `stop` along that axis, whose length is fixed."""
    start: int = 0
    stop: int = 0


class Tuning(NamedTuple):
    """What the pool chose for speed alone."""

    rows: int | None = None
    """The most in a batch."""
    one_row_profile: bool = False
    """Whether the engine has a second profile, for exactly one row."""


@dataclass(frozen=True)
class Findings:
    batch_axes: Mapping[str, int | None] = field(default_factory=dict)
    """For the tensors whose rows are not on the first axis."""
    mixing: str = ""
    """Why rows cannot share a launch, if the graph shows that."""
    proven: bool = False
    """Whether the graph shows that they can."""
    gap: str = ""
    """Why it shows neither."""
    most_rows: int | None = None
    """In place of the default `max_batch`."""
    declared: Mapping[str, Shape] = field(default_factory=dict)
    """The shapes in the file, if the batch axis was freed."""
    axis_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    ties: tuple[tuple[Member, ...], ...] | None = None
    """The free axes, in groups that the model needs equal."""
    defaults: Mapping[str, Default] = field(default_factory=dict)
    padding: PaddingPlan | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    halved: bool = False
    """Whether the engine was built with precision="fp16"."""
    convolves: bool = True
    """False if the graph is known to have no convolution."""
    edits: Edits = Edits()
    tuning: Tuning = field(default_factory=Tuning)
    ranked: tuple[Member, ...] = ()
    """The inputs' axes along which a `top_k` step chooses, or may. They are never padded."""
    chosen: tuple[str, ...] = ()
    """The outputs that follow from a step's choice, which rounding can tip either way."""
    chooses_by_row: bool = False
    """Whether the graph keeps rows apart in the smallest batch, though a larger one may be too
    large to follow. It is asked only if outputs are `chosen`."""
    bounds: tuple[Bound, ...] = ()
    divides: bool = False
    """Whether a request's values can make an integer division trap on the CPU."""

    @property
    def is_freed(self) -> bool:
        return bool(self.declared or self.edits.freed)

    @property
    def checked_inputs(self) -> set[str]:
        """Those whose values the host must see, wherever they come from."""
        masks = self.padding.masks if self.padding and not self.padding.asked else ()
        return {bound.input for bound in self.bounds} | {name for name, _ in masks}

    def encode(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def decode(cls, encoded: Mapping[str, Any]) -> "Findings":
        """Raises LookupError, TypeError or ValueError for another version's, or for damage."""
        fields = _with_tuples(encoded)
        if (version := fields.pop("version")) not in _READABLE:
            raise ValueError(f"it has version {version!r}")
        fields["defaults"] = {name: Default(*d) for name, d in fields["defaults"].items()}
        fields["tuning"] = Tuning(*fields.get("tuning", ()))
        fields["bounds"] = tuple(Bound(*bound) for bound in fields.get("bounds", ()))
        edits = fields["edits"]
        fields["edits"] = Edits(**edits | {"repairs": tuple(Repair(*r) for r in edits["repairs"])})
        if plan := fields["padding"]:
            axes = tuple(PaddedAxis(*axis) for axis in plan["axes"])
            fields["padding"] = PaddingPlan(**plan | {"axes": axes})
        return cls(**fields)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value
