"""The pool's backend on the CPU, over ONNX Runtime."""

import ctypes
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import ml_dtypes
import numpy as np

from asynctrt.backends.protocol import Carry, Route, Slot, run_blocking
from asynctrt.cuda.device import Device
from asynctrt.errors import DeviceError, DeviceFullError, InputError, ModelError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import WeightFile
from asynctrt.graph.weights import not_refittable, with_new_weights
from asynctrt.planning.memory import check_early, input_sizes, plan_memory
from asynctrt.planning.plan import Plan
from asynctrt.planning.state import plan_state
from asynctrt.spec import FREE, Array, Decision, Shape, Shapes, TensorSpec, boxed, is_boxed

# One run already uses every core; a second slot covers the gap between runs.
DEFAULT_STREAMS = 2
CPU = "CPUExecutionProvider"

_BFLOAT16, _FLOAT8 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
# The dtypes that ONNX Runtime's numpy interface lacks, and ONNX's number for each.
_NOT_NUMPYS = {_BFLOAT16: 16, _FLOAT8: 17}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES: dict[str, np.dtype[Any]] = {
    **{f"tensor({name})": np.dtype(name) for name in (*_INTEGERS, "bool", "float16")},
    "tensor(string)": np.dtype(object),
    "tensor(float)": np.dtype(np.float32),
    "tensor(double)": np.dtype(np.float64),
    "tensor(bfloat16)": _BFLOAT16,
    "tensor(float8e4m3fn)": _FLOAT8,
}
# The class of ONNX Runtime's error seldom tells its cause, and its text does.
_NO_MEMORY = re.compile("failed to allocate|bad.alloc|out of memory", re.IGNORECASE)
_NODE_REFUSED = "Non-zero status code returned while running"
_FILES_IN_MEMORY = "add_external_initializers_from_files_in_memory"  # From version 1.24 on.
_PURPOSE = "running on the CPU"
_LOG_NOTHING = 4  # Failures reach the caller as exceptions; ONNX Runtime would print them too.


