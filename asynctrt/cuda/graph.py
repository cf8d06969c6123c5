"""CUDA graphs: work recorded once, and replayed with one quick call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from asynctrt.cuda.driver import api, call, release
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError


@contextmanager
def sparing_captures() -> Iterator[None]:
    """Outside this block, a query or a free breaks a capture that torch has under way."""
    exchange = api().cuThreadExchangeStreamCaptureMode
    status, earlier = exchange(api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        if not status:
            exchange(earlier)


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
