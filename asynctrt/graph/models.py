"""Each thing that a user may pass as a model, made into a `Source`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from asynctrt.cache import Cache
from asynctrt.errors import InputError, ModelError
from asynctrt.graph import onnx_file, torch_export
from asynctrt.graph.protobuf import without_weights
from asynctrt.graph.source import Source
from asynctrt.spec import ShapeRange


class _ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


class _Module(Protocol):
    """Or an `ExportedProgram`."""

    def named_parameters(self) -> Any: ...


class _OnnxProgram(Protocol):
    @property
    def model_proto(self) -> Any: ...


Stored: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | _ModelProto
Model: TypeAlias = Stored | _Module | _OnnxProgram

# A path makes one slash of the two.
_ON_THE_HUB = re.compile(r"hf:[/\\]+([^/\\]+)[/\\]([^/\\@]+)(?:@([^/\\]+))?[/\\](.+)")


class Exporting(NamedTuple):
    """The options that bear on a model from torch."""

    example: Any = None
    ranges: tuple[Mapping[str, ShapeRange], ...] = ()
    cache: Cache | None = None


def read(model: Model | Source, exporting: Exporting = Exporting()) -> Source:  # noqa: B008
    """Blocks, perhaps for a download or an export."""
    if isinstance(model, Source):
        return model
    if isinstance(model, str | os.PathLike):
        if (name := os.fspath(model)).startswith("hf:"):
            return Source(_downloaded(name))
        if Path(name).suffix.lower() != ".pt2":
            return Source(Path(name))
        return Source(torch_export.from_file(Path(name), exporting.cache))
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if "Module" in kinds:
        return Source(torch_export.from_module(model, *exporting))
    if "ExportedProgram" in kinds:
        return Source(torch_export.from_program(model))
    if kinds & {"ModelProto", "ONNXProgram"}:
        return Source(
            onnx_file.serialize(getattr(model, "model_proto", model), "a model in memory")
        )
    try:
        return Source(model if isinstance(model, bytes) else memoryview(model).tobytes())  # type: ignore[arg-type]
    except TypeError:
        raise InputError(
            f"model must be a path, bytes, a ModelProto or from torch, not {type(model).__name__}"
        ) from None


def _downloaded(address: str) -> Path:
    """With the files that hold its weights."""
    if not (found := _ON_THE_HUB.fullmatch(address)):
        raise InputError(f"{address!r} is not like hf://org/name[@revision]/file.onnx")
    hub = onnx_file.require("huggingface_hub", "a model on the hub", "hub")
    owner, name, revision, file = found.groups()

    def download(path: str) -> Path:
        try:
            return Path(
                hub.hf_hub_download(f"{owner}/{name}", Path(path).as_posix(), revision=revision)
            )
        except Exception as error:  # The hub's errors have no class in common.
            raise ModelError(f"cannot download {path!r} of {address!r}: {error}") from None

    if (path := download(file)).suffix.lower() == ".onnx":
        outline = onnx_file.parse(without_weights(path.read_bytes()), repr(address))
        for location in onnx_file.external_locations(outline):
            download(str(Path(file).parent / location))
    return path
