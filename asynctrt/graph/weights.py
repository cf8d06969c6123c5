"""Checking new weights, and putting them into an ONNX model."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from asynctrt.errors import InputError, ModelError
from asynctrt.graph.onnx_file import require
from asynctrt.memory.dtypes import cast, is_float
from asynctrt.spec import Array


class Numbers(np.ndarray[Any, Any]):
    """Python's own numbers, which have no dtype to get wrong. They take the weight's."""


def not_refittable() -> ModelError:
    return ModelError("this model cannot be refitted; open or build it with refittable=True")


def check_names(given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        near = difflib.get_close_matches(unknown[0], known, cutoff=0)
        more = f", nor {len(unknown) - 1} more of those given" if len(unknown) > 1 else ""
        raise InputError(
            f"the model has no weight {unknown[0]!r}{more}; of its {len(known)} weights, "
            f"the nearest are {near}"
        )


def as_weight(name: str, given: Array, dtype: Any, shape: tuple[int, ...] | int) -> Array:
    """An engine knows only how many elements a weight has, and `shape` is then that number."""
    if isinstance(given, Numbers):
        given = _converted(name, np.asarray(given), dtype)
        if not given.ndim and np.prod(shape) == 1:
            given = given.reshape(shape)
    if given.dtype != dtype:
        raise InputError(f"weight {name!r}: got dtype {given.dtype}, but the model has {dtype}")
    if shape not in (given.shape, given.size):
        has = f"{shape} elements" if isinstance(shape, int) else shape
        raise InputError(f"weight {name!r}: got shape {given.shape}, but the model has {has}")
    return given


def _converted(name: str, numbers: Array, dtype: Any) -> Array:
    if is_float(numbers.dtype) and not is_float(dtype):
        raise InputError(f"weight {name!r}: got floats, but the model has {dtype}")
    converted, lost = cast(numbers, dtype)
    if lost is not None:
        raise InputError(f"weight {name!r}: {lost} cannot be held in the model's {dtype}")
    return converted


def with_new_weights(model: Any, weights: Mapping[str, Array]) -> tuple[Any, list[str]]:
    """A copy of an ONNX model, and the names of the weights that differ in it."""
    onnx = require("onnx", "refitting")
    updated = type(model)()
    updated.CopyFrom(model)
    tensors = {tensor.name: tensor for tensor in updated.graph.initializer}
    for node in updated.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    check_names(weights, tensors)

    changed = []
    for name, given in weights.items():
        old = onnx.numpy_helper.to_array(tensors[name])
        given = as_weight(name, given, old.dtype, old.shape)
        if given.tobytes() != old.tobytes():
            changed.append(name)
            tensors[name].CopyFrom(onnx.numpy_helper.from_array(given, tensors[name].name))
    return updated, changed
