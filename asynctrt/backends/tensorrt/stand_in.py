"""Computing a launch on the host, in the place of kernels that are wrong for its shapes."""

from contextlib import closing

from asynctrt.backends.tensorrt.buffers import SlotBuffers
from asynctrt.backends.tensorrt.engine import Launch
from asynctrt.errors import DeviceError
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Shapes


def run_on_the_host(
    stand_in: Launch, work: LockingStream, io: SlotBuffers, shapes: Shapes, room: Shapes
) -> Shapes:
    """From the slot's device buffers to its device buffers, like a run. It blocks.

    Returns the outputs' shapes, which the engine may have had wrong too.
    """
    arrays = []
    for tensor, shape in zip(io.inputs, shapes, strict=False):
        with closing(Buffer.pageable(size := tensor.size(shape))) as host:
            work.copy(host, tensor.device, size)
            arrays.append(host.bytes()[:size].copy().view(tensor.spec.dtype).reshape(shape))
    found = stand_in(arrays)
    for tensor, most in zip(io.outputs, room, strict=True):
        array = found[tensor.spec.name]
        if (size := tensor.size(array.shape)) > tensor.size(most):
            raise DeviceError(f"output {tensor.spec.name!r} has shape {array.shape}, not {most}")
        with closing(Buffer.pageable(size)) as host:
            host.bytes()[:size].view(tensor.spec.dtype)[...] = array.reshape(-1)
            work.copy(tensor.device, host, size)
    work.lock(*io.blocks)
    return tuple(found[tensor.spec.name].shape for tensor in io.outputs)
