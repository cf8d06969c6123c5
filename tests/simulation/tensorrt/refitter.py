"""Refitter."""

import ctypes

import numpy as np
import onnx

from tests.simulation.driver import SimulatedStream
from tests.simulation.tensorrt.common import (
    count,
    data_type,
    no_object,
    shape_inputs,
    state,
    succeeds,
)


class Weights:
    dtype = size = None

    def __init__(self, dtype, ptr, count):
        self.dtype, self._address, self.size = dtype, ptr, count


class Refitter:
    def __init__(self, engine, logger):
        if not succeeds(logger, "createInferRefitter"):
            raise no_object()
        self._engine, self._logger, self._given = engine, logger, {}
        self._model = onnx.load_from_string(engine._model.SerializeToString())
        built_in = shape_inputs(self._model)
        self._tensors = {t.name: t for t in self._model.graph.initializer if t.name not in built_in}
        count(self)

    def get_all_weights(self):
        return list(self._tensors)

    def get_missing_weights(self):
        """Weights whose names begin with "fused" go together."""
        fused = {name for name in self._tensors if name.startswith("fused")}
        return sorted(fused - set(self._given)) if fused & set(self._given) else []

    def get_weights_prototype(self, name):
        tensor = self._tensors[name]
        return Weights(data_type(tensor.data_type), 0, int(np.prod(tensor.dims)))

    def set_named_weights(self, name, weights):
        old = onnx.numpy_helper.to_array(self._tensors[name])

        def read():  # Late, as TensorRT does.
            raw = ctypes.string_at(weights._address, old.nbytes)
            return np.frombuffer(raw, old.dtype).reshape(old.shape)

        self._given[name] = read
        return True

    def refit_cuda_engine(self):
        driver = state.driver
        if any(isinstance(s, SimulatedStream) and s.work for s in list(driver.live.values())):
            driver.violations.append("a refit with work in flight")
        if not succeeds(self._logger, "refit_cuda_engine"):
            return False
        for name, read in self._given.items():
            self._tensors[name].CopyFrom(onnx.numpy_helper.from_array(read(), name))
        self._engine._use(self._model)
        return True


class OnnxParserRefitter:
    def __init__(self, refitter, logger):
        self._refitter = refitter

    def refit_from_bytes(self, model, path=None):
        for tensor in onnx.load_from_string(model).graph.initializer:
            if tensor.name in self._refitter._tensors:
                self._refitter._given[tensor.name] = lambda t=tensor: onnx.numpy_helper.to_array(t)
        return True
