"""The pinned and the device buffer that a slot has for one input or output."""

import math

import numpy as np

from asynctrt.backends.protocol import Port
from asynctrt.cuda.device import Device
from asynctrt.memory import reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.spec import Array, Shape, TensorSpec


class Pair:
    def __init__(
        self, device: Device, spec: TensorSpec, size: int, shared: "Pair | None" = None
    ) -> None:
        """With `shared`, it uses that pair's device buffer."""
        self.spec = spec
        self.host = Buffer.pinned(device, size)
        try:
            self.device: Buffer = (
                shared.device.view(0, size) if shared else Buffer.on_device(device, size)
            )
        except BaseException:
            self.host.close()
            raise
        self._bytes = self._last_array = self.host.bytes()

    def size(self, shape: Shape) -> int:
        return math.prod(shape) * self.spec.dtype.itemsize

    def array(self, shape: Shape) -> Array:
        array = self._last_array
        if array.shape != shape or array.dtype is not self.spec.dtype:
            array = self._last_array = np.ndarray(shape, self.spec.dtype, self._bytes)
        return array

    def port(self, shape: Shape) -> Port:
        size = self.size(shape)
        return Port(self.host.view(0, size), self.device.view(0, size), shape, self.spec.dtype)

    def grow(self, size: int) -> None:
        """By half as much again at least, so that it happens seldom. Contents are not kept."""
        for buffer in (self.host, self.device):
            if size > buffer.size:
                reclaim.start()
                buffer.resize(max(size, buffer.size * 3 // 2))
                self._bytes = self._last_array = self.host.bytes()

    def close(self) -> None:
        del self._bytes, self._last_array
        self.host.close()
        self.device.close()
