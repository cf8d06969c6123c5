"""What `serve` reads from a model's file before it opens it."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from asynctrt.backends.naming import terms
from asynctrt.graph import onnx_file
from asynctrt.graph.source import identify

_FOR_BUILDING = ("axes", "profiles", "precision", "workspace")


def with_own_ranges(flags: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """Each of several models takes the ranges of the axes and inputs that it has.

    Any other flag that names a tensor changes answers, so a model that lacks it is refused.
    """
    others = {name: value for name, value in flags.items() if name not in _FOR_BUILDING}
    if not (source := identify(path)).is_onnx:
        return others
    if "axes" not in flags and "profiles" not in flags:
        return flags
    inputs = onnx_file.sent_inputs(onnx_file.outline(source, source.read()))
    names = [own.name for own in inputs]
    axes = [dim.dim_param for own in inputs for dim in own.type.tensor_type.shape.dim]
    axes += [term for axis in axes for term in terms(axis)]
    own = {
        "axes": _among(flags.get("axes", {}), list(filter(None, axes))),
        "profiles": list(filter(None, (_among(p, names) for p in flags.get("profiles", ())))),
    }
    return {name: value for name, value in {**flags, **own}.items() if value or name not in own}


def declared_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    if not (source := identify(path)).is_onnx:
        return {}
    inputs, _ = onnx_file.declared_tensors(onnx_file.outline(source, source.read()))
    return {spec.name: spec.shape for spec in inputs}


def _among(given: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in given.items()
        if any(name == key or fnmatchcase(name, key) for name in names)
    }
