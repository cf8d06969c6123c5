"""Engines and execution contexts."""

import ctypes
import json
import math
import weakref
from contextlib import contextmanager, nullcontext

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.simulation.tensorrt.common import (
    HEADER,
    DynamicShapesKernelSpecializationStrategy,
    EngineStat,
    ILogger,
    ITensor,
    TensorIOMode,
    TensorLocation,
    count,
    fail,
    has_room_for_a_context,
    raise_without_the_gil,
    starts,
    state,
    succeeds,
)
from tests.simulation.tensorrt.operators import LSTM, Gather, GatherElements, Loop


class Runtime:
    engine_host_code_allowed = False

    def __init__(self, logger):
        """If CUDA does not start, an object is made all the same."""
        vars(self).update(_logger=logger, _is_hollow=not starts(logger, "Runtime"))
        state.runtimes.add(self)
        if self._is_hollow:
            weakref.finalize(
                self, state.driver.violations.append, "a hollow runtime was destructed"
            )

    def __setattr__(self, name, value):
        assert not self._is_hollow, "a segmentation fault"
        vars(self)[name] = value

    def deserialize_cuda_engine(self, plan):
        try:
            content = json.loads(bytes(plan[HEADER.size :]))
        except ValueError:
            return fail(self._logger, "Serialization assertion failed") or None
        if ".".join(map(str, HEADER.unpack_from(plan)[3:6])) != state.version:
            return fail(self._logger, "Version tag does not match") or None
        if not state.plugins.issuperset(content.get("plugins", ())):
            return fail(self._logger, "IPluginCreator not found in Plugin Registry") or None
        if content.get("has_code") and not self.engine_host_code_allowed:
            return fail(self._logger, "Cannot deserialize engine with host code") or None
        if content.get("needs_dla"):
            return fail(self._logger, "Cannot create DLA engine: no core is available") or None
        if not succeeds(self._logger, "deserialize_cuda_engine"):
            return None
        return ICudaEngine(self._logger, content)


class IRuntimeCache:
    """As in 1.4, if the first kernels that it specialises are for one row, it uses them for any
    number, and they compute only the first. Nor may any launch overlap a shape's first."""

    def __init__(self):
        self._shapes, self._first_rows = set(), None
        self._users = []  # For each launch under way, whether it compiles.

    @contextmanager
    def _in_use(self, shapes):
        self._users.append(compiles := str(shapes) not in self._shapes)
        if len(self._users) > 1 and any(self._users):
            state.driver.violations.append("a launch overlapped a compile, which is fatal")
        try:
            if compiles:
                state.on_compile(shapes)
                self._shapes.add(str(shapes))
                state.events.append(("compiled", shapes))
            yield
        finally:
            self._users.remove(compiles)

    def serialize(self):
        return json.dumps([sorted(self._shapes), self._first_rows]).encode()

    def deserialize(self, blob):
        shapes, self._first_rows = json.loads(blob)
        self._shapes = set(shapes)
        return True

    def reset(self):
        state.emptied.append(len(self._shapes))
        self.__init__()
        return True


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class IOutputAllocator:
    pass


class IProfiler:
    pass


class ISerializationConfig:
    def __init__(self, is_stripped):
        self._is_stripped = is_stripped

    def get_flag(self, flag):
        return self._is_stripped


