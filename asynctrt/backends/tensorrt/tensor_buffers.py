"""The pinned and the device buffers that a slot has for its inputs and outputs."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import accumulate

import numpy as np

from asynctrt.backends.protocol import Port
from asynctrt.backends.tensorrt.survey import Survey
from asynctrt.cuda.device import Device
from asynctrt.memory import reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.policy import POLICY
from asynctrt.spec import Array, Shape, TensorSpec

_ALIGNMENT = 256


class TensorBuffers:
    def __init__(self, spec: TensorSpec, host: Buffer, device: Buffer) -> None:
        self.spec, self.host, self.device = spec, host, device
        self.lent: Buffer | None = None
        """This buffer takes the place of `host` for one launch."""
        self._bytes = self._last_array = host.bytes()

    def size(self, shape: Shape) -> int:
        return math.prod(shape) * self.spec.dtype.itemsize

    def array(self, shape: Shape) -> Array:
        if self.lent is not None:
            lent, self.lent = self.lent, None
            return np.ndarray(shape, self.spec.dtype, lent.block.bytes())
        array = self._last_array
        if array.shape != shape or array.dtype is not self.spec.dtype:
            array = self._last_array = np.ndarray(shape, self.spec.dtype, self._bytes)
        return array

    def port(self, shape: Shape) -> Port:
        size, host = self.size(shape), self.lent or self.host
        return Port(host.view(0, size), self.device.view(0, size), shape, self.spec.dtype)

    def grow(self, size: int) -> None:
        """By half as much again at least, so that it happens seldom. Contents are not kept."""
        for buffer in (self.host, self.device):
            if size > buffer.size:
                reclaim.start()
                buffer.resize(max(size, buffer.size * 3 // 2))
                self._bytes = self._last_array = self.host.bytes()

    def close(self) -> None:
        del self._bytes, self._last_array
        self.lent = None
        self.host.close()
        self.device.close()


class BufferGroup:
    """A slot's inputs, or its outputs. The small ones lie side by side, and are copied as one."""

    def __init__(
        self,
        stack: ExitStack,
        device: Device,
        specs: Sequence[TensorSpec],
        sizes: Sequence[int],
        survey: Survey,
        shared: "BufferGroup | None" = None,
    ) -> None:
        """With `shared`, it uses that one's device memory."""

        def allocate(size: int, theirs: Buffer | None, name: str = "") -> tuple[Buffer, Buffer]:
            host = Buffer.pageable(size) if name in survey.unpinned else Buffer.pinned(device, size)
            stack.enter_context(closing(host))
            own = theirs.view(0, size) if theirs else Buffer.on_device(device, size)
            return host, stack.enter_context(closing(own))

        unpacked = {*survey.growing, *survey.resident}
        offsets, total = _packed(sizes, [spec.name not in unpacked for spec in specs])
        self.pack: tuple[Buffer, Buffer] | None = None
        if total:
            self.pack = allocate(total, shared.pack[1] if shared and shared.pack else None)
            self.pack[0].bytes()[:] = 0  # Rows that only pad a batch are uploaded with the rest.
        self.all: list[TensorBuffers] = []
        for index, (spec, size) in enumerate(zip(specs, sizes, strict=True)):
            if self.pack and index in offsets:
                host, own = (whole.view(offsets[index], size) for whole in self.pack)
            else:
                host, own = allocate(size, shared.all[index].device if shared else None, spec.name)
            self.all.append(stack.enter_context(closing(TensorBuffers(spec, host, own))))
        self.apart = [(n, tensor) for n, tensor in enumerate(self.all) if n not in offsets]
        self.moved = [
            (n, tensor) for n, tensor in self.apart if tensor.spec.name not in survey.resident
        ]
        """Those of them that are not state."""

    @property
    def buffers(self) -> list[Buffer]:
        """One for each block."""
        return [*(self.pack or ()), *(b for _, p in self.apart for b in (p.host, p.device))]


def _packed(sizes: Sequence[int], may_be: Sequence[bool]) -> tuple[dict[int, int], int]:
    """The offset of each tensor in the pack, and its size."""
    small = [n for n, size in enumerate(sizes) if 0 < size <= POLICY.small_tensor and may_be[n]]
    small.sort(key=sizes.__getitem__)
    ends = accumulate(sizes[n] + -sizes[n] % _ALIGNMENT for n in small)
    *starts, total = [0, *(end for end in ends if end <= POLICY.most_packed)]
    return (dict(zip(small, starts, strict=False)), total) if len(starts) > 1 else ({}, 0)
