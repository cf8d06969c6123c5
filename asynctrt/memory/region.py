"""A typed, strided view of a buffer: what a `Tensor` is inside the package."""

import math
from typing import Any

import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory import geometry
from asynctrt.memory.blocks import Block
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.geometry import Strides
from asynctrt.spec import Array, Shape


class Region:
    """`buffer` spans exactly the elements. The first of them lies at `address`."""

    __slots__ = ("address", "buffer", "contiguous", "dtype", "read_only", "shape", "strides")

    def __init__(
        self,
        buffer: Buffer,
        shape: Shape,
        dtype: np.dtype[Any],
        strides: Strides | None = None,
        read_only: bool = False,
    ) -> None:
        self.buffer = buffer
        self.shape = shape
        self.dtype = dtype
        self.read_only = read_only
        self.address = buffer.address
        if strides is None:
            self.strides = geometry.packed_strides(shape, dtype.itemsize)
            self.contiguous = True
        else:
            self.strides = strides
            self.contiguous = geometry.is_packed(shape, strides, dtype.itemsize)
            if not self.contiguous:
                self.address -= geometry.extent(shape, strides, dtype.itemsize)[0]

    @classmethod
    def borrowed(
        cls,
        address: int,
        shape: Shape,
        dtype: np.dtype[Any],
        strides: Strides | None,
        owner: object,
        device: Device | None,
        read_only: bool = False,
    ) -> "Region":
        """Memory that `owner` frees. We only keep `owner` alive."""
        itemsize = dtype.itemsize
        if strides is None:
            low, high = 0, math.prod(shape) * itemsize
        else:
            low, high = geometry.extent(shape, strides, itemsize)
        if device and math.gcd(address, *strides or ()) % itemsize:
            raise InputError(f"a GPU array's address and strides must be multiples of {itemsize}")
        start, size = address + low, high - low
        buffer = Buffer(Block(start, size, owner, device), start, size)
        return cls(buffer, shape, dtype, strides, read_only)

    @classmethod
    def of_array(cls, array: Array) -> "Region":
        address, frozen = array.ctypes.data, not array.flags.writeable
        return cls.borrowed(address, array.shape, array.dtype, array.strides, array, None, frozen)

    @property
    def device(self) -> Device | None:
        return self.buffer.block.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, key: object) -> "Region":
        return self.view(*geometry.index(self.shape, self.strides, key))

    def view(self, offset: int, shape: Shape, strides: Strides) -> "Region":
        low, high = geometry.extent(shape, strides, self.dtype.itemsize)
        start = self.address - self.buffer.address + offset + low if high else 0
        buffer = self.buffer.view(start, high - low)
        return Region(buffer, shape, self.dtype, strides, self.read_only)

    def overlaps(self, other: "Region") -> bool:
        a, b = self.buffer, other.buffer
        return a.address < b.address + b.size and b.address < a.address + a.size

    def array(self) -> Array:
        """A host region as an array that shares its memory."""
        array: Array
        if self.buffer.size:
            offset = self.address - self.buffer.address
            array = np.ndarray(self.shape, self.dtype, self.buffer.bytes(), offset, self.strides)
        else:
            array = np.empty(self.shape, self.dtype)
        array.flags.writeable = not self.read_only
        return array