class CpuBackend:
    def __init__(self, plan: Plan, providers: Sequence[Any] = (CPU,)) -> None:
        source, options = plan.source, plan.options
        if not source.is_onnx:
            raise ModelError(
                f"{source} is a TensorRT engine, which runs only on a GPU; "
                "on the CPU, open the ONNX model that it was built from"
            )
        self._runtime, self._name, self._providers = runtime(), str(source), providers
        options.progress.begin("Loading the model")
        self._model = source.parsed(with_external=True) if options.refittable else None
        self._rewriter = plan.rewriter(for_gpu=False)
        check_early(options, source.size, None)
        data = self._rewriter.rewritten(source)
        if source.weight_files and not hasattr(self._runtime.SessionOptions, _FILES_IN_MEMORY):
            with source.private_copy(data) as path:
                self._session = self._load(str(path))
        else:
            self._session = self._load(data, source.weight_files)
        self.metadata = plan.metadata
        self.growing_outputs: Sequence[str] = ()  # The check for batching finds them by running.
        self.device = "cpu"
        self.gpu: Device | None = None
        self.gpus: Sequence[Device] = ()
        self.device_name = f"CPU, ONNX Runtime {self._runtime.__version__}"
        self.graphs = Decision(False, "CUDA graphs need a GPU")
        self.graph_shapes: Sequence[Shapes] = ()
        self.precaution = ""
        self.spread = 1
        self.prefers_few_shapes = self.has_too_many_shapes = False
        self.saturating: Shapes | None = None
        self.second_slots: Mapping[Slot, Slot] = {}
        self.survives_bad_values = True
        declared = [_describe(tensor) for tensor in self._session.get_inputs()]
        self.outputs = [_describe(tensor) for tensor in self._session.get_outputs()]
        self.profiles = plan.profiles
        self._needs_own_values = any(t.dtype in _NOT_NUMPYS for t in (*declared, *self.outputs))
        state = plan_state(options, self.profiles, self.outputs)
        # ONNX Runtime allocates activations and outputs as it runs, so they cannot be planned.
        self.memory = plan_memory(
            options,
            DEFAULT_STREAMS,
            weights=source.size,
            activations=None,
            buffers=sum(input_sizes(self.profiles)),
            pinned=0,
            pages=state.likely_layout() if state else None,
        )
        self.slots = [CpuSlot(self) for _ in range(self.memory.streams)]

    def run(self, arrays: Sequence[Array], values: Shapes) -> list[Array]:
        pairs = zip(self.profiles.data, arrays, strict=True)
        feed = {spec.name: a.item() if is_boxed(spec.dtype) else a for spec, a in pairs}
        feed |= self.shape_tensors(values)
        with self.explaining([array.shape for array in arrays]):
            if self._needs_own_values:
                return self._run_with_own_values(feed)
            return list(map(_as_array, self.outputs, self._session.run(None, feed)))

    def shape_tensors(self, values: Shapes) -> dict[str, Array]:
        pairs = zip(self.profiles.valued, values, strict=True)
        return {spec.name: np.array(own, spec.dtype).reshape(spec.shape) for spec, own in pairs}

    @contextmanager
    def explaining(self, given: Sequence[Shape]) -> Iterator[None]:
        """Around a run on data inputs of these shapes."""
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            shapes = {spec.name: own for spec, own in zip(self.profiles.data, given, strict=True)}
            if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
                problem = f"ONNX Runtime has too little memory for inputs {shapes}: {error}"
                raise DeviceFullError(problem) from MemoryError()
            if type(error).__name__ == "InvalidArgument" or _NODE_REFUSED in str(error):
                problem = f"the model cannot run on these inputs {shapes}: {error}"
                raise InputError(problem) from None
            raise DeviceError(f"ONNX Runtime failed on inputs {shapes}: {error!r}") from None

    def prepare_refit(self, weights: Mapping[str, Array]) -> Callable[[], None]:
        if self._model is None:
            raise not_refittable()
        model, _ = with_new_weights(self._model, weights)
        session = self._load(self._rewriter.rewrite(model))

        def apply() -> None:
            self._model, self._session = model, session

        return apply

    def output_shapes(self, shapes: Shapes) -> Shapes:
        zeros = [
            np.zeros(s, spec.dtype) for spec, s in zip(self.profiles.data, shapes, strict=False)
        ]
        return tuple(a.shape for a in run_blocking(self.slots[0], zeros, shapes[len(zeros) :]))

    def is_new(self, shapes: Shapes) -> bool:
        return False

    def forget_shapes(self) -> None:
        return

    def drop_graphs(self) -> None:
        return

    def close(self) -> None:
        self._session = self._model = None
        self.slots = []

    def _load(self, model: bytes | str, files: Mapping[str, WeightFile] | None = None) -> Any:
        settings = session_settings()
        try:
            if files:
                held = [file.path.read_bytes() for file in files.values()]
                getattr(settings, _FILES_IN_MEMORY)(list(files), held, list(map(len, held)))
            return new_session(model, settings, self._providers)
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot load {self._name}: {error}") from error

    def _run_with_own_values(self, feed: dict[str, Array]) -> list[Array]:
        value = self._runtime.OrtValue
        values = {
            name: value.ortvalue_from_numpy_with_onnx_type(
                array.view(f"u{array.itemsize}"), _NOT_NUMPYS[array.dtype]
            )
            if array.dtype in _NOT_NUMPYS
            else value.ortvalue_from_numpy(array)
            for name, array in feed.items()
        }
        outputs = []
        results = self._session.run_with_ort_values(None, values)
        for spec, result in zip(self.outputs, results, strict=True):
            output = np.empty(result.shape(), spec.dtype)
            if output.size:
                ctypes.memmove(output.ctypes.data, result.data_ptr(), output.nbytes)
            outputs.append(output)
        return outputs


