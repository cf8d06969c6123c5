"""A slot on a GPU: a stream, contexts, graphs, and a tensor of buffers for each tensor.

A stream may have a second slot, which has pinned buffers of its own and shares all the rest. One
is filled and launched while the other runs, and the stream keeps their work apart.
"""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial

from asynctrt.backends.protocol import Carry, Route
from asynctrt.backends.tensorrt.buffers import SlotBuffers
from asynctrt.backends.tensorrt.cache_lock import Compiling
from asynctrt.backends.tensorrt.context import Context
from asynctrt.backends.tensorrt.detour import Detour
from asynctrt.backends.tensorrt.engine import Engine, Launch
from asynctrt.backends.tensorrt.graphs import Captured, Graphs
from asynctrt.backends.tensorrt.late_graphs import LateGraphs
from asynctrt.backends.tensorrt.stand_in import run_on_the_host
from asynctrt.backends.tensorrt.survey import Survey
from asynctrt.backends.tensorrt.tensor_buffers import TensorBuffers
from asynctrt.cuda.device import Device
from asynctrt.cuda.graph import Graph
from asynctrt.cuda.stream import HOLDS_WORK_BACK, EventTimer, Stream, is_idle
from asynctrt.errors import DeviceError, InputError
from asynctrt.memory import reclaim
from asynctrt.memory.arena import OutputArena
from asynctrt.memory.blocks import DEBUG_BYTE, debug_fill
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.fence import Fence
from asynctrt.memory.transfers import LockingStream
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.tuning import ONE_ROW_PROFILE
from asynctrt.policy import POLICY
from asynctrt.spec import FREE, Array, Shapes

Run = Callable[[Stream], object]


