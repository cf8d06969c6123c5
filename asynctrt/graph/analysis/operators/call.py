"""What a rule is given, the table of rules, and how marks pass from inputs to an output."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.sizes import Axis, Dim, Size, axes_in, equal
from asynctrt.graph.analysis.spans import ANY, Span
from asynctrt.graph.analysis.symbolic import (
    BATCH_SIZE,
    OTHER_ROWS,
    POSITION,
    Fault,
    Lost,
    Mark,
    Misfit,
    Symbolic,
)

_MOST_VALUES_SHOWN = 16  # To ONNX's inference, which reads only sizes, axes and the like.
_MASKING = 1e4  # Exporters add this much, or more, to a score that a softmax is to ignore.
_UNREACHABLE = 1e38

Source: TypeAlias = tuple[Symbolic, Mapping[int, int]]
"""An input, and the output's axis for each of its own that the operator keeps apart."""


@dataclass
class Subject:
    """The axis that a run follows."""

    axis: Axis | None = None
    """None for rows of a fixed number, and when nothing is followed."""
    pads: bool = False
    can_mask: Callable[[ir.Value], bool] = lambda _: False
    """Whether a rewrite could make this value's padding infinite."""
    masked: list[tuple[ir.Node, int, int, float, int, str]] = field(default_factory=list)
    """Where the run counts on that: the node, its operand, the axis, the infinity, and the
    operand's rank and dtype."""
    needs_a_visible_place: bool = False
    """Whether it took the type's least number for an infinity, which fails if all are hidden."""


@dataclass(slots=True)
class Call:
    node: ir.Node
    opset: int
    inputs: list[Any]
    """`Symbolic`s, with None for an optional input that is left out."""
    subject: Subject
    cause: str = ""
    """Why the outputs have a fault, if this node gives them one."""
    read: set[int] = field(default_factory=set)
    """The inputs that were read as shapes or places. The rule answers for those."""

    @property
    def operator(self) -> str:
        return self.node.op_type

    @property
    def x(self) -> Symbolic:
        first: Symbolic = self.inputs[0]
        return first

    @property
    def given(self) -> list[Symbolic]:
        return [tensor for tensor in self.inputs if tensor is not None]

    def input(self, index: int) -> Symbolic | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return found.value if (found := self.node.attributes.get(name)) is not None else default

    def dims(self, name: str, index: int) -> list[Any] | None:
        """What older opsets give as an attribute, and newer ones as an input."""
        if (tensor := self.input(index)) is not None:
            self.read.add(index)
            return tensor.items()
        found = self.attribute(name)
        return None if found is None else list(np.ravel(found).tolist())

    def integers(self, name: str, index: int) -> list[int] | None:
        found = self.dims(name, index)
        if any(isinstance(n, Size) for n in found or ()):
            raise Lost("it takes an axis or a step from a length")
        return found

    def follows(self, *values: object) -> bool:
        """Whether any of these depends on the axis that is followed."""
        return any(self.subject.axis in axes_in(value) for value in values)

    def fail(self, cause: str = OTHER_ROWS) -> None:
        self.cause = self.cause or cause

    def faulty(self, tensor: Symbolic, cause: str = OTHER_ROWS) -> Symbolic:
        """For one output among several."""
        return replace(tensor, fault=Fault(self.node, cause))

    def new_mark(self, length: Dim, fill: Span = ANY) -> Mark:
        """For an axis that is made with this length, and which begins alike whatever that is."""
        axis = self.subject.axis
        assert axis is not None
        if self.subject.pads:
            if not sizes.never_falls(length, axis):
                self.fail()
            return Mark(length, fill=fill)
        if (inner := sizes.quotient(length, axis.size)) is None or self.follows(inner):
            self.fail(BATCH_SIZE)
        return Mark(axis.size, inner=inner or 1)

    def masking(self, index: int, axis: int) -> Symbolic:
        """That input, with an infinity in the padding of this axis if it has a mask's number there.

        Scores can outweigh a finite number, so a rewrite must put the infinity there.
        """
        tensor: Symbolic = self.inputs[index]
        mark, subject, value = tensor.marks.get(axis), self.subject, self.node.inputs[index]
        number = mark.fill.number if mark and subject.pads else None
        if not (mark and value and number and _MASKING <= abs(number) < math.inf):
            return tensor
        infinity = math.copysign(math.inf, number)
        is_whole = mark.is_plain and subject.axis and mark.length == subject.axis.size
        if is_whole and tensor.dtype.kind == "f" and subject.can_mask(value):
            subject.masked.append(
                (self.node, index, axis, infinity, tensor.rank, tensor.dtype.name)
            )
        elif abs(number) >= _UNREACHABLE:
            subject.needs_a_visible_place = True
        else:
            return tensor
        return tensor.with_marks(
            {**tensor.marks, axis: mark._replace(fill=spans.exactly(infinity))}
        )

    def result(
        self, shape: Sequence[Dim], *sources: Source, dtype: Any = None, span: Span = ANY
    ) -> Symbolic:
        """An output with its sources' marks. One on an axis that is not kept apart is a fault."""
        marks: dict[int, Mark] = {}
        for tensor, axes in sorted(sources, key=lambda source: bool(source[0].repeats)):
            for axis, mark in sorted(tensor.marks.items(), key=lambda m: m[0] in tensor.repeats):
                if axis not in axes:
                    self.fail(OTHER_ROWS if tensor.varies else POSITION)
                elif not marks.setdefault(axes[axis], mark).matches(mark):
                    is_alike = equal(tensor.shape[axis], shape[axes[axis]])
                    if not (axis in tensor.repeats and is_alike):
                        self.fail()
        for tensor, axes in sources:
            for axis, own in axes.items():
                is_alike = tensor.shape[axis] == 1 or axis in tensor.repeats
                if own in marks and axis not in tensor.marks and not is_alike:
                    self.fail(OTHER_ROWS if tensor.marks else POSITION)
        if len(marks) > 1 and not self.subject.pads:
            self.fail()
        fill = spans.like(span, *(tensor.junk for tensor, _ in sources))
        marks = {axis: mark._replace(fill=fill) for axis, mark in marks.items()}
        return Symbolic(tuple(shape), np.dtype(dtype or sources[0][0].dtype), None, span, marks)

    def inferred(self) -> list[tuple[tuple[Dim, ...], np.dtype[Any]]]:
        """Each output's shape and dtype, by ONNX's own inference."""
        proto, types, values = ir.serde.serialize_node(self.node), {}, {}
        named = {f"s{hash(n)}": n for t in self.given for n in t.shape if isinstance(n, Size)}
        for name, tensor in zip(proto.input, self.inputs, strict=False):
            if tensor is not None:
                element = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
                shape = [f"s{hash(n)}" if isinstance(n, Size) else n for n in tensor.shape]
                types[name] = onnx.helper.make_tensor_type_proto(element, shape)
                own = tensor.values
                if own is not None and own.dtype != object and own.size <= _MOST_VALUES_SHOWN:
                    values[name] = onnx.numpy_helper.from_array(own)
        try:
            schema = onnx.defs.get_schema(proto.op_type, self.opset, proto.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, proto, types, values)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError):
            raise Lost("its operator is not one of ONNX's") from None
        except onnx.shape_inference.InferenceError as error:
            raise Lost(str(error)) from None
        return [_described(found.get(n), named) if n else ((), self.x.dtype) for n in proto.output]


