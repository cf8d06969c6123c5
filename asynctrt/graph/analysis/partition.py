"""Dividing a graph into the fewest stages, so that its heavy nodes run on the GPU.

Stages are numbered in order, and the odd ones are the GPU's. Heavy nodes and refused ones settle
the numbers. Any other node goes to the GPU if it must, or if it leaves that stage able to batch.
What is computed from constants and shapes alone is repeated in each stage that needs it.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from asynctrt.graph.analysis.sizes import Dim, equal
from asynctrt.graph.analysis.symbolic import Symbolic
from asynctrt.graph.ir_model import operands, with_inner

_HEAVY = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_MOST_ON_THE_GPU = 6
_LEAST_SHARE = 0.05  # Of the weights, for a stage to be worth an engine; or it convolves first.

Numbers = dict[ir.Node, int]


class Part(NamedTuple):
    on_gpu: bool
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]


def partition(
    graph: ir.Graph, refused: Collection[ir.Node], known: Mapping[ir.Value, Symbolic]
) -> list[Part]:
    """`known` has the shapes that the analysis could follow."""
    order = _Order(graph, refused)
    heavy = {node for node in order.placed if node not in refused and _is_heavy(node)}
    while True:
        pinned = order.anchored(dict.fromkeys(refused, False) | dict.fromkeys(heavy, True))
        if not (light := _not_worth_an_engine(heavy, pinned)):
            break
        heavy -= light
    if not heavy:
        return order.parts(dict.fromkeys(order.placed, 0))

    rows = {t.shape[0] for node in heavy if (t := known.get(node.outputs[0])) and t.shape}
    # An export for one picture handles it by itself before the backbone, which could batch.
    is_a_backbone = 1 in rows and any("Conv" in n.op_type for n in heavy if pinned[n] == 1)
    may_lead = is_a_backbone or 0 in pinned.values()
    earliest, latest = order.earliest(pinned, 0 if may_lead else 1), order.latest(pinned)
    for node in order.placed:
        number = earliest[node] + earliest[node] % 2
        is_free = node not in pinned and number <= latest[node]
        follows = earliest[node] % 2 and node.op_type in _ARITHMETIC
        if is_free and not (follows or _keeps_rows(node, known, rows)):
            pinned[node] = number
    latest, numbers = order.latest(pinned), Numbers()
    for node in order.placed:
        first = max((numbers[other] for other in order.needs[node]), default=0)
        can_wait = first % 2 == 0 and latest[node] > first and (latest[node] % 2 or not first)
        numbers[node] = pinned.get(node, first + bool(can_wait))
    return order.parts(numbers)


class _Order:
    def __init__(self, graph: ir.Graph, refused: Collection[ir.Node]) -> None:
        self._graph, self._repeated = graph, set[ir.Node]()
        self.needs: dict[ir.Node, set[ir.Node]] = {}
        """The placed nodes that each one waits for."""
        for node in graph:
            used = operands(node)
            is_fixed = all(v.is_initializer() or v.producer() in self._repeated for v in used)
            if node not in refused and (is_fixed or node.op_type in ("Shape", "Size")):
                self._repeated.add(node)
            self.needs[node] = set().union(
                *(self.needs[p] if p in self._repeated else {p} for p in _producers(used))
            )
        self.placed = [node for node in graph if node not in self._repeated]

    def anchored(self, on_gpu: Mapping[ir.Node, bool]) -> Numbers:
        """The earliest stage of its kind for each. The GPU goes first, if that saves a stage."""

        def beginning_at(first: int) -> Numbers:
            numbers = Numbers()
            for node in self.placed:
                number = max((numbers[other] for other in self.needs[node]), default=first)
                numbers[node] = number + (number % 2 != on_gpu.get(node, number % 2))
            return {node: numbers[node] for node in on_gpu}

        return min(map(beginning_at, (1, 0)), key=lambda numbers: len(set(numbers.values())))

    def earliest(self, pinned: Numbers, first: int) -> Numbers:
        numbers = Numbers()
        for node in self.placed:
            waits = max((numbers[other] for other in self.needs[node]), default=first)
            numbers[node] = pinned.get(node, waits)
        return numbers

    def latest(self, pinned: Numbers) -> Numbers:
        last = max(pinned.values())
        numbers = dict.fromkeys(self.placed, last + last % 2 * (last > 1)) | pinned
        for node in reversed(self.placed):
            for other in self.needs[node]:
                numbers[other] = min(numbers[other], numbers[node])
        return numbers

    def parts(self, numbers: Numbers) -> list[Part]:
        """From the last to the first, since each must give what the later ones take."""
        wanted, parts = dict.fromkeys(self._graph.outputs), list[Part]()
        for number in sorted({*numbers.values()} or {0}, reverse=True):
            own = {node for node in self.placed if numbers[node] == number}
            outputs = [
                value
                for value in wanted
                if value.producer() in own
                or (not parts and (value.is_initializer() or value.producer() in self._repeated))
            ]
            waiting = [*own, *_producers(outputs)]
            own.update(waiting)
            while waiting:
                more = self._repeated.intersection(_producers(operands(waiting.pop()))) - own
                own |= more
                waiting += more
            nodes = [node for node in self._graph if node in own]
            used = dict.fromkeys(value for node in nodes for value in operands(node))
            inputs = [
                v for v in used if v.is_graph_input() or (v.producer() or nodes[0]) not in own
            ]
            wanted |= dict.fromkeys(inputs)
            parts.append(Part(bool(number % 2), nodes, inputs, outputs))
        return parts[::-1]


def _producers(values: Iterable[ir.Value]) -> list[ir.Node]:
    return [node for value in values if (node := value.producer())]


def _is_heavy(node: ir.Node) -> bool:
    return any(_HEAVY.search(own.op_type) for own in with_inner([node]))


def _not_worth_an_engine(heavy: set[ir.Node], numbers: Numbers) -> set[ir.Node]:
    weights, convolving = Counter[int](), {numbers[n] for n in heavy if "Conv" in n.op_type}
    for node in heavy:
        tensors = filter(None, map(ir.convenience.get_const_tensor, operands(node)))
        weights[numbers[node]] += sum(tensor.size for tensor in tensors)
    kept = {
        number
        for number, size in weights.most_common(_MOST_ON_THE_GPU)
        if (number in convolving and number == min(weights))
        or size >= _LEAST_SHARE * weights.total()
    }
    return {node for node in heavy if numbers[node] not in kept}


def _keeps_rows(node: ir.Node, known: Mapping[ir.Value, Symbolic], rows: set[Dim]) -> bool:
    """A guess, on which only speed depends."""
    values = [value for value in (*node.inputs[:1], *node.outputs) if value and value.name]
    tensors = [known[value] for value in values if value in known]
    is_a_table = node.op_type == "Gather" and values[0].is_initializer()
    axis = node.attributes.get_int("axis", 0 if node.op_type in ("Gather", "Split") else None)
    if axis == 0 and not is_a_table:
        return False
    if len(tensors) < len(values):
        return all(map(ir.convenience.get_const_tensor, operands(node)[1:]))
    return all(
        not tensor.varies or any(equal(n, m) for n in tensor.shape[:1] for m in rows)
        for tensor in tensors
    )
