"""Another library's streams and arrays, made of bare driver calls, simulated or real."""

import ctypes
import os
import threading
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

from asynctrt import Tensor
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import api, call
from asynctrt.cuda.stream import Event, Stream
from asynctrt.memory import dlpack, kernels, reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.fence import Fence

# compute-sanitizer makes some calls wait for their stream, so under it a latch must give way.
_SANITIZED = bool(os.environ.get("UNDER_COMPUTE_SANITIZER"))
_PATIENCE = 0.3 if _SANITIZED else 10


@contextmanager
def latch(stream):
    """Hold a stream until the block is left, so that what follows on it is surely in flight."""
    gpu = get_device(0)
    flag = off_the_loop(_ready_for_a_latch, gpu)
    value = ctypes.c_uint32.from_address(flag.address)
    value.value = 0
    with gpu:
        call("cuStreamWaitValue32", stream, flag.address, 1, 0)
        passed = Event()
        passed.record(stream)
    watchdog = threading.Timer(_PATIENCE, setattr, (value, "value", 1))
    watchdog.start()
    try:
        yield
    finally:
        waited_in_vain, value.value = value.value, 1
        watchdog.cancel()
        off_the_loop(_finish, gpu, passed)
        if waited_in_vain and _SANITIZED:
            pytest.skip("the sanitizer waited for the held stream")
    assert not waited_in_vain, "something waited for the held stream"


def _ready_for_a_latch(gpu):
    """A free or a module's load waits for the whole device, so none may be outstanding."""
    with gpu:
        kernels.load(gpu)
    reclaim.flush()
    return Buffer.pinned(gpu, 4)


def _finish(gpu, event):
    with gpu:
        event.synchronize()
        event.close()


def off_the_loop(function, *arguments):
    """Block on a call, but make it in another thread, where the simulation allows slow ones."""
    outcome = []

    def run():
        try:
            outcome.append((function(*arguments), None))
        except BaseException as error:
            outcome.append((None, error))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    result, error = outcome.pop()
    if error:
        raise error
    return result


def on_gpu(array, device="cuda"):
    return off_the_loop(Tensor.from_numpy(array).to, device)


def values(tensor):
    return off_the_loop(tensor.numpy)


@contextmanager
def raw_stream():
    with get_device(0):
        stream = Stream()
    try:
        yield int(stream)
    finally:
        with get_device(0):
            stream.close()


@contextmanager
def copied_bytes():
    """Counts the bytes uploaded and downloaded. A batch of plain host arrays may hide them."""
    counts = Counter()

    def counting(name, original):
        def copy(*arguments):
            counts[name] += arguments[2]
            return original(*arguments)

        return copy

    with pytest.MonkeyPatch.context() as patch:
        for name in ("HtoD", "DtoH"):
            function = f"cuMemcpy{name}Async"
            patch.setattr(api(), function, counting(name, getattr(api(), function)))
        yield counts


class ForeignArray:
    """It holds zeros until `stream` reaches the copy that writes its values."""

    def __init__(self, array, device="cuda"):
        self._values = on_gpu(array, device)
        self._memory = on_gpu(np.zeros_like(array), device)
        self.stream = None

    def produce(self, stream):
        self.stream = stream
        with self._memory._region.device:
            addresses = self._memory.address, self._values.address
            call("cuMemcpyDtoDAsync", *addresses, self._memory.nbytes, stream)
        return self


class InterfaceArray(ForeignArray):
    @property
    def __cuda_array_interface__(self):
        memory = self._memory
        return {
            "version": 3,
            "shape": memory.shape,
            "typestr": memory.dtype.str,
            "data": (memory.address, False),
            "stream": self.stream,
        }


class DLPackArray(ForeignArray):
    """From before DLPack had versions."""

    def __dlpack_device__(self):
        return self._memory.__dlpack_device__()

    def __dlpack__(self, stream=None):
        if self.stream is not None:
            Fence(get_device(0), self.stream).hold_back(stream)
        return dlpack.write(self._memory._region, self, None)
