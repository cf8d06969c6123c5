"""Reading and converting ONNX. Only this needs the `onnx` package, which is an extra."""

import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asynctrt.backends.protobuf import without_weights
from asynctrt.backends.source import Source
from asynctrt.errors import DeviceError, ModelError
from asynctrt.spec import FREE, TensorSpec


def require(module: str, purpose: str) -> Any:
    if module.startswith("onnxruntime"):
        # Importing it starts a telemetry thread, for which a forked child waits for ever at exit.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DeviceError(f"{purpose} needs {package} ({error}); install asynctrt[cpu]") from error


def outline(source: Source, data: bytes) -> Any:
    """The model's graph and metadata, with no weights. It is quick."""
    return parse(source, without_weights(data))


def parse(source: Source, data: bytes) -> Any:
    """The model, without its external weights."""
    onnx = require("onnx", "reading ONNX")
    try:
        model = onnx.load_from_string(data)
    except Exception as error:  # Protobuf's error class depends on its implementation.
        raise ModelError(f"cannot parse {source} as ONNX; is it whole? {error}") from None
    if not model.HasField("graph"):
        raise ModelError(f"cannot parse {source} as ONNX: it has no graph")
    return model


def with_weights(source: Source, data: bytes) -> Any:
    model = parse(source, data)
    external_files(source, model)
    try:
        require("onnx", "reading ONNX").load_external_data_for_model(model, str(source.folder))
    except Exception as error:
        raise ModelError(f"cannot read the external weights of {source}: {error}") from None
    return model


def serialize(model: Any, purpose: str) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except Exception as error:
        raise ModelError(f"{purpose} needs a model of under 2 GiB: {error}") from None


def external_files(source: Source, model: Any) -> list[Path]:
    locations = {
        entry.value
        for tensor in _tensors(model)
        if tensor.data_location == tensor.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    files = [source.folder / location for location in sorted(locations)]
    for file in files:
        if not file.is_file():
            advice = "" if isinstance(source.content, Path) else "; pass the model as a path"
            raise ModelError(f"{source} keeps weights in {str(file)!r}, which is missing{advice}")
    return files


def metadata(model: Any) -> dict[str, Any]:
    return {entry.key: entry.value for entry in model.metadata_props}


def declared_tensors(model: Any) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The inputs and the outputs."""
    onnx = require("onnx", "reading ONNX")

    def describe(value: Any) -> TensorSpec:
        kind = value.type.tensor_type
        if not kind.elem_type:
            raise ModelError(f"tensor {value.name!r} is a sequence or a map, which is unsupported")
        lengths = (d.dim_value if d.HasField("dim_value") else FREE for d in kind.shape.dim)
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        return TensorSpec(value.name, dtype, tuple(max(length, FREE) for length in lengths))

    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [describe(value) for value in model.graph.input if value.name not in constants]
    return inputs, [describe(value) for value in model.graph.output]


def untie_axes(model: Any) -> bool:
    """Remove names such as "?", which exporters give to any unknown length. Says if it did.

    TensorRT takes input axes of one name to be equal. Renaming them after parsing is too late.
    """

    def unknown_axes(*groups: Any) -> list[Any]:
        axes = (axis for group in groups for v in group for axis in v.type.tensor_type.shape.dim)
        return [a for a in axes if a.dim_param and not is_axis_name(a.dim_param)]

    graph = model.graph
    if len(unknown_axes(graph.input)) < 2:
        return False
    for axis in unknown_axes(graph.input, graph.output, graph.value_info):
        axis.ClearField("dim_param")
    return True


def is_axis_name(name: str) -> bool:
    return name != "None" and any(map(str.isalpha, name))


def to_fp16(model: Any) -> Any:
    """A model that computes in float16, and has the same input and output types."""
    converter = require("onnxruntime.transformers.float16", "precision='fp16'")
    copy = type(model)()
    copy.CopyFrom(model)
    try:
        return converter.convert_float_to_float16(copy, keep_io_types=True)
    except Exception as error:
        raise ModelError(f"cannot convert the model to fp16: {error}") from None


def _tensors(model: Any) -> Iterator[Any]:
    graphs = [model.graph, *model.functions]
    while graphs:
        graph = graphs.pop()
        yield from getattr(graph, "initializer", ())
        for sparse in getattr(graph, "sparse_initializer", ()):
            yield from (sparse.values, sparse.indices)
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from (attribute.t, *attribute.tensors)
            graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
