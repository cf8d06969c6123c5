"""ONNX from a Triton repository's TorchScript or .pt2 file, with its config's names."""

import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asynctrt.cache import Cache
from asynctrt.errors import ModelError
from asynctrt.graph import onnx_file, torch_export
from asynctrt.graph.source import file_digest
from asynctrt.spec import FREE, TensorSpec

_INDEX = re.compile(r".*__([0-9]+)")
_ROWS, _LENGTHS = 2, (32, 224)  # For axes that the config leaves free.


def export(
    path: Path, inputs: Sequence[TensorSpec], outputs: Sequence[str], cache: Cache | None
) -> bytes:
    if not (inputs and outputs):
        raise ModelError("a model from torch needs a config that lists its inputs and outputs")
    way = _from_program if path.suffix.lower() == ".pt2" else _from_script
    key = file_digest(path), repr(inputs), outputs
    return torch_export.cached(cache, lambda: way(path, inputs, _output_names(outputs)), *key)


def _from_program(path: Path, inputs: Sequence[TensorSpec], outputs: list[str]) -> bytes:
    with torch_export.failing(f"cannot load {str(path)!r}"):
        program = torch_export.library().export.load(path)
    names = [own.name for own in _in_order(inputs, program.graph_signature.user_inputs)]
    return torch_export.from_program(program, input_names=names, output_names=outputs)


def _from_script(path: Path, inputs: Sequence[TensorSpec], outputs: list[str]) -> bytes:
    torch = torch_export.library()
    with torch_export.failing(f"cannot load {str(path)!r}"):
        module = torch.jit.load(path, map_location="cpu").eval()
    inputs = _in_order(inputs, [own.name for own in module.forward.schema.arguments[1:]])
    axes = {
        own.name: {
            n: f"{own.name}_{n}" if n else "batch" for n, s in enumerate(own.shape) if s == FREE
        }
        for own in inputs
    }
    settings = {"input_names": list(axes), "output_names": outputs, "dynamic_axes": axes}

    def attempt(length: int) -> bytes:
        example = tuple(torch.from_numpy(_example(own, length)) for own in inputs)
        with torch_export.failing("torch cannot export the model"), warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # Only the older exporter takes TorchScript, and it says so.
            torch.onnx.export(module, example, file := io.BytesIO(), dynamo=False, **settings)
        return file.getvalue()

    try:
        data = attempt(_LENGTHS[0])
    except ModelError:
        data = attempt(_LENGTHS[1])
    return _with_free_outputs(data, path) if any(axes.values()) else data


def _with_free_outputs(data: bytes, path: Path) -> bytes:
    """The exporter may record the example's lengths."""
    model = onnx_file.parse(data, path)
    for output in model.graph.output:
        for length in output.type.tensor_type.shape.dim:
            length.Clear()
    return onnx_file.serialize(model, "a model from torch")


def _example(spec: TensorSpec, length: int) -> Any:
    shape = [(length if axis else _ROWS) if n == FREE else n for axis, n in enumerate(spec.shape)]
    return np.ones(shape, spec.dtype)


def _in_order(inputs: Sequence[TensorSpec], parameters: Sequence[str]) -> list[TensorSpec]:
    """As in Triton: by the parameters' names, by a number after two underscores, or as listed."""
    if all(own.name in parameters for own in inputs):
        found = sorted(inputs, key=lambda own: parameters.index(own.name))
        if [own.name for own in found] != list(parameters[: len(found)]):
            raise ModelError(f"the config must list the first of the inputs {list(parameters)}")
        return found
    places = _places([own.name for own in inputs])
    return [own for _, own in sorted(zip(places, inputs, strict=True), key=lambda pair: pair[0])]


def _output_names(outputs: Sequence[str]) -> list[str]:
    named = dict(zip(_places(outputs), outputs, strict=True))
    return [named.get(place, f"unused_{place}") for place in range(min(max(named), 4096) + 1)]


def _places(names: Sequence[str]) -> list[int]:
    found = [int(own[1]) for own in map(_INDEX.fullmatch, names) if own]
    return found if len(set(found)) == len(names) else list(range(len(names)))