class GpuSlot:
    """Built and closed with its device current. What it acquires goes on `stack`."""

    def __init__(
        self,
        stack: ExitStack,
        device: Device,
        engine: Engine,
        profiles: Profiles,
        survey: Survey,
        arena: OutputArena | None,
        detour: Detour,
    ) -> None:
        self.place: int | None = device.ordinal
        self.gives_away: Sequence[int] = ()
        self._device, self._survey, self._arena = device, survey, arena
        self._engine = engine
        self._profiles = profiles
        self._signature = profiles.signature
        self._shapes: Shapes = ()
        self._output_shapes: Shapes = ()
        self._staged: tuple[Shapes, list[Array]] = (), []
        self.graphs = Graphs()
        self._detour, self._took_detour = detour, False
        self._sent: Fence | None = None
        self._is_second = False
        self._launching = threading.Lock()  # Two slots' launches on one stream must not interleave.
        self._slow: set[int] = set()  # The stream's slots that are about to launch from a thread.
        self._last_launch: list[Fence] = []  # Of either slot.

        own = stack.enter_context
        self._work = own(closing(LockingStream(device)))
        self.stream = self._work.stream
        self._activations = own(closing(Buffer.on_device(device, survey.activations)))
        self._allocate(stack, None)
        self._plain: dict[int, Context] = {}
        self._plain_stack = own(ExitStack())
        for number in survey.valid:
            self._plain_context(number)
        self._late = LateGraphs(self.graphs.main)
        stack.callback(self._late.drop)
        self._graph_stack = own(ExitStack())
        self._graph_contexts: dict[int, Context] = {}
        stack.callback(self._drain)  # Last in, so nothing above is freed under a running stream.

        if debug_fill():
            for buffer in (self._activations, *self._io.on_device.values()):
                self._work.fill(buffer, DEBUG_BYTE)
        # Padding rows are never uploaded, so they must start as something harmless.
        for tensor in self._inputs:
            self._work.fill(tensor.device, 0)

    def make_second(self, stack: ExitStack) -> "GpuSlot":
        own, second = stack.enter_context, copy.copy(self)
        second._is_second = True
        second._work = own(closing(LockingStream(self._device, self.stream)))
        second._allocate(stack, self._io)
        stack.callback(second._drain)
        return second

    def stage(self, shapes: Shapes) -> Sequence[Array]:
        self._shapes = shapes
        self._check_idle()
        if shapes != self._staged[0]:
            self._staged = shapes, list(map(TensorBuffers.array, self._inputs, shapes))
        return self._staged[1]

    def adopt(self, shapes: Shapes, arrays: Sequence[Array]) -> bool:
        return False

    def launch_is_quick(self, route: Route | None, carry: Carry | None = None) -> bool:
        captured = self.graphs.main.get(self._shapes)
        is_pinned = self._io.are_pinned if carry is None else self._io.are_pinned_for_steps
        quick = captured is not None and is_pinned and not (reclaim.stalls or self._slow)
        if quick and captured is not None and route is not None:
            size = sum(map(TensorBuffers.size, self._outputs, captured.output_shapes))
            quick = route.is_quick(self._device, size)
        if not quick:
            self._slow.add(id(self))
        return quick

    def launch(
        self,
        rows: int | None,
        route: Route | None,
        is_alone: bool = False,
        carry: Carry | None = None,
    ) -> None:
        """With `carry`, the state is not copied from the host or to it."""
        try:
            with self._launching, self._device:
                stand_in = None
                if self._engine.gate is not None and self._shapes not in self.graphs.main:
                    stand_in = self._engine.gate(self._shapes, self._launch_a_sample)
                self._launch(rows, route, is_alone, carry, stand_in)
        finally:
            self._slow.discard(id(self))

    def has_graph(self, shapes: Shapes) -> bool:
        return shapes in self.graphs.main

    def has_read_inputs(self) -> bool:
        return self._sent is None or self._sent.done()

    def done(self) -> bool:
        return self._work.done()

    def wait(self) -> None:
        with self._device:
            self._work.synchronize()

    def outputs(self) -> Sequence[Array]:
        self._check_idle()
        return list(map(TensorBuffers.array, self._outputs, self._output_shapes))

    def warm_up(self, valid: Mapping[int, Shapes]) -> None:
        for number, shapes in valid.items():
            self._shapes = shapes
            self._run_once(self._plain_run(self._plain[number]))

    def output_shapes(self, shapes: Shapes) -> Shapes:
        return self._plain_context(self._choose(shapes)).set_shapes(shapes)

    def capture_from_now_on(self) -> None:
        self._late.is_on = True

    def forget_shapes(self) -> None:
        self._work.synchronize()
        self._late.drop()
        self._plain.clear()
        self._plain_stack.close()

    def prepare_capture(self, shapes: Shapes) -> None:
        """After a change of shape, the first run cannot be captured."""
        self._prepare_capture(shapes, self._choose(shapes))

    def capture(self) -> None:
        self.graphs.main[self._shapes] = self._capture(self._choose(self._shapes))

    def capture_one_row(self, shapes: Shapes) -> None:
        self._prepare_capture(shapes, ONE_ROW_PROFILE)
        self.graphs.one_row[shapes] = self._capture(ONE_ROW_PROFILE)

    def time_a_replay(self, shapes: Shapes) -> float:
        """In seconds on the GPU's own clock, which other processes hardly disturb."""
        with closing(EventTimer(self.stream)) as timer:
            self._work.lock(*self._buffers)
            with timer:
                self.graphs.main[shapes].run.launch(self.stream)
            self._work.synchronize()
            return timer.seconds()

    def drop_graphs(self) -> None:
        self._work.synchronize()
        self._late.is_on = False
        self._late.drop()
        self.graphs.clear()
        self._graph_contexts.clear()
        self._graph_stack.close()

    def _prepare_capture(self, shapes: Shapes, number: int) -> None:
        context = self._graph_contexts.get(number)
        if context is None or not self._engine.library.graphs_share_a_context:
            context = self._new_context(self._graph_stack, number, for_graphs=True)
            self._graph_contexts[number] = context
        self._shapes = shapes
        self._run_once(self._plain_run(context))

    def _capture(self, number: int) -> Captured:
        context = self._graph_contexts[number]
        if not context.can_capture(self.stream):
            raise DeviceError("TensorRT reports that this engine cannot be captured")
        run = self._record(context, partial(context.enqueue, self.stream))
        with_copies = None
        if self._io.are_pinned:
            for buffer in self.stage(self._shapes):
                buffer[...] = 0
            self.gives_away = self._io.lend(None, self._output_shapes)
            with_copies = self._record(context, partial(self._enqueue, context.enqueue, None, ()))
        return self._describe(context, run, with_copies)

    def _allocate(self, stack: ExitStack, first: SlotBuffers | None) -> None:
        tensors = (self._profiles, self._engine.outputs)
        self._io: SlotBuffers = SlotBuffers(stack, self._device, *tensors, self._survey, first)
        self._inputs, self._outputs = self._io.inputs, self._io.outputs
        self._buffers = [self._activations, *self._io.blocks]
        self._staged = (), []

    def _launch(
        self,
        rows: int | None,
        route: Route | None,
        is_alone: bool,
        carry: Carry | None,
        stand_in: Launch | None = None,
    ) -> None:
        captured = self.graphs.choose(self._shapes, is_alone)
        whole = recurring = None
        if captured is None:
            if not all(fence.passed for fence in self._last_launch):
                self.stream.synchronize()  # The context's shapes are not changed under a run.
            recurring = None if stand_in else self._context_to_capture()
            run = self._plain_run(recurring or self._plain_context(self._choose(self._shapes)))
            if stand_in is not None:
                run, rows = partial(self._run_elsewhere, stand_in), None
        else:
            if self._late.held and self._shapes in self._late.held:
                self._late.held.move_to_end(self._shapes)
            run, self._output_shapes = captured.run.launch, captured.output_shapes
            if not self._is_second and (rows is None or rows >= captured.fewest_rows):
                whole = captured.with_copies
        if (is_large := captured is None or captured.is_large) or self.gives_away:
            self.gives_away = self._io.lend(self._arena if is_large else None, self._output_shapes)
        self._work.lock(*self._buffers)
        if carry is not None:
            run, whole = partial(self._run_carrying, run, carry), None
        if route is not None:
            self._enqueue_routed(run, route)
        elif whole is None or self.gives_away:
            row_sizes = captured.row_sizes if captured else self._row_sizes()
            self._enqueue(run, rows, row_sizes, carry is None)
        else:
            whole.launch(self.stream)
        self._last_launch[:] = [self._work.mark()]
        if HOLDS_WORK_BACK:  # Or the run would start at the first poll, when it should be ending.
            is_idle(int(self.stream))
        if recurring and not self._took_detour:
            self._capture_late(recurring)

    def _launch_a_sample(self, arrays: Sequence[Array]) -> dict[str, Array]:
        """It takes the place of the staged inputs, which are then put back."""
        staged = self.stage(self._shapes)
        saved = [buffer.copy() for buffer in staged]
        try:
            for buffer, array in zip(staged, arrays, strict=True):
                buffer[...] = array
            self._launch(None, None, False, None)
        finally:
            self._work.synchronize()
            for buffer, array in zip(staged, saved, strict=True):
                buffer[...] = array
        pairs = zip(self._engine.outputs, self.outputs(), strict=True)
        return {spec.name: output.copy() for spec, output in pairs}

    def _capture_late(self, context: Context) -> None:
        if graph := self._late.capture(self._shapes, context):
            self.graphs.main[self._shapes] = self._describe(context, graph, None)

    def _run_elsewhere(self, stand_in: Launch, _: Stream) -> None:
        tensors = self._work, self._io, self._shapes, self._output_shapes
        self._output_shapes = run_on_the_host(stand_in, *tensors)

    def _run_carrying(self, run: Run, carry: Carry, stream: Stream) -> None:
        carry.gather_state(self._work, self._io.on_device)
        run(stream)
        carry.scatter_state(self._work, self._io.on_device, self._output_shapes)

    def _context_to_capture(self) -> Context | None:
        if not self._late.is_due(self._shapes):
            return None
        number = self._choose(self._shapes)
        if self._engine.library.graphs_share_a_context:
            return self._plain_context(number)
        try:
            return self._new_context(self._late.held[self._shapes], number, for_graphs=True)
        except DeviceError:  # Memory is short, and the request can do without.
            self._late.is_on = False
            return None

    def _describe(self, context: Context, run: Graph, with_copies: Graph | None) -> Captured:
        rows, sizes = self._signature.rows(self._shapes), self._row_sizes()
        fewest = rows - POLICY.small_tensor / max(self._io.row_size_apart(sizes), 1)
        is_large = (
            max(map(TensorBuffers.size, self._outputs, self._output_shapes)) >= POLICY.large_output
        )
        return Captured(
            run, with_copies, self._output_shapes, context.values, fewest, is_large, sizes
        )

    def _plain_context(self, number: int) -> Context:
        if number not in self._plain:
            context = self._new_context(self._plain_stack, number, for_graphs=False)
            if self._survey.growing:
                context.allocate_by(self._survey.growing, self._provide)
            self._plain[number] = context
        return self._plain[number]

    def _choose(self, shapes: Shapes) -> int:
        number = self._profiles.choose(shapes)
        if number is None:
            raise InputError(f"inputs of shapes {shapes} fit none of the model's profiles")
        return number

    def _plain_run(self, context: Context) -> Run:
        """Set the context to the staged shapes, and return what launches it."""
        self._output_shapes = context.set_shapes(self._shapes)
        for tensor, shape in zip(self._outputs, self._output_shapes, strict=True):
            if FREE not in shape and tensor.size(shape) > tensor.device.size:
                raise InputError(
                    f"output {tensor.spec.name!r} would have shape {shape}, larger than at any "
                    "corner of the inputs' range; make these inputs the opt shapes in shapes="
                )
        return partial(self._run_plainly, context)

    def _run_plainly(self, context: Context, stream: Stream) -> None:
        self._took_detour = False
        while not self._took_detour:
            try:
                self._output_shapes = context.enqueue(stream, self._detour.patience)
                return
            except Compiling:
                memory = self._activations, self._io.on_device
                profile = self._choose(self._shapes)
                self._took_detour = self._detour.run(profile, self._shapes, *memory, stream)

    def _provide(self, name: str, size: int) -> int:
        tensor = next(tensor for tensor in self._outputs if tensor.spec.name == name)
        tensor.grow(size)
        self._work.lock(tensor.device)
        return tensor.device.address

    def _record(self, context: Context, enqueue: Callable[[], object]) -> Graph:
        graph = self._graph_stack.enter_context(closing(context.capture(self.stream, enqueue)))
        self._run_once(graph.launch)  # The first launch uploads the graph, and is slow.
        return graph

    def _enqueue(
        self, run: Run, rows: int | None, row_sizes: Sequence[int], with_state: bool = True
    ) -> None:
        """The rows that only pad a batch are not copied, where `row_sizes` tells them apart."""
        sizes = [size * rows for size in row_sizes] if rows else [0] * len(self._io.on_device)
        self._io.upload(self._work, self._shapes, sizes, with_state)
        run(self.stream)
        self._io.download(self._work, self._output_shapes, sizes, with_state)

    def _enqueue_routed(self, run: Run, route: Route) -> None:
        route.check(self._output_shapes)
        route.send(self._work, ports := list(map(TensorBuffers.port, self._inputs, self._shapes)))
        self._sent = self._work.mark()
        self._work.lock(*self._buffers)
        for number in self._io.checked:
            self._work.copy(ports[number].host, ports[number].device)
        run(self.stream)
        route.fetch(self._work, list(map(TensorBuffers.port, self._outputs, self._output_shapes)))

    def _check_idle(self) -> None:
        if self._work.holds_locks:
            raise RuntimeError("the stream is still using this slot's buffers")

    def _new_context(self, stack: ExitStack, profile: int, *, for_graphs: bool) -> Context:
        context = self._engine.create_context(for_graphs=for_graphs, profile=profile)
        stack.callback(context.close)
        context.bind(self._activations, self._io.on_device)
        return context

    def _row_sizes(self) -> list[int]:
        return self._io.row_sizes(self._shapes, self._output_shapes)

    def _run_once(self, run: Run) -> None:
        self._work.lock(*self._buffers)
        run(self.stream)
        self._work.synchronize()

    def _drain(self) -> None:
        self._work.drain()
        self.graphs.clear()
        self._staged = (), []
        self._last_launch.clear()
        self._sent = None
