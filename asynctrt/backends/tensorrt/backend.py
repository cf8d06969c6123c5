"""Opening a model on a GPU: one engine, and warmed-up slots that share it."""

import logging
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from asynctrt.backends.protocol import Slot
from asynctrt.backends.tensorrt.detour import Detour
from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.overheads import overheads
from asynctrt.backends.tensorrt.overlap import find_saturating, find_spread
from asynctrt.backends.tensorrt.refit import Refitter
from asynctrt.backends.tensorrt.refusals import explaining_first_run
from asynctrt.backends.tensorrt.slot import GpuSlot
from asynctrt.backends.tensorrt.survey import DEFAULT_STREAMS, Survey, survey
from asynctrt.cuda.captures import guarding_torchs_waits, is_alone_with_cuda
from asynctrt.cuda.device import Device
from asynctrt.errors import AsyncTRTError, DeviceError
from asynctrt.memory import arena, reclaim
from asynctrt.options import Options
from asynctrt.planning.memory import check_early, input_sizes, plan_memory
from asynctrt.planning.plan import Plan
from asynctrt.planning.state import plan_state
from asynctrt.planning.tuning import as_asked
from asynctrt.policy import POLICY
from asynctrt.runtime.progress import Progress, Stopped
from asynctrt.runtime.threads import side_by_side
from asynctrt.spec import Array, Decision, Shapes

logger = logging.getLogger(__name__)

# Smaller buffers are filled before the GPU misses them, and larger ones are too dear to double.
DOUBLED_BUFFERS = range(1 << 20, 256 << 20)
_MOST_SHAPES_LISTED = 8
_MOST_THREADS = 8
_KEPT_APART = (
    "kernels that could race are kept apart, because on this GPU TensorRT-RTX's convolutions can "
    "read a tensor before it is written"
)


