"""A loaded engine and its execution contexts.

TensorRT frees an object when its last reference goes, so each is held by one attribute
here, which `close` clears while the device is current.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from asynctrt.backends.protocol import ShapeRange
from asynctrt.backends.ranges import DeclaredInput
from asynctrt.backends.tensorrt.library import Library
from asynctrt.backends.tensorrt.log import checked
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError, InputError, ModelError
from asynctrt.memory.buffers import Buffer
from asynctrt.spec import FREE, InputSpec, Shapes, TensorSpec


class Engine:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.inputs: list[DeclaredInput] = []
        self.outputs: list[TensorSpec] = []
        self.size = 0  # Of the plan, which is nearly all weights.
        self.activation_size = 0
        self._runtime: Any = None
        self._engine: Any = None
        self._settings: tuple[Any, ...] = ()

    def load(self, plan: Any, label: str) -> None:
        library = self.library
        self._runtime = checked(
            DeviceError, f"{library} cannot start", library.trt.Runtime, library.logger
        )
        self._engine = checked(
            ModelError,
            f"{library} cannot load {label}; an engine must be whole, and built by the same "
            "flavour and version of TensorRT for this GPU",
            self._runtime.deserialize_cuda_engine,
            plan,
        )
        for index in range(self._engine.num_io_tensors):
            self._describe(self._engine.get_tensor_name(index))
        self.size = memoryview(plan).nbytes
        self.activation_size = self._engine.device_memory_size_v2
        self._settings = library.context_settings(self._engine)

    def is_narrowed_by(self, inputs: Sequence[InputSpec]) -> bool:
        pairs = zip(self.inputs, inputs, strict=True)
        return any(own.profile and own.profile.max != spec.max_shape for own, spec in pairs)

    def create_context(self, *, for_graphs: bool) -> "Context":
        problem = "cannot create an execution context; if memory is short, lower streams="
        return Context(
            self,
            checked(
                DeviceError,
                problem,
                self._engine.create_execution_context,
                self._settings[for_graphs],
            ),
        )

    def close(self) -> None:
        self._settings = ()
        self._engine = None
        self._runtime = None

    def _describe(self, name: str) -> None:
        trt = self.library.trt
        if self._engine.get_tensor_location(name) != trt.TensorLocation.DEVICE:
            raise ModelError(f"tensor {name!r} is a shape tensor, which is not supported")
        layout = self._engine.get_tensor_format_desc(name)  # The lean runtime has no TensorFormat.
        if "row major linear" not in layout.lower():
            raise ModelError(
                f"tensor {name!r} has the format {layout!r}; rebuild with linear inputs and outputs"
            )
        dtype = self.library.dtype(name, self._engine.get_tensor_dtype(name))
        shape = tuple(self._engine.get_tensor_shape(name))
        if self._engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT:
            self.outputs.append(TensorSpec(name, dtype, shape))
            return
        profile = ShapeRange(shape, shape, shape)
        if FREE in shape:
            low, opt, high = map(tuple, self._engine.get_tensor_profile_shape(name, 0))
            profile = ShapeRange(low, opt, high)
        self.inputs.append(DeclaredInput(name, dtype, shape, profile=profile))


class Context:
    def __init__(self, engine: Engine, context: Any) -> None:
        self._engine = engine
        self._context = context
        self._shapes: Shapes | None = None
        self._output_shapes: Shapes = ()
        self._scarce_activations: Buffer | None = None

    def bind(self, activations: Buffer, tensors: Mapping[str, Buffer]) -> None:
        def bind_all() -> bool:
            return all(self._context.set_tensor_address(n, b.address) for n, b in tensors.items())

        checked(DeviceError, "cannot give a context its memory", bind_all)
        if activations.size < self._engine.activation_size:
            self._scarce_activations = activations  # TensorRT takes it only for given shapes.
        else:
            self._set_activations(activations)

    def activations_needed(self) -> int:
        """For the shapes that are set."""
        problem = "cannot tell how much activation memory these shapes need"
        return int(
            checked(DeviceError, problem, self._context.update_device_memory_size_for_shapes)
        )

    def set_shapes(self, shapes: Shapes) -> Shapes:
        """Set the inputs' shapes, and return the outputs' shapes that follow from them."""
        if shapes == self._shapes:
            return self._output_shapes
        self._shapes = None
        named = {spec.name: s for spec, s in zip(self._engine.inputs, shapes, strict=True)}

        # After a refused shape, TensorRT would run with the old one and report success.
        def set_all() -> bool:
            accepted = all(self._context.set_input_shape(n, shape) for n, shape in named.items())
            return accepted and not self._context.infer_shapes()

        checked(InputError, f"the model cannot run on inputs of shapes {named}", set_all)
        outputs = self._engine.outputs
        found = tuple(tuple(self._context.get_tensor_shape(spec.name)) for spec in outputs)
        for spec, shape in zip(outputs, found, strict=True):
            if FREE in shape:
                raise ModelError(
                    f"the size of output {spec.name!r} depends on the input's values, which is "
                    "not supported on a GPU"
                )
        if (activations := self._scarce_activations) is not None:
            if self.activations_needed() > activations.size:
                raise InputError(
                    f"inputs of shapes {named} need more activation memory than any corner of the "
                    "inputs' range; make them the opt shapes in shapes="
                )
            self._set_activations(activations)
        self._shapes, self._output_shapes = shapes, found
        return found

    def enqueue(self, stream: Stream) -> None:
        """Slow: it costs up to a millisecond, and TensorRT-RTX may compile kernels in it."""
        checked(DeviceError, "execute_async_v3 failed", self._context.execute_async_v3, int(stream))

    def can_capture(self, stream: Stream) -> bool:
        return self._engine.library.can_capture(self._context, int(stream))

    def close(self) -> None:
        self._context = None

    def _set_activations(self, activations: Buffer) -> None:
        def give() -> bool:
            self._context.set_device_memory(activations.address, activations.capacity)
            return True

        checked(DeviceError, "cannot give a context its memory", give)
