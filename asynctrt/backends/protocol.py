"""What the pool asks of a backend.

A slot's life, driven by one thread at a time:

    free --stage--> staged --launch--> running --done() or wait()--> finished --> free
                              |
                              +--raises--> wait() --> free, or the device is lost if that raises
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from asynctrt.cuda.device import Device
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.dtypes import DType
from asynctrt.memory.transfers import LockingStream
from asynctrt.planning.profiles import Profiles
from asynctrt.spec import Array, Decision, MemoryPlan, Shape, Shapes, TensorSpec


class Port(NamedTuple):
    """One input or output of a launch on a GPU: its pinned and its device memory."""

    host: Buffer
    device: Buffer
    shape: Shape
    dtype: DType


class Route(Protocol):
    """A launch's own copies, in place of uploading each input and downloading each output."""

    def is_quick(self, device: Device, output_size: int) -> bool: ...

    def check(self, output_shapes: Shapes) -> None:
        """Called before anything is enqueued."""

    def send(self, work: LockingStream, ports: Sequence[Port]) -> None: ...

    def fetch(self, work: LockingStream, ports: Sequence[Port]) -> None: ...


class Carry(Protocol):
    """What moves a batch's state between the arena and a slot's tensors, which are by name."""

    def gather_state(self, work: LockingStream, tensors: Mapping[str, Buffer]) -> None: ...

    def scatter_state(
        self, work: LockingStream, tensors: Mapping[str, Buffer], outputs: Shapes
    ) -> None: ...


class Slot(Protocol):
    place: int | None
    """The slot's GPU's number."""
    gives_away: Sequence[int]
    """The last launch's outputs that lie in memory of their own, and so need no copy."""

    def stage(self, shapes: Shapes) -> Sequence[Array]:
        """The data inputs' buffers in these shapes, to fill. A launch does not change them, except
        that those of the findings' `checked_inputs` get what its route has sent."""

    def adopt(self, shapes: Shapes, arrays: Sequence[Array]) -> bool:
        """Whether the next launch will read these where they lie, in place of `stage`'s buffers."""

    def launch_is_quick(self, route: Route | None, carry: Carry | None = None) -> bool:
        """Whether `launch` on the staged shapes may be called on the event loop.

        After a no, `launch` must follow: until it has, the other slot on its stream says no too.
        """

    def launch(
        self,
        rows: int | None,
        route: Route | None,
        is_alone: bool = False,
        carry: Carry | None = None,
    ) -> None:
        """Start a run. With `rows`, only that many were filled, and the rest are padding.

        Only a slot on a GPU is given a route or a carry. With `is_alone`, no other slot of
        the backend is running, or will be launched before this returns.
        """

    def has_graph(self, shapes: Shapes) -> bool: ...

    def has_read_inputs(self) -> bool:
        """Whether the run is past what its route sent. Otherwise like `done`."""

    def done(self) -> bool:
        """Whether the run has ended. Never blocks. An error means that the device is lost."""

    def wait(self) -> None:
        """Block until the slot is idle. An error means that the device is lost."""

    def outputs(self) -> Sequence[Array]:
        """The finished run's outputs, valid until the next `stage`. Padding rows hold junk.

        Ask only once for each run.
        """


class Backend(Protocol):
    device: str
    device_name: str
    gpu: Device | None
    memory: MemoryPlan
    metadata: dict[str, Any]
    profiles: Profiles
    outputs: list[TensorSpec]
    growing_outputs: Sequence[str]
    """Those whose size is known to depend on the inputs' values."""
    graphs: Decision
    graph_shapes: Sequence[Shapes]
    precaution: str
    """What it does about a fault of its stack, and why, if anything."""
    second_slots: Mapping[Slot, Slot]
    """For some slots, another on the same stream, whose batch can be queued behind theirs."""
    spread: int
    """Over how many streams a few waiting requests are best spread."""
    saturating: Shapes | None
    """The shapes of a full batch, if there are second slots and two such batches fill the GPU."""
    prefers_few_shapes: bool
    """Whether padding a batch's rows costs less than launching one more shape does."""
    survives_bad_values: bool
    """Whether a wild input value can at worst raise an error, and not take the device down."""

    @property
    def gpus(self) -> Sequence[Device]:
        """All of them, of which `gpu` is the first."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    @property
    def has_too_many_shapes(self) -> bool:
        """Whether it is time to `forget_shapes`."""

    def output_shapes(self, shapes: Shapes) -> Shapes:
        """Those of a launch, or an InputError. Blocks, and needs the first slot to be idle."""

    def is_new(self, shapes: Shapes) -> bool:
        """Whether a launch would have to compile kernels first. Never blocks."""

    def forget_shapes(self) -> None:
        """Free what was compiled since the open. Blocks, and needs every slot to be idle."""

    def prepare_refit(self, weights: Mapping[str, Array]) -> Callable[[], None]:
        """Check the weights while the slots run on. Blocks, and changes nothing.

        The function returned makes the change, once every slot is idle. It blocks too, and if
        it fails, the weights are in an unknown state.
        """

    def drop_graphs(self) -> None:
        """Launch plainly from now on. Blocks."""

    def close(self) -> None:
        """Wait for the slots and free everything. Blocks."""


def run_blocking(
    slot: Slot, arrays: Sequence[Array], values: Shapes = (), *, is_alone: bool = False
) -> list[Array]:
    """Run data inputs and shape tensors' values on an idle slot. Returns copies of the outputs."""
    buffers = slot.stage((*(array.shape for array in arrays), *values))
    for buffer, array in zip(buffers, arrays, strict=True):
        buffer[...] = array
    try:
        slot.launch(None, None, is_alone)
    finally:
        slot.wait()
    return [output.copy() for output in slot.outputs()]
