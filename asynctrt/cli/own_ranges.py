"""What `serve` reads from a model's file before it opens it."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from asynctrt.graph.source import read
from asynctrt.planning.axis_names import terms

_FOR_BUILDING = ("axes", "profiles", "precision", "workspace")


def with_own_ranges(flags: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """Each of several models takes the ranges of the axes and inputs that it has.

    Any other flag that names a tensor changes answers, so a model that lacks it is refused.
    """
    others = {name: value for name, value in flags.items() if name not in _FOR_BUILDING}
    if not (source := read(path)).is_onnx:
        return others
    if "axes" not in flags and "profiles" not in flags:
        return flags
    inputs, _ = source.tensors()
    names, axes = [t.name for t in inputs], [name for t in inputs for name in t.axis_names]
    axes += [term for axis in axes for term in terms(axis)]
    own = {
        "axes": _among(flags.get("axes", {}), list(filter(None, axes))),
        "profiles": list(filter(None, (_among(p, names) for p in flags.get("profiles", ())))),
    }
    return {name: value for name, value in {**flags, **own}.items() if value or name not in own}


def declared_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    source = read(path)
    return {spec.name: spec.shape for spec in source.tensors()[0]} if source.is_onnx else {}


def _among(given: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in given.items()
        if any(name == key or fnmatchcase(name, key) for name in names)
    }
