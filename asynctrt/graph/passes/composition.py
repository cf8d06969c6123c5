"""Making one graph of a model and its steps.

The inputs and outputs keep their names, and so do the weights, which a refit goes by.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from asynctrt.errors import ModelError
from asynctrt.graph import ir_model
from asynctrt.graph.passes import built_in_steps, onnx_steps
from asynctrt.graph.passes.detections import detections
from asynctrt.graph.passes.opsets import opset_of, raised
from asynctrt.graph.passes.pieces import AFTER, RANKS_A_FREE_AXIS, Kind, Piece, Unfit
from asynctrt.graph.steps import OnnxStep
from asynctrt.steps import BuiltIn, Detections, MeanPool, Pixels, TopK

_OLDEST_OPSET = 7  # Earlier ones broadcast in another way.
_DEFAULT_OPSET = 13

Step: TypeAlias = BuiltIn | OnnxStep
Chains: TypeAlias = Mapping[str, Sequence[Step]]


def compose(outline: Any, before: Chains, after: Chains) -> Any:
    """`outline` may lack its large weights. The keys name its inputs and outputs exactly."""
    steps = [step for chains in (before, after) for chain in chains.values() for step in chain]
    model = _in_common_opset(ir_model.read(outline), [s for s in steps if isinstance(s, OnnxStep)])
    composer = _Composer(model, infers=bool(after))
    for name in [str(value.name) for value in model.graph.outputs]:
        composer.add_after(name, after.get(name, ()))
    for name in [str(value.name) for value in model.graph.inputs]:
        composer.add_before(name, before.get(name, ()))
    return composer.finish()


def _in_common_opset(model: ir.Model, steps: Sequence[OnnxStep]) -> ir.Model:
    own = opset_of(model)
    opsets = [(opset_of(ir_model.read(step.proto)), repr(step)) for step in steps]
    opset, label = max(opsets, default=(0, ""))
    if 0 < own < _OLDEST_OPSET:
        raise ModelError(
            f"steps need opset {_OLDEST_OPSET}, but the model has {own}; export it anew"
        )
    try:
        return raised(model, max(own, opset) or _DEFAULT_OPSET)
    except Unfit as reason:
        raise ModelError(
            f"the step {label} has opset {opset}, to which the model's {own} cannot be raised "
            f"({reason}); export both with one opset"
        ) from None


@contextmanager
def _placing(step: Step, where: str) -> Iterator[None]:
    try:
        yield
    except Unfit as reason:
        raise ModelError(f"the step {step} does not fit {where}: {reason}") from None


class _Composer:
    def __init__(self, model: ir.Model, *, infers: bool) -> None:
        self._model, self._graph, self._opset = model, model.graph, opset_of(model)
        graph = self._graph
        self._tensors = {
            str(value.name): value
            for value in (*graph.initializers.values(), *_results(graph), *graph.inputs)
        }
        self._inferred = _inferred(model) if infers else {}
        self._names = {value.name for own in model.graphs() for value in _values(own)}
        self._numbers = itertools.count()
        # Steps before the model can share only what a caller sends, which is settled last.
        self._shared: list[tuple[Step, str, ir.Value]] = []

    def add_before(self, name: str, chain: Sequence[Step]) -> None:
        for step in reversed(chain):
            with _placing(step, f"before input {name!r}"):
                place = [value.name for value in self._graph.inputs].index(name)
                old = self._graph.inputs[place]
                if old.is_graph_output():
                    raise Unfit("the model has that as an output too; give the two other names")
                if isinstance(step, Pixels):
                    users = [node for node, operand in old.uses() if not operand]
                    piece = built_in_steps.pixels(step, Kind.of(old), users, self._opset)
                else:
                    assert isinstance(step, OnnxStep)
                    piece = onnx_steps.before(self._read(step), name, Kind.of(old), self._sent)
                self._shared += [(step, name, value) for value in piece.further_inputs]
                old.replace_all_uses_with(piece.given)
                self._graph.inputs[place], piece.taken.name = piece.taken, name
                self._append(piece, f"before {name}")

    def add_after(self, name: str, chain: Sequence[Step]) -> None:
        outputs, added = self._graph.outputs, dict[str, ir.Value]()
        tensors = self._tensors

        def find(wanted: str) -> Kind:
            if wanted not in tensors:
                known = [v.name for v in (*ir_model.sent_inputs(self._graph), *outputs)]
                raise Unfit(f"it takes {wanted!r} too, but the model's tensors are {known}")
            return self._kind(tensors[wanted])

        for step in chain:
            with _placing(step, f"after output {name!r}"):
                old = next(value for value in outputs if value.name == name)
                if old.producer() is None:
                    raise Unfit("the model has that as an input or a weight too; rename the output")
                piece = self._after(step, name, self._kind(old), find)
                piece.taken.replace_all_uses_with(old)
                for value in piece.further_inputs:
                    value.replace_all_uses_with(tensors[str(value.name)])
                for node in ir_model.with_inner(piece.nodes):
                    if node.doc_string != RANKS_A_FREE_AXIS:
                        node.doc_string = AFTER
                own = [str(v.name).removeprefix(f"{name}.") for v in piece.further_outputs]
                self._append(piece, f"after {name}")
                outputs[:] = [piece.given if value is old else value for value in outputs]
                old.name, piece.given.name = self._fresh(f"{name} as computed"), name
                for suffix, value in zip(own, piece.further_outputs, strict=True):
                    self._claim(value, f"{name}.{suffix}")
                    outputs.insert(outputs.index(piece.given) + 1 + len(added), value)
                    added[f"{name}.{suffix}"] = value
                tensors = self._tensors | added

    def finish(self) -> Any:
        sent = {value.name: value for value in ir_model.sent_inputs(self._graph)}
        for step, name, value in self._shared:
            with _placing(step, f"before input {name!r}"):
                onnx_steps.check_further_input(value, Kind.of(sent[value.name]))
            value.replace_all_uses_with(sent[value.name])
        self._graph.sort()
        return ir_model.write(self._model)

    def _after(self, step: Step, name: str, kind: Kind, find: Callable[[str], Kind]) -> Piece:
        if isinstance(step, TopK):
            return built_in_steps.top_k(step, kind, self._opset)
        if isinstance(step, Detections):
            return detections(step, kind, self._opset)
        if isinstance(step, MeanPool):
            return built_in_steps.mean_pool(step, kind, find, self._opset)
        assert isinstance(step, OnnxStep)
        return onnx_steps.after(self._read(step), name, kind, find)

    def _read(self, step: OnnxStep) -> ir.Model:
        read = ir_model.read(step.proto)
        for value in (value for node in read.graph.all_nodes() for value in node.inputs if value):
            if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise Unfit(f"it uses {value.name!r}, which it lacks; make that one of its inputs")
        try:
            read = raised(read, self._opset)
        except Unfit as reason:
            raise Unfit(
                f"its opset {opset_of(read)} cannot be raised to {self._opset} ({reason}); "
                "export it with that"
            ) from None
        for domain in {node.domain for node in read.graph.all_nodes()} & set(read.opset_imports):
            version = read.opset_imports[domain]
            if (other := self._model.opset_imports.setdefault(domain, version)) != version:
                raise Unfit(f"it has version {version} of {domain!r}; export it with {other}")
        return read

    def _sent(self, name: str) -> Kind | None:
        """None stands for any, since that input may yet get steps of its own."""
        if name not in (names := [value.name for value in ir_model.sent_inputs(self._graph)]):
            raise Unfit(f"it takes {name!r} too, but the model's inputs are {names}")
        return None

    def _kind(self, value: ir.Value) -> Kind:
        """As the file states it, with whatever more ONNX's inference finds."""
        found = self._inferred.get(value)
        if found is None or (value.type is None or value.shape is None):
            return found or Kind.of(value)
        stated = Kind.of(value)
        if stated.shape is None or found.shape is None or not stated.agrees_with(found):
            return stated
        pairs = zip(stated.shape, found.shape, strict=True)
        return stated._replace(shape=tuple(m if isinstance(m, int) else n or m for n, m in pairs))

    def _append(self, piece: Piece, label: str) -> None:
        """Everything in it gets a new name."""
        for node in ir_model.with_inner(piece.nodes):
            node.name, node.version = self._fresh(f"{label}/{node.op_type}"), None
            inner = [
                v for graph in ir_model.graphs_in(node) for v in _values(graph) if not v.producer()
            ]
            for value in dict.fromkeys([*node.outputs, *inner]):
                value.name = value.name if value.name == "" else self._fresh(node.name)
        self._graph.extend(piece.nodes)

    def _fresh(self, stem: str) -> str:
        while (name := f"{stem}_{next(self._numbers)}") in self._names:
            pass
        return name

    def _claim(self, value: ir.Value, name: str) -> None:
        for graph in self._model.graphs():
            for other in [other for other in _values(graph) if other.name == name]:
                is_outer = graph is self._graph
                if is_outer and (other.is_graph_output() or other.producer() is None):
                    raise Unfit(
                        f"it gives {name!r}, but a tensor has that name already; rename one of them"
                    )
                other.name = self._fresh(name)
        value.name = name


def _inferred(model: ir.Model) -> dict[ir.Value, Kind]:
    """Inference may name a length by an input's axis, but makes up no name."""
    try:
        graph = onnx.shape_inference.infer_shapes(ir.to_proto(model)).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    stated = (*model.graph.inputs, *model.graph.outputs)
    names = {str(n) for value in stated for n in value.shape or ()}
    results, found = {value.name: value for value in _results(model.graph)}, {}
    for proto in (*graph.value_info, *graph.output):
        if proto.name in results and proto.type.tensor_type.elem_type:
            dtype, shape = Kind.of(ir.serde.deserialize_value_info_proto(proto, None))
            shape = shape and tuple(n if isinstance(n, int) or n in names else None for n in shape)
            found[results[proto.name]] = Kind(dtype, shape)
    return found


def _results(graph: ir.Graph) -> list[ir.Value]:
    return [value for node in graph for value in node.outputs]


def _values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *_results(graph)]
