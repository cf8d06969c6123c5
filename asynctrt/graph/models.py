"""Each thing that a user may pass as a model, made into a `Source`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from asynctrt.cache import Cache
from asynctrt.errors import InputError, ModelError
from asynctrt.graph import onnx_file, torch_export
from asynctrt.graph.hub import Files, as_folder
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
        if folder := as_folder(model):
            raise ModelError(f"{folder} is a folder, which only open_pool and serve take, for text")
        if (files := Files.at(name := os.fspath(model))).repository:
            return Source(replace(files, folder=files.folder.parent).need(files.folder.name))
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
