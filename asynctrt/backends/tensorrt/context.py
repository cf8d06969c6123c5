"""An execution context: its memory, its shapes, and its launches."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from asynctrt.backends.tensorrt.disposal import dispose
from asynctrt.backends.tensorrt.early_starts import forbid_races
from asynctrt.backends.tensorrt.log import checked, has_logged
from asynctrt.backends.tensorrt.runtime_cache import RuntimeCache
from asynctrt.cuda.driver import call
from asynctrt.cuda.fault import keep_if_faulted
from asynctrt.cuda.graph import Graph
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError, InputError
from asynctrt.memory.buffers import Buffer
from asynctrt.spec import FREE, Array, DeclaredTensor, Shape, Shapes

if TYPE_CHECKING:
    from asynctrt.backends.tensorrt.engine import Engine


class Context:
    def __init__(
        self, engine: "Engine", cache: RuntimeCache, owners: list[Any], *, for_graphs: bool
    ) -> None:
        """`owners` ends with TensorRT's context, after all that must outlive it."""
        self._engine, self._library = engine, engine.library
        self._cache, self._for_graphs = cache, for_graphs
        self._owners, self._context = owners, owners[-1]
        self._inputs = sorted(engine.inputs, key=lambda spec: bool(spec.is_shape_tensor))
        self._outputs = engine.outputs
        self._shapes: Shapes | None = None
        self._output_shapes: Shapes = ()
        self._scarce_activations: Buffer | None = None
        self._overwritten: list[tuple[int, int, int]] = []  # An output, its address, its input's.
        self._memory: list[Buffer] = []
        self._allocator: Any = None
        self.values: list[Array] = []
        """The shape tensors that are set. A graph that captured them must keep them."""

    def select(self, profile: int) -> None:
        if profile:
            with closing(Stream()) as stream:
                stream.synchronize()  # After a fault, this fails first.
                checked(
                    DeviceError,
                    "cannot select a profile",
                    lambda: self._context.set_optimization_profile_async(profile, int(stream)),
                )
                stream.synchronize()

    def keep_order(self) -> None:
        """Make each kernel of a plain launch wait until the one before it has ended.

        With a profiler, TensorRT records an event between any two, and that has this effect. A
        profiler cannot be taken off again, so such a context is never captured.
        """
        self._context.enqueue_emits_profile = False  # Emitting would wait for the run.
        self._context.profiler = self._library.profiler

    def bind(self, activations: Buffer, tensors: Mapping[str, Buffer]) -> None:
        """An output that the engine writes over an input is copied to its own buffer afterwards."""
        aliases, self._memory = self._engine.aliases, [activations, *tensors.values()]
        addresses = {name: tensors[aliases.get(name, name)].address for name in tensors}
        self._overwritten = [
            (number, tensors[spec.name].address, addresses[spec.name])
            for number, spec in enumerate(self._outputs)
            if spec.name in aliases and spec.name in tensors
        ]

        def bind_all() -> bool:
            return all(map(self._context.set_tensor_address, addresses, addresses.values()))

        checked(DeviceError, "cannot give a context its memory", bind_all)
        if activations.size < self._engine.activation_size:
            # TensorRT takes it only for given shapes.
            self._scarce_activations, self._shapes = activations, None
        else:
            self._set_activations(activations)

    def allocate_by(self, names: Sequence[str], provide: Callable[[str, int], int]) -> None:
        """For outputs of data-dependent size: `provide(name, size)` gives an address."""
        allocator = self._allocator = _make_allocator(self._library.trt, provide)

        def set_all() -> bool:
            return all(self._context.set_output_allocator(name, allocator) for name in names)

        checked(DeviceError, "cannot set an output allocator", set_all)

    def activations_needed(self) -> int:
        """For the shapes that are set."""
        problem = "cannot tell how much activation memory these shapes need"
        size = checked(DeviceError, problem, self._context.update_device_memory_size_for_shapes)
        return int(size)

    def set_shapes(self, shapes: Shapes) -> Shapes:
        """Returns the outputs' shapes that follow. A length that depends on the data is FREE."""
        if shapes == self._shapes:
            return self._output_shapes
        self._shapes, self.values = None, []
        named = {spec.name: shape for spec, shape in zip(self._inputs, shapes, strict=True)}

        def set_all() -> Shapes | None:
            # After a refused shape, TensorRT would run with the old one and report success.
            if not all(map(self._set, self._inputs, shapes)):
                return None
            if self._library.raises_safely and self._context.infer_shapes():
                return None
            found = tuple(tuple(self._context.get_tensor_shape(s.name)) for s in self._outputs)
            return None if has_logged("getTensorShape") else found

        what = "shapes and values" if self._inputs[-1].is_shape_tensor else "shapes"
        problem = f"the model cannot run on inputs of {what} {named}"
        found: Shapes = checked(InputError, problem, set_all)
        if (activations := self._scarce_activations) is not None:
            if self.activations_needed() > activations.size:
                raise InputError(
                    f"inputs of shapes {named} need more activation memory than any corner of the "
                    "inputs' range; make them the opt shapes in shapes="
                )
            self._set_activations(activations)
        self._shapes, self._output_shapes = shapes, found
        return found

    def enqueue(self, stream: Stream, patience: float | None = None) -> Shapes:
        """Launch, and return the outputs' shapes. With `patience`, it may raise `Compiling`.

        Slow: it costs up to a millisecond, TensorRT-RTX may compile kernels in it, and it waits
        for the run if a shape depends on the data.
        """
        allocator = self._allocator
        if allocator is not None:
            allocator.shapes, allocator.errors = {}, []
        try:
            with self._cache.launching(self._shapes, patience, for_graphs=self._for_graphs):
                problem = "execute_async_v3 failed"
                checked(DeviceError, problem, self._context.execute_async_v3, int(stream))
        finally:
            if allocator is not None and allocator.errors:
                raise allocator.errors.pop()
        for number, target, source in self._overwritten:
            size = math.prod(self._output_shapes[number]) * self._outputs[number].dtype.itemsize
            call("cuMemcpyDtoDAsync", target, source, size, stream.handle)
        if allocator is None:
            return self._output_shapes
        pairs = zip(self._outputs, self._output_shapes, strict=True)
        found = tuple(allocator.shapes.get(spec.name, shape) for spec, shape in pairs)
        if any(FREE in shape for shape in found):
            raise DeviceError(f"TensorRT did not report every output's shape: {found}")
        return found

    def capture(self, stream: Stream, enqueue: Callable[[], object]) -> Graph:
        """`enqueue` launches this context, on the shapes of its last launch."""
        edit = partial(forbid_races, self._memory) if self._engine.has_races else None
        return Graph(stream, enqueue, edit)

    def can_capture(self, stream: Stream, patience: float | None = None) -> bool:
        """For the shapes of its last launch."""
        with self._cache.launching(self._shapes, patience, for_graphs=self._for_graphs):
            return self._library.can_capture(self._context, int(stream))

    def close(self) -> None:
        owners, self._owners = self._owners, []
        self._context = self._allocator = None
        if self._library.is_rtx and owners:
            dispose(self._engine.device, owners)
        else:
            keep_if_faulted(*owners)
            owners.clear()

    def _set(self, spec: DeclaredTensor, shape: Shape) -> bool:
        if not spec.is_shape_tensor:
            return bool(self._context.set_input_shape(spec.name, shape))
        self.values.append(np.array([*shape, 0], spec.dtype))  # Never empty, so it has an address.
        return bool(self._context.set_tensor_address(spec.name, self.values[-1].ctypes.data))

    def _set_activations(self, activations: Buffer) -> None:
        def give() -> bool:
            self._context.set_device_memory(activations.address, activations.capacity)
            return True

        checked(DeviceError, "cannot give a context its memory", give)


def _make_allocator(trt: Any, provide: Callable[[str, int], int]) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shapes: dict[str, Shape] = {}
            self.errors: list[Exception] = []

        def reallocate_output(self, tensor_name: str, memory: int, size: int, *_: object) -> int:
            try:
                return provide(tensor_name, size)
            except Exception as error:  # TensorRT would swallow it.
                self.errors.append(error.with_traceback(None))  # The frames hold the context.
                return 0

        reallocate_output_async = reallocate_output

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shapes[tensor_name] = tuple(shape)

    return Allocator()
