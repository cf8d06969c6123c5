"""Reading and writing DLPack capsules.

No deleter here is written in Python, where it would run without a safe interpreter at exit or
while an exception is in flight. A capsule that we read is kept unconsumed, so that its own
destructor releases it. One that we write is numpy's, with the description overwritten.

It is all done with ctypes, so that host tensors need no CUDA package.
"""

import ctypes
import struct
from typing import Any, NamedTuple

import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory.dtypes import DLPACK_CODES, DType, unsupported
from asynctrt.memory.geometry import Strides
from asynctrt.memory.region import Region
from asynctrt.spec import Shape

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 1)

# DLTensor: data, device type and id, rank, type code, bits, lanes, shape, strides, byte offset.
_TENSOR = struct.Struct("PiiiBBHPPQ")
# What DLManagedTensorVersioned has before its DLTensor: version, context, deleter, flags.
_HEADER = struct.Struct("IIPPQ")
_READ_ONLY = 1
_VERSIONED, _UNVERSIONED = b"dltensor_versioned", b"dltensor"
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in DLPACK_CODES.items()}
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(NamedTuple):
    address: int
    shape: Shape
    dtype: DType
    strides: Strides | None
    read_only: bool


def read(capsule: object) -> Description:
    """The memory described stays valid as long as the capsule lives."""
    address, read_only = _find_tensor(capsule)
    fields = _TENSOR.unpack(ctypes.string_at(address, _TENSOR.size))
    data, _, _, rank, code, bits, lanes, shape_at, strides_at, offset = fields
    dtype = _DTYPES.get((code, bits, lanes))
    if dtype is None:
        raise unsupported(f"that DLPack calls code {code}, {bits} bits, {lanes} lane(s)")
    strides = None
    if strides_at:
        strides = tuple([step * dtype.itemsize for step in _words(strides_at, rank)])
    return Description(data + offset, _words(shape_at, rank), dtype, strides, read_only)


def device_of(capsule: object) -> tuple[int, int]:
    """As `__dlpack_device__` gives it."""
    fields = _TENSOR.unpack(ctypes.string_at(_find_tensor(capsule)[0], _TENSOR.size))
    return fields[1], fields[2]


def write(region: Region, owner: object, max_version: tuple[int, int] | None) -> Any:
    """A capsule for the region. `owner` is dropped when the consumer has finished with it."""
    itemsize = region.dtype.itemsize
    if any(stride % itemsize for stride in region.strides):
        raise BufferError("DLPack needs strides of whole elements; export tensor.copy()")
    rank = len(region.shape)
    layout = np.array([*region.shape, *(s // itemsize for s in region.strides), 0], np.int64)
    carrier = np.asarray(_Carrier(layout, owner, region.read_only))
    if _NUMPY_HAS_VERSIONS:
        capsule = carrier.__dlpack__(max_version=max_version)
    else:
        capsule = carrier.__dlpack__()
    device = (CUDA, region.device.ordinal) if region.device else (CPU, 0)
    kind = (DLPACK_CODES[region.dtype], 8 * itemsize, 1)
    shape_at = layout.ctypes.data
    fields = _TENSOR.pack(region.address, *device, rank, *kind, shape_at, shape_at + 8 * rank, 0)
    ctypes.memmove(_find_tensor(capsule)[0], fields, len(fields))
    return capsule


class _Carrier:
    """The base of the array that numpy exports, and so keeps alive."""

    def __init__(self, layout: np.ndarray[Any, Any], owner: object, read_only: bool) -> None:
        self.kept = (layout, owner)
        data = (layout.ctypes.data, read_only)
        self.__array_interface__ = {"shape": (1,), "typestr": "|u1", "data": data}


def _find_tensor(capsule: object) -> tuple[int, bool]:
    """The address of a capsule's DLTensor, and whether its memory is read-only."""
    if _is_valid(capsule, _UNVERSIONED):
        return _pointer(capsule, _UNVERSIONED), False
    if not _is_valid(capsule, _VERSIONED):
        raise InputError(f"__dlpack__ gave {capsule!r}, which is not an unused DLPack capsule")
    address = _pointer(capsule, _VERSIONED)
    major, minor, _, _, flags = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    if major != VERSION[0]:
        raise InputError(f"DLPack {major}.{minor} cannot be read; only {VERSION[0]}.x can")
    return address + _HEADER.size, bool(flags & _READ_ONLY)


def _words(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"{count}q", ctypes.string_at(address, 8 * count)) if count else ()
