"""Reading ONNX, and rewriting it. This needs `onnx` and `onnx-ir`, which come with the extras."""

import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asynctrt.errors import AsyncTRTError, DeviceError, InputError, ModelError, pip_install
from asynctrt.findings import Edits
from asynctrt.graph.protobuf import without_weights
from asynctrt.graph.source import Source
from asynctrt.spec import FREE, TensorSpec, is_axis_name


class NotOnnx(ModelError):
    """Protobuf cannot make a model of the bytes."""


def require(module: str, purpose: str) -> Any:
    if module.startswith("onnxruntime"):
        # Importing it starts a telemetry thread, for which a forked child waits for ever at exit.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DeviceError(f"{purpose} needs {package} ({error}); {pip_install('cpu')}") from error


def outline(source: Source, data: bytes) -> Any:
    """The model's graph and metadata, without its large weights. It is quick."""
    return parse(source, without_weights(data))


def parse(source: Source, data: bytes) -> Any:
    """The model, without its external weights."""
    onnx = require("onnx", "reading ONNX")
    try:
        model = onnx.load_from_string(data)
    except Exception as error:  # Protobuf's error class depends on its implementation.
        raise NotOnnx(f"cannot parse {source} as ONNX; is it whole? {error}") from None
    if not model.HasField("graph"):
        raise NotOnnx(f"cannot parse {source} as ONNX: it has no graph")
    for value in (*model.graph.input, *model.graph.output):
        if isinstance(value.name, bytes):
            raise ModelError(f"{source} has a tensor whose name is not UTF-8: {value.name!r}")
    return model


def with_weights(source: Source, data: bytes) -> Any:
    """ONNX's own loader refuses symbolic links, of which the Hugging Face cache is made."""
    model = parse(source, data)
    external_files(source, model)
    for tensor in _external_tensors(model):
        place = {entry.key: entry.value for entry in tensor.external_data}
        try:
            with (source.folder / place["location"]).open("rb") as file:
                file.seek(int(place.get("offset", 0)))
                tensor.raw_data = weights = file.read(length := int(place.get("length", -1)))
            if len(weights) < length:
                raise ValueError(f"{place['location']!r} is cut short")
        except (KeyError, OSError, ValueError) as error:
            raise ModelError(f"cannot read the external weights of {source}: {error}") from None
        tensor.data_location = tensor.DEFAULT
        del tensor.external_data[:]
    return model


def serialize(model: Any, purpose: str) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except Exception as error:
        raise ModelError(f"{purpose} needs a model of under 2 GiB: {error}") from None


def external_files(source: Source, model: Any) -> list[Path]:
    return list(external_locations(source, model).values())


def external_locations(source: Source, model: Any) -> dict[str, Path]:
    """Each file of weights, by the name that the model has for it."""
    locations = {
        entry.value
        for tensor in _external_tensors(model)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for location in locations:
        if Path(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",):
            raise ModelError(f"{source} keeps weights in {location!r}, which is outside its folder")
    files = {location: source.folder / location for location in sorted(locations)}
    for file in files.values():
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

    return list(map(describe, sent_inputs(model))), list(map(describe, model.graph.output))


def sent_inputs(model: Any) -> list[Any]:
    """Those that have no initializer."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def has_unknown_axes(model: Any) -> bool:
    """Whether several input axes have a name such as "?", which TensorRT would hold equal."""
    axes = (axis for value in model.graph.input for axis in value.type.tensor_type.shape.dim)
    return sum(bool(axis.dim_param) and not is_axis_name(axis.dim_param) for axis in axes) > 1


class Rewriter:
    """Makes the model that is built or run from the one in the file, and again after a refit."""

    def __init__(self, edits: Edits, precision: str | None, *, guards: bool = False) -> None:
        """With `guards`, integer divisions cannot trap."""
        self._edits, self._precision, self._guards = edits, precision, guards
        self._halved: frozenset[int] | None = None
        self.is_needed = edits != Edits() or precision is not None or guards

    def settle(self, model: Any) -> None:
        """Choose the nodes by the weights that the engine was built with, if that is yet to do."""
        if self._precision and self._halved is None:
            self.rewrite(model)

    def rewrite(self, model: Any) -> bytes:
        """`model` is left as it is. Every call converts the nodes that the first one did."""
        if not (self.is_needed or has_unknown_axes(model)):
            return serialize(model, "refitting")
        purpose = "precision='fp16'" if self._precision else "rewriting the model"
        require("onnx_ir", purpose)
        from asynctrt.graph import ir_model
        from asynctrt.graph.passes import division, edits, fp16

        try:
            graph = ir_model.read(model)
            edits.edit(graph, self._edits)
            edits.unname_unknown_axes(graph)
            if self._guards:
                division.guard_divisions(graph)
            if self._precision:
                fitting = fp16.choose_nodes(graph)
                self._halved = fitting if self._halved is None else self._halved
                if not self._halved <= fitting:
                    raise InputError("these weights do not fit in fp16; swap the model instead")
                fp16.convert(graph, self._halved)
            return serialize(ir_model.write(graph), purpose)
        except (AsyncTRTError, MemoryError):
            raise
        except Exception as error:  # onnx-ir has no one class for a malformed graph.
            raise ModelError(f"{purpose} failed; is the model valid ONNX? {error}") from None


def _external_tensors(model: Any) -> Iterator[Any]:
    return (tensor for tensor in _tensors(model) if tensor.data_location == tensor.EXTERNAL)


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