Rule: TypeAlias = Callable[[Call], Symbolic | Sequence[Symbolic]]
RULES: dict[str, Rule] = {}
FOLLOW_SHIFTS: set[str] = set()


def rule(operators: str, *, follows_shifts: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), function))
        FOLLOW_SHIFTS.update(operators.split() * follows_shifts)
        return function

    return register


def kept(tensor: Symbolic, *but: int) -> Source:
    """Each axis stays where it is, except that the operator works along these."""
    return tensor, {axis: axis for axis in range(tensor.rank) if axis not in but}


def aligned(tensor: Symbolic, rank: int, *but: int) -> Source:
    """As broadcasting lines it up with an output of this rank. `but` has the output's axes."""
    first = rank - tensor.rank
    return tensor, {axis: first + axis for axis in range(tensor.rank) if first + axis not in but}


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    found: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(found) - len(shape)):
            own = found[axis]
            if own == 1 or (isinstance(own, Size) and isinstance(length, int) and length != 1):
                found[axis] = length
            elif isinstance(own, Size) and length != 1 and own != length:
                found[axis] = sizes.maximum(own, length)
            elif isinstance(own, int) and isinstance(length, int) and length not in (1, own):
                raise Misfit(f"shapes {shapes} do not broadcast")
    return tuple(found)


def differ(a: Dim, b: Dim) -> bool:
    """Whether they are unequal at every size."""
    low, high = sizes.ends(a - b)
    return low > 0 or high < 0


def require(condition: object, *tensors: Symbolic) -> None:
    if not condition:
        raise Misfit(f"it cannot take shapes {[tensor.shape for tensor in tensors]}")


def _described(kind: Any, named: Mapping[str, Size]) -> tuple[tuple[Dim, ...], np.dtype[Any]]:
    tensor = kind and kind.tensor_type
    if not (tensor and tensor.HasField("shape")):
        raise Lost("its output's shape is not known beforehand")
    if not (named or all(axis.HasField("dim_value") for axis in tensor.shape.dim)):
        raise Lost("its output's shape is not known beforehand")
    shape = tuple(
        a.dim_value if a.HasField("dim_value") else named.get(a.dim_param) or sizes.unknown()
        for a in tensor.shape.dim
    )
    if any(isinstance(length, int) and length < 0 for length in shape):
        raise Misfit(f"its output would have shape {shape}")
    return shape, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
