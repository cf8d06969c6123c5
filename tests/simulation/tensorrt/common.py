"""The enumerations, the logger, plans, and the settings that tests may change."""

import json
import math
import struct
import weakref
from enum import IntEnum
from types import SimpleNamespace

import onnx

from tests.simulation.driver import Failure

state = SimpleNamespace()

DataType = IntEnum("DataType", "FLOAT HALF BF16 INT8 UINT8 INT32 INT64 BOOL FP8 INT4")
TensorIOMode = IntEnum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = IntEnum("TensorLocation", "DEVICE HOST")
BuilderFlag = IntEnum("BuilderFlag", "REFIT")
MemoryPoolType = IntEnum("MemoryPoolType", "WORKSPACE")
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
ExecutionContextAllocationStrategy = IntEnum("ExecutionContextAllocationStrategy", "USER_MANAGED")
DynamicShapesKernelSpecializationStrategy = IntEnum(
    "DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE"
)
EngineStat = IntEnum("EngineStat", "TOTAL_WEIGHTS_SIZE STRIPPED_WEIGHTS_SIZE")
SerializationFlag = IntEnum("SerializationFlag", "EXCLUDE_WEIGHTS")
HEADER = struct.Struct("<4s4xI4xQ4B")
_RENAMED = {"FLOAT16": "HALF", "BFLOAT16": "BF16", "FLOAT8E4M3FN": "FP8"}


def reset(driver, package, version):
    vars(state).update(
        driver=driver,
        is_rtx=package == "tensorrt_rtx",
        version=version,
        starts=True,  # Whether the driver is new enough for it.
        runtimes=weakref.WeakSet(),
        capturable=True,
        formats={},  # By profile, where it is not linear.
        exported={},  # The plugins that each library's getCreators gives.
        plugins=set(),
        on_build_step=lambda: None,
        on_compile=lambda shapes: None,  # Called while a launch writes to the runtime cache.
        most_contexts=math.inf,  # The memory has room for so many.
        tamper=lambda context, captured, outputs: None,  # To make the engine answer wrongly.
        launches=[],  # The profile and the shapes of each.
        events=[],
        emptied=[],  # How many shapes each runtime cache had when it was reset.
    )


def succeeds(logger, name):
    try:
        state.driver.enter(name, slow=True)
    except Failure as failure:
        return fail(logger, f"{name}: {failure.args[0].name}")
    return True


def fail(logger, message):
    logger.log(ILogger.Severity.ERROR, message)
    return False


def starts(logger, kind):
    problem = "API Usage Error (CUDA initialization failure with error: 35)"
    return state.starts or fail(logger, f"createInfer{kind}: Error Code 6: {problem}")


def raise_without_the_gil(message):
    """As the binding does where it has let go of it. Before 10.13, that kills the process."""
    if not state.is_rtx and tuple(map(int, state.version.split("."))) < (10, 13):
        state.driver.violations.append(f"a segmentation fault, in raising {message!r}")
        raise SystemError("the process has died")
    raise RuntimeError(message)


def has_room_for_a_context():
    return list(state.driver.live.values()).count("IExecutionContext") < state.most_contexts


def no_object():
    return TypeError("pybind11::init(): factory function returned nullptr")


def count(thing):
    """TensorRT frees an object with its last reference, which needs the device to be current."""
    driver, is_rtx = state.driver, state.is_rtx
    handle = driver.create(type(thing).__name__)

    def free():
        kind = driver.live.pop(handle)
        if is_rtx and kind == "IExecutionContext" and driver.end_others_captures():
            driver.violations.append("a context was destroyed in a capture, which is fatal")
        driver.enter(f"Destroy {kind}", slow=True)

    weakref.finalize(thing, free)


def serialize(model, *profiles, version=None, **flags):
    body = json.dumps({"model": model.hex(), "profiles": profiles or [{}], **flags}).encode()
    numbers = [*map(int, (version or state.version).split(".")), 0]
    magic = b"vtrt" if state.is_rtx else b"ftrt"
    return HEADER.pack(magic, 2, HEADER.size + len(body), *numbers) + body


def data_type(elem_type):
    name = onnx.TensorProto.DataType.Name(elem_type)
    return DataType[_RENAMED.get(name, name)]


def shape_inputs(model):
    """The names whose values decide shapes."""
    places = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0}
    return {node.input[places[node.op_type]] for node in model.graph.node if node.op_type in places}


def init_libnvinfer_plugins(logger, namespace):
    state.plugins.add("stock")
    return True


def get_plugin_registry():
    return IPluginRegistry()


class IPluginRegistry:
    @property
    def all_creators(self):
        return list(state.plugins)

    def load_library(self, plugin_path):
        """It has no logger of its own, so with no runtime its reasons are lost."""
        plugins = state.exported[plugin_path]
        if plugins is None:
            problem = "SymbolAddress for setLoggerFinder could not be loaded"
        elif known := state.plugins & plugins:
            problem = f"Cannot register the library as plugin creator of {known} exists already."
        else:
            state.plugins |= plugins
            return object()
        for runtime in list(state.runtimes)[:1]:
            fail(runtime._logger, problem)
        return None


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")


class ITensor:
    is_shape_tensor = name = shape = dtype = None

    def __init__(self, value, model):
        tensor = value.type.tensor_type
        self._dims = tensor.shape.dim
        self._numpy = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        self.name = value.name
        self.shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in self._dims)
        self.dtype = data_type(tensor.elem_type)
        self.is_shape_tensor = value.name in shape_inputs(model)

    def get_dimension_name(self, index):
        return self._dims[index].dim_param or None
