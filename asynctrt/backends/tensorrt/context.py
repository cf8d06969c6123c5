"""An execution context: its memory, its shapes, and its launches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from asynctrt.backends.ranges import DeclaredInput
from asynctrt.backends.tensorrt.library import Library
from asynctrt.backends.tensorrt.log import checked
from asynctrt.cuda.fault import keep_if_faulted
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError, InputError
from asynctrt.memory.buffers import Buffer
from asynctrt.spec import FREE, Array, Shape, Shapes, TensorSpec


class Context:
    def __init__(
        self,
        library: Library,
        context: Any,
        inputs: Sequence[DeclaredInput],
        outputs: Sequence[TensorSpec],
        most_activations: int,
        launching: Callable[[Shapes | None], AbstractContextManager[None]],
    ) -> None:
        self._launching = launching
        self._library = library
        self._context = context
        self._inputs = sorted(inputs, key=lambda spec: bool(spec.is_shape_tensor))
        self._outputs = outputs
        self._most_activations = most_activations
        self._shapes: Shapes | None = None
        self._output_shapes: Shapes = ()
        self._scarce_activations: Buffer | None = None
        self._allocator: Any = None
        self.values: list[Array] = []
        """The shape tensors that are set. A graph that captured them must keep them."""

    def bind(self, activations: Buffer, tensors: Mapping[str, Buffer]) -> None:
        def bind_all() -> bool:
            return all(self._context.set_tensor_address(n, b.address) for n, b in tensors.items())

        checked(DeviceError, "cannot give a context its memory", bind_all)
        if activations.size < self._most_activations:
            self._scarce_activations = activations  # TensorRT takes it only for given shapes.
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

        # After a refused shape, TensorRT would run with the old one and report success.
        def set_all() -> bool:
            return all(map(self._set, self._inputs, shapes)) and not self._context.infer_shapes()

        what = "shapes and values" if self._inputs[-1].is_shape_tensor else "shapes"
        checked(InputError, f"the model cannot run on inputs of {what} {named}", set_all)
        found = tuple(tuple(self._context.get_tensor_shape(spec.name)) for spec in self._outputs)
        if (activations := self._scarce_activations) is not None:
            if self.activations_needed() > activations.size:
                raise InputError(
                    f"inputs of shapes {named} need more activation memory than any corner of the "
                    "inputs' range; make them the opt shapes in shapes="
                )
            self._set_activations(activations)
        self._shapes, self._output_shapes = shapes, found
        return found

    def enqueue(self, stream: Stream) -> Shapes:
        """Launch, and return the outputs' shapes.

        Slow: it costs up to a millisecond, TensorRT-RTX may compile kernels in it, and it waits
        for the run if a shape depends on the data.
        """
        allocator = self._allocator
        if allocator is not None:
            allocator.shapes, allocator.errors = {}, []
        try:
            with self._launching(self._shapes):
                problem = "execute_async_v3 failed"
                checked(DeviceError, problem, self._context.execute_async_v3, int(stream))
        finally:
            if allocator is not None and allocator.errors:
                raise allocator.errors.pop()
        if allocator is None:
            return self._output_shapes
        pairs = zip(self._outputs, self._output_shapes, strict=True)
        found = tuple(allocator.shapes.get(spec.name, shape) for spec, shape in pairs)
        if any(FREE in shape for shape in found):
            raise DeviceError(f"TensorRT did not report every output's shape: {found}")
        return found

    def can_capture(self, stream: Stream) -> bool:
        return self._library.can_capture(self._context, int(stream))

    def close(self) -> None:
        keep_if_faulted(self._context)
        self._context = None
        self._allocator = None

    def _set(self, spec: DeclaredInput, shape: Shape) -> bool:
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
                self.errors.append(error.with_traceback(None))  # Its frames lead to the context.
                return 0

        reallocate_output_async = reallocate_output

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shapes[tensor_name] = tuple(shape)

    return Allocator()
