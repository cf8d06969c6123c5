"""A slot as a batch of steps sees it. The state comes from its pages and goes back to them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asynctrt.admission.state import RequestState
from asynctrt.backends.protocol import Port, Route
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.execution.sequences.record import SequenceState, pages_of
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.state_mover import StateMover
from asynctrt.memory.transfers import LockingStream
from asynctrt.model.state import Stepping
from asynctrt.planning.state import StatePlan
from asynctrt.scheduling.queue import Part
from asynctrt.signature import Axes
from asynctrt.spec import Array, Shapes

_MOST_MOVERS = 1024


class StepSlot:
    """A `Slot` for one batch, and its `Carry`. No sequence in it moves on until it has finished."""

    def __init__(
        self, steps: Stepping, slot: Any, parts: list[Part[RequestState]], key: Shapes
    ) -> None:
        if isinstance(slot, StepSlot):  # A part of a batch that failed is run again.
            slot = slot._slot
        self._steps, self._plan = steps, steps.plan
        self._slot: Any = slot
        self.place: int | None = slot.place
        self.gives_away: Sequence[int] = ()
        self.done, self.wait, self.has_read_inputs = slot.done, slot.wait, slot.has_read_inputs
        self.key = key
        self._sequences: list[SequenceState]
        self._sequences, pages = pages_of(parts)
        self._reads, self._writes = pages[0], pages[1]
        self._padded = 0
        if self._plan.grows:
            self._lengths = np.array([sequence.length for sequence in self._sequences])
            self._counts = np.array([request.step_length for request, _, _ in parts])
            self._padded = int(self._lengths.max())
            if key[-1].length is None:  # type: ignore[attr-defined]
                self._padded = steps.padded_length(key, self._padded)
                self.key = steps.at_length(key, self._padded)

    def stage(self, shapes: Any) -> Sequence[Array]:
        self._shapes: Shapes = shapes[-1]
        staged = self._slot.stage(self._shapes)
        return [staged[number] for number in self._plan.given]

    def launch_is_quick(self, route: Route | None) -> bool:
        if self.place is None:
            return False
        return bool(self._slot.launch_is_quick(route, self))

    def launch(self, rows: int | None, route: Route | None, is_alone: bool = False) -> None:
        if self._plan.grows:
            staged = self._slot.stage(self._shapes)
            self._plan.fill(staged, self._padded, self._lengths, self._counts)
        if self.place is not None:
            self._slot.launch(rows, route and _Narrowed(route, self._plan), is_alone, self)
            self.gives_away = [self._plan.shown.index(n) for n in self._slot.gives_away]
            return
        self._copy_on_the_host(self._slot.stage(self._shapes), self._plan.inputs, None)
        self._slot.launch(rows, route, is_alone)
        outputs = self._slot.outputs()
        after = self._length_after(tuple([output.shape for output in outputs]))
        self._copy_on_the_host(outputs, self._plan.outputs, after)

    def has_graph(self, shapes: Any) -> bool:
        return bool(self._slot.has_graph(shapes[-1]))

    def outputs(self) -> Sequence[Array]:
        outputs = self._slot.outputs()
        return [outputs[number] for number in self._plan.shown]

    def bring(self, work: LockingStream, tensors: Mapping[str, Buffer]) -> None:
        mover, _ = self._mover(tensors, self._shapes, is_gather=True)
        work.lock(self._steps.pages.buffers[self.place])
        if self._plan.grows:
            mover.move(work, self._reads, self._padded - self._lengths, self._lengths)
        else:
            mover.move(work, self._reads)

    def keep(self, work: LockingStream, tensors: Mapping[str, Buffer], outputs: Shapes) -> None:
        mover, after = self._mover(tensors, outputs, is_gather=False)
        if self._plan.grows:
            mover.move(work, self._writes, self._padded - self._lengths, self._grow(after))
        else:
            mover.move(work, self._writes)

    def _mover(
        self, tensors: Mapping[str, Buffer], shapes: Shapes, *, is_gather: bool
    ) -> tuple[StateMover, int]:
        """For outputs, also the length of the state in them."""
        plan, movers = self._plan, self._steps.movers
        key = (tensors[plan.tensors[0].name].address, self.place, is_gather, shapes)
        if (found := movers.get(key)) is None:
            after = 0 if is_gather else self._length_after(shapes)
            names = plan.links if is_gather else plan.links.values()
            placed = zip(
                names, plan.inputs if is_gather else plan.outputs, plan.batch_axes, strict=True
            )
            batch = [(tensors[name].address, shapes[n], axis) for name, n, axis in placed]
            pages = self._steps.pages
            mover = StateMover(pages.buffers[self.place], pages.layout, batch, is_gather=is_gather)
            if len(movers) >= _MOST_MOVERS:
                movers.clear()
            found = movers[key] = mover, after
        return found

    def _length_after(self, outputs: Shapes) -> int:
        axis = self._plan.batch_axes[0]
        rows = 1 if axis is None else self._shapes[self._plan.inputs[0]][axis]
        return self._steps.length_after(outputs, rows)

    def _grow(self, after: int) -> Array:
        """Each state's next length, given that of the outputs, which has the padding in it."""
        padding = self._padded - self._lengths + self._plan.step_length(self.key) - self._counts
        lengths: Array = after - padding
        if lengths.max() > (most := self._steps.pages.layout.capacity) or lengths.min() < 0:
            raise InputError(f"the step would make a state of length {after}, outside 0..{most}")
        for sequence, length in zip(self._sequences, lengths.tolist(), strict=True):
            sequence.next_length = length
        return lengths

    def _copy_on_the_host(
        self, arrays: Sequence[Array], numbers: Sequence[int], after: int | None
    ) -> None:
        """From the pages to the inputs; or with `after`, from the outputs to the pages."""
        plan, pages = self._plan, self._steps.pages
        starts = lengths = [0] * len(self._reads)
        if plan.grows:
            starts = (self._padded - self._lengths).tolist()
            lengths = (self._lengths if after is None else self._grow(after)).tolist()
        rows = list(
            zip(
                (self._reads if after is None else self._writes).tolist(),
                starts,
                lengths,
                strict=True,
            )
        )
        for index, (tensor, batch) in enumerate(zip(plan.tensors, plan.batch_axes, strict=True)):
            array, axis = arrays[numbers[index]], tensor.growing_axis
            each = [array] if batch is None else Axes(batch).each_row(array)
            for row, (page, start, length) in zip(each, rows, strict=False):
                if axis is not None:
                    if after is None:
                        row[Axes(axis).span(0, start)] = 0
                    row = row[Axes(axis).span(start, start + length)]
                if after is None:
                    row[...] = pages.array(page, index, length)
                else:
                    pages.array(page, index, length)[...] = row


class _Narrowed:
    """A `Route` that was made for the steps' own tensors, as one for all of the slot's."""

    def __init__(self, route: Route, plan: StatePlan) -> None:
        self._route, self._plan = route, plan

    def is_quick(self, device: Device, output_size: int) -> bool:
        return self._route.is_quick(device, output_size)

    def check(self, output_shapes: Shapes) -> None:
        self._route.check(tuple([output_shapes[number] for number in self._plan.shown]))

    def send(self, work: LockingStream, ports: Sequence[Port]) -> None:
        self._route.send(work, [ports[number] for number in self._plan.given])
        for filled in filter(None, (self._plan.mask, self._plan.positions)):
            work.copy(ports[filled.input].device, ports[filled.input].host)

    def fetch(self, work: LockingStream, ports: Sequence[Port]) -> None:
        self._route.fetch(work, [ports[number] for number in self._plan.shown])
