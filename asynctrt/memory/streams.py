"""The stream that users hold, and the short-lived ones behind blocking calls."""

import re
import threading
import weakref
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from asynctrt.cuda.captures import between_captures, disturbing, sparing_captures
from asynctrt.cuda.device import Device, get_device
from asynctrt.cuda.driver import call
from asynctrt.errors import InputError
from asynctrt.memory import kernels, reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.fence import Fence
from asynctrt.memory.transfers import LockingStream

# A wait looks at every turn of the loop at first, and then sleeps for a share of its age.
_EAGER_FOR = 300e-6
_SLEEP_FRACTION = 1 / 16
_SHORTEST_SLEEP, _LONGEST_SLEEP = 1e-3, 10e-3
_LARGEST_KEPT_BOUNCE = 64 << 20


def parse_device(name: object) -> Device | None:
    """The GPU that a name such as "cuda:1" stands for, or None for "cpu"."""
    found = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name) if isinstance(name, str) else None
    if found is None:
        raise InputError(f"device must be 'cpu', 'cuda' or one such as 'cuda:1': {name!r}")
    return None if name == "cpu" else get_device(int(found[1] or 0))


class Stream:
    """A queue of copies and fills that run in order while the caller goes on.

    `await stream` waits for the work given so far. The memory of that work stays alive until it
    has ended, whatever becomes of the tensors or the stream. On "cpu", work is done at once.
    Making the first stream for a GPU is slow, so do it at start-up.
    """

    def __init__(self, device: str = "cuda") -> None:
        self._device = parse_device(device)
        self._work: LockingStream | None = None
        self._turn = threading.RLock()
        self._bounce: Buffer | None = None
        if self._device is not None:
            reclaim.start()
            with self._device:
                kernels.load(self._device)
                self._work = LockingStream(self._device)
            close = self._work.stream.close
            weakref.finalize(self, reclaim.free_soon, self._device, close).atexit = False

    @property
    def device(self) -> str:
        return str(self._device or "cpu")

    @property
    def handle(self) -> int | None:
        """The CUDA stream, for other libraries, while this object lives. None on the CPU."""
        return int(self._work.stream) if self._work else None

    def synchronize(self) -> None:
        """Block until the work so far has ended."""
        if fence := self._mark():
            fence.wait()
            self._unlock()

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait().__await__()

    def __repr__(self) -> str:
        return f"<Stream on {self.device}>"

    async def _wait(self) -> None:
        fence, start = self._mark(), perf_counter()
        await checkpoint()
        while fence:
            with sparing_captures():
                if fence.done():
                    break
            age = perf_counter() - start
            if age < _EAGER_FOR:
                await checkpoint()
            else:
                await anyio.sleep(min(max(age * _SLEEP_FRACTION, _SHORTEST_SLEEP), _LONGEST_SLEEP))
        self._unlock()

    def _mark(self) -> Fence | None:
        if self._work is None:
            return None
        with self._turn, self._work.device:
            return self._work.publish()

    def _unlock(self) -> None:
        if self._work is not None:
            with self._turn, sparing_captures():
                self._work.unlock_passed()


def synchronize(device: str = "cuda") -> None:
    """Block until a GPU is idle, release every lock, and give unused memory back to it.

    Some freed memory is kept for reuse, until this is called or a pool closes.
    """
    gpu = parse_device(device)
    if gpu is not None:
        with gpu, disturbing(), between_captures():
            call("cuCtxSynchronize")
        reclaim.flush()


def check_stream(stream: object, device: Device | None) -> None:
    if stream is not None and not isinstance(stream, Stream):
        raise InputError(f"stream must be an asynctrt.Stream, not {type(stream).__name__}")
    if stream is not None and device is not None and stream._device is not device:
        raise InputError(f"the stream is on {stream.device}, but the tensor is on {device}")


def bounce_buffer(stream: Stream | None, device: Device, size: int) -> Buffer | None:
    """Pinned memory for a stream to hold pageable values in, inside `operation`."""
    if stream is None:
        return None
    if size > _LARGEST_KEPT_BOUNCE:
        return Buffer.pinned(device, size)
    stream._bounce = stream._bounce or Buffer.pinned(device, size)
    return stream._bounce


@contextmanager
def operation(device: Device, stream: Stream | None) -> Iterator[LockingStream]:
    """Enqueue work in this block. With no stream, it has ended when the block is left."""
    check_stream(stream, device)
    reclaim.catch_up()
    with device:
        if stream is not None and stream._work is not None:
            with stream._turn:
                try:
                    yield stream._work
                finally:
                    stream._work.publish()
        else:
            # A stream of its own, so that one thread's wait holds up no other.
            work = LockingStream(device)
            try:
                yield work
                work.synchronize()
            finally:
                work.close()
