"""Cutting a graph into the outlines of its stages.

It needs onnx-ir, so it is imported only where it is used.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from asynctrt.findings import SMALL_CONSTANT
from asynctrt.graph import ir_model, onnx_file
from asynctrt.graph.analysis import sizes
from asynctrt.graph.analysis.evaluation import Evaluator
from asynctrt.graph.analysis.partition import Part, partition
from asynctrt.graph.analysis.small_scatters import small_scatters
from asynctrt.graph.analysis.symbolic import Lost, Misfit, Symbolic
from asynctrt.graph.analysis.unfit import unfit_nodes
from asynctrt.graph.passes import branches, lowering
from asynctrt.planning.stages import Cut
from asynctrt.spec import is_axis_name

Inferred = Mapping[str, tuple[str, list[Any]]]
"""By tensor, its type and its shape as ONNX Runtime gives them."""

_MOST_OPERATORS_NAMED = 4


def by_branch(outline: Any) -> list[Cut]:
    """Nothing, unless an input chooses between two graphs."""
    if (flag := branches.find_flag(ir_model.read(outline))) is None:
        return []
    return [
        Cut(
            ir_model.write(
                ir_model.read(outline, [partial(branches.take_branch, flag, is_set)])
            ).SerializeToString(),
            True,
            f"for requests in which {flag!r} is {is_set}",
            (flag, is_set),
        )
        for is_set in (False, True)
    ]


class Splitter:
    def __init__(self, outline: Any, infer: Callable[[bytes], Inferred]) -> None:
        self._model = model = ir_model.read(outline)
        common.RemoveUnusedNodesPass()(model)
        self._inferred = infer(_without_notes(ir_model.write(model)))
        self._lengths: dict[sizes.Dim, str] = {}
        self._known = self._followed()
        self._fold_shapes()
        self._proto = ir_model.write(model)
        self._protos = dict(zip(model.graph, self._proto.graph.node, strict=True))
        self._owners = {
            name: node
            for node in model.graph
            for own in ir_model.with_inner([node])
            for name in (own.name, *(value.name for value in own.outputs))
        }
        types = {name: kind for name, (kind, _) in self._inferred.items()}
        is_wide = bool(onnx_file.needing_float64(outline))
        self._refused = dict(unfit_nodes(model.graph, types, needs_float64=is_wide))
        self.scatters = small_scatters(model.graph, self._known, math.inf)

    def refuse(self, names: Collection[str], reason: str) -> bool:
        """By the names of nodes or of their outputs. Returns whether any is new."""
        new = {self._owners[name] for name in names if name in self._owners} - self._refused.keys()
        self._refused |= dict.fromkeys(new, reason)
        return bool(new)

    @property
    def has_refused_any(self) -> bool:
        return bool(self._refused)

    def cuts(self) -> Iterator[Cut]:
        for part in partition(self._model.graph, self._refused, self._known):
            yield Cut(self._outline(part), part.on_gpu, self._reason(part))

    def _followed(self) -> dict[ir.Value, Symbolic]:
        """By name, since a graph in standard operators can be followed further."""
        lowered = ir_model.read(ir_model.write(self._model), [lowering.lower])
        feed, found = {}, dict[str | None, Symbolic]()
        with suppress(Lost, Misfit):
            evaluator = Evaluator(lowered, lambda: None)
            for name, value in evaluator.inputs.items():
                if value.shape is not None and isinstance(value.type, ir.TensorType):
                    feed[name] = evaluator.unknown(name, list(map(self._length, value.shape)))
            found = {value.name: own for value, own in evaluator.run(feed).values.items()}
        graph = self._model.graph
        values = (
            *graph.inputs,
            *graph.initializers.values(),
            *(v for n in graph for v in n.outputs),
        )
        return {value: found[value.name] for value in values if value.name in found}

    def _length(self, length: int | ir.SymbolicDim) -> sizes.Dim:
        """Like-named axes need not be equal, so each is a variable of its own."""
        if isinstance(length, int) and length >= 0:
            return length
        label = "" if isinstance(length, int) else length.value or ""
        self._lengths[own := sizes.unknown()] = label * is_axis_name(label)
        return own

    def _fold_shapes(self) -> None:
        """Or a stage would take a whole tensor for its shape alone."""
        for node in self._model.graph:
            own = self._known.get(node.outputs[0]) if node.op_type in ("Shape", "Size") else None
            if own is not None and own.values is not None and own.values.dtype != object:
                node.op_type = "Constant"
                node.resize_inputs(0)
                node.attributes.clear()
                node.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.array(own.values)))
        common.RemoveUnusedNodesPass()(self._model)

    def _reason(self, part: Part) -> str:
        causes: dict[str, dict[str, None]] = {}
        for node in filter(self._refused.__contains__, part.nodes):
            causes.setdefault(self._refused[node], {})[node.op_type] = None
        if part.on_gpu or not causes:
            return (
                "TensorRT takes it" if part.on_gpu else "it would keep a GPU's stage from batching"
            )
        return "; ".join(
            f"{', '.join(list(operators)[:_MOST_OPERATORS_NAMED])}: {reason}"
            for reason, operators in causes.items()
        )

    def _outline(self, part: Part) -> bytes:
        whole, graph = self._proto.graph, onnx.GraphProto(name=self._proto.graph.name)
        used = {v.name for node in part.nodes for v in ir_model.operands(node)}
        used |= {value.name for value in part.outputs}
        graph.node.extend(self._protos[node] for node in part.nodes)
        graph.initializer.extend(own for own in whole.initializer if own.name in used)
        graph.input.extend(own for own in whole.input if own.name in used)
        graph.input.extend(self._described(v) for v in part.inputs if not v.is_graph_input())
        graph.output.extend(map(self._described, part.outputs))
        opsets, version = self._proto.opset_import, self._proto.ir_version
        model = onnx.ModelProto(ir_version=version, opset_import=opsets, graph=graph)
        return onnx_file.serialize(model, "splitting")

    def _described(self, value: ir.Value) -> Any:
        kind, lengths = self._inferred[str(value.name)]
        shape: list[Any] | None = [n if isinstance(n, int) else None for n in lengths] or None
        if (known := self._known.get(value)) is not None:
            shape = [n if isinstance(n, int) else self._lengths.get(n) or None for n in known.shape]
        return onnx.helper.make_value_info(str(value.name), _type(kind, shape))


def _without_notes(proto: Any) -> bytes:
    """Every tensor is an output. A file's notes on shapes may hold only for its example, so they
    go. Large weights become inputs, so that none is read."""
    graph = proto.graph
    names = [name for node in graph.node for name in node.output if name]
    names += [value.name for value in (*graph.input, *graph.output)]
    listed, small = {value.name for value in graph.input}, []
    for tensor in graph.initializer:
        is_large = ir.serde.deserialize_tensor(tensor).nbytes > SMALL_CONSTANT
        if not (is_large or tensor.data_location == tensor.EXTERNAL):
            small.append(tensor)
        elif tensor.name not in listed:
            graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    for field in ("value_info", "output", "initializer"):
        graph.ClearField(field)
    graph.initializer.extend(small)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    return onnx_file.serialize(proto, "splitting")


def _type(text: str, shape: list[Any] | None = None) -> Any:
    """Undoes `onnx_file.type_name`."""
    kind, inner = re.findall(r"(\w+)\((.*)\)", text)[0]
    if kind == "tensor":
        return onnx.helper.make_tensor_type_proto(ir.DataType[inner.upper()], shape)
    if kind == "map":
        key, _, inner = inner.partition(",")
        return onnx.helper.make_map_type_proto(ir.DataType[key.upper()], _type(inner))
    make = {"seq": onnx.helper.make_sequence_type_proto}.get(kind)
    return (make or onnx.helper.make_optional_type_proto)(_type(inner))
