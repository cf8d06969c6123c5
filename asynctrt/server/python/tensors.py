"""Tensors as Triton's Python models see them. They are always on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import asynctrt
from asynctrt.memory.dlpack import device_of
from asynctrt.server import calls
from asynctrt.server.models.config import datatype_of
from asynctrt.server.python.errors import TritonModelException
from asynctrt.server.schema import DATA_TYPES

_NUMPY_TYPES = {
    own.number: calls.DTYPES[datatype_of(own.number)].type for own in DATA_TYPES.values[1:]
}
_CODES: dict[Any, int] = {np.dtype(kind): code for code, kind in _NUMPY_TYPES.items()}
TRITON_STRING_TO_NUMPY = {
    DATA_TYPES.values_by_number[n].name: own for n, own in _NUMPY_TYPES.items()
}


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, numpy_array: NDArray[Any]) -> None:
        if not isinstance(name, str) or not isinstance(numpy_array, np.ndarray | np.generic):
            raise TypeError(
                f"Tensor takes a name and a numpy array, not {type(numpy_array).__name__}"
            )
        array = np.asarray(numpy_array)
        array = array.astype(object) if array.dtype.kind in "SU" else array
        if array.dtype not in calls.DATATYPES:
            raise TritonModelException(f"tensor {name!r} is {array.dtype}, which is not supported")
        self._name, self._array = name, array

    @staticmethod
    def from_dlpack(name: str, dlpack: Any) -> "Tensor":
        """One on a GPU is copied to the host."""
        if not hasattr(dlpack, "__dlpack__"):
            dlpack = _Capsule(dlpack)
            if dlpack.is_on_a_gpu:  # A capsule does not say which stream is writing it.
                asynctrt.synchronize(f"cuda:{dlpack.__dlpack_device__()[1]}")
        return Tensor(name, asynctrt.Tensor.from_dlpack(dlpack).numpy())

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return _CODES[self._array.dtype]

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return asynctrt.Tensor.from_numpy(self._array).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return asynctrt.Tensor.from_numpy(self._array).__dlpack_device__()


class _Capsule:
    def __init__(self, capsule: object) -> None:
        self._capsule, self._device = capsule, device_of(capsule)
        self.is_on_a_gpu = self._device[0] == 2

    def __dlpack__(self, **_: Any) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


def received(tensor: calls.Tensor) -> Tensor:
    own = object.__new__(Tensor)
    if tensor.datatype != calls.TEXT:
        tensor.data = bytearray(tensor.data)  # Models write to their inputs.
    own._name, own._array = tensor.name, tensor.array()
    return own


def to_send(tensor: Tensor) -> calls.Tensor:
    array = tensor._array
    return calls.Tensor(
        tensor._name, calls.DATATYPES[array.dtype], array.shape, calls.bytes_of(array)
    )


def triton_to_numpy_type(data_type: int) -> Any:
    return _NUMPY_TYPES.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    return _CODES.get(np.dtype(object) if dtype.kind == "S" else dtype)


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes:
    return bytes(calls.bytes_of(input_tensor.astype(object)))


def deserialize_bytes_tensor(encoded_tensor: bytes) -> NDArray[Any]:
    found, end = [], 0
    while end < len(encoded_tensor):
        start = end + 4
        end = start + int.from_bytes(encoded_tensor[end:start], "little")
        found.append(bytes(encoded_tensor[start:end]))
    return np.array(found, object)