class ICudaEngine:
    refittable = False
    name = ""

    def __init__(self, logger, content):
        model = onnx.load_from_string(bytes.fromhex(content["model"]))
        self._logger = logger
        self._profiles = content["profiles"]
        self.refittable = content.get("refittable", False)
        self.name = content.get("name", "Unnamed Network 0")
        self._stripped, self._streamable = content.get("stripped", -1), content.get("streamable", 0)
        self._aliases = content.get("aliases", {})
        self._convolves = any(node.op_type == "Conv" for node in model.graph.node)
        self._use(model)
        self._data_dependent = {n.output[0] for n in model.graph.node if n.op_type == "NonZero"}
        self._inputs = {value.name: ITensor(value, model) for value in model.graph.input}
        self._outputs = {value.name: ITensor(value, model) for value in model.graph.output}
        self._tensors = self._inputs | self._outputs
        self._data = [name for name, tensor in self._inputs.items() if not tensor.is_shape_tensor]
        count(self)

    def _use(self, model):
        self._model = model
        self._evaluator = ReferenceEvaluator(model, new_ops=[LSTM, Gather, GatherElements, Loop])

    @property
    def device_memory_size_v2(self):
        return max(
            self._activations([self.get_tensor_profile_shape(name, n)[2] for name in self._data])
            for n in range(len(self._profiles))
        )

    @property
    def streamable_weights_size(self):
        if not self._streamable:
            fail(self._logger, "This engine was not built with weight streaming support")
        return self._streamable

    def get_engine_stat(self, stat):
        assert stat == EngineStat.STRIPPED_WEIGHTS_SIZE
        if self._stripped < 0:
            message = (
                "EngineStat::kSTRIPPED_WEIGHTS_SIZE is queried but this engine is not stripped"
            )
            self._logger.log(ILogger.Severity.WARNING, message)
        return self._stripped

    def create_serialization_config(self):
        return ISerializationConfig(self._stripped >= 0)

    def _activations(self, shapes):
        return 1024 + sum(map(math.prod, shapes))

    def _rows(self, shapes):
        """The longest of the inputs' first free axes, or 0 if they have none."""
        tensors = [(self._inputs[name].shape, shapes[name]) for name in self._data]
        return max([own[shape.index(-1)] for shape, own in tensors if -1 in shape], default=0)

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    @property
    def num_optimization_profiles(self):
        return len(self._profiles)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_aliased_input_tensor(self, name):
        return self._aliases.get(name)

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self._tensors[name].is_shape_tensor else TensorLocation.DEVICE

    def get_tensor_format_desc(self, name, profile_index):
        assert profile_index in range(self.num_optimization_profiles)
        return state.formats.get(profile_index, "Row major linear FP32 format (kLINEAR)")

    def get_tensor_dtype(self, name):
        return self._tensors[name].dtype

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_profile_shape(self, name, profile_index):
        return self._profiles[profile_index].get(name, [self._inputs[name].shape] * 3)

    def get_tensor_profile_values(self, profile_index, name):
        return self._profiles[profile_index][name]

    def create_runtime_config(self):
        assert state.is_rtx
        return IRuntimeConfig()

    def create_execution_context(self, settings):
        assert isinstance(settings, IRuntimeConfig) == state.is_rtx
        if not has_room_for_a_context():
            return fail(self._logger, "OutOfMemory") or None
        if succeeds(self._logger, "create_execution_context"):
            if state.is_rtx:
                state.driver.end_others_captures()
            return IExecutionContext(self, settings if state.is_rtx else None)
        return None

    def _run(self, feed):
        with np.errstate(all="ignore"):
            return dict(zip(self._outputs, self._evaluator.run(None, feed), strict=True))


class _InvalidDims:
    def __iter__(self):
        raise ValueError("__len__() should return >= 0")


