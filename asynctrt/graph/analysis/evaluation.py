"""Running a graph on symbols."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from asynctrt.findings import SMALL_CONSTANT
from asynctrt.graph.analysis import operators  # noqa: F401 - It fills RULES.
from asynctrt.graph.analysis.operators.call import RULES, Call, Step
from asynctrt.graph.analysis.operators.movement import joined
from asynctrt.graph.analysis.symbols import Lost, Misfit, Symbols, TooLarge, salt, symbol
from asynctrt.graph.ir_model import describe
from asynctrt.spec import Shape

_MOST_FLOATS_READ = 16  # More are weights, whose values would only make the cells differ.
_MOST_TURNS = 256

Found = list[Symbols | None]


@dataclass
class Trace:
    """One run. A value that could not be worked out is absent, and so is all that follows it."""

    values: dict[ir.Value, Symbols]
    simplifies: bool = False
    adjust: Callable[[Call], None] | None = None
    lost: dict[ir.Node, Lost] = field(default_factory=dict)

    @property
    def is_too_large(self) -> bool:
        return any(isinstance(reason, TooLarge) for reason in self.lost.values())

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
        self._check = check
        self._steps: dict[ir.Node, Step] = {}
        self._constants: dict[ir.Value, Symbols] = {}
        with np.errstate(all="ignore"):
            for graph in model.graphs():
                for value in graph.initializers.values():
                    self._constants[value] = _constant(value)
                for node in graph:
                    if node.op_type == "Constant" and not node.domain:
                        self._constants[node.outputs[0]] = _constant(node.outputs[0])
                    else:
                        self._steps[node] = Step(node, model.opset_imports.get(node.domain, 1))

    @property
    def nodes(self) -> Sequence[ir.Node]:
        return list(self._steps)

    def unknown(self, name: str, shape: Shape, *marks: np.ndarray) -> Symbols:
        """An input. The `marks` broadcast to its shape, and tell its elements apart."""
        dtype = (self.inputs[name].dtype or ir.DataType.FLOAT).numpy()
        with np.errstate(all="ignore"):
            cells = symbol(salt(name), np.zeros((1,) * len(shape), np.uint64), *marks)
        return Symbols(shape, dtype, cells, varies=True).having(shape, cells)

    def run(
        self,
        feed: Mapping[str, Symbols],
        *,
        simplifies: bool = False,
        adjust: Callable[[Call], None] | None = None,
    ) -> Trace:
        """Raises NodeMisfit. `adjust` may change the inputs of each call."""
        self._check()
        values = self._constants | {self.inputs[name]: tensor for name, tensor in feed.items()}
        trace = Trace(values, simplifies, adjust)
        with np.errstate(all="ignore"):
            self._run(self.graph, trace)
        return trace

    def _run(self, graph: ir.Graph, trace: Trace, given: Sequence[Symbols] = ()) -> Found:
        values = trace.values
        values.update(zip(graph.inputs, given, strict=False))
        for node in graph:
            if (step := self._steps.get(node)) is None:
                continue
            found: Sequence[Symbols | None] = ()
            try:
                if all(value is None or value in values for value in node.inputs):
                    inputs = [None if value is None else values[value] for value in node.inputs]
                    found = self._call(Call(step, inputs, trace.simplifies), trace)
            except NodeMisfit:
                raise
            except Misfit as reason:
                raise NodeMisfit(node, reason) from None
            except Lost as reason:
                trace.lost[node] = type(reason)(*reason.args)  # Without the frames.
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                trace.lost[node] = Lost("it is used in an unusual way")
            for index, value in enumerate(node.outputs):
                if index < len(found) and (tensor := found[index]) is not None:
                    values[value] = tensor
                else:
                    values.pop(value, None)
        return [values.get(value) for value in graph.outputs]

    def _call(self, call: Call, trace: Trace) -> Sequence[Symbols | None]:
        operator = call.step.operator
        if operator == "If":
            return self._branch(call, trace)
        if operator == "Loop":
            return self._loop(call, trace)
        if operator not in RULES:
            raise Lost("there is no rule for its operator")
        if trace.adjust is not None:
            trace.adjust(call)
        found = RULES[operator](call)
        varies = operator not in ("Shape", "Size") and any(t.varies for t in call.given)
        outputs = [found] if isinstance(found, Symbols) else found
        return [t if t.varies == varies else replace(t, varies=varies) for t in outputs]

    def _branch(self, call: Call, trace: Trace) -> Found:
        """Where the data decides, both count, unless the shapes rule one out."""
        branches = [call.attribute("else_branch"), call.attribute("then_branch")]
        if call.x.is_known:
            return self._run(branches[bool(call.x.numbers().item())], trace)
        if np.prod(call.x.shape) != 1:
            raise Misfit(f"its condition has shape {call.x.shape}")
        try:
            no = self._run(branches[0], trace)
        except Misfit:
            no = self._run(branches[1], trace)
        try:
            yes = self._run(branches[1], trace)
        except Misfit:
            yes = no
        if any(a and b and a.shape != b.shape for a, b in zip(no, yes, strict=True)):
            raise Lost("its branches give different shapes")
        condition = call.x.cells.reshape(())
        return [
            a and b and replace(a, cells=call.symbol(condition, a.cells, b.cells), varies=True)
            for a, b in zip(no, yes, strict=True)
        ]

    def _loop(self, call: Call, trace: Trace) -> Found:
        count, going, *carried = call.inputs
        going, turns = going or Symbols.of(True), list[list[Symbols]]()
        most = count.integers()[0] if count else _MOST_TURNS + 1
        while len(turns) < most and going.numbers().item():
            if len(turns) == _MOST_TURNS:
                raise Lost("it takes too many turns")
            given = [Symbols.of(len(turns), np.int64), going, *carried]
            found = self._run(call.attribute("body"), trace, given)
            going, *rest = whole = [tensor for tensor in found if tensor is not None]
            if len(whole) < len(found):
                return []
            carried = rest[: len(carried)]
            turns.append([part.reshaped([1, *part.shape]) for part in rest[len(carried) :]])
        if not turns and len(carried) < len(call.step.node.outputs):
            raise Lost("it takes no turn")
        return [*carried, *(joined(list(parts), 0) for parts in zip(*turns, strict=True))]


def sources(node: ir.Node) -> Iterator[ir.Value]:
    """What its outputs are computed from, in its branches or its body too."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().outputs
    yield from (value for value in node.inputs if value is not None)


