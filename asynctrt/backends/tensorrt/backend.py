"""Opening a model on a GPU: one engine, and warmed-up slots that share it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from asynctrt.backends.planning import check_early, input_sizes, plan_memory
from asynctrt.backends.protocol import Options
from asynctrt.backends.ranges import resolve_inputs
from asynctrt.backends.source import Source
from asynctrt.backends.tensorrt.build import build_engine
from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.library import Library
from asynctrt.backends.tensorrt.sizing import (
    graph_shapes,
    measure_activations,
    measure_context,
    measure_outputs,
)
from asynctrt.backends.tensorrt.slot import GpuSlot
from asynctrt.cuda.device import Device
from asynctrt.errors import AsyncTRTError, DeviceError
from asynctrt.memory import reclaim
from asynctrt.spec import Decision, InputSpec, Shapes

logger = logging.getLogger(__name__)

# Four streams keep a GPU full; more cost memory and make batches smaller.
DEFAULT_STREAMS = 4


class TensorRTBackend:
    def __init__(self, library: Library, device: Device, source: Source, options: Options) -> None:
        library.warn_if_unsupported(device)
        self._device = device
        self.gpu: Device | None = device
        self.device = str(device)
        self.device_name = f"{device.name}, {library}"
        self.survives_bad_values = False
        self.graphs = Decision(False, "graphs=False was passed")
        self.graph_shapes: Sequence[Shapes] = ()

        with device, ExitStack() as stack:
            engine = stack.enter_context(closing(Engine(library)))
            self.inputs = self._load(engine, source, options)
            self.outputs = engine.outputs
            check_early(options, engine.size, self.inputs)
            activations = engine.activation_size
            with closing(engine.create_context(for_graphs=False)) as context:
                output_sizes, valid_shapes = measure_outputs(context, self.inputs, self.outputs)
                wanted = graph_shapes(context, self.inputs)
                context_size = measure_context(engine, device)
                if options.memory_limit is not None and engine.is_narrowed_by(self.inputs):
                    activations = measure_activations(context, self.inputs, wanted)
            sizes = input_sizes(self.inputs) + output_sizes
            self.memory = plan_memory(
                options,
                DEFAULT_STREAMS,
                weights=engine.size,
                activations=activations,
                buffers=sum(sizes),
                pinned=sum(sizes),
                contexts=context_size * (2 if options.graphs else 1),
            )
            self.slots = [
                GpuSlot(stack, device, engine, sizes, activations)
                for _ in range(self.memory.streams)
            ]
            for slot in self.slots:
                slot.warm_up(valid_shapes)
            if options.graphs:
                self.graphs = self._capture(wanted)
            self._stack = stack.pop_all()

    def close(self) -> None:
        for slot in self.slots:  # First, so that the stall below does not last as long as a run.
            with suppress(DeviceError):
                slot.wait()
        with reclaim.stalling(), self._device:
            self._stack.close()
        self.slots = []

    def _load(self, engine: Engine, source: Source, options: Options) -> list[InputSpec]:
        if not source.is_onnx:
            plan = source.read()
            check_early(options, len(plan), ())
            engine.load(plan, str(source))
            return resolve_inputs(engine.inputs, options)
        plan, inputs = build_engine(engine.library, source, options, self._device.capability)
        check_early(options, memoryview(plan).nbytes, inputs)
        engine.load(plan, f"the engine built from {source}")
        by_name = {spec.name: spec for spec in inputs}
        return [by_name[tensor.name] for tensor in engine.inputs]

    def _capture(self, wanted: Sequence[Shapes]) -> Decision:
        if not wanted:
            return Decision(False, "the engine refuses the opt shapes at every batch size")
        try:
            for slot in self.slots:
                slot.capture(wanted)
        except AsyncTRTError as error:
            for slot in self.slots:
                slot.drop_graphs()
            # As text, since a kept record would keep the error's frames, and so the buffers.
            logger.warning("CUDA graphs are off, so launches cost more CPU: %s", str(error))
            return Decision(False, f"the capture failed: {error}")
        self.graph_shapes = wanted
        listed = ", ".join(str(shapes[0]) for shapes in wanted)
        return Decision(True, f"captured where input {self.inputs[0].name!r} is {listed}")
