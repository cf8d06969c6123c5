"""Device memory that host frames pass through on their way to the kernel.

The bus stays busy only if a whole batch is uploaded before its warp. That much memory is too slow
to find on the event loop, so each GPU keeps two large buffers, and fills one as the other is read.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from asynctrt.cuda.device import Device
from asynctrt.memory import blocks, reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream
from asynctrt.policy import POLICY

SMALL, LARGE = POLICY.large_device_allocation, 128 << 20
_KEPT = 2

_large: defaultdict[Device, deque[Buffer]] = defaultdict(lambda: deque(maxlen=_KEPT))


def is_quick(device: Device, sizes: list[int]) -> bool:
    if sum(sizes) <= SMALL:
        return device in blocks.heaps
    return max(sizes) <= LARGE and len(_large[device]) == _KEPT


@contextmanager
def borrowed(work: LockingStream, sizes: list[int], *, small: bool) -> Iterator[Buffer]:
    """Room for the largest of these frames, and if it can be had, for all of them."""
    total, largest = sum(sizes), max(sizes)
    if small or total <= SMALL or largest > LARGE:
        # With few sizes in use, one batch's memory suits the next.
        yield work.allocate(max(min(1 << total.bit_length(), SMALL), largest))
        return
    kept, buffer = _large[work.device], None
    if len(kept) == _KEPT:
        with suppress(IndexError):  # Other threads were first.
            buffer = kept.popleft()
    buffer = buffer or work.allocate(LARGE)
    work.use(buffer)
    yield buffer
    buffer.block.fences = {work.point()}
    kept.append(buffer)


def _trim(completely: bool) -> None:
    if completely and _large:
        _large.clear()
        reclaim.catch_up()


reclaim.trimmers.insert(0, _trim)  # Before the heap's, which gives the memory back to the driver.
