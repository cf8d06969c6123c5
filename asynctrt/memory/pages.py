"""The arena in which sequences keep their state.

A sequence has two pages. A step reads one and writes the other, and they change roles only when
its caller has the answer, so a step that does not get that far leaves the state as it was.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.memory import kernels
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.dtypes import DType
from asynctrt.memory.geometry import Strides, packed_strides
from asynctrt.memory.region import Region
from asynctrt.memory.streams import operation
from asynctrt.spec import FREE, Array, Shape

_ALIGNMENT = 16  # The widest unit that a GPU's thread copies.


class StateTensor(NamedTuple):
    """One sequence's."""

    name: str
    dtype: DType
    shape: Shape
    """The shape is FREE on the axis along which it grows."""

    @property
    def growing_axis(self) -> int | None:
        return self.shape.index(FREE) if FREE in self.shape else None

    @property
    def size(self) -> int:
        """In bytes. If it grows, this is for a length of one."""
        return abs(math.prod(self.shape)) * self.dtype.itemsize

    def at_length(self, length: int) -> Shape:
        return tuple(length if n == FREE else n for n in self.shape)


class PageLayout:
    """First the tensors that do not grow, and then for each position a slice of the others."""

    def __init__(self, tensors: Sequence[StateTensor], capacity: int) -> None:
        self.tensors, self.capacity = list(tensors), capacity
        order = sorted(tensors, key=lambda tensor: FREE in tensor.shape)
        sizes = [tensor.size + -tensor.size % _ALIGNMENT for tensor in order]
        starts = dict(zip(order, accumulate(sizes, initial=0), strict=False))
        self.offsets = [starts[tensor] for tensor in tensors]
        self.fixed_size = sum(sizes[: sum(FREE not in tensor.shape for tensor in tensors)])
        self.slice_size = sum(sizes) - self.fixed_size
        self.size = self.fixed_size + max(capacity, 1) * self.slice_size

    def arena_size(self, sequences: int) -> int:
        return (2 * sequences + 1) * self.size


class Pages:
    """Place p has the pages 2p and 2p + 1 on each device. A new sequence reads the blank page."""

    def __init__(self, layout: PageLayout, sequences: int, gpus: Sequence[Device]) -> None:
        """Blocks."""
        self.layout, self.sequences, self.blank = layout, sequences, 2 * sequences
        self.buffers: dict[int | None, Buffer] = {}
        self._strides = [_strides(tensor, layout.slice_size) for tensor in layout.tensors]
        size, blank = layout.arena_size(sequences), (self.blank * layout.size, layout.fixed_size)
        try:
            for gpu in dict.fromkeys(gpus):
                self.buffers[gpu.ordinal] = Buffer.on_device(gpu, size)
                with operation(gpu, None) as work:
                    kernels.load(gpu)
                    work.fill(self.buffers[gpu.ordinal].view(*blank), 0)
            if not gpus:
                self.buffers[None] = Buffer.pageable(size)
                self._bytes = self.buffers[None].bytes()
                self.buffers[None].view(*blank).bytes()[:] = 0
        except BaseException:
            self.close()
            raise

    def region(self, gpu: int | None, page: int, number: int, length: int) -> Region:
        """One tensor in one page."""
        tensor, layout = self.layout.tensors[number], self.layout
        start, shape = page * layout.size + layout.offsets[number], tensor.at_length(length)
        return Region(self.buffers[gpu], (), tensor.dtype).view(start, shape, self._strides[number])

    def array(self, page: int, number: int, length: int) -> Array:
        """The same on the CPU."""
        tensor, layout = self.layout.tensors[number], self.layout
        start, shape = page * layout.size + layout.offsets[number], tensor.at_length(length)
        return np.ndarray(shape, tensor.dtype, self._bytes, start, self._strides[number])

    def close(self) -> None:
        self.buffers = {}
        self._bytes = np.empty(0, np.uint8)


def _strides(tensor: StateTensor, slice_size: int) -> Strides:
    packed = packed_strides(tensor.at_length(1), tensor.dtype.itemsize)
    return tuple(slice_size if n == FREE else s for n, s in zip(tensor.shape, packed, strict=True))
