"""A stand-in for TensorRT over the simulated driver, computing with ONNX's reference runtime.

It keeps TensorRT's traps: failure is `None` or `False` with the reason only in the log, and a
refused shape leaves the old one in force. Every public name here is checked against the real
libraries by tests/libraries; names that start with an underscore are the simulation's own.
"""

import json
import math
import weakref
from enum import IntEnum

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.simulation.driver import Failure

__version__ = None
_driver = None
_is_rtx = False
_capturable = True
_format = "Row major linear FP32 format (kLINEAR)"

DataType = IntEnum("DataType", "FLOAT HALF BF16 INT8 UINT8 INT32 INT64 BOOL FP8")
TensorIOMode = IntEnum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = IntEnum("TensorLocation", "DEVICE HOST")
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
ExecutionContextAllocationStrategy = IntEnum("ExecutionContextAllocationStrategy", "USER_MANAGED")
DynamicShapesKernelSpecializationStrategy = IntEnum(
    "DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE"
)
_RENAMED = {"FLOAT16": "HALF", "BFLOAT16": "BF16", "FLOAT8E4M3FN": "FP8"}
_MAGIC = b"ftrt"


def _succeeds(logger, name):
    try:
        _driver.enter(name, slow=True)
    except Failure as failure:
        logger.log(ILogger.Severity.ERROR, f"{name}: {failure.args[0].name}")
        return False
    return True


def _count(thing):
    """TensorRT frees an object with its last reference, which needs the device to be current."""
    driver = _driver
    handle = driver.create(type(thing).__name__)

    def free():
        driver.enter(f"Destroy {driver.live.pop(handle)}", slow=True)

    weakref.finalize(thing, free)


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")


class ITensor:
    is_shape_tensor = False
    name = shape = dtype = None

    def __init__(self, value):
        tensor = value.type.tensor_type
        self._dims = tensor.shape.dim
        self._numpy = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        type_name = onnx.TensorProto.DataType.Name(tensor.elem_type)
        self.name = value.name
        self.shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in self._dims)
        self.dtype = DataType[_RENAMED.get(type_name, type_name)]

    def get_dimension_name(self, index):
        return self._dims[index].dim_param or None


class INetworkDefinition:
    @property
    def num_inputs(self):
        return len(self._model.graph.input)

    def get_input(self, index):
        return ITensor(self._model.graph.input[index])


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse(self, model, path=None):
        try:
            self._network._model = onnx.load_from_string(model)
            onnx.checker.check_model(self._network._model)
        except Exception as error:
            self._error, self.num_errors = str(error), 1
        return not self.num_errors

    def get_error(self, index):
        return self._error


class IOptimizationProfile:
    def __init__(self):
        self._ranges = {}

    def set_shape(self, input, min, opt, max):
        self._ranges[input] = (min, opt, max)


class IBuilderConfig:
    def __init__(self):
        self._ranges = {}

    def add_optimization_profile(self, profile):
        self._ranges = profile._ranges
        return 0


class Builder:
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if _succeeds(self._logger, "build_serialized_network"):
            return _serialize(network._model.SerializeToString(), config._ranges)
        return None


