"""ONNX Runtime's `IOBinding`: tensors that are named before a run, perhaps by their addresses."""

import ctypes
import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from asynctrt.backends.cpu import new_session, session_settings
from asynctrt.cuda.device import get_device
from asynctrt.errors import InputError
from asynctrt.graph import onnx_file
from asynctrt.memory.foreign_arrays import borrow_from_gpu
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.spec import Array

_DEFAULT_STREAM = 1  # In the CUDA array interface.


class IOBinding:
    """Outputs with no buffer of their own come back on the host, wherever they were bound."""

    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, Any] = {}
        self.targets: dict[str, Array | Tensor | None] = {}
        self._owners: dict[str, object] = {}
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.inputs[name] = _at(device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name], self._owners[name] = _of(ortvalue), ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is not None and (element_type is None or shape is None):
            raise InputError(f"output {name!r}: a buffer_ptr needs its element_type and its shape")
        self.targets[name] = (
            None if buffer_ptr is None else _at(device_type, element_type, shape or (), buffer_ptr)
        )

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self.targets[name], self._owners[name] = _of(ortvalue), ortvalue

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [own.numpy() if isinstance(own, Tensor) else own.copy() for own in self._results]

    def get_outputs(self) -> list[Any]:
        return [ort_value(own.numpy() if isinstance(own, Tensor) else own) for own in self._results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.targets.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """A run follows the default stream's work by itself."""

    def synchronize_outputs(self) -> None:
        """A run returns once its outputs are written."""

    def take(self, results: Sequence[Any]) -> None:
        """One for each bound output, in their order."""
        for (name, target), result in zip(self.targets.items(), results, strict=True):
            if target is None:
                continue
            if (target.shape, target.dtype) != (result.shape, result.dtype):
                raise InputError(
                    f"output {name!r} is {result.dtype} of shape {result.shape}, but its buffer "
                    f"is {target.dtype} of shape {target.shape}"
                )
            target[...] = result
        self._results = list(results)


@functools.cache
def idle_session() -> Any:
    """ONNX Runtime's own `IOBinding` cannot be made without one, even if it is never used."""
    helper = onnx_file.require("onnx", "making an IOBinding").helper
    x = helper.make_tensor_value_info("x", 1, [])
    graph, opsets = helper.make_graph([], "idle", [x], [x]), [helper.make_opsetid("", 13)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=7)
    (settings := session_settings()).intra_op_num_threads = 1
    return new_session(model.SerializeToString(), settings)._sess


def ort_value(array: Array) -> Any:
    return onnx_file.require("onnxruntime", "making an OrtValue").OrtValue.ortvalue_from_numpy(
        array
    )


def _of(value: Any) -> Array | Tensor:
    return _at(value.device_name(), value.element_type(), value.shape(), value.data_ptr())


def _at(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> Array | Tensor:
    """The caller keeps this memory alive."""
    if isinstance(element_type, int):
        element_type = onnx_file.require("onnx", "reading a type").helper.tensor_dtype_to_np_dtype(
            element_type
        )
    dtype, shape = np.dtype(element_type), tuple(shape)
    if dtype.hasobject or device_type.lower() not in ("cpu", "cuda"):
        raise InputError(
            f"only numbers on 'cpu' or 'cuda' can be bound, not {dtype} on {device_type!r}"
        )
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if device_type.lower() == "cpu":
        return np.frombuffer((ctypes.c_byte * size).from_address(address), dtype).reshape(shape)
    described = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 3}
    array = SimpleNamespace(__cuda_array_interface__=described | {"stream": _DEFAULT_STREAM})
    region = borrow_from_gpu(array, get_device)
    assert region is not None
    return wrap(region)
