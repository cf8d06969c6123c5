"""Values that every layer shares."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from asynctrt.errors import ModelError

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Shapes: TypeAlias = tuple[Shape, ...]
"""One shape for each output; or for each data input, followed by each shape tensor's values."""
AxisRange: TypeAlias = tuple[int, int | None, int]

FREE = -1
"""The length of an axis that the model does not fix."""


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as the model declares it. A free axis has length -1."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape


@dataclass(frozen=True)
class ShapeRange:
    """For a shape tensor, this is a range of values."""

    min: Shape
    opt: Shape | None
    max: Shape


@dataclass(frozen=True)
class DeclaredTensor(TensorSpec):
    """A tensor as found in an ONNX model, or in an engine, whose inputs have profiles."""

    axis_names: tuple[str, ...] = ()
    profiles: tuple[ShapeRange, ...] = ()
    is_shape_tensor: bool | None = None
    """None where TensorRT has not been asked."""
    has_rank: bool = True
    """Without one, the shape looks like a scalar's."""


@dataclass(frozen=True)
class InputSpec(TensorSpec):
    """An input, with the shapes that one launch may have and the one it is tuned for."""

    min_shape: Shape
    opt_shape: Shape
    max_shape: Shape
    axis_names: tuple[str, ...] = field(default=(), repr=False)
    min_values: Shape | None = field(default=None, repr=False)
    """With the next two, the range of a shape tensor's values. None for any other input."""
    opt_values: Shape | None = field(default=None, repr=False)
    max_values: Shape | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Buckets:
    """Pad free axes up to a few lengths, so that more requests share a batch.

    An output's own length comes from the graph, or else from the engine's shape inference. If an
    engine cannot infer it for a length outside its range, the request is an `InputError`, with two
    exceptions. An axis that is as long as the input's wherever the engine can tell is taken to be
    so always. And for an engine that takes the buckets alone, an axis that `trim` names is cut in
    proportion, rounding up.

    Most masks add a large negative number to the scores, which a score could outweigh. So the pool
    marks its own padding in one input, and rewrites the graph to hide that exactly. An input can
    carry the mark if it holds 32-bit or 64-bit numbers that are not indices, and the pool has no
    `state`. Without one, the pool pads by itself only under a mask that adds an infinity or the
    type's least number. In the last case, a request whose mask hides its first position is not
    padded. If that mask is on the GPU, this is found after the launch, and the request runs again.
    """

    lengths: Sequence[int] | Sequence[Sequence[int]] | None = None
    """For every axis, or a list for each. By default they are chosen from the inputs' range."""
    pad: Mapping[str, float] | None = None
    """The inputs that share the axes, and each one's pad value. By default, all with zeros."""
    axis: int | Sequence[int] = 1
    """Without `pad`, 1 stands for every free axis."""
    trim: Mapping[str, int | Sequence[int]] | None = None
    """The axes of each output to cut back. By default, those whose length follows the inputs'."""
    exact: bool = True
    """Whether to run exact shapes instead, if padding is found to change the answer."""


@dataclass(frozen=True)
class State:
    """The outputs that feed the inputs of a sequence's next step."""

    links: Mapping[str, str]
    """From outputs to inputs. In a pattern such as "present.*", each star carries its text over."""
    _: KW_ONLY
    mask: str | None = None
    """For state that grows: the input to fill with 1 for each real position, and 0 for padding."""
    positions: str | None = None
    """For state that grows: the input to fill with the step's positions, counted from 0."""


@dataclass(frozen=True)
class Decision:
    """Whether a feature is on, and why. It is true when the feature is on."""

    enabled: bool
    reason: str

    def __bool__(self) -> bool:
        return self.enabled

    def __str__(self) -> str:
        return f"{'on' if self.enabled else 'off'}: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A part of a model that runs in one place. Most models are one stage."""

    device: str
    runtime: str
    """Either "TensorRT" or "ONNX Runtime"."""
    operators: Mapping[str, int] = field(hash=False)
    """How many nodes it has of each. An engine file does not tell."""
    batching: Decision
    reason: str
    """Why it runs there, or for which requests."""


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """What a pool holds on its device, in bytes. Printing it gives a table.

    A part that is None is not known, and is not counted.
    """

    weights: int | None
    activations: int | None
    """For each slot."""
    buffers: int
    """For each slot: its inputs and outputs, at their largest."""
    contexts: int
    """For each slot: TensorRT's contexts, the graphs, and the unused ends of pages."""
    pinned: int
    """Host memory, which is not in the total: a slot's own, and its share of the output arena."""
    streams: int
    limit: int | None
    state: int = 0
    """The arena for the sequences' state."""
    sequences: int = 0
    """How many it holds."""
    reserve: int = 0
    """For the kernels, TensorRT's own state, and any contexts that the slots share."""

    @property
    def per_slot(self) -> int:
        return (self.activations or 0) + self.buffers + self.contexts

    @property
    def total(self) -> int:
        return (self.weights or 0) + self.reserve + self.state + self.streams * self.per_slot

    def __str__(self) -> str:
        rows = {
            "weights": self.weights,
            **({"reserve": self.reserve} if self.reserve else {}),
            **({f"state, for {self.sequences:,} open": self.state} if self.sequences else {}),
            "activations, for each slot": self.activations,
            "buffers, for each slot": self.buffers,
            **({"contexts, for each slot": self.contexts} if self.contexts else {}),
            f"total, with {self.streams} slot{'s' * (self.streams != 1)}": self.total,
            **({} if self.limit is None else {"limit": self.limit}),
            **({"pinned on the host, for each slot": self.pinned} if self.pinned else {}),
        }
        return "\n".join(f"{label:<34}{format_size(size):>12}" for label, size in rows.items())


def boxed(kind: str) -> np.dtype[Any]:
    """The dtype of a sequence, map or optional value. Inside a pool it is an array's one item."""
    return np.dtype(object, metadata={"onnx": kind})


def is_boxed(dtype: np.dtype[Any]) -> bool:
    return dtype.metadata is not None and "onnx" in dtype.metadata


def matched(option: str, given: Mapping[str, T], names: Sequence[str], kind: str) -> dict[str, T]:
    """A key may be a pattern. An exact name wins, and then the earliest pattern."""
    found = {name: value for name, value in given.items() if name in names}
    for key in [key for key in given if key not in names]:
        matches = [name for name in names if fnmatch.fnmatchcase(name, str(key))]
        if not matches:
            raise ModelError(f"{option} names {key!r}, but the model's {kind} are {list(names)}")
        found = dict.fromkeys(matches, given[key]) | found
    return found


def as_float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def is_axis_name(name: str) -> bool:
    """Exporters write such things as "?" and "None" for any unknown length."""
    return name != "None" and any(map(str.isalpha, name))


def format_size(size: int | None) -> str:
    if size is None:
        return "not counted"
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):,.2f} {unit}"
    return f"{size} B"


def format_range(low: Shape, high: Shape) -> str:
    """Write a range of shapes as in `(1..8, 4)`."""
    axes = (str(a) if a == b else f"{a}..{b}" for a, b in zip(low, high, strict=True))
    return f"({', '.join(axes)})"
