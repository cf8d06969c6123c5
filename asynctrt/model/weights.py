"""Reading the weights that `Pool.refit` is given."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from asynctrt.errors import InputError
from asynctrt.graph.weights import Numbers
from asynctrt.memory.dtypes import BY_NAME
from asynctrt.memory.foreign_arrays import borrow_from_gpu
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.spec import Array

Weights: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_SAFETENSORS_DTYPES = {
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


def borrowed_weights(weights: Any) -> Any:
    """GPU arrays are taken on the caller's thread, whose current stream produces them."""
    if isinstance(weights, str | os.PathLike) or hasattr(weights, "get_tensor"):
        return weights
    if not isinstance(weights, Mapping):
        raise InputError(
            "refit takes a mapping of names to arrays, or the path of a safetensors file, "
            f"not a {type(weights).__name__}"
        )
    if not isinstance(weights, dict):  # The mapping may read from disk at each look-up.
        return weights
    borrowed = dict(weights)
    for name, value in weights.items():
        if not isinstance(value, Tensor) and (region := borrow_from_gpu(value)):
            borrowed[name] = wrap(region)
    return borrowed


def read_weights(weights: Any) -> dict[str, Array]:
    if isinstance(weights, str | os.PathLike):
        arrays = _read_safetensors(Path(weights))
    else:
        get = getattr(weights, "get_tensor", None) or weights.__getitem__
        arrays = {name: _as_array(name, get(name)) for name in list(weights.keys())}
    if not arrays:
        raise InputError("refit was given no weights")
    return arrays


def _as_array(name: object, value: Any) -> Array:
    if not isinstance(name, str):
        raise InputError(f"a weight's name must be a string, not {name!r}")
    speaks = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    try:
        if speaks and not isinstance(value, np.ndarray):
            return Tensor.from_dlpack(value).numpy()
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"weight {name!r}: {error}") from None
    if type(value) in (bool, int, float, list, tuple) and array.dtype.kind in "biuf":
        return array.view(Numbers)
    return (
        array.astype(array.dtype.newbyteorder("="), copy=False)
        if not array.dtype.isnative
        else array
    )


def _read_safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {str(path)!r} as a safetensors file: {error}") from None
    arrays = {}
    for name, found in tensors:
        if found["dtype"] not in _SAFETENSORS_DTYPES:
            raise InputError(f"weight {name!r} has the unsupported dtype {found['dtype']}")
        dtype = BY_NAME[_SAFETENSORS_DTYPES[found["dtype"]]]
        arrays[name] = np.frombuffer(found["data"], dtype).reshape(found["shape"])
    return arrays
