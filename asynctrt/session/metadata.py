"""What ONNX Runtime tells of a model, read from the file without it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asynctrt.graph import onnx_file

_NO_VERSION = (1 << 63) - 1  # What ONNX Runtime gives for a model that states none.
_FIRST_WITH_DEFAULTS = 4


@dataclass
class NodeArg:
    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: list[int | str | None]
    """A free axis has its name, or None. It is empty if the rank is unknown."""


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(outline: Any) -> ModelMetadata:
    return ModelMetadata(
        producer_name=outline.producer_name,
        graph_name=outline.graph.name,
        graph_description=outline.graph.doc_string,
        domain=outline.domain,
        description=outline.doc_string,
        version=outline.model_version if outline.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={entry.key: entry.value for entry in outline.metadata_props},
    )


def inputs_of(outline: Any) -> list[NodeArg]:
    return list(map(_described, onnx_file.sent_inputs(outline)))


def optional_inputs_of(outline: Any) -> list[NodeArg]:
    sent = {value.name for value in onnx_file.sent_inputs(outline)}
    listed = outline.graph.input if outline.ir_version >= _FIRST_WITH_DEFAULTS else ()
    return [_described(value) for value in listed if value.name not in sent]


def outputs_of(outline: Any) -> list[NodeArg]:
    """ONNX Runtime fills in the lengths that shape inference finds."""
    onnx = onnx_file.require("onnx", "reading ONNX")
    graph, outputs = outline.graph, outline.graph.output
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        outputs = onnx.shape_inference.infer_shapes(outline).graph.output
    written = _axis_names([*graph.input, *graph.output, *graph.value_info])
    found = list(map(_described, outputs))
    for output in found:  # Inference makes up a name for each length that it cannot find.
        output.shape = [n if isinstance(n, int) or n in written else None for n in output.shape]
    return found


def _axis_names(values: Iterable[Any]) -> set[str]:
    return {axis.dim_param for value in values for axis in value.type.tensor_type.shape.dim}


def _described(value: Any) -> NodeArg:
    shape = [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or None
        for axis in value.type.tensor_type.shape.dim
    ]
    return NodeArg(value.name, onnx_file.type_name(value.type), shape)