def culprit(start: ir.Value, is_wrong: Callable[[ir.Value], bool]) -> ir.Node | None:
    """The earliest node on a path of wrong values that ends at this one."""
    node = start.producer()
    while node is not None:
        wrong = (value.producer() for value in sources(node) if is_wrong(value))
        if (earlier := next(filter(None, wrong), None)) is None:
            break
        node = earlier
    return node


def lacks(trace: Trace, reference: Trace, value: ir.Value) -> bool:
    """Whether the reference has a symbol in this value that the trace does not."""
    found, wanted = trace.values.get(value), reference.values.get(value)
    if found is None or wanted is None or not wanted.varies or 0 in wanted.shape:
        return False
    return not np.isin(wanted.cells, found.cells).all()


def _constant(value: ir.Value) -> Symbols:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None:
        raise Lost(f"the constant {value.name!r} cannot be read")
    shape, dtype = tuple(tensor.shape.numpy()), tensor.dtype.numpy()
    is_at_hand = dtype.kind != "O" and not isinstance(tensor, ir.ExternalTensor)
    if is_at_hand and tensor.nbytes <= SMALL_CONSTANT:
        numbers = Symbols.of(tensor.numpy())
        if (dtype.kind in "biu" and dtype.itemsize > 1) or numbers.cells.size <= _MOST_FLOATS_READ:
            return numbers.having(shape, numbers.cells)
    return Symbols(shape, dtype, symbol(salt(value.name)).reshape((1,) * len(shape)))