class CpuSlot:
    """A slot whose `launch` does all the work, in the thread that calls it."""

    place: int | None = None
    gives_away: Sequence[int] = ()

    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend
        try:
            self._buffers = [np.empty(size, np.uint8) for size in input_sizes(backend.profiles)]
        except (MemoryError, ValueError) as error:
            raise DeviceFullError(
                f"cannot allocate a slot's inputs ({error}); lower max_batch= or shapes="
            ) from None
        self._staged: list[Array] = []
        self._adopted: Sequence[Array] = ()
        self._values: Shapes = ()
        self._outputs: list[Array] = []

    def stage(self, shapes: Shapes) -> Sequence[Array]:
        specs = self._backend.profiles.data
        self._outputs, self._values, self._adopted = [], shapes[len(specs) :], ()
        if tuple(array.shape for array in self._staged) != shapes[: len(specs)]:
            self._staged = []
            self._staged = list(map(_staged, specs, shapes, self._buffers))
        return self._staged

    def adopt(self, shapes: Shapes, arrays: Sequence[Array]) -> bool:
        self._outputs, self._values, self._adopted = [], shapes[len(arrays) :], arrays
        return True

    def launch_is_quick(self, route: Route | None, carry: Carry | None = None) -> bool:
        return False

    def launch(
        self,
        rows: int | None,
        route: Route | None,
        is_alone: bool = False,
        carry: Carry | None = None,
    ) -> None:
        adopted, self._adopted = self._adopted, ()
        if (
            rows is not None and not adopted
        ):  # As padding, zeros or stale rows might be invalid values.
            inputs = self._backend.profiles.signature.inputs
            for axes, array in zip(inputs, self._staged, strict=True):
                if axes.batch is not None:
                    array[axes.span(rows, sys.maxsize)] = array[axes.span(rows - 1, rows)]
        self._outputs = self._backend.run(adopted or self._staged, self._values)

    def has_graph(self, shapes: Shapes) -> bool:
        return False

    def has_read_inputs(self) -> bool:
        return True

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        return

    def outputs(self) -> Sequence[Array]:
        return self._outputs


def runtime() -> Any:
    return onnx_file.require("onnxruntime", _PURPOSE)


def element_type(dtype: np.dtype[Any]) -> Any:
    """As an `IOBinding` takes it."""
    return _NOT_NUMPYS.get(dtype, dtype.type)


def session_settings() -> Any:
    settings = runtime().SessionOptions()
    settings.log_severity_level = _LOG_NOTHING
    # Spinning workers would burn the CPU in an idle pool, and crowd out the event loop.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return settings


def new_session(model: bytes | str, settings: Any, chosen: Sequence[Any] = (CPU,)) -> Any:
    """Users may have put our own session in place of `onnxruntime.InferenceSession`."""
    module = onnx_file.require("onnxruntime.capi.onnxruntime_inference_collection", _PURPOSE)
    return module.InferenceSession(model, settings, list(chosen))


def infer_tensors(model: bytes) -> dict[str, tuple[str, list[Any]]]:
    """The type and the shape of each output, which may come from an operator that ONNX lacks."""
    settings = session_settings()
    settings.graph_optimization_level = type(settings.graph_optimization_level).ORT_DISABLE_ALL
    try:
        return {
            own.name: (own.type, own.shape) for own in new_session(model, settings).get_outputs()
        }
    except Exception as error:
        raise ModelError(f"ONNX Runtime cannot load it either: {error}") from None


def _staged(spec: TensorSpec, shape: Shape, buffer: Array) -> Array:
    if math.prod(shape) * spec.dtype.itemsize <= buffer.size and not spec.dtype.hasobject:
        return np.ndarray(shape, spec.dtype, buffer)
    try:
        return np.empty(shape, spec.dtype)
    except (MemoryError, ValueError):
        raise InputError(f"input {spec.name!r}: shape {shape} does not fit in memory") from None


def _as_array(spec: TensorSpec, value: Any) -> Array:
    if not is_boxed(spec.dtype):
        return cast(Array, value)
    box = np.empty((), spec.dtype)
    box[()] = value
    return box


def _describe(tensor: Any) -> TensorSpec:
    if tensor.type.startswith(("seq(", "map(", "optional(")):
        return TensorSpec(tensor.name, boxed(tensor.type), ())
    if tensor.type not in _DTYPES:
        raise ModelError(f"tensor {tensor.name!r} has the unsupported type {tensor.type}")
    shape = tuple(n if isinstance(n, int) and n >= 0 else FREE for n in tensor.shape)
    return TensorSpec(tensor.name, _DTYPES[tensor.type], shape)
