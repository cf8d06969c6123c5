"""A batch of sequences' steps, whose state comes from its pages and goes back to them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from asynctrt.backends.protocol import Port, Route
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.execution.batch import Batch
from asynctrt.execution.sequences.position import pages_of
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.state_mover import StateMover
from asynctrt.memory.transfers import LockingStream
from asynctrt.model.state import ModelState
from asynctrt.planning.state import StatePlan
from asynctrt.signature import Axes
from asynctrt.spec import Array, Shapes

_MOST_MOVERS = 1024


class SequenceBatch(Batch):
    """No sequence in it moves on until it has finished. On a GPU it is its launch's `Carry`."""

    def stage(self) -> Sequence[Array]:
        staged = super().stage()
        return [staged[number] for number in self._plan.given]

    def launch_is_quick(self, route: Route | None) -> bool:
        return self.slot.launch_is_quick(route, self)

    def launch(self, route: Route | None, is_alone: bool = False) -> None:
        if self._plan.grows:
            self._plan.fill(super().stage(), self._padded, self._lengths, self._counts)
        if self.slot.place is not None:
            self.slot.launch(self.rows, route and _StepRoute(route, self._plan), is_alone, self)
            return
        self._copy_on_the_host(super().stage(), self._plan.inputs, None)
        super().launch(route, is_alone)
        outputs = super().outputs()
        after = self._length_after(tuple([output.shape for output in outputs]))
        self._copy_on_the_host(outputs, self._plan.outputs, after)

    def outputs(self) -> Sequence[Array]:
        outputs = super().outputs()
        return [outputs[number] for number in self._plan.shown]

    @property
    def gives_away(self) -> Sequence[int]:
        return [self._plan.shown.index(number) for number in self.slot.gives_away]

    def gather_state(self, work: LockingStream, tensors: Mapping[str, Buffer]) -> None:
        mover, _ = self._mover(tensors, self.launch_shapes, is_gather=True)
        work.lock(self._state.pages.buffers[self.slot.place])
        if self._plan.grows:
            mover.move(work, self._reads, self._padded - self._lengths, self._lengths)
        else:
            mover.move(work, self._reads)

    def scatter_state(
        self, work: LockingStream, tensors: Mapping[str, Buffer], outputs: Shapes
    ) -> None:
        mover, after = self._mover(tensors, outputs, is_gather=False)
        if self._plan.grows:
            mover.move(work, self._writes, self._padded - self._lengths, self._grow(after))
        else:
            mover.move(work, self._writes)

    def _lay_out(self, size: int) -> None:
        state, key = cast(ModelState, self.model.state), cast(Any, self.key)
        self._state, self._plan, self.tensors = state, state.plan, state.tensors
        self._sequences, pages = pages_of(self.parts)
        self._reads, self._writes = pages[0], pages[1]
        if self._plan.grows:
            self._lengths = np.array([sequence.length for sequence in self._sequences])
            self._counts = np.array([request.step_length for request, _, _ in self.parts])
            self._padded = int(self._lengths.max())
            if key[-1].length is None:
                self._padded = state.padded_length(key, self._padded)
                self.key = state.at_length(key, self._padded)
        self.launch_shapes, self.launched_rows = self.model.launch_for(self.key, size)
        self.shapes = state.step_of(self.launch_shapes)

    def _mover(
        self, tensors: Mapping[str, Buffer], shapes: Shapes, *, is_gather: bool
    ) -> tuple[StateMover, int]:
        """For outputs, also the length of the state in them."""
        plan, movers = self._plan, self._state.movers
        key = (tensors[plan.tensors[0].name].address, self.slot.place, is_gather, shapes)
        if (found := movers.get(key)) is None:
            after = 0 if is_gather else self._length_after(shapes)
            names = plan.links if is_gather else plan.links.values()
            placed = zip(
                names, plan.inputs if is_gather else plan.outputs, plan.batch_axes, strict=True
            )
            batch = [(tensors[name].address, shapes[n], axis) for name, n, axis in placed]
            pages = self._state.pages
            mover = StateMover(
                pages.buffers[self.slot.place], pages.layout, batch, is_gather=is_gather
            )
            if len(movers) >= _MOST_MOVERS:
                movers.clear()
            found = movers[key] = mover, after
        return found

    def _length_after(self, outputs: Shapes) -> int:
        axis = self._plan.batch_axes[0]
        rows = 1 if axis is None else self.launch_shapes[self._plan.inputs[0]][axis]
        return self._state.length_after(outputs, rows)

    def _grow(self, after: int) -> Array:
        """Each state's next length, given that of the outputs, which has the padding in it."""
        padding = self._padded - self._lengths + self._plan.step_length(self.key) - self._counts
        lengths: Array = after - padding
        if lengths.max() > (most := self._state.pages.layout.capacity) or lengths.min() < 0:
            raise InputError(f"the step would make a state of length {after}, outside 0..{most}")
        for sequence, length in zip(self._sequences, lengths.tolist(), strict=True):
            sequence.next_length = length
        return lengths

    def _copy_on_the_host(
        self, arrays: Sequence[Array], numbers: Sequence[int], after: int | None
    ) -> None:
        """From the pages to the inputs; or with `after`, from the outputs to the pages."""
        plan, pages = self._plan, self._state.pages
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


class _StepRoute:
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
