"""CUDA graphs: work recorded once, and replayed with one quick call."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from asynctrt.cuda.driver import api, call, release
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError

# While any stream is captured, a wait for the whole device fails in whichever thread makes it.
_CUDA_LIBRARIES = (
    *("torch", "cupy", "jax", "tensorflow", "paddle", "mxnet", "numba.cuda", "pycuda", "warp"),
    *("rmm", "cuda.core", "cuda.bindings.runtime", "cuda.cudart", "nvidia.dali", "cvcuda"),
    *("nvidia.nvimgcodec", "PyNvVideoCodec", "faiss", "ctranslate2", "taichi", "polygraphy.cuda"),
)
_capturing = threading.Lock()
_disturbances: set[object] = set()


def _after_fork() -> None:
    global _capturing
    _capturing = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_alone_with_cuda() -> bool:
    """Whether no library that is known to use CUDA has been imported."""
    return not any(name in sys.modules for name in _CUDA_LIBRARIES)


@contextmanager
def disturbing() -> Iterator[None]:
    """For our own work that may wait for the whole device. No pool that is open captures in it."""
    token = object()
    with _capturing:
        _disturbances.add(token)
    try:
        yield
    finally:
        _disturbances.discard(token)


@contextmanager
def unless_disturbed() -> Iterator[bool]:
    with _capturing:
        yield not _disturbances


class sparing_captures:
    """Queries in this block leave intact a capture that torch has under way, in any thread.

    `with device:` spares only other threads' captures, so this is for finalisers, which may run in
    the thread that captures, and for event queries that are made with no current device.

    One of these may be entered again and again, but not by two threads or within itself.
    """

    def __init__(self) -> None:
        self._relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def __enter__(self) -> None:
        self._status, self._earlier = api().cuThreadExchangeStreamCaptureMode(self._relaxed)

    def __exit__(self, *exc_info: object) -> None:
        if not self._status:
            api().cuThreadExchangeStreamCaptureMode(self._earlier)


class Graph:
    """What `enqueue` puts on `stream`, recorded and not run."""

    def __init__(self, stream: Stream, enqueue: Callable[[], object]) -> None:
        # Thread-local mode leaves other threads free to use CUDA meanwhile.
        mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", stream.handle, mode)
        try:
            enqueue()
        except BaseException:
            with suppress(DeviceError):  # The stream is useless until its capture is ended.
                release("cuGraphDestroy", call("cuStreamEndCapture", stream.handle))
            raise
        recording = call("cuStreamEndCapture", stream.handle)
        try:
            self._handle = call("cuGraphInstantiate", recording, 0)
        finally:
            release("cuGraphDestroy", recording)

    def launch(self, stream: Stream) -> None:
        call("cuGraphLaunch", self._handle, stream.handle)

    def close(self) -> None:
        release("cuGraphExecDestroy", self._handle)
