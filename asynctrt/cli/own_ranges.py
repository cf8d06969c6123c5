"""What `serve` reads from a model's file before it opens it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asynctrt.graph import torch_files
from asynctrt.graph.hub import as_folder
from asynctrt.graph.models import read
from asynctrt.options import checks
from asynctrt.planning.stages import among, axis_names
from asynctrt.spec import TensorSpec

_FOR_BUILDING = ("axes", "profiles", "precision", "workspace")


def flags_for(
    shared: Mapping[str, Any],
    tables: Mapping[str, Mapping[str, Any]],
    is_one: bool,
    name: str,
    model: Path | bytes | None,
) -> Mapping[str, Any]:
    """A model's own table wins over the flags that all share."""
    flags = shared if is_one or model is None else _with_own_ranges(shared, model)
    return {**flags, **tables.get(name, {})}


def _with_own_ranges(flags: Mapping[str, Any], path: Path | bytes) -> Mapping[str, Any]:
    """Each of several models takes the ranges of the axes and inputs that it has.

    Any other flag that names a tensor changes answers, so a model that lacks it is refused.
    """
    others = {name: value for name, value in flags.items() if name not in _FOR_BUILDING}
    if as_folder(path):
        return {name: value for name, value in flags.items() if name not in ("axes", "profiles")}
    flags, others = ({n: v for n, v in own.items() if n != "pooling"} for own in (flags, others))
    if not (source := read(path)).is_onnx:
        return others
    if "axes" not in flags and "profiles" not in flags:
        return flags
    names = [tensor.name for tensor in source.tensors()[0]]
    own = {
        "axes": among(flags.get("axes", {}), axis_names(source)),
        "profiles": list(filter(None, (among(p, names) for p in flags.get("profiles", ())))),
    }
    return {name: value for name, value in {**flags, **own}.items() if value or name not in own}


def declared_shapes(path: Path | bytes) -> dict[str, tuple[int, ...]]:
    source = read(path)
    return {spec.name: spec.shape for spec in source.tensors()[0]} if source.is_onnx else {}


def exported(path: Path, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> bytes:
    return torch_files.export(path, inputs, outputs, checks.cache("cache", True))