class TensorRTBackend:
    def __init__(self, engine: Engine, plan: Plan) -> None:
        """The engine is loaded, and is this backend's to close."""
        library, device, options = engine.library, engine.device, plan.options
        self._device = device
        self.gpu: Device | None = device
        self.gpus = [device]
        self.device = str(device)
        self.device_name = f"{device.name}, {library}"
        self.survives_bad_values = False
        self.graph_shapes: Sequence[Shapes] = ()

        with device, ExitStack() as stack:
            self._engine = engine
            stack.callback(engine.close)
            may_select = library.raises_safely and options.memory_limit is None
            self.profiles = plan.profiles if may_select else as_asked(plan.profiles)
            one_row = plan.one_row
            self.metadata = plan.metadata
            self.outputs = engine.outputs
            is_exposed = library.starts_kernels_too_early(device.capability)
            engine.has_races = is_exposed and self.profiles.findings.convolves
            self.precaution = _KEPT_APART if engine.has_races else ""
            self._refitter = Refitter(engine, plan)
            stack.callback(self._refitter.close)
            check_early(options, engine.size, self.profiles)
            options.progress.begin("Warming up")
            state = plan_state(options, self.profiles, self.outputs)
            found = survey(engine, self.profiles, options, state)
            self.growing_outputs: Sequence[str] = found.growing
            one_row = one_row if one_row in found.graph_shapes and may_select else None
            buffers = sum(input_sizes(self.profiles)) + sum(found.output_sizes)
            doubled = options.graphs and not found.growing and buffers in DOUBLED_BUFFERS
            self.memory = plan_memory(
                options,
                DEFAULT_STREAMS,
                weights=engine.size,
                activations=found.activations,
                buffers=buffers,
                pinned=(buffers - sum(found.unpinned.values())) * (2 if doubled else 1),
                pages=state.likely_layout() if state else None,
                **overheads(engine, self.profiles, found, options, has_one_row=one_row is not None),
            )
            landing = self._make_arena(stack, found)
            detour = self._detour = stack.enter_context(closing(Detour(engine)))
            self.slots = [
                GpuSlot(stack, device, engine, self.profiles, found, landing, detour)
                for _ in range(self.memory.streams)
            ]
            first = found.largest if plan.compiles_largest_first else found.valid
            with explaining_first_run(self.profiles):
                self._in_every_slot(lambda slot: slot.warm_up(first))
            self.graphs = self._decide_graphs(found, one_row, options)
            firsts = self.slots if doubled else []
            self.second_slots: Mapping[Slot, Slot] = {s: s.make_second(stack) for s in firsts}
            signature, most = self.profiles.signature, self.profiles.max_rows
            captured: Sequence[Shapes] = self.graph_shapes
            # Timing copies every tensor, which says nothing of steps whose state is large.
            timed = () if found.unpinned or (state and state.grows) else captured
            self.spread = find_spread(self.slots, timed, signature)
            full = [shapes for shapes in timed if signature.rows(shapes) == most]
            self.saturating = find_saturating(firsts, full)
            self._captured = frozenset(captured)
            # Standard TensorRT needs a context for each further graph, which no plan has counted.
            captures_more = self.graphs.enabled and (library.is_rtx or options.memory_limit is None)
            for slot in self.slots if captures_more and not engine.has_races else ():
                slot.capture_from_now_on()
            self.prefers_few_shapes = library.is_rtx or captures_more
            engine.save_kernels(unless_restored=True)
            detour.is_open = found.has_detour
            self._stack = stack.pop_all()

    @property
    def has_too_many_shapes(self) -> bool:
        return self._engine.shape_memory.is_full

    def output_shapes(self, shapes: Shapes) -> Shapes:
        with self._device:
            return self.slots[0].output_shapes(shapes)

    def is_new(self, shapes: Shapes) -> bool:
        engine = self._engine
        return engine.library.is_rtx and not (shapes in self._captured or engine.has_run(shapes))

    def forget_shapes(self) -> None:
        with self._device, reclaim.stalling():
            for slot in self.slots:
                slot.forget_shapes()
            self._detour.close()
            self._engine.forget_shapes()

    def prepare_refit(self, weights: Mapping[str, Array]) -> Callable[[], None]:
        change = self._refitter.prepare(weights)

        def apply() -> None:
            self._engine.gate = None  # Its reference has the old weights.
            change()

        return apply

    def drop_graphs(self) -> None:
        with self._device:
            for slot in self.slots:
                slot.drop_graphs()
        self.graph_shapes = ()

    def close(self) -> None:
        is_sound = True
        for slot in self.slots:  # First, so that the stall below does not last as long as a run.
            try:
                slot.wait()
            except DeviceError:
                is_sound = False
        with self._device:
            try:
                if is_sound:
                    self._engine.save_kernels()  # Requests may have brought new shapes.
            finally:
                with reclaim.stalling():
                    self._stack.close()
        self.slots, self.second_slots = [], {}

    def _make_arena(self, stack: ExitStack, found: Survey) -> arena.OutputArena | None:
        """The arena has room for a batch in each slot, and a few more that callers still hold."""
        plan, sizes = self.memory, zip(self.outputs, found.output_sizes, strict=True)
        moved = [size for spec, size in sizes if spec.name not in found.resident]
        large = sum(size for size in moved if size >= POLICY.large_output)
        if not (large and arena.is_possible() and is_alone_with_cuda()):
            return None
        size = min(large * (2 * plan.streams + POLICY.held_batches), POLICY.largest_arena)
        self.memory = replace(plan, pinned=plan.pinned + size // plan.streams)
        return stack.enter_context(closing(arena.OutputArena(size)))

    def _decide_graphs(self, found: Survey, one_row: Shapes | None, options: Options) -> Decision:
        wanted = found.graph_shapes
        if not options.graphs:
            return Decision(False, "graphs=False was passed")
        if found.growing:
            return Decision(False, f"the size of output {found.growing[0]!r} depends on the data")
        if not wanted:
            return Decision(False, "the engine refuses the opt shapes at every batch size")
        try:
            with guarding_torchs_waits():
                self._capture(wanted, options.progress)
                if one_row is not None:
                    self.slots[0].capture_one_row(one_row)
        except Stopped:
            raise
        except AsyncTRTError as error:
            self.drop_graphs()
            # As text, since a kept record would keep the error's frames, and so the buffers.
            logger.warning("CUDA graphs are off, so launches cost more CPU: %s", str(error))
            return Decision(False, f"the capture failed: {error}")
        self.graph_shapes = wanted
        listed = ", ".join(str(shapes[0]) for shapes in wanted)
        if len(wanted) > _MOST_SHAPES_LISTED:
            listed = f"one of {len(wanted)} shapes, from {min(wanted)[0]} to {max(wanted)[0]}"
        first = (self.profiles.data or self.profiles.valued)[0]
        return Decision(True, f"captured where input {first.name!r} is {listed}")

    def _capture(self, wanted: Sequence[Shapes], progress: Progress) -> None:
        """The largest go first. If TensorRT-RTX 1.4 first specialises a kernel for one row, it
        may use that for larger batches too, and get all their other rows wrong."""
        progress.begin("Capturing graphs")
        for index, shapes in enumerate(sorted(wanted, key=_smallness)):
            progress.check()
            progress.report("Capturing graphs", index / len(wanted))
            self._in_every_slot(partial(GpuSlot.prepare_capture, shapes=shapes))
            for slot in self.slots:
                slot.capture()

    def _in_every_slot(self, first_run: Callable[[GpuSlot], None]) -> None:
        """A context's first run on a shape loads kernels, which the slots can do side by side.

        The first slot goes ahead, because TensorRT-RTX gives its best kernels to the context that
        compiles them.
        """
        first_run(self.slots[0])

        def run(slot: GpuSlot) -> BaseException | None:
            try:
                with self._device:
                    first_run(slot)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # The frames hold the slot's memory.
                return error
            return None

        for error in side_by_side(run, self.slots[1:], _MOST_THREADS, "asynctrt-warm"):
            if error is not None:
                raise error


def _smallness(shapes: Shapes) -> tuple[int, int]:
    return sum(shape.count(1) for shape in shapes), -sum(map(math.prod, shapes))
