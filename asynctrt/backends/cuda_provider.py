"""A stage in ONNX Runtime's CUDA provider, which reads and writes tensors on the GPU.

A batch of host arrays runs as it does on the CPU, and ONNX Runtime makes the copies.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asynctrt.backends.cpu import CPU, CpuBackend, CpuSlot, element_type, runtime
from asynctrt.backends.protocol import Carry, Port, Route
from asynctrt.cuda.captures import between_captures, disturbing
from asynctrt.cuda.device import get_device
from asynctrt.graph.onnx_file import has_operator
from asynctrt.graph.source import WeightFile
from asynctrt.memory import reclaim, strided_copies
from asynctrt.memory.new_regions import device_region
from asynctrt.memory.region import Region
from asynctrt.memory.transfers import LockingStream
from asynctrt.planning.plan import Plan
from asynctrt.spec import Array, Shapes

CUDA = "CUDAExecutionProvider"
# This is the last resort for what TensorRT gets wrong, so it does not round to TF32. cuDNN's
# default search would time every algorithm for each new shape.
_SETTINGS = {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}


def suits(plan: Plan) -> bool:
    """Text, sequences and maps cannot lie on a GPU. And the provider's NonMaxSuppression is far
    slower than the CPU's, since it sorts the boxes and waits for the GPU once for each class."""
    if plan.options.beside_gpu is None or CUDA not in runtime().get_available_providers():
        return False
    has_objects = any(tensor.dtype.hasobject for own in plan.source.tensors() for tensor in own)
    return not (has_objects or has_operator(plan.source.outline, "NonMaxSuppression"))


@functools.cache
def _find_libraries() -> None:
    """Those that pip installed are on no path. Version 1.20 cannot look for them."""
    getattr(runtime(), "preload_dlls", lambda: None)()


class CudaProviderBackend(CpuBackend):
    """If the provider cannot start, ONNX Runtime says why, and this is a backend on the CPU.

    The provider allocates and frees as it runs, which may wait for the whole device.
    """

    def __init__(self, plan: Plan) -> None:
        _find_libraries()
        self._device = device = get_device(plan.options.beside_gpu or 0)
        self._streams: list[LockingStream] = []
        super().__init__(plan, [(CUDA, {"device_id": device.ordinal, **_SETTINGS}), CPU])
        if CUDA in self._session.get_providers():
            self.device, self.gpu, self.gpus = str(device), device, [device]
            self.device_name = f"{device.name}, ONNX Runtime {runtime().__version__}"
            self.survives_bad_values = False
            with device:
                self._streams = [LockingStream(device) for _ in self.slots]
            self.slots = [CudaProviderSlot(self, work) for work in self._streams]

    def run(self, arrays: Sequence[Array], values: Shapes) -> list[Array]:
        with self._device, disturbing():
            return super().run(arrays, values)

    def run_in_place(self, ports: Sequence[Port], values: Shapes) -> list[Port]:
        """On inputs that are ready on the device. The outputs are too, when this returns."""
        binding, place = self._session.io_binding(), ("cuda", self._device.ordinal)
        with self.explaining([port.shape for port in ports]), disturbing():
            for spec, port in zip(self.profiles.data, ports, strict=True):
                kind = element_type(spec.dtype)
                binding.bind_input(spec.name, *place, kind, port.shape, port.device.address)
            for name, array in self.shape_tensors(values).items():
                binding.bind_cpu_input(name, array)
            for output in self.outputs:
                binding.bind_output(output.name, *place)
            self._session.run_with_iobinding(binding)
        found = []
        for output, value in zip(self.outputs, binding.get_outputs(), strict=True):
            array = np.empty(value.shape(), output.dtype)
            address = value.data_ptr() if array.size else 0
            region = Region.borrowed(address, array.shape, array.dtype, None, value, self._device)
            found.append(_port(array, region))
        return found

    def close(self) -> None:
        with self._device, reclaim.stalling(), between_captures():
            while self._streams:
                self._streams.pop().close()
            super().close()

    def _load(self, model: bytes | str, files: Mapping[str, WeightFile] | None = None) -> Any:
        with self._device, reclaim.stalling(), between_captures():
            return super()._load(model, files)


class CudaProviderSlot(CpuSlot):
    _backend: CudaProviderBackend

    def __init__(self, backend: CudaProviderBackend, work: LockingStream) -> None:
        super().__init__(backend)
        self._work, self.place = work, work.device.ordinal

    def adopt(self, shapes: Shapes, arrays: Sequence[Array]) -> bool:
        """A route, and the check of indices, read the staged buffers."""
        return False

    def launch(
        self,
        rows: int | None,
        route: Route | None,
        is_alone: bool = False,
        carry: Carry | None = None,
    ) -> None:
        if route is None:
            return super().launch(rows, route)
        with self._work.device:
            try:
                ports = self._backend.run_in_place(self._send(rows, route), self._values)
                route.check(tuple(port.shape for port in ports))
                route.fetch(self._work, ports)
            finally:
                self._work.synchronize()
        self._outputs = [np.ndarray(port.shape, port.dtype, port.host.bytes()) for port in ports]
        return None

    def _send(self, rows: int | None, route: Route) -> list[Port]:
        work, profiles = self._work, self._backend.profiles
        regions = [device_region(work, array.shape, array.dtype) for array in self._staged]
        route.send(work, ports := list(map(_port, self._staged, regions)))
        for spec, region, port in zip(profiles.data, regions, ports, strict=True):
            axes = profiles.signature[spec.name]
            if rows is not None and axes.batch is not None:  # Padded as on the CPU.
                last = region[axes.span(rows - 1, rows)]
                for row in range(rows, region.shape[axes.batch]):
                    strided_copies.copy_direct(work, region[axes.span(row, row + 1)], last)
            if spec.name in profiles.findings.checked_inputs:
                work.copy(port.host, port.device)
        work.synchronize()
        return ports


def _port(array: Array, region: Region) -> Port:
    return Port(Region.of_array(array).buffer, region.buffer, region.shape, region.dtype)
