"""Turning what a caller passed for one input into a host array, or memory to read in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asynctrt.admission.conversion import as_objects
from asynctrt.admission.produced import Produced, Source
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory import operations, pins, strided_copies
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.foreign_arrays import borrow_from_gpu, borrow_from_host
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import Tensor
from asynctrt.spec import Array, TensorSpec


class _Elsewhere(InputError):
    """The array is on another GPU than the pool."""


class Intake:
    def __init__(self, gpus: Sequence[Device]) -> None:
        self._gpus = gpus

    def take(self, spec: TensorSpec, value: object, held: list[pins.Pin]) -> Source:
        """`held` gains the pinned range that the input lies in, if any."""
        try:
            if spec.dtype.hasobject:
                return as_objects(spec, value)
            if type(value) is not np.ndarray and isinstance(value, Produced):
                return value.admit(spec, self._gpus, held)
            source = value if type(value) is np.ndarray else self._unwrap(spec, value)
        except InputError as error:
            raise InputError(f"input {spec.name!r}: {error}") from error.__cause__
        if isinstance(source, Region):
            return source if source.buffer.block.device else self._from_host(spec, source, held)
        return self.take_array(source, spec.dtype, held) if pins.pins else source

    def take_array(self, array: Array, dtype: np.dtype[Any], held: list[pins.Pin]) -> Source:
        """The array is read in place if it is pinned, contiguous, and of this dtype."""
        if array.dtype.hasobject:
            return array
        if is_packed := array.flags.c_contiguous:
            start = array.ctypes.data
            pin = pins.covering(start, start + array.nbytes)
        else:
            pin = pins.holding(Region.of_array(array))
        if pin is None:
            return array
        held.append(pin)
        block = pin.block()
        if is_packed and self._gpus and array.dtype == dtype and block and block.pinned:
            return Region(Buffer(block, start, array.nbytes), array.shape, dtype, None, True)
        return array

    def _unwrap(self, spec: TensorSpec, value: object) -> Array | Region:
        if type(value) is Tensor:
            region = value._region
            if device := region.buffer.block.device:
                self._admit(device.ordinal)
                _check_dtype(spec, region)
            return region
        try:
            borrowed = borrow_from_gpu(value, self._admit)
            if borrowed is not None:
                _check_dtype(spec, borrowed)
                return borrowed
        except _Elsewhere:
            raise
        except InputError:
            # An array that downloads itself for numpy, as JAX's do, is also a host array.
            if (array := _try_as_array(value)) is None:
                raise
            return array
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            return _as_array(value)
        array = _try_as_array(value)
        return borrow_from_host(value) if array is None else array

    def _admit(self, ordinal: int) -> Device:
        for gpu in self._gpus:
            if gpu.ordinal == ordinal:
                return gpu
        if not self._gpus:
            raise InputError(f"it is on cuda:{ordinal}, but the pool runs on the CPU; download it")
        own = " and ".join(map(str, self._gpus))
        raise _Elsewhere(f"it is on cuda:{ordinal}, but the pool runs on {own}; move it there")

    def _from_host(self, spec: TensorSpec, region: Region, held: list[pins.Pin]) -> Source:
        pin = pins.holding(region)
        if pin is not None:
            held.append(pin)
            region = pin.share(region)
            if self._gpus and region.dtype == spec.dtype and strided_copies.is_direct(region):
                return region
        return operations.host_array(region)


def _check_dtype(spec: TensorSpec, region: Region) -> None:
    if region.dtype != spec.dtype:
        raise InputError(
            f"got dtype {region.dtype} on the GPU, but the model takes {spec.dtype}; "
            "GPU arrays are not converted, so cast it first"
        )


def _as_array(value: object) -> Array:
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InputError("it has masked values; fill them with .filled()")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot read a {type(value).__name__} as a host array: {error}"
        ) from error


def _try_as_array(value: object) -> Array | None:
    try:
        array = _as_array(value)
    except InputError:
        return None
    return None if array.dtype.hasobject else array