def _serialize(model, ranges):
    return _MAGIC + json.dumps({"model": model.hex(), "ranges": ranges}).encode()


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        try:
            content = json.loads(plan[len(_MAGIC) :])
        except ValueError:
            self._logger.log(ILogger.Severity.ERROR, "Serialization assertion failed")
            return None
        if not _succeeds(self._logger, "deserialize_cuda_engine"):
            return None
        return ICudaEngine(self._logger, bytes.fromhex(content["model"]), content["ranges"])


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class ICudaEngine:
    def __init__(self, logger, model, ranges):
        model = onnx.load_from_string(model)
        self._logger = logger
        self._ranges = ranges
        self._evaluator = ReferenceEvaluator(model)
        self._data_dependent = any(node.op_type == "NonZero" for node in model.graph.node)
        self._inputs = {value.name: ITensor(value) for value in model.graph.input}
        self._outputs = {value.name: ITensor(value) for value in model.graph.output}
        self._tensors = self._inputs | self._outputs
        _count(self)

    @property
    def device_memory_size_v2(self):
        return self._activations([self.get_tensor_profile_shape(n, 0)[2] for n in self._inputs])

    def _activations(self, shapes):
        return 1024 + sum(map(math.prod, shapes))

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return TensorLocation.DEVICE

    def get_tensor_format_desc(self, name):
        return _format

    def get_tensor_dtype(self, name):
        return self._tensors[name].dtype

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_profile_shape(self, name, profile_index):
        return self._ranges.get(name, [self._inputs[name].shape] * 3)

    def create_runtime_config(self):
        assert _is_rtx
        return IRuntimeConfig()

    def create_execution_context(self, settings):
        assert isinstance(settings, IRuntimeConfig) == _is_rtx
        if _succeeds(self._logger, "create_execution_context"):
            return IExecutionContext(self)
        return None

    def _run(self, feed):
        with np.errstate(all="ignore"):
            return dict(zip(self._outputs, self._evaluator.run(None, feed), strict=True))


class IExecutionContext:
    def __init__(self, engine):
        self._engine = engine
        self._shapes = {}
        self._addresses = {}
        self._has_run = None
        _count(self)

    def set_device_memory(self, memory, size):
        self._activations = (memory, size)

    def update_device_memory_size_for_shapes(self):
        return self._engine._activations([self._shapes[name] for name in self._engine._inputs])

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return bool(memory)

    def set_input_shape(self, name, shape):
        low, _, high = self._engine.get_tensor_profile_shape(name, 0)
        if not all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True)):
            self._engine._logger.log(ILogger.Severity.ERROR, "outside the profile")
            return False
        self._shapes = self._shapes | {name: shape}
        return True

    def infer_shapes(self):
        inputs = self._engine._inputs
        try:
            feed = {name: np.zeros(self._shapes[name], inputs[name]._numpy) for name in inputs}
            self._shapes |= {n: out.shape for n, out in self._engine._run(feed).items()}
        except Exception as error:
            self._engine._logger.log(ILogger.Severity.ERROR, f"inferShapes: {error}")
            raise RuntimeError("infer_shapes error code: -1") from None
        return []

    def get_tensor_shape(self, name):
        return (1, -1) if self._engine._data_dependent else self._shapes[name]

    def is_stream_capturable(self, stream):
        assert _is_rtx
        return _capturable

    def execute_async_v3(self, stream_handle):
        if not _succeeds(self._engine._logger, "execute_async_v3"):
            return False
        driver, shapes = _driver, self._shapes
        capturing = driver.live[stream_handle].recording is not None
        if capturing and (self._has_run != shapes or not _capturable):
            self._engine._logger.log(ILogger.Severity.ERROR, "not permitted when capturing")
            return False
        self._has_run = shapes
        reference = weakref.ref(self)

        def work():
            context = reference()
            if context is None:
                driver.violations.append("a context was destroyed before its work ran")
            elif capturing and not _is_rtx and context._shapes != shapes:
                driver.violations.append("a graph ran after its context changed shape")
            else:
                context._compute(shapes)

        driver.enqueue(stream_handle, work)
        return True

    def _compute(self, shapes):
        def tensor(name):
            dtype = self._engine._tensors[name]._numpy
            size = math.prod(shapes[name]) * dtype.itemsize
            return _driver.memory(self._addresses[name], size).view(dtype).reshape(shapes[name])

        address, size = self._activations
        _driver.memory(address, size)
        if size < self._engine._activations([shapes[name] for name in self._engine._inputs]):
            _driver.violations.append("too little activation memory")
        outputs = self._engine._run({name: tensor(name) for name in self._engine._inputs})
        for name, output in outputs.items():
            tensor(name)[...] = output
