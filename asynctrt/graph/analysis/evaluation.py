"""Running a graph on `Symbolic` tensors, in time that is linear in its nodes at any size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from asynctrt.findings import SMALL_CONSTANT
from asynctrt.graph.analysis import control, operators, spans  # noqa: F401 - These fill RULES.
from asynctrt.graph.analysis.operators.call import FOLLOW_SHIFTS, RULES, Call, Subject
from asynctrt.graph.analysis.sizes import Dim
from asynctrt.graph.analysis.symbolic import BATCH_SIZE, POSITION, Fault, Lost, Misfit, Symbolic
from asynctrt.graph.ir_model import describe

Found = list[Symbolic | None]


@dataclass
class Trace:
    """One run. A value that could not be worked out is absent, and so is all that follows it."""

    values: dict[ir.Value, Symbolic]
    subject: Subject
    adjust: Callable[[Call], None] | None = None
    lost: dict[ir.Node, str] = field(default_factory=dict)

    def gap(self) -> str:
        """Why it is not whole, if it is not."""
        for node, reason in self.lost.items():
            return f"the graph cannot be followed past {describe(node)}, as {reason}"
        return ""


class NodeMisfit(Misfit):
    def __init__(self, node: ir.Node, reason: Misfit) -> None:
        super().__init__(f"{describe(node)}: {reason}")
        self.node = node


class Evaluator:
    def __init__(self, model: ir.Model, check: Callable[[], None]) -> None:
        """`check` is called before each run, and may raise to stop the work."""
        self.graph = model.graph
        self.inputs = {str(v.name): v for v in self.graph.inputs if not v.is_initializer()}
        self.outputs = {str(value.name): value for value in self.graph.outputs}
        self.nodes: list[ir.Node] = []
        self._check, self._opsets = check, model.opset_imports
        self._constants: dict[ir.Value, Symbolic] = {}
        with np.errstate(all="ignore"):
            for graph in model.graphs():
                for value in graph.initializers.values():
                    self._constants[value] = _constant(value)
                for node in graph:
                    if node.op_type == "Constant" and not node.domain:
                        self._constants[node.outputs[0]] = _constant(node.outputs[0])
                    else:
                        self.nodes.append(node)

    def unknown(self, name: str, shape: Sequence[Dim]) -> Symbolic:
        """An input, with any values."""
        dtype = (self.inputs[name].dtype or ir.DataType.FLOAT).numpy()
        return Symbolic(tuple(shape), dtype, span=spans.rounded(spans.ANY, dtype), varies=True)

    def run(
        self,
        feed: Mapping[str, Symbolic],
        subject: Subject | None = None,
        adjust: Callable[[Call], None] | None = None,
    ) -> Trace:
        """Raises NodeMisfit. `adjust` may change the inputs of each call."""
        self._check()
        values = self._constants | {self.inputs[name]: tensor for name, tensor in feed.items()}
        trace = Trace(values, subject or Subject(), adjust)
        with np.errstate(all="ignore"):
            self._run(trace, self.graph)
        return trace

    def _run(self, trace: Trace, graph: ir.Graph, given: Sequence[Symbolic] = ()) -> Found:
        values = trace.values
        values.update(zip(graph.inputs, given, strict=False))
        for node in graph:
            if node.outputs and node.outputs[0] in self._constants:
                continue
            found: Sequence[Symbolic | None] = ()
            try:
                if all(value is None or value in values for value in node.inputs):
                    inputs = [None if value is None else values[value] for value in node.inputs]
                    opset = self._opsets.get(node.domain, 1)
                    found = self._call(Call(node, opset, inputs, trace.subject), trace)
            except NodeMisfit:
                raise
            except Misfit as reason:
                raise NodeMisfit(node, reason) from None
            except Lost as reason:
                trace.lost[node] = str(reason)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                trace.lost[node] = "it is used in an unusual way"
            for index, value in enumerate(node.outputs):
                if index < len(found) and (tensor := found[index]) is not None:
                    values[value] = tensor
                else:
                    values.pop(value, None)
        return [values.get(value) for value in graph.outputs]

    def _call(self, call: Call, trace: Trace) -> Sequence[Symbolic | None]:
        node = call.node
        operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        if operator not in FOLLOW_SHIFTS:
            call.inputs = [unshifted(tensor, node) if tensor else None for tensor in call.inputs]
        if flow := control.RULES.get(operator):
            return [t and _settled(call, t) for t in flow(call, lambda *a: self._run(trace, *a))]
        if operator not in RULES:
            raise Lost("there is no rule for its operator")
        if trace.adjust is not None:
            trace.adjust(call)
        found = RULES[operator](call)
        return [_settled(call, t) for t in ([found] if isinstance(found, Symbolic) else found)]


def unshifted(tensor: Symbolic, node: ir.Node) -> Symbolic:
    """As anything but index arithmetic sees it."""
    if tensor.shift == 0:
        return tensor
    return replace(tensor, shift=0, marks={}, fault=tensor.fault or Fault(node, POSITION))


def _settled(call: Call, tensor: Symbolic) -> Symbolic:
    """Passes faults on, and holds every rule to the promise that `Symbolic` makes."""
    data = [t for n, t in enumerate(call.inputs) if t is not None and n not in call.read]
    inherited = next((own.fault for own in data if own.fault), None)
    if tensor.values is not None:  # The values show all that they depend on.
        depends = tensor.values.dtype == object and call.follows(*tensor.values.flat)
        return replace(tensor, fault=inherited or Fault(call.node, BATCH_SIZE) if depends else None)
    has_stray_length = any(
        call.follows(mark.outer, mark.inner)
        if (mark := tensor.marks.get(n))
        else call.follows(length)
        for n, length in enumerate(tensor.shape)
    )
    cause = call.cause or BATCH_SIZE * has_stray_length
    fault = inherited or tensor.fault or (Fault(call.node, cause) if cause else None)
    varies = tensor.varies or any(own.varies for own in data)
    return replace(tensor, fault=fault, marks={} if fault else tensor.marks, varies=varies)


def sources(node: ir.Node) -> Iterator[ir.Value]:
    """What its outputs are computed from, in its branches or its body too."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().outputs
    yield from (value for value in node.inputs if value is not None)


def _constant(value: ir.Value) -> Symbolic:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None:
        raise Lost(f"the constant {value.name!r} cannot be read")
    shape, dtype = tuple(tensor.shape.numpy()), tensor.dtype.numpy()
    is_at_hand = dtype.kind != "O" and not isinstance(tensor, ir.ExternalTensor)
    if is_at_hand and tensor.nbytes <= SMALL_CONSTANT:
        return Symbolic.of(tensor.numpy())
    return Symbolic(shape, dtype, span=spans.rounded(spans.ANY, dtype))
