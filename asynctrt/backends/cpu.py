"""The pool's backend on the CPU, over ONNX Runtime."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from asynctrt.backends.planning import input_sizes, plan_memory
from asynctrt.backends.protocol import Options, Route
from asynctrt.backends.ranges import DeclaredInput, resolve_inputs
from asynctrt.backends.source import Source
from asynctrt.cuda.device import Device
from asynctrt.errors import DeviceError, InputError, ModelError
from asynctrt.spec import FREE, Array, Decision, Shapes, TensorSpec

# One run already uses every core; a second slot covers the gap between runs.
DEFAULT_STREAMS = 2

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_ONNX_BFLOAT16 = 16
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES: dict[str, np.dtype[Any]] = {
    **{f"tensor({name})": np.dtype(name) for name in (*_INTEGERS, "bool", "float16")},
    "tensor(float)": np.dtype(np.float32),
    "tensor(double)": np.dtype(np.float64),
    "tensor(bfloat16)": _BFLOAT16,
}
_LOG_NOTHING = 4  # Failures reach the caller as exceptions; ONNX Runtime would print them too.


class CpuBackend:
    def __init__(self, source: Source, options: Options) -> None:
        if not source.is_onnx:
            raise ModelError(
                f"{source} is a TensorRT engine, which runs only on a GPU; "
                "on the CPU, open the ONNX model that it was built from"
            )
        self._runtime = _import_runtime()
        self._session = self._load(source)
        self.device = "cpu"
        self.gpu: Device | None = None
        self.device_name = f"CPU, ONNX Runtime {self._runtime.__version__}"
        self.graphs = Decision(False, "CUDA graphs need a GPU")
        self.graph_shapes: Sequence[Shapes] = ()
        self.survives_bad_values = True
        declared = [_describe(tensor) for tensor in self._session.get_inputs()]
        self.inputs = resolve_inputs(declared, options)
        described = map(_describe, self._session.get_outputs())
        self.outputs = [TensorSpec(t.name, t.dtype, t.shape) for t in described]
        self._has_bfloat16 = any(t.dtype == _BFLOAT16 for t in (*self.inputs, *self.outputs))
        # ONNX Runtime allocates activations and outputs as it runs, so they cannot be planned.
        self.memory = plan_memory(
            options,
            DEFAULT_STREAMS,
            weights=source.size(),
            activations=None,
            buffers=sum(input_sizes(self.inputs)),
            pinned=0,
        )
        self.slots = [CpuSlot(self) for _ in range(self.memory.streams)]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        feed = {spec.name: array for spec, array in zip(self.inputs, arrays, strict=True)}
        try:
            if self._has_bfloat16:
                return self._run_with_bfloat16(feed)
            return list(self._session.run(None, feed))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            shapes = {name: array.shape for name, array in feed.items()}
            raise InputError(f"the model cannot run on these inputs {shapes}: {error}") from None

    def close(self) -> None:
        self._session = None
        self.slots = []

    def _load(self, source: Source) -> Any:
        settings = self._runtime.SessionOptions()
        settings.log_severity_level = _LOG_NOTHING
        # Spinning workers would burn the CPU in an idle pool, and crowd out the event loop.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = source.content if isinstance(source.content, bytes) else str(source.content)
        try:
            return self._runtime.InferenceSession(model, settings, ["CPUExecutionProvider"])
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot load {source}: {error}") from error

    def _run_with_bfloat16(self, feed: dict[str, Array]) -> list[Array]:
        """ONNX Runtime's numpy interface has no bfloat16, so pass its own values instead."""
        value = self._runtime.OrtValue
        values = {
            name: value.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
            if array.dtype == _BFLOAT16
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

    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend
        try:
            self._buffers = [np.empty(math.prod(s.max_shape), s.dtype) for s in backend.inputs]
        except (MemoryError, ValueError) as error:
            raise DeviceError(
                f"cannot allocate a slot's inputs ({error}); lower max_batch= or shapes="
            ) from None
        self._staged: list[Array] = []
        self._outputs: list[Array] = []

    def stage(self, shapes: Shapes) -> Sequence[Array]:
        self._outputs = []
        self._staged = [
            buffer[: math.prod(shape)].reshape(shape)
            for buffer, shape in zip(self._buffers, shapes, strict=True)
        ]
        return self._staged

    def launch_is_quick(self, route: Route | None) -> bool:
        return False

    def launch(self, rows: int | None, route: Route | None) -> None:
        if rows is not None:
            for array in self._staged:
                array[rows:] = array[rows - 1]  # Zeros, or stale rows, might be invalid values.
        self._outputs = self._backend.run(self._staged)

    def has_read_inputs(self) -> bool:
        return True

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        return

    def outputs(self) -> Sequence[Array]:
        return self._outputs


def _import_runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise DeviceError(
            f"running on the CPU needs ONNX Runtime ({error}); install asynctrt[cpu]"
        ) from error
    return onnxruntime


def _describe(tensor: Any) -> DeclaredInput:
    if tensor.type not in _DTYPES:
        raise ModelError(f"tensor {tensor.name!r} has the unsupported type {tensor.type}")
    shape = tuple(n if isinstance(n, int) and n >= 0 else FREE for n in tensor.shape)
    names = tuple(n if isinstance(n, str) else "" for n in tensor.shape)
    return DeclaredInput(tensor.name, _DTYPES[tensor.type], shape, names)
