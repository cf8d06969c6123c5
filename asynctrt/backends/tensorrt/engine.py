"""A loaded engine.

TensorRT frees an object when its last reference goes, so each is held by one attribute
here, which `close` clears while the device is current.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from asynctrt.backends.tensorrt.context import Context
from asynctrt.backends.tensorrt.diagnosis import diagnose
from asynctrt.backends.tensorrt.library import Library, Serialized
from asynctrt.backends.tensorrt.log import checked
from asynctrt.backends.tensorrt.record import Record
from asynctrt.backends.tensorrt.runtime_cache import RuntimeCache
from asynctrt.backends.tensorrt.shape_memory import ShapeMemory
from asynctrt.cache import Cache
from asynctrt.cuda import fault
from asynctrt.cuda.captures import wait_for_torchs_capture
from asynctrt.cuda.device import Device
from asynctrt.errors import DeviceError, DeviceFullError, ModelError, ModelTooLargeError
from asynctrt.options.checks import size_in_environment
from asynctrt.spec import FREE, Array, DeclaredTensor, ShapeRange, Shapes, TensorSpec, format_size

_LIMIT_VARIABLE, _SHAPE_MEMORY = "ASYNCTRT_SHAPE_MEMORY_LIMIT", 8 << 30

Launch = Callable[[Sequence[Array]], Mapping[str, Array]]
"""From the data inputs to the outputs, by name."""
Gate = Callable[[Shapes, Launch], Launch | None]


class Engine:
    def __init__(
        self,
        library: Library,
        device: Device,
    ) -> None:
        self.library, self.device = library, device
        self.name = ""
        self.inputs: list[DeclaredTensor] = []
        self.outputs: list[TensorSpec] = []
        self.aliases: dict[str, str] = {}
        """For each output that the engine writes over an input, that input."""
        self.size = 0  # When serialized, which is nearly all weights.
        self.activation_size = 0
        self.is_refittable = False
        self.has_races = False
        """Whether its kernels can start too early. See early_starts.py."""
        self.shape_memory = ShapeMemory(size_in_environment(_LIMIT_VARIABLE, _SHAPE_MEMORY))
        self.record = Record()
        self.gate: Gate | None = None
        """Raises for a launch whose kernels must not serve. It may first launch samples."""
        self._runtime: Any = None
        self._engine: Any = None
        # The first serves the graphs, and the last the plain launches.
        self._caches: list[RuntimeCache] = []
        self._kernels = b""
        self._store: tuple[Cache, str] | None = None
        self._stored = 0  # The size of the kernels in the store.
        self._noted = self.record.encode()  # And what it says of them.

    def load(self, serialized: Serialized, label: str, *, allow_code: bool = False) -> None:
        library = self.library
        self.close()
        self._runtime = library.create_runtime()
        self._runtime.engine_host_code_allowed = allow_code
        try:
            self._engine = checked(
                ModelError, "", self._runtime.deserialize_cuda_engine, serialized
            )
        except ModelTooLargeError as log:
            raise DeviceFullError(f"the GPU has too little free memory for {label}{log}") from None
        except ModelError as log:
            cause = diagnose(library, serialized, str(log))
            raise ModelError(f"{library} cannot load {label}: {cause}{log}") from None
        self.inputs, self.outputs, self.aliases = [], [], {}
        try:
            for index in range(self._engine.num_io_tensors):
                self._describe(self._engine.get_tensor_name(index))
        except UnicodeDecodeError as error:
            problem = f"{label} has a tensor whose name is not UTF-8: {error.object!r}"
            raise ModelError(problem) from None
        self.size = len(serialized)
        with suppress(UnicodeDecodeError):  # Then it is no name of ours.
            self.name = self._engine.name
        self.activation_size = self._engine.device_memory_size_v2
        self.is_refittable = bool(self._engine.refittable)
        self._caches = [self.new_cache()]

    def is_stripped(self) -> bool:
        return self.library.is_stripped(self._engine)

    def create_context(
        self, *, for_graphs: bool, profile: int = 0, cache: RuntimeCache | None = None
    ) -> Context:
        cache = cache or self._caches[0 if for_graphs else -1]
        if self.library.is_rtx:  # A new context's threads would end the capture.
            wait_for_torchs_capture()
        with cache.creating(profile, for_graphs=for_graphs):
            context = self._create_context(cache, for_graphs)
            try:
                if profile and not self.library.raises_safely:
                    # Selecting fails for want of memory. So would this, but without a crash.
                    self._create_context(cache, for_graphs).close()
                context.select(profile)
                if self.has_races and not for_graphs:
                    context.keep_order()
            except BaseException:
                context.close()
                raise
        return context

    def has_run(self, shapes: Shapes) -> bool:
        return any(cache.has_run(shapes) for cache in self._caches[-1:])

    def new_cache(self) -> RuntimeCache:
        """The cache begins with the kernels that were last restored or saved."""
        cache = RuntimeCache(self.library, self._engine, self.shape_memory)
        if self._kernels and not cache.restore(self._kernels):
            self._kernels = b""
            cache.close()
            return self.new_cache()
        return cache

    def forget_shapes(self) -> None:
        """After every context for plain launches has been closed."""
        for cache in self._caches[1:]:
            cache.close()
        self._caches[1:] = [self.new_cache()]
        self.shape_memory.forget()
        self.record.forget()

    def create_refitter(self) -> Any:
        library = self.library
        problem = f"{library} cannot refit this engine"
        return checked(ModelError, problem, library.trt.Refitter, self._engine, library.logger)

    def keep_kernels_in(self, cache: Cache, name: str) -> None:
        """TensorRT-RTX's, and either stack's record of them. No context may have been made."""
        self._store, (notes, saved) = (cache, name), cache.read(name) or ({}, b"")
        if saved and not self._caches[0].restore(saved):
            self._caches = [self.new_cache()]
            return
        self._kernels, self._stored = saved, len(saved)
        self.record.restore(notes)
        self._noted = self.record.encode()

    def save_kernels(self, *, unless_restored: bool = False) -> None:
        """The engine keeps them too, to begin any further runtime cache with."""
        if unless_restored and self._stored:
            return
        self._kernels = self._caches[0].kernels() if self.library.is_rtx else b""
        # Once shapes have been forgotten, the record is of another runtime cache.
        notes = self._noted if self._caches[1:] else self.record.encode()
        if self._store and (len(self._kernels) > self._stored or notes != self._noted):
            self._stored, self._noted = len(self._kernels), notes
            self._store[0].write(self._store[1], notes, self._kernels)

    def save_record(self) -> None:
        if self.record.encode() != self._noted:
            with self.device:
                self.save_kernels()

    def close(self) -> None:
        fault.keep_if_faulted(self._engine, self._runtime)
        while self._caches:
            self._caches.pop().close()
        self._kernels, self.gate = b"", None
        self._engine = None
        self._runtime = None

    def _create_context(self, cache: RuntimeCache, for_graphs: bool) -> Context:
        problem = f"cannot create an execution context; {self.library.remedy_for_no_context()}"
        owners = [self._runtime, self._engine, cache.settings]
        try:
            create = self._engine.create_execution_context
            owners.append(checked(DeviceError, problem, create, cache.settings[for_graphs]))
            return Context(self, cache, owners, for_graphs=for_graphs)
        except DeviceError as error:
            if size := self._streamable_weights():
                raise DeviceError(
                    "the engine was built for weight streaming, which is not supported: all "
                    f"{format_size(size)} of its weights must fit on the GPU; {error}"
                ) from None
            raise DeviceFullError(*error.args) from None  # Memory is the likeliest cause.
        finally:
            del create, owners  # A traceback must not keep them past `close`.

    def _streamable_weights(self) -> int:
        """In bytes. Of an engine that has none, TensorRT logs an error, which is dropped."""
        try:
            return int(
                checked(DeviceError, "", lambda: self._engine.streamable_weights_size or None)
            )
        except DeviceError:
            return 0

    def _describe(self, name: str) -> None:
        trt = self.library.trt
        is_input = self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        on_host = self._engine.get_tensor_location(name) != trt.TensorLocation.DEVICE
        if on_host and not is_input:
            raise ModelError(f"output {name!r} is marked as a shape tensor; rebuild without that")
        numbers = range(self._engine.num_optimization_profiles)
        for number in () if on_host else numbers:  # The lean runtime has no TensorFormat.
            layout = self._engine.get_tensor_format_desc(name, number)
            if "row major linear" not in layout.lower():
                raise ModelError(
                    f"tensor {name!r} has the format {layout!r}; "
                    "rebuild with linear inputs and outputs, which a DLA engine can have too"
                )
        dtype = self.library.dtype(name, self._engine.get_tensor_dtype(name))
        shape = tuple(self._engine.get_tensor_shape(name))
        if not is_input:
            self.outputs.append(TensorSpec(name, dtype, shape))
            if aliased := self.library.aliased_input(self._engine, name):
                self.aliases[name] = aliased
            return
        profiles = []
        for number in numbers:
            ends: Any = [shape] * 3
            if on_host:
                # Unlike its siblings, and despite its keywords, this takes the profile first.
                ends = self._engine.get_tensor_profile_values(number, name)
                ends = [values[: math.prod(shape)] for values in ends]
            elif FREE in shape:
                ends = self._engine.get_tensor_profile_shape(name, number)
            profiles.append(ShapeRange(*map(tuple, ends)))
        self.inputs.append(DeclaredTensor(name, dtype, shape, (), tuple(profiles), on_host))
