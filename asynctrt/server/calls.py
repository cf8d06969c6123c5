"""What passes between the wire and the models, in one process or across two."""

import math
import time
from collections.abc import Iterable
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

import asynctrt
from asynctrt.server.refusals import Refusal

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{
        f"{n}{bits}": np.dtype(f"{n.lower()}{bits}")
        for n in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
TEXT = "BYTES"
"""Each element is its length in four bytes, and then its bytes."""
RAW = ""
"""The datatype of a body with no JSON, which is the bytes of the model's one input."""
_QUICKER_TO_COPY = 16 << 10
_ARRAYS = np.ndarray, asynctrt.Tensor


class Place(Struct, array_like=True, frozen=True, gc=False):
    """In a client's CUDA shared memory, which only the models' process can reach."""

    region: str
    offset: int
    size: int


class Tensor(Struct, array_like=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any
    """Bytes or a flat view of bytes. On a link, large ones are an offset and a size instead.

    Between models it may also be an array, on the host or a GPU.
    """
    place: Place | None = None

    @classmethod
    def of(cls, name: str, array: Any) -> "Tensor":
        return cls(name, DATATYPES[array.dtype], array.shape, array)

    def is_on_a_gpu(self) -> bool:
        return type(self.data) is asynctrt.Tensor and self.data.device != "cpu"

    def array(self) -> Any:
        """Text is always `bytes`, since a model may take a `str` for a path."""
        if type(data := self.data) in _ARRAYS:
            return data if data.shape == self.shape else data.reshape(self.shape)
        if self.datatype == TEXT:
            return np.array(self.elements(), object).reshape(self.shape)
        return np.ndarray(self.shape, DTYPES[self.datatype], data)

    def packed(self) -> "Tensor":
        """With its data as bytes. That blocks, if it is on a GPU."""
        if type(data := self.data) not in _ARRAYS:
            return self
        array = data if type(data) is np.ndarray else data.numpy()
        return Tensor(self.name, self.datatype, self.shape, bytes_of(array))

    def elements(self) -> list[bytes]:
        data, found, end = bytes(self.data), [], 0
        for _ in range(math.prod(self.shape)):
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            found.append(data[start:end])
        if end != len(data):
            raise Refusal(
                400,
                f"input {self.name!r}: its {len(data)} bytes are not the {len(found)} elements of "
                f"shape {list(self.shape)}, each after its length",
            )
        return found


class Step(Struct, array_like=True, frozen=True, gc=False):
    sequence: int | str
    start: bool
    end: bool


class Call(Struct, array_like=True, gc=False):
    model: str
    version: str
    """Empty for the newest."""
    inputs: list[Tensor]
    outputs: dict[str, int]
    """The wanted ones, or none for all. Each has its number of classes, or 0 for the tensor."""
    priority: int = 0
    """As Triton counts: 1 is the highest, and 0 is the model's default."""
    deadline: float | None = None
    """On `time.monotonic`, which the processes share."""
    step: Step | None = None
    id: str = ""
    parameters: bytes = b""
    """The client's own, as JSON."""
    places: dict[str, Place] | None = None
    """For outputs. It is not None if any tensor has a place."""
    more: Any = None
    """Called with each of a decoupled model's answers but the last. On a link it is a bool."""
    keeps: list[str] | None = None
    """With this the outputs may stay arrays, and those that it names may stay on the GPU."""
    is_in_an_ensemble: bool = False

    def time_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)


class Decoupled(Struct, array_like=True, gc=False):
    """What is said of one answer among several."""

    error: str = ""
    is_blank: bool = False
    """It only marks the end."""


class Answer(Struct, array_like=True, gc=False):
    version: str
    outputs: list[Tensor]
    decoupled: Decoupled | None = None
    parameters: dict[str, bool | int | str] | None = None


class Service(Protocol):
    """Cancelling either call cancels its request. Calls begin in the order made."""

    async def infer(self, call: Call) -> Answer: ...

    async def ask(self, operation: str, *arguments: Any) -> Any:
        """Any other route. The result is plain data, with the protocol's names for its fields."""


class Operations:
    """Answers each operation with the method of its name, after an underscore."""

    async def ask(self, operation: str, *arguments: Any) -> Any:
        return await getattr(self, f"_{operation}")(*arguments)


def bytes_of(array: NDArray[Any]) -> bytes | memoryview:
    if array.dtype.hasobject:
        return framed(own if isinstance(own, bytes) else str(own).encode() for own in array.flat)
    if array.nbytes <= _QUICKER_TO_COPY:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def framed(elements: Iterable[bytes]) -> bytes:
    return b"".join([piece for own in elements for piece in (len(own).to_bytes(4, "little"), own)])
