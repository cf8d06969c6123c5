"""Lending memory to other libraries, so that it is reused only after their work on it.

When a consumer lets go, its kernels may still be queued, so the memory is then locked to its
stream. But the handle of a destroyed stream crashes the driver. So a handle is kept only if it
is known to stay valid, and any other loan is held past all the work on the device.
"""

from asynctrt.cuda.captures import sparing_captures
from asynctrt.cuda.device import Device
from asynctrt.cuda.stream import LEGACY_STREAM, PER_THREAD_STREAM, is_capturing
from asynctrt.errors import DeviceError
from asynctrt.memory import reclaim
from asynctrt.memory.blocks import Block, ForeignStream
from asynctrt.memory.fence import fence_if_busy
from asynctrt.memory.frameworks import current_streams

NO_STREAM = -1
_DEFAULT_STREAMS = ((LEGACY_STREAM, None), (PER_THREAD_STREAM, None))


class Loan:
    """Lives as long as the consumer may give the block more work."""

    def __init__(self, block: Block, device: Device, streams: list[ForeignStream]) -> None:
        reclaim.start()
        self._block = block
        self._device = device
        self._streams = streams
        block.users.extend(streams)

    def __del__(self) -> None:
        try:
            if reclaim.stalls:  # A fence would wait for the stall.
                reclaim.free_when_quiet(self._device, self._end)
            else:
                self._end()
        except Exception:  # At exit, the module's names may be gone.
            pass

    def _end(self) -> None:
        try:
            is_locked = bool(self._streams) and self._lock_to_streams()
        except DeviceError:
            is_locked = False
        for stream in self._streams:
            self._block.users.remove(stream)
        if not is_locked:
            reclaim.hold_past_all_work(self._device, self._block)

    def _lock_to_streams(self) -> bool:
        block = self._block
        block.fences.difference_update([fence for fence in list(block.fences) if fence.passed])
        with self._device, sparing_captures():
            for handle in {handle for handle, _ in self._streams}:
                if is_capturing(handle):
                    return False
                if fence := fence_if_busy(self._device, handle, [block]):
                    block.fences.add(fence)
                    reclaim.watch(fence)
        return True


def lend(block: Block, device: Device, stream: int | None) -> Loan:
    """For DLPack, whose consumer names the stream that must wait for the data."""
    if stream == NO_STREAM:
        return lend_blindly(block, device)
    handle = stream or LEGACY_STREAM
    with device:
        for fence in block.pending():
            fence.hold_back(handle)
    known = [*_DEFAULT_STREAMS, *current_streams(device.ordinal)]
    return Loan(block, device, [stream for stream in known if stream[0] == handle])


def lend_blindly(block: Block, device: Device) -> Loan:
    """For a consumer that names no stream, and so cannot be made to wait. Blocks."""
    wait_for(block, device)
    return Loan(block, device, [])


def wait_for(block: Block, device: Device) -> None:
    with device:
        for fence in block.pending():
            fence.wait()
