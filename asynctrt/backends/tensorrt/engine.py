"""A loaded engine.

TensorRT frees an object when its last reference goes, so each is held by one attribute
here, which `close` clears while the device is current.
"""

import logging
import math
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any

from asynctrt.backends.options import ShapeRange
from asynctrt.backends.ranges import DeclaredInput
from asynctrt.backends.tensorrt.context import Context
from asynctrt.backends.tensorrt.diagnosis import diagnose
from asynctrt.backends.tensorrt.first_runs import FirstRuns
from asynctrt.backends.tensorrt.library import Library, Plan
from asynctrt.backends.tensorrt.log import checked
from asynctrt.cuda.fault import keep_if_faulted
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError, ModelError
from asynctrt.spec import FREE, Shapes, TensorSpec

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.inputs: list[DeclaredInput] = []
        self.outputs: list[TensorSpec] = []
        self.size = 0  # Of the plan, which is nearly all weights.
        self.activation_size = 0
        self.is_refittable = False
        self._runtime: Any = None
        self._engine: Any = None
        self._settings: tuple[Any, ...] = ()
        self._first_runs = FirstRuns()

    def load(self, plan: Plan, label: str, *, allow_code: bool = False) -> None:
        library = self.library
        self.close()
        self._runtime = checked(
            DeviceError, f"{library} cannot start", library.trt.Runtime, library.logger
        )
        self._runtime.engine_host_code_allowed = allow_code
        try:
            self._engine = checked(ModelError, "", self._runtime.deserialize_cuda_engine, plan)
        except ModelError as error:
            log = str(error)
            if "out of memory" in log.lower().replace("_", " ") or "OutOfMemory" in log:
                raise DeviceError(f"the GPU has too little free memory for {label}{log}") from None
            cause = diagnose(library, plan, log)
            raise ModelError(f"{library} cannot load {label}: {cause}{log}") from None
        self.inputs, self.outputs = [], []
        for index in range(self._engine.num_io_tensors):
            self._describe(self._engine.get_tensor_name(index))
        self.size = len(plan)
        self.activation_size = self._engine.device_memory_size_v2
        self.is_refittable = bool(self._engine.refittable)
        self._settings = library.context_settings(self._engine)

    def create_context(self, *, for_graphs: bool, profile: int = 0) -> Context:
        problem = "cannot create an execution context; if memory is short, lower streams="
        create = self._engine.create_execution_context
        try:
            context = checked(DeviceError, problem, create, self._settings[for_graphs])
            if profile:
                with closing(Stream()) as stream:
                    select = context.set_optimization_profile_async
                    checked(DeviceError, "cannot select a profile", select, profile, int(stream))
                    stream.synchronize()
            launching = partial(self._launching, for_graphs, profile)
            return Context(
                self.library, context, self.inputs, self.outputs, self.activation_size, launching
            )
        finally:
            create = select = context = None  # A traceback must not keep them past `close`.

    def create_refitter(self) -> Any:
        library = self.library
        problem = f"{library} cannot refit this engine"
        return checked(ModelError, problem, library.trt.Refitter, self._engine, library.logger)

    def restore_kernels(self, saved: bytes) -> bool:
        """Give TensorRT-RTX its runtime cache, before any context is made."""
        try:
            checked(
                ModelError, "the saved kernels were refused", self._settings[2].deserialize, saved
            )
        except ModelError as error:
            logger.info("%s", str(error))
            self._settings = self.library.context_settings(self._engine)
            return False
        return True

    def compiled_kernels(self) -> bytes:
        return bytes(self._settings[2].serialize() or b"")

    def close(self) -> None:
        keep_if_faulted(self._settings, self._engine, self._runtime)
        self._settings = ()
        self._engine = None
        self._runtime = None

    def _launching(
        self, for_graphs: bool, profile: int, shapes: Shapes | None
    ) -> AbstractContextManager[None]:
        if not self.library.is_rtx:
            return nullcontext()
        return self._first_runs.launching((for_graphs, profile, shapes))

    def _describe(self, name: str) -> None:
        trt = self.library.trt
        is_input = self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        on_host = self._engine.get_tensor_location(name) != trt.TensorLocation.DEVICE
        if on_host and not is_input:
            raise ModelError(f"output {name!r} is marked as a shape tensor; rebuild without that")
        layout = self._engine.get_tensor_format_desc(name)  # The lean runtime has no TensorFormat.
        if not on_host and "row major linear" not in layout.lower():
            raise ModelError(
                f"tensor {name!r} has the format {layout!r}; rebuild with linear inputs and outputs"
            )
        dtype = self.library.dtype(name, self._engine.get_tensor_dtype(name))
        shape = tuple(self._engine.get_tensor_shape(name))
        if not is_input:
            self.outputs.append(TensorSpec(name, dtype, shape))
            return
        profiles = []
        for number in range(self._engine.num_optimization_profiles):
            ends: Any = [shape] * 3
            if on_host:
                # Unlike its siblings, and despite its keywords, this takes the profile first.
                ends = self._engine.get_tensor_profile_values(number, name)
                ends = [values[: math.prod(shape)] for values in ends]
            elif FREE in shape:
                ends = self._engine.get_tensor_profile_shape(name, number)
            profiles.append(ShapeRange(*map(tuple, ends)))
        self.inputs.append(DeclaredInput(name, dtype, shape, (), tuple(profiles), on_host))
