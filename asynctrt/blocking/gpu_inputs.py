"""Taking GPU arrays in the calling thread, whose current stream is the one that produces them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from asynctrt.admission.checker import Inputs
from asynctrt.cuda.device import Device, get_device
from asynctrt.errors import InputError
from asynctrt.memory.foreign_arrays import borrow_from_gpu
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.pool.pool import Pool
from asynctrt.spec import InputSpec


def borrowed(pool: Pool, inputs: Inputs, bare: str | None = None) -> Any:
    """Whatever cannot be read in place is passed on as it is, for the pool to convert or refuse.

    A bare array is the input named `bare`, or else the first.
    """
    if type(inputs) in (np.ndarray, str):
        return inputs
    specs = pool.inputs
    if isinstance(inputs, Mapping):
        return {name: _borrow(pool, specs.get(name), value) for name, value in inputs.items()}
    return _borrow(pool, specs.get(bare or next(iter(specs), "")), inputs)


def _borrow(pool: Pool, spec: InputSpec | None, value: object) -> object:
    if spec is None or spec.dtype.hasobject or isinstance(value, np.ndarray | Tensor):
        return value

    def admit(ordinal: int) -> Device:
        if f"cuda:{ordinal}" not in pool.devices:
            raise InputError("it is on another device")
        return get_device(ordinal)

    try:
        region = borrow_from_gpu(value, admit)
    except InputError:
        return value
    return wrap(region) if region is not None and region.dtype == spec.dtype else value
