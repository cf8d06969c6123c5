"""What `serve` reads from a model's file before it opens it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asynctrt.graph.hub import as_folder
from asynctrt.graph.models import read
from asynctrt.planning.stages import among, axis_names

_FOR_BUILDING = ("axes", "profiles", "precision", "workspace")


def with_own_ranges(flags: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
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


def declared_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    source = read(path)
    return {spec.name: spec.shape for spec in source.tensors()[0]} if source.is_onnx else {}
