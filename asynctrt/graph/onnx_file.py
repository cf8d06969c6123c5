"""ONNX's protobuf messages. The packages that read them come with the extras."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from asynctrt.errors import AsyncTRTError, DeviceError, ModelError, RefusedError, pip_install
from asynctrt.spec import FREE, DeclaredTensor, boxed, is_axis_name

IN_PLACE_OF = "/asynctrt_"


def require(module: str, purpose: str, extra: str = "cpu") -> Any:
    if module.startswith("onnxruntime"):
        # Importing it starts a telemetry thread, for which a forked child waits for ever at exit.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DeviceError(f"{purpose} needs {package} ({error}); {pip_install(extra)}") from error


@contextmanager
def using_onnx_ir(purpose: str, problem: str) -> Iterator[None]:
    """onnx-ir has no one class of error. ONNX Runtime may yet take the graph as it is."""
    require("onnx_ir", purpose)
    try:
        yield
    except (AsyncTRTError, MemoryError):
        raise
    except Exception as error:
        raise RefusedError(f"{problem} {error}") from error


def parse(data: bytes, source: object) -> Any:
    """The model, without its external weights."""
    onnx = require("onnx", "reading ONNX")
    try:
        model = onnx.load_from_string(data)
    except Exception as error:  # Protobuf's error class depends on its implementation.
        raise ModelError(f"cannot parse {source} as ONNX; is it whole? {error}") from None
    if not model.HasField("graph"):
        raise ModelError(f"cannot parse {source} as ONNX: it has no graph")
    for value in (*model.graph.input, *model.graph.output):
        if isinstance(value.name, bytes):
            raise ModelError(f"{source} has a tensor whose name is not UTF-8: {value.name!r}")
    return model


def serialize(model: Any, purpose: str) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except Exception as error:
        raise ModelError(f"{purpose} needs a model of under 2 GiB: {error}") from None


def origin(node_name: str) -> str:
    """The name of the user's node, in whose place a rewrite may have put this one."""
    return node_name.partition(IN_PLACE_OF)[0]


def is_a_container(value: Any) -> bool:
    return value.type.WhichOneof("value") in ("sequence_type", "map_type", "optional_type")


def declared(value: Any) -> DeclaredTensor:
    if is_a_container(value):
        return DeclaredTensor(value.name, boxed(type_name(value.type)), ())
    if not (kind := value.type.tensor_type).elem_type:
        raise ModelError(f"tensor {value.name!r} has the unsupported type {type_name(value.type)}")
    dtype = np.dtype(
        require("onnx", "reading ONNX").helper.tensor_dtype_to_np_dtype(kind.elem_type)
    )
    axes = kind.shape.dim
    shape = tuple(max(a.dim_value, FREE) if a.HasField("dim_value") else FREE for a in axes)
    names = tuple(axis.dim_param for axis in axes)
    return DeclaredTensor(value.name, dtype, shape, names, has_rank=kind.HasField("shape"))


def type_name(kind: Any) -> str:
    """As ONNX Runtime writes it."""
    element = require("onnx", "reading ONNX").TensorProto.DataType.Name
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(kind.tensor_type.elem_type).lower()})"
        case "sequence_type":
            return f"seq({type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(kind.optional_type.elem_type)})"
        case "map_type":
            key = element(kind.map_type.key_type).lower()
            return f"map({key},{type_name(kind.map_type.value_type)})"
        case other:
            return str(other or "unknown").removesuffix("_type")


def sent_inputs(model: Any) -> list[Any]:
    """Those that have no initializer."""
    constants = {tensor.name for tensor in model.graph.initializer}
    constants |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    return [value for value in model.graph.input if value.name not in constants]


def needing_float64(model: Any) -> list[str]:
    """The inputs and outputs of that type, but for an input that is only cast to float32."""
    kinds, graph = require("onnx", "reading ONNX").TensorProto, model.graph
    ends = (*sent_inputs(model), *graph.output)
    names = [value.name for value in ends if value.type.tensor_type.elem_type == kinds.DOUBLE]
    if not names:
        return []
    used = {value.name for value in graph.output}
    for node in graph.node:
        if any(own.HasField("g") for own in node.attribute):  # It may read any of them.
            return names
        narrows = any((own.name, own.i) == ("to", kinds.FLOAT) for own in node.attribute)
        if not (narrows and node.op_type == "Cast"):
            used.update(node.input)
    return [name for name in names if name in used]


def has_unknown_axes(model: Any) -> bool:
    """Whether several input axes have a name such as "?", which TensorRT would hold equal."""
    axes = (axis for value in model.graph.input for axis in value.type.tensor_type.shape.dim)
    return sum(bool(axis.dim_param) and not is_axis_name(axis.dim_param) for axis in axes) > 1


def external_locations(model: Any) -> list[str]:
    """The names that the model has for its files of weights."""
    entries = (entry for tensor in external_tensors(model) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def external_tensors(model: Any) -> Iterator[Any]:
    return (tensor for tensor in _tensors(model) if tensor.data_location == tensor.EXTERNAL)


def has_operator(model: Any, name: str) -> bool:
    return any(node.op_type == name for graph in _graphs(model) for node in graph.node)


def _graphs(model: Any) -> Iterator[Any]:
    graphs = [model.graph, *model.functions]
    while graphs:
        yield (graph := graphs.pop())
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _tensors(model: Any) -> Iterator[Any]:
    for graph in _graphs(model):
        yield from getattr(graph, "initializer", ())
        for sparse in getattr(graph, "sparse_initializer", ()):
            yield from (sparse.values, sparse.indices)
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from (attribute.t, *attribute.tensors)
