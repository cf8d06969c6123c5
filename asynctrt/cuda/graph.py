"""CUDA graphs: work recorded once, and replayed with one quick call."""

from collections.abc import Callable
from contextlib import suppress

from asynctrt.cuda.driver import api, call, release
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError


class sparing_captures:
    """Outside this block, a query or a free breaks a capture that torch has under way.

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
