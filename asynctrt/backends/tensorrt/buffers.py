"""All of a slot's inputs and outputs, and the copies that a launch makes of them."""

from collections.abc import Sequence
from contextlib import ExitStack

from asynctrt.backends.tensorrt.survey import Survey
from asynctrt.backends.tensorrt.tensor_buffers import BufferGroup
from asynctrt.cuda.device import Device
from asynctrt.memory.arena import OutputArena
from asynctrt.memory.transfers import LockingStream
from asynctrt.planning.memory import input_sizes
from asynctrt.planning.profiles import Profiles
from asynctrt.policy import POLICY
from asynctrt.spec import FREE, Shapes, TensorSpec


class SlotBuffers:
    def __init__(
        self,
        stack: ExitStack,
        device: Device,
        profiles: Profiles,
        outputs: Sequence[TensorSpec],
        survey: Survey,
        first: "SlotBuffers | None",
    ) -> None:
        """With `first`, it has pinned memory of its own, and that one's device memory."""
        up, down = (first._uploads, first._downloads) if first else (None, None)
        self._uploads: BufferGroup = BufferGroup(
            stack, device, profiles.data, input_sizes(profiles), survey, up
        )
        self._downloads: BufferGroup = BufferGroup(
            stack, device, outputs, survey.output_sizes, survey, down
        )
        self._signature = profiles.signature
        self.inputs, self.outputs = self._uploads.all, self._downloads.all
        self._pairs = (*self.inputs, *self.outputs)
        pageable = {tensor.spec.name for tensor in self._pairs if not tensor.host.block.pinned}
        self.are_pinned, self.are_pinned_for_steps = not pageable, pageable <= survey.resident
        self.on_device = {tensor.spec.name: tensor.device for tensor in self._pairs}
        checked = profiles.findings.checked_inputs - survey.resident
        self.checked = [n for n, tensor in enumerate(self.inputs) if tensor.spec.name in checked]
        """The inputs that are downloaded again after a route has sent them."""
        self.blocks = [*self._uploads.buffers, *self._downloads.buffers]

    def lend(self, arena: OutputArena | None, shapes: Shapes) -> list[int]:
        """Have a launch's large outputs land in the arena, as far as it has room. Returns which."""
        lent = []
        for index, tensor in self._downloads.moved:
            tensor.lent = None
            if arena and FREE not in (shape := shapes[index]):
                size = tensor.size(shape)
                tensor.lent = arena.take(size) if size >= POLICY.large_output else None
                lent += [index] * (tensor.lent is not None)
        return lent

    def row_sizes(self, inputs: Shapes, outputs: Shapes) -> list[int]:
        """A row's bytes in each tensor, or 0 where its rows are not runs of bytes."""
        rows, sizes = self._signature.rows(inputs), []
        for tensor, shape in zip(self._pairs, (*inputs[: len(self.inputs)], *outputs), strict=True):
            axes = self._signature[tensor.spec.name]
            by_row = rows and axes.rows(shape) == rows and axes.rows_are_contiguous(shape)
            sizes.append(tensor.size(shape) // rows if by_row else 0)
        return sizes

    def row_size_apart(self, row_sizes: Sequence[int]) -> int:
        """In the tensors that have a copy each."""
        numbers = [n for n, _ in self._uploads.apart]
        numbers += [len(self.inputs) + n for n, _ in self._downloads.apart]
        return sum(row_sizes[n] for n in numbers)

    def upload(
        self, work: LockingStream, shapes: Shapes, sizes: Sequence[int], with_state: bool
    ) -> None:
        """`sizes` has the bytes to copy of each input and output, or 0 for all."""
        if pack := self._uploads.pack:
            work.copy(pack[1], pack[0])
        for index, tensor in self._uploads.apart if with_state else self._uploads.moved:
            work.copy(tensor.device, tensor.host, sizes[index] or tensor.size(shapes[index]))

    def download(
        self, work: LockingStream, shapes: Shapes, sizes: Sequence[int], with_state: bool
    ) -> None:
        first = len(self.inputs)
        if pack := self._downloads.pack:
            work.copy(*pack)
        for index, tensor in self._downloads.apart if with_state else self._downloads.moved:
            size = sizes[first + index] or tensor.size(shapes[index])
            work.copy(tensor.lent or tensor.host, tensor.device, size)
