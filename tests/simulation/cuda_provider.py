"""ONNX Runtime's CUDA provider: a session on the CPU, with bindings to the simulated memory."""

import math
import weakref

import numpy as np
import onnxruntime

from asynctrt.backends import cpu
from asynctrt.backends.cuda_provider import CUDA
from asynctrt.cuda.driver import api, call


class Value:
    def __init__(self, array):
        self._shape, self._address = array.shape, int(call("cuMemAlloc", max(array.nbytes, 1)))
        api().memory(self._address, array.nbytes)[:] = np.frombuffer(array.tobytes(), np.uint8)
        weakref.finalize(self, api().discard, self._address)

    def shape(self):
        return list(self._shape)

    def data_ptr(self):
        return self._address


class Binding:
    def __init__(self):
        self.feed, self.names, self.values = {}, [], []
        self.bind_cpu_input = self.feed.__setitem__

    def bind_input(self, name, device, ordinal, dtype, shape, address):
        assert (device, ordinal) == ("cuda", api().find(address)[0].ordinal)
        content = api().memory(address, math.prod(shape) * np.dtype(dtype).itemsize)
        self.feed[name] = content.view(dtype).reshape(shape)

    def bind_output(self, name, device, ordinal):
        self.names.append(name)

    def get_outputs(self):
        return self.values


class Session:
    io_binding = Binding

    def __init__(self, session, providers):
        self._session, self.get_providers = session, lambda: providers

    def __getattr__(self, name):
        return getattr(self._session, name)

    def run_with_iobinding(self, binding):
        binding.values = list(map(Value, self._session.run(binding.names, binding.feed)))


def install(patch, *, starts=True):
    def new_session(model, settings, chosen=(cpu.CPU,)):
        has_cuda = starts and chosen[0][0] == CUDA
        return Session(real(model, settings), [CUDA] * has_cuda + [cpu.CPU])

    real = cpu.new_session
    patch.setattr(cpu, "new_session", new_session)
    patch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, cpu.CPU])
