"""Computing a launch on the host, in the place of kernels that are wrong for its shapes."""

from contextlib import closing

from asynctrt.backends.tensorrt.buffers import SlotBuffers
from asynctrt.backends.tensorrt.engine import Launch
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Shapes


def run_on_the_host(
    stand_in: Launch,
    work: LockingStream,
    io: SlotBuffers,
    shapes: Shapes,
    outputs: Shapes,
    _: Stream,
) -> None:
    """From the slot's device buffers to its device buffers, like a run. It blocks."""
    arrays = []
    for tensor, shape in zip(io.inputs, shapes, strict=False):
        with closing(Buffer.pageable(size := tensor.size(shape))) as host:
            work.copy(host, tensor.device, size)
            arrays.append(host.bytes()[:size].copy().view(tensor.spec.dtype).reshape(shape))
    found = stand_in(arrays)
    for tensor, shape in zip(io.outputs, outputs, strict=True):
        if (array := found[tensor.spec.name]).shape != shape:
            raise DeviceError(f"output {tensor.spec.name!r} has shape {array.shape}, not {shape}")
        with closing(Buffer.pageable(size := tensor.size(shape))) as host:
            host.bytes()[:size].view(tensor.spec.dtype)[...] = array.reshape(-1)
            work.copy(tensor.device, host, size)
    work.lock(*io.blocks)
