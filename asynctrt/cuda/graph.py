"""CUDA graphs: work recorded once, and replayed with one quick call."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asynctrt.cuda.captures import between_captures
from asynctrt.cuda.driver import api, call, release
from asynctrt.cuda.graph_edges import Recording
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError


class Graph:
    """What `enqueue` puts on `stream`, recorded and not run. `edit` may change the recording."""

    def __init__(
        self,
        stream: Stream,
        enqueue: Callable[[], object],
        edit: Callable[[Recording], None] | None = None,
    ) -> None:
        with between_captures():
            recording = _record(stream, enqueue)
        try:
            if edit is not None:
                edit(Recording(recording))
            self._handle = call("cuGraphInstantiate", recording, 0)
        finally:
            release("cuGraphDestroy", recording)

    def launch(self, stream: Stream) -> None:
        call("cuGraphLaunch", self._handle, stream.handle)

    def close(self) -> None:
        release("cuGraphExecDestroy", self._handle)


def _record(stream: Stream, enqueue: Callable[[], object]) -> Any:
    # Thread-local mode leaves other threads free to use CUDA meanwhile.
    mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    call("cuStreamBeginCapture", stream.handle, mode)
    try:
        enqueue()
    except BaseException:
        with suppress(DeviceError):  # The stream is useless until its capture is ended.
            release("cuGraphDestroy", call("cuStreamEndCapture", stream.handle))
        raise
    return call("cuStreamEndCapture", stream.handle)
