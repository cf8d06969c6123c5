"""What the pool asks of a backend.

A slot's life, driven by one thread at a time:

    free --stage--> staged --launch--> running --done() or wait()--> finished --> free
                              |
                              +--raises--> wait() --> free, or the device is lost if that raises
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from asynctrt.cuda.device import Device
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.dtypes import DType
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Array, Decision, InputSpec, MemoryPlan, Shape, Shapes, TensorSpec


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


class Slot(Protocol):
    def stage(self, shapes: Shapes) -> Sequence[Array]:
        """The input buffers in these shapes, to fill. A launch leaves their contents alone."""

    def launch_is_quick(self, route: Route | None) -> bool:
        """Whether `launch` on the staged shapes may be called on the event loop."""

    def launch(self, rows: int | None, route: Route | None) -> None:
        """Start a run. With `rows`, only that many were filled, and the rest are padding.

        Only a slot on a GPU is given a route.
        """

    def has_read_inputs(self) -> bool:
        """Whether the run is past what its route sent. Otherwise like `done`."""

    def done(self) -> bool:
        """Whether the run has ended. Never blocks. An error means that the device is lost."""

    def wait(self) -> None:
        """Block until the slot is idle. An error means that the device is lost."""

    def outputs(self) -> Sequence[Array]:
        """The finished run's outputs, valid until the next `stage`. Padding rows hold junk."""


class Backend(Protocol):
    device: str
    device_name: str
    gpu: Device | None
    memory: MemoryPlan
    inputs: list[InputSpec]
    outputs: list[TensorSpec]
    graphs: Decision
    graph_shapes: Sequence[Shapes]
    survives_bad_values: bool
    """Whether a wild input value can at worst raise an error, and not take the device down."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    def close(self) -> None:
        """Wait for the slots and free everything. Blocks."""


@dataclass(frozen=True)
class ShapeRange:
    min: Shape
    opt: Shape | None
    max: Shape


@dataclass(frozen=True)
class Options:
    """The checked arguments of `open_pool` that a backend needs."""

    device: str
    streams: int | None
    max_batch: int | None
    shapes: dict[str, ShapeRange]
    graphs: bool
    memory_limit: int | None = None


def run_blocking(slot: Slot, arrays: Sequence[Array]) -> list[Array]:
    """Run the arrays on an idle slot, and return copies of its outputs."""
    buffers = slot.stage(tuple(array.shape for array in arrays))
    for buffer, array in zip(buffers, arrays, strict=True):
        buffer[...] = array
    try:
        slot.launch(None, None)
    finally:
        slot.wait()
    return [output.copy() for output in slot.outputs()]
