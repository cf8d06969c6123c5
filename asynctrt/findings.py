"""What was learnt from a model's graph. An engine carries it, and the cache keeps it, as JSON."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from asynctrt.spec import AxisRange, Decision, Shape, Shapes

VERSION = 3
SMALL_CONSTANT = 64 << 10
"""The study of a graph reads constants of up to this many bytes."""
HIDDEN_BELOW = -1e4
"""Exporters add this, or less, to a score that a softmax is to ignore."""

ANY_RANK = -1

Member: TypeAlias = tuple[str, int]
"""An input's name, and one of its axes."""


Kind: TypeAlias = Literal[
    "proven",  # The graph shows that the answer stays the same.
    "open",  # The graph shows neither that nor the opposite, so it takes the user's word.
    "allowed",  # The user said so.
    "declined",  # The user said no.
    "unproven",  # Nothing shows that it stays the same, and the user has not said so.
    "refuted",  # The answer changes, or the model cannot run that way.
    "ranked",  # A `top_k` step could choose the padding, which no option allows.
    "faulty",  # The graph shows that it stays the same, and the engine's samples do not.
]
RANKED = "top_k could choose the padding"
_OLD = "an earlier asynctrt built the engine, and tried its graph at a few sizes only"


class Verdict(NamedTuple):
    """On merging rows, or on padding. Code reads the kind, and only people read the reason."""

    kind: Kind = "open"
    reason: str = ""

    @property
    def allows(self) -> bool:
        return self.kind in ("proven", "open", "allowed")

    @property
    def is_proven(self) -> bool:
        return self.kind == "proven"

    @property
    def decision(self) -> Decision:
        return Decision(self.allows, self.reason)


class PaddedAxis(NamedTuple):
    members: tuple[Member, ...]
    """These axes have one length in a request."""
    lengths: tuple[int, ...] = ()
    """If there are none, they are chosen from the range."""


class Cut(NamedTuple):
    """An output's axis that follows a padded length."""

    axis: int
    length: Any
    """As `sizes.written` gives it."""


class Hidden(NamedTuple):
    """An operand that holds a mask's large number, and is to hold an infinity in the padding."""

    node: int
    operand: int
    axis: int
    rows: int | None
    rank: int
    dtype: str
    is_high: bool


class Masking(NamedTuple):
    """An input that is padded with a sentinel, by which the graph finds the pool's padding."""

    input: str
    axis: int
    rows: int | None
    sentinel: float
    pad: float
    hidden: tuple[Hidden, ...]


@dataclass(frozen=True)
class PaddingPlan:
    axes: tuple[PaddedAxis, ...]
    values: Mapping[str, float]
    asked: bool = False
    """Whether it came from `Buckets`, and is not the pool's own idea."""
    exact: bool = True
    trim: Mapping[str, tuple[int, ...]] | None = None
    verdict: Verdict = field(default_factory=Verdict)
    masks: tuple[Member, ...] = ()
    """The proof holds only while each of these leaves something in sight."""
    shortest: int = 1
    """After a verdict against `Buckets`: the length at which the inputs' range is to begin."""
    maskings: tuple[Masking, ...] = ()
    cuts: Mapping[str, tuple[Cut, ...]] | None = None
    """For each output that has any, if the graph gives them all."""

    @property
    def applies(self) -> bool:
        return self.verdict.allows or not self.exact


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

    lowers: bool = False
    """Whether operators that TensorRT lacks become standard ones. The rest is about that graph."""
    unzips: bool = False
    optional: tuple[str, ...] = ()
    ranks: Mapping[str, int] = field(default_factory=dict)
    freed: Mapping[str, int] = field(default_factory=dict)
    """For each input with rows, its batch axis, if that is freed or there are repairs."""
    repairs: tuple[Repair, ...] = ()
    untied: tuple[tuple[Member, ...], ...] = ()
    """Each group gets an axis name of its own, since TensorRT holds like-named axes equal."""
    maskings: tuple[Masking, ...] = ()
    scatters: Mapping[str, int] = field(default_factory=dict)
    """The rank of each that is rewritten for a GPU, by its output."""


class Default(NamedTuple):
    shape: Shape
    data: str
    """The value's bytes, in hex."""


class Bound(NamedTuple):
    """The least and the greatest value in an input that the graph uses as an index."""

    input: str
    low: int
    high: int
    axis: int | None = None
    """With this, it holds only from `start` to `stop` along that axis, whose length is fixed."""
    start: int = 0
    stop: int = 0


class SketchedOutput(NamedTuple):
    shape: Shape
    rows: tuple[tuple[float, ...], ...]
    is_wild: bool
    spread: float
    allowed: float


