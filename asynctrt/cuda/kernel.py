"""A kernel, loaded for the life of the process."""

import ctypes

from asynctrt.cuda.driver import call, release
from asynctrt.cuda.stream import Stream
from asynctrt.spec import Array

THREADS = 256


class Kernel:
    """Loading is slow: the driver compiles PTX, and may wait for the device to be idle."""

    def __init__(self, image: bytes, name: str) -> None:
        self.module = call("cuModuleLoadData", image + b"\0")
        try:
            self._function = call("cuModuleGetFunction", self.module, name.encode())
        except BaseException:
            release("cuModuleUnload", self.module)
            raise

    def launch(self, stream: Stream, blocks: int, argument: Array) -> None:
        """Run `blocks` blocks of THREADS threads. The one argument is passed by value."""
        pointer = ctypes.c_void_p(argument.ctypes.data)
        shape = (blocks, 1, 1, THREADS, 1, 1)
        address = ctypes.addressof(pointer)
        call("cuLaunchKernel", self._function, *shape, 0, stream.handle, address, 0)
