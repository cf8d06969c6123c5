"""Fitting a step that is ONNX to the tensors of a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir

from asynctrt.graph import ir_model
from asynctrt.graph.passes import edits
from asynctrt.graph.passes.pieces import Kind, Length, Piece, Unfit
from asynctrt.spec import is_axis_name

Find = Callable[[str], Kind | None]
"""The type of the tensor with that name, or None if the step's own is to be taken for now."""


def before(step: ir.Model, name: str, wanted: Kind, find: Find) -> Piece:
    """The step's input gets the model's axis names and lengths, where its output shares them."""
    taken, *further = _main_first(ir_model.sent_inputs(step.graph), name)
    if len(step.graph.outputs) != 1:
        names = [value.name for value in step.graph.outputs]
        raise Unfit(f"it gives {names}, but a step before the model must have one output")
    kinds = _further_kinds(further, find)
    own, declared = Kind.of(taken), Kind.of(step.graph.outputs[0])
    (inferred,) = _inferred(step, {taken: own, **kinds})
    for gives in (declared, inferred):
        if not gives.agrees_with(wanted):
            raise Unfit(f"it gives {gives}, but the model takes {wanted}")
    if own.shape is not None:
        known = _bound([(declared, wanted), (inferred, wanted)])
        shape = [known.get(n, n) for n in own.shape]
        if _has_free_rows(own) and _has_free_rows(declared) and wanted.shape:
            shape[0] = shape[0] if own.shape[0] in known else wanted.shape[0]
        own = own._replace(shape=tuple(shape))
    return _piece(step, {taken: own, **kinds}, {step.graph.outputs[0]: wanted})


def after(step: ir.Model, name: str, kind: Kind, find: Find) -> Piece:
    """The step's outputs get the shapes that follow from the model's."""
    taken, *further = _main_first(ir_model.sent_inputs(step.graph), name)
    if not Kind.of(taken).agrees_with(kind):
        raise Unfit(f"it takes {Kind.of(taken)}, but the model gives {kind}")
    kinds = {taken: kind, **_further_kinds(further, find)}
    known = _bound(_pairs(kinds))
    for own, other in _pairs(kinds):  # A step that was exported for one row may now get more.
        for length, actual in zip(own.shape or (), other.shape or (), strict=False):
            known |= {length: None} if isinstance(length, int) and length != actual else {}
    names = {n for own in kinds.values() for n in own.shape or ()}
    outputs = {}
    for value, inferred in zip(step.graph.outputs, _inferred(step, kinds), strict=True):
        declared = Kind.of(value).shape
        stated = [known.get(n, n if isinstance(n, int) else None) for n in declared or ()]
        if inferred.shape is None:
            outputs[value] = inferred._replace(shape=None if declared is None else tuple(stated))
            continue
        stated = stated if len(stated) == len(inferred.shape) else [None] * len(inferred.shape)
        pairs = zip(inferred.shape, stated, strict=True)
        shape = tuple(n if isinstance(n, int) or (n and n in names) else m for n, m in pairs)
        outputs[value] = inferred._replace(shape=shape)
    return _piece(step, kinds, {v: outputs[v] for v in _main_first(list(outputs), name)})


def check_further_input(value: ir.Value, kind: Kind) -> None:
    if not Kind.of(value).agrees_with(kind):
        raise Unfit(f"it takes {value.name!r} as {Kind.of(value)}, but that is {kind}")


def _main_first(values: Sequence[ir.Value], name: str) -> list[ir.Value]:
    """That is the one with the tensor's name, or else the first."""
    if not values:
        raise Unfit("a step needs an input and an output")
    return sorted(values, key=lambda value: value.name != name)


def _further_kinds(further: Sequence[ir.Value], find: Find) -> dict[ir.Value, Kind]:
    kinds = {value: find(str(value.name)) or Kind.of(value) for value in further}
    for value, kind in kinds.items():
        check_further_input(value, kind)
    return kinds


def _pairs(kinds: Mapping[ir.Value, Kind]) -> list[tuple[Kind, Kind]]:
    return [(Kind.of(value), kind) for value, kind in kinds.items()]


def _has_free_rows(kind: Kind) -> bool:
    return bool(kind.shape and not isinstance(kind.shape[0], int))


def _bound(pairs: Iterable[tuple[Kind, Kind]]) -> dict[Length, Length]:
    """For each of a step's axis names, what the model has in its place."""
    known: dict[Length, Length] = {}
    for ours, theirs in pairs:
        for own, other in zip(ours.shape or (), theirs.shape or (), strict=False):
            if isinstance(own, str) and is_axis_name(own):
                known.setdefault(own, own if other is None else other)
    return known


def _inferred(step: ir.Model, kinds: Mapping[ir.Value, Kind]) -> list[Kind]:
    """Of the outputs, for such inputs. It shows a misfit that the step's own types leave open."""
    proto = ir.to_proto(step)
    actual = {value.name: kind for value, kind in kinds.items()}
    for value in proto.graph.input:
        if value.name in actual and actual[value.name].shape is not None:
            value.CopyFrom(ir.to_proto(actual[value.name].value(value.name)))
    for value in proto.graph.output:
        value.type.tensor_type.ClearField("shape")
    proto.graph.ClearField("value_info")
    try:
        proto = onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        own, given = (" and ".join(map(str, side)) for side in zip(*_pairs(kinds), strict=True))
        raise Unfit(f"it takes {own}, and cannot run on {given}: {str(error).strip()}") from None
    return [Kind.of(ir.serde.deserialize_value_info_proto(v, None)) for v in proto.graph.output]


def _piece(
    step: ir.Model, inputs: Mapping[ir.Value, Kind], outputs: Mapping[ir.Value, Kind]
) -> Piece:
    """The step is taken apart. Weights become nodes, which no IR version takes for inputs."""
    graph, nodes = step.graph, list(step.graph)
    edits.forget_shapes(step)
    weights = list(graph.initializers.values())
    for listed in (graph.inputs, graph.outputs, graph.initializers):
        listed.clear()
    graph.remove(nodes)
    for weight in weights:
        nodes.insert(0, ir.node("Constant", [], {"value": weight.const_value}))
        weight.replace_all_uses_with(nodes[0].outputs[0])
        if weight in outputs:
            raise Unfit(f"its output {weight.name!r} is a constant; leave that out")
    taken = [kind.value(str(value.name)) for value, kind in inputs.items()]
    given = [kind.value(str(value.name)) for value, kind in outputs.items()]
    for old, new in zip(outputs, given, strict=True):  # An output may be an input too.
        old.shape = None
        nodes.append(ir.node("Identity", [old], outputs=[new]))
    for old, new in zip(inputs, taken, strict=True):
        old.replace_all_uses_with(new)
    return Piece(nodes, taken[0], given[0], taken[1:], given[1:])
