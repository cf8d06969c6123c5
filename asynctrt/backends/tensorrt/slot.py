"""A slot on a GPU: a stream, contexts, graphs, and a pair of buffers for each tensor."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from asynctrt.backends.protocol import Port, Route
from asynctrt.backends.tensorrt.engine import Context, Engine
from asynctrt.cuda.device import Device
from asynctrt.cuda.graph import Graph
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError, InputError
from asynctrt.memory import reclaim
from asynctrt.memory.blocks import DEBUG_BYTE, debug_fill
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.fence import Fence
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Array, Shape, Shapes, TensorSpec


class _Pair:
    def __init__(self, stack: ExitStack, device: Device, spec: TensorSpec, size: int) -> None:
        self.spec = spec
        self.host = stack.enter_context(closing(Buffer.pinned(device, size)))
        self.device = stack.enter_context(closing(Buffer.on_device(device, size)))
        self._bytes = self._last_array = self.host.bytes()
        stack.callback(self._drop_arrays)

    def size(self, shape: Shape) -> int:
        return math.prod(shape) * self.spec.dtype.itemsize

    def array(self, shape: Shape) -> Array:
        array = self._last_array
        if array.shape != shape or array.dtype is not self.spec.dtype:
            array = self._last_array = np.ndarray(shape, self.spec.dtype, self._bytes)
        return array

    def port(self, shape: Shape) -> Port:
        size = self.size(shape)
        return Port(self.host.view(0, size), self.device.view(0, size), shape, self.spec.dtype)

    def _drop_arrays(self) -> None:
        del self._bytes, self._last_array


@dataclass(frozen=True)
class _Captured:
    """Folding the copies in is faster, but fixes their sources and sizes."""

    run: Graph
    with_copies: Graph | None
    output_shapes: Shapes


class GpuSlot:
    """Built and closed with its device current. What it acquires goes on `stack`."""

    def __init__(
        self,
        stack: ExitStack,
        device: Device,
        engine: Engine,
        sizes: Sequence[int],
        activation_size: int,
    ) -> None:
        self._device = device
        self._engine = engine
        self._shapes: Shapes = ()
        self._output_shapes: Shapes = ()
        self._graphs: dict[Shapes, _Captured] = {}
        self._sent: Fence | None = None

        own = stack.enter_context
        self._work = own(closing(LockingStream(device)))
        self._stream = self._work.stream
        pairs = [
            _Pair(stack, device, spec, size)
            for spec, size in zip([*engine.inputs, *engine.outputs], sizes, strict=True)
        ]
        self._inputs, self._outputs = pairs[: len(engine.inputs)], pairs[len(engine.inputs) :]
        self._pinned = all(pair.host.block.pinned for pair in pairs)
        self._tensors = {pair.spec.name: pair.device for pair in pairs}
        self._activations = own(closing(Buffer.on_device(device, activation_size)))
        self._buffers = [self._activations, *self._tensors.values(), *(p.host for p in pairs)]
        self._plain = self._new_context(stack, for_graphs=False)
        self._graph_stack = own(ExitStack())
        stack.callback(self._drain)  # Last in, so nothing above is freed under a running stream.

        if debug_fill():
            for buffer in (self._activations, *self._tensors.values()):
                self._work.fill(buffer, DEBUG_BYTE)
        # Padding rows are never uploaded, so they must start as something harmless.
        for pair in self._inputs:
            self._work.fill(pair.device, 0)

    def stage(self, shapes: Shapes) -> Sequence[Array]:
        self._shapes = shapes
        return self._arrays(self._inputs, shapes)

    def launch_is_quick(self, route: Route | None) -> bool:
        captured = self._graphs.get(self._shapes)
        if captured is None or not self._pinned or reclaim.stalls:
            return False
        if route is None:
            return True
        size = sum(map(_Pair.size, self._outputs, captured.output_shapes))
        return route.is_quick(self._device, size)

    def launch(self, rows: int | None, route: Route | None) -> None:
        captured = self._graphs.get(self._shapes)
        padded = rows is not None and rows < self._shapes[0][0]
        with self._device:
            self._output_shapes = captured.output_shapes if captured else self._reshape()
            self._work.lock(*self._buffers)
            if route is not None:
                self._enqueue_routed(
                    captured.run.launch if captured else self._plain.enqueue, route
                )
            elif captured is None:
                self._enqueue(self._plain.enqueue, rows)
            elif padded or captured.with_copies is None:
                self._enqueue(captured.run.launch, rows)
            else:
                captured.with_copies.launch(self._stream)
            self._work.mark()

    def has_read_inputs(self) -> bool:
        return self._sent is None or self._sent.done()

    def done(self) -> bool:
        return self._work.done()

    def wait(self) -> None:
        with self._device:
            self._work.synchronize()

    def outputs(self) -> Sequence[Array]:
        return self._arrays(self._outputs, self._output_shapes)

    def warm_up(self, shapes: Shapes) -> None:
        self._plain.set_shapes(shapes)
        self._run_once(self._plain.enqueue)

    def capture(self, all_shapes: Sequence[Shapes]) -> None:
        context = None
        for shapes in all_shapes:
            if context is None or not self._engine.library.graphs_share_a_context:
                context = self._new_context(self._graph_stack, for_graphs=True)
            self._capture_one(context, shapes)

    def drop_graphs(self) -> None:
        self._work.synchronize()
        self._graphs.clear()
        self._graph_stack.close()

    def _capture_one(self, context: Context, shapes: Shapes) -> None:
        self._shapes, self._output_shapes = shapes, context.set_shapes(shapes)
        self._check_room(self._output_shapes)
        # After a change of shape, the first run cannot be captured.
        self._run_once(context.enqueue)
        if not context.can_capture(self._stream):
            raise DeviceError("TensorRT reports that this engine cannot be captured")
        run = self._record(lambda: context.enqueue(self._stream))
        with_copies = None
        if self._pinned:
            for buffer in self.stage(shapes):
                buffer[...] = 0
            with_copies = self._record(lambda: self._enqueue(context.enqueue, None))
        self._graphs[shapes] = _Captured(run, with_copies, self._output_shapes)

    def _record(self, enqueue: Callable[[], None]) -> Graph:
        graph = self._graph_stack.enter_context(closing(Graph(self._stream, enqueue)))
        self._run_once(graph.launch)  # The first launch uploads the graph, and is slow.
        return graph

    def _enqueue(self, run: Callable[[Stream], None], rows: int | None) -> None:
        for pair, shape in zip(self._inputs, self._shapes, strict=True):
            port = pair.port(self._unpadded(shape, rows))
            self._work.copy(port.device, port.host)
        run(self._stream)
        for pair, shape in zip(self._outputs, self._output_shapes, strict=True):
            port = pair.port(self._unpadded(shape, rows))
            self._work.copy(port.host, port.device)

    def _enqueue_routed(self, run: Callable[[Stream], None], route: Route) -> None:
        route.check(self._output_shapes)
        route.send(self._work, list(map(_Pair.port, self._inputs, self._shapes)))
        self._sent = self._work.mark()
        self._work.lock(*self._buffers)
        run(self._stream)
        route.fetch(self._work, list(map(_Pair.port, self._outputs, self._output_shapes)))

    def _arrays(self, pairs: Sequence[_Pair], shapes: Shapes) -> list[Array]:
        if self._work.holds_locks:
            raise RuntimeError("the stream is still using this slot's buffers")
        return list(map(_Pair.array, pairs, shapes))

    def _new_context(self, stack: ExitStack, *, for_graphs: bool) -> Context:
        context = stack.enter_context(closing(self._engine.create_context(for_graphs=for_graphs)))
        context.bind(self._activations, self._tensors)
        return context

    def _unpadded(self, shape: Shape, rows: int | None) -> Shape:
        """The part of a tensor that is worth copying: all of it, unless it has the batch's rows."""
        if rows is None or shape[:1] != self._shapes[0][:1]:
            return shape
        return (rows, *shape[1:])

    def _reshape(self) -> Shapes:
        output_shapes = self._plain.set_shapes(self._shapes)
        self._check_room(output_shapes)
        return output_shapes

    def _check_room(self, output_shapes: Shapes) -> None:
        for pair, shape in zip(self._outputs, output_shapes, strict=True):
            if pair.size(shape) > pair.device.size:
                raise InputError(
                    f"output {pair.spec.name!r} would have shape {shape}, larger than at any "
                    "corner of the inputs' range; make these inputs the opt shapes in shapes="
                )

    def _run_once(self, run: Callable[[Stream], None]) -> None:
        self._work.lock(*self._buffers)
        run(self._stream)
        self._work.synchronize()

    def _drain(self) -> None:
        self._graphs.clear()
        self._sent = None
        self._work.drain()
