"""Inputs that are computed straight into a slot's buffer, such as a camera's warped frame."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from typing_extensions import Self

from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.pins import Pin
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from asynctrt.signature import Index
from asynctrt.spec import Array, Shape, TensorSpec

Source: TypeAlias = "Array | Region | Produced"
"""An array is staged into a slot's pinned memory. A region is read by the GPU where it lies."""


class Produced(ABC):
    """Some rows of one input. On a GPU `make` computes it, and on the CPU `fill` does."""

    __slots__ = ()

    shape: Shape
    dtype: np.dtype[Any]
    device: Device | None
    """The GPU that its request must run on, if it matters."""

    @property
    @abstractmethod
    def held(self) -> int:
        """The bytes that it keeps alive."""

    @abstractmethod
    def __getitem__(self, rows: Index) -> Self: ...

    @abstractmethod
    def within(self, shape: Shape) -> Self:
        """The same, to be written into the corner of padded rows. It may raise InputError."""

    @abstractmethod
    def admit(self, spec: TensorSpec, gpus: Sequence[Device], held: list[Pin]) -> Source:
        """Called when a request is checked, which may yet be refused. Returns what to queue.

        `gpus` are the pool's, and `held` gains any pinned range that is to be read.
        """

    @classmethod
    def is_quick(cls, device: Device, rows: Sequence[Self]) -> bool:
        """Whether `make` may be called for these on the event loop."""
        return False

    @classmethod
    @abstractmethod
    def make(
        cls, work: LockingStream, rows: Sequence[Self], targets: Sequence[Buffer]
    ) -> Mapping[int, InputError]:
        """Enqueue all of a batch's sources of this class. Returns the errors of those that fail."""

    @abstractmethod
    def fill(self, target: Array) -> None:
        """Compute it on the host, in a thread. An InputError fails only its request."""

    def undo(self) -> bool:
        """The source was in a step that did not happen. False if it has left a mark."""
        return True

    @abstractmethod
    async def snapshot(self) -> Source:
        """For `map`: the same value, in a form that reads none of the caller's memory."""