class Sketch(NamedTuple):
    """Enough of ONNX Runtime's answer to one sample to check an engine without the graph."""

    shapes: Shapes
    seed: int
    outputs: Mapping[str, SketchedOutput]


class Tuning(NamedTuple):
    """What the pool chose for speed alone."""

    rows: int | None = None
    """The most in a batch."""
    one_row_profile: bool = False
    """Whether the engine has a second profile, for exactly one row."""
    full_profile: bool = False
    """Whether it has a third, for exactly a full batch."""


@dataclass(frozen=True)
class Findings:
    batch_axes: Mapping[str, int | None] = field(default_factory=dict)
    """For the tensors whose rows are not on the first axis."""
    rows: Verdict = field(default_factory=Verdict)
    """Whether rows may share a launch, as far as the graph shows."""
    splitting: Verdict = field(default_factory=Verdict)
    """Whether a request of more rows than a batch holds may be cut up, if rows may share one."""
    most_rows: int | None = None
    """In place of the default `max_batch`."""
    declared: Mapping[str, Shape] = field(default_factory=dict)
    """The shapes in the file, if the batch axis was freed."""
    axis_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    lengths: tuple[tuple[Member, AxisRange], ...] = ()
    """The ranges of axes for which the options give none."""
    unbounded: tuple[Member, ...] = ()
    """Axes that may leave their range, in a request that then runs alone; or ANY_RANK."""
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
    bounds: tuple[Bound, ...] = ()
    divides: bool = False
    """Whether a request's values can make an integer division trap on the CPU."""
    troubles_tensorrt: bool = False
    """Whether it has an operator that passes/for_tensorrt.py mends."""
    sketches: tuple[Sketch, ...] = ()

    @property
    def is_freed(self) -> bool:
        return bool(self.declared or self.edits.freed)

    @property
    def guessed(self) -> set[Member]:
        """The axes whose range is only that of the verdicts."""
        return {member for member, _ in self.lengths}.intersection(self.unbounded)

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
        if (version := fields.pop("version")) in (1, 2):
            _add_verdicts(fields)
        elif version != VERSION:
            raise ValueError(f"it has version {version!r}")
        fields["rows"], fields["splitting"] = (Verdict(*fields[n]) for n in ("rows", "splitting"))
        fields["defaults"] = {name: Default(*d) for name, d in fields["defaults"].items()}
        fields["tuning"] = Tuning(*fields.get("tuning", ()))
        fields["bounds"] = tuple(Bound(*bound) for bound in fields.get("bounds", ()))
        fields["sketches"] = tuple(
            Sketch(shapes, seed, {name: SketchedOutput(*own) for name, own in outputs.items()})
            for shapes, seed, outputs in fields.get("sketches", ())
        )
        edits = fields["edits"]
        repairs = tuple(Repair(*repair) for repair in edits["repairs"])
        fields["edits"] = Edits(**edits | {"repairs": repairs, "maskings": _maskings(edits)})
        if plan := fields["padding"]:
            plan["axes"] = tuple(PaddedAxis(*axis) for axis in plan["axes"])
            plan["verdict"], plan["maskings"] = Verdict(*plan["verdict"]), _maskings(plan)
            for name, cuts in (plan.get("cuts") or {}).items():
                plan["cuts"][name] = tuple(Cut(*cut) for cut in cuts)
            fields["padding"] = PaddingPlan(**plan)
        return cls(**fields)


def _maskings(fields: Mapping[str, Any]) -> tuple[Masking, ...]:
    found = (Masking(*own) for own in fields.get("maskings", ()))
    return tuple(own._replace(hidden=tuple(Hidden(*h) for h in own.hidden)) for own in found)


def _add_verdicts(fields: dict[str, Any]) -> None:
    """Versions 1 and 2 stored a flag and sentences in their place, so the words must tell.

    Their proofs came from a few sizes, so only what they refuted still counts.
    """
    mixing, gap, _ = map(fields.pop, ("mixing", "gap", "proven"))
    fields.pop("chooses_by_row", None)
    fields["rows"], fields["splitting"] = (
        ("refuted", mixing) if mixing else ("open", gap or _OLD),
        (),
    )
    if plan := fields["padding"]:
        reason, _ = map(plan.pop, ("objection", "proven"))
        openings = {"padding changes": "refuted", RANKED: "ranked", "": "unproven"}
        against = next(kind for opening, kind in openings.items() if reason.startswith(opening))
        doubt = "open" if plan["asked"] else "unproven", _OLD
        plan["verdict"] = (against, reason) if reason else doubt


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value