class IExecutionContext:
    _profiler = None

    @property
    def profiler(self):
        return self._profiler

    @profiler.setter
    def profiler(self, profiler):
        assert profiler is not None, "TensorRT refuses to take a profiler off"
        self._profiler = profiler

    enqueue_emits_profile = True

    def __init__(self, engine, config):
        self._engine = engine
        self._kernels = config and config._cache
        self._specialises = config is not None and (
            config.dynamic_shapes_kernel_specialization_strategy
            != DynamicShapesKernelSpecializationStrategy.NONE
        )
        self._profile = 0
        self._shapes = {}
        self._addresses = {}
        self._allocators = {}
        self._has_run = self._inferred = None
        count(self)

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not has_room_for_a_context():  # It loads the profile's layers.
            raise_without_the_gil("Error in set optimization profile async.")
        self._profile = profile_index
        return True

    def set_device_memory(self, memory, size):
        self._activations = (memory, size)

    def update_device_memory_size_for_shapes(self):
        return self._engine._activations([self._shapes[name] for name in self._engine._data])

    def set_tensor_address(self, name, memory):
        self._addresses = self._addresses | {name: memory}
        return bool(memory)

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = weakref.ref(output_allocator)
        return True

    def set_input_shape(self, name, shape):
        if not self._allows(name, shape):
            return fail(self._engine._logger, "outside the profile")
        self._shapes = self._shapes | {name: shape}
        return True

    def infer_shapes(self):
        if not self._infer("inferShapes"):
            raise_without_the_gil("infer_shapes error code: -1")
        return []

    def get_tensor_shape(self, name):
        if not self._infer("getTensorShape"):
            return _InvalidDims()
        return (1, -1) if name in self._engine._data_dependent else self._shapes[name]

    def _infer(self, caller):
        engine, values = self._engine, self._values(self._addresses)
        given = [self._shapes.get(name) for name in engine._data], str(values)
        if given == self._inferred:
            return True
        try:
            feed = {n: np.zeros(self._shapes[n], engine._inputs[n]._numpy) for n in engine._data}
            assert all(self._allows(name, given.flat) for name, given in values.items())
            self._shapes = self._shapes | {
                n: o.shape for n, o in engine._run(feed | values).items()
            }
        except Exception as error:
            return fail(engine._logger, f"IExecutionContext::{caller}: {error}")
        self._inferred = given
        return True

    def is_stream_capturable(self, stream):
        assert state.is_rtx
        return state.capturable

    def execute_async_v3(self, stream_handle):
        with self._kernels._in_use(self._shapes) if self._kernels else nullcontext():
            return self._execute(stream_handle)

    def _execute(self, stream_handle):
        logger, driver, shapes = self._engine._logger, state.driver, self._shapes
        if not succeeds(logger, "execute_async_v3"):
            return False
        capturing = driver.live[stream_handle].recording is not None
        blocks = self._engine._data_dependent
        if capturing and (self._has_run != shapes or blocks or not state.capturable):
            return fail(logger, "not permitted when capturing")
        self._has_run = shapes
        for output, aliased in self._engine._aliases.items():
            if self._addresses[output] != self._addresses[aliased]:
                return fail(logger, f"{aliased} and {output} should alias")
        rows = self._specialises and self._engine._rows(shapes)
        if rows and self._kernels._first_rows is None:
            self._kernels._first_rows = rows
        is_wrong = rows > 1 and self._kernels._first_rows == 1
        reference, addresses = weakref.ref(self), self._addresses

        def work():
            context = reference()
            if context is None:
                driver.violations.append("a context was destroyed before its work ran")
            elif capturing and not state.is_rtx and context._shapes != shapes:
                driver.violations.append("a graph ran after its context changed shape")
            else:
                is_early = itself().starts_early
                return context._compute(shapes, addresses, capturing, is_wrong, is_early)
            return None

        # On Hopper, its convolutions can read too early, unless events lie between the kernels.
        is_exposed = state.is_rtx and driver.capability == (9, 0) and self._engine._convolves
        work.starts_early, itself = is_exposed and self.profiler is None, weakref.ref(work)
        first, last = (addresses[name] for name in (*self._engine._tensors,)[:: len(addresses) - 1])
        work.operands = first, 12345, self._activations[0], last  # A size, and a side operand.
        if self.profiler is not None and (capturing or self.enqueue_emits_profile):
            driver.violations.append("a profiler slows a graph, or waits for the run")
        if blocks:
            driver.cuStreamSynchronize(stream_handle)
            return work()
        driver.enqueue(stream_handle, work)
        return True

    def _allows(self, name, lengths):
        low, _, high = self._engine.get_tensor_profile_shape(name, self._profile)
        return all(a <= n <= b for a, n, b in zip(low, lengths, high, strict=True))

    def _values(self, addresses):
        """Read at each run, as they are where a shape tensor is also used on the device."""
        values = {}
        for name, tensor in self._engine._inputs.items():
            if tensor.is_shape_tensor:
                raw = ctypes.string_at(
                    addresses[name], math.prod(tensor.shape) * tensor._numpy.itemsize
                )
                values[name] = np.frombuffer(raw, tensor._numpy).reshape(tensor.shape)
        return values

    def _compute(self, shapes, addresses, captured, is_wrong, is_early):
        engine, driver = self._engine, state.driver

        def tensor(name, address, shape):
            dtype = engine._tensors[name]._numpy
            return (
                driver.memory(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
            )

        driver.memory(*self._activations)
        if self._activations[1] < engine._activations([shapes[name] for name in engine._data]):
            driver.violations.append("too little activation memory")
        feed = {name: tensor(name, addresses[name], shapes[name]) for name in engine._data}
        state.launches.append((self._profile, *(array.shape for array in feed.values())))
        outputs = {n: np.array(o) for n, o in engine._run(feed | self._values(addresses)).items()}
        for output in outputs.values() if is_wrong else ():
            output[1:] = 0
        for output in outputs.values() if is_early else ():
            output += 1
        state.tamper(self, captured, outputs)
        for name, output in outputs.items():
            address = addresses[name]
            if name in engine._data_dependent:
                allocator = self._allocators[name]()
                address = allocator.reallocate_output_async(name, address, output.nbytes, 256, 0)
                if not address:
                    return fail(engine._logger, "the output allocator failed")
                allocator.notify_shape(name, output.shape)
            tensor(name, address, output.shape)[...] = output
        return True
