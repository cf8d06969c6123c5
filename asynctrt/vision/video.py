"""`open_video`: a thread decodes a file or a camera's stream, for a task to read."""

import logging
import os
import re
import threading
from collections import deque
from collections.abc import AsyncIterator, Generator
from contextlib import closing

import anyio
from anyio.lowlevel import checkpoint
from typing_extensions import Self

from asynctrt.cuda.device import Device, get_device
from asynctrt.errors import DeviceError, InputError
from asynctrt.model.devices import ordinal_of
from asynctrt.options import checks
from asynctrt.runtime import clock
from asynctrt.runtime.async_with import async_with_only
from asynctrt.runtime.loop import in_a_thread, result_of
from asynctrt.runtime.threads import Threads
from asynctrt.vision.frame import Frame
from asynctrt.vision.live import LiveSource
from asynctrt.vision.video_decoder import Decoder

logger = logging.getLogger(__name__)

_CAMERAS = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "srt", "udp")
_SCHEME = re.compile(r"([a-z][a-z0-9]+)://", re.IGNORECASE)
_BURST = 6  # A file's frames pass this many at a time, since each passing waits for the GIL.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_PATIENCE = 1.0  # For a thread that waits on a silent camera. It ends by itself a little later.


class Video:
    """What `open_video` gives: an async iterator of frames."""

    def __init__(self, address: str, gpu: Device | None, *, is_live: bool, is_url: bool) -> None:
        self._address, self._gpu, self._is_live, self._is_url = address, gpu, is_live, is_url
        self._bursts: LiveSource[list[Frame]] = LiveSource()
        self._frames: deque[Frame] = deque()  # What is left of the burst that was taken last.
        self._room, self._is_closing = threading.Semaphore(1), threading.Event()
        self._error: Exception | None = None
        self._reconnects, self._start = 0, 0.0

    @property
    def dropped(self) -> int:
        """How many frames of a live source were replaced before anyone took them."""
        return self._bursts.dropped

    @property
    def reconnects(self) -> int:
        return self._reconnects

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        if self._frames:
            await checkpoint()
        while not self._frames:
            try:
                self._frames += await anext(self._bursts)
            except StopAsyncIteration:
                error, self._error = self._error, None
                raise error or StopAsyncIteration from None
            self._room.release()
        return self._frames.popleft()

    def _connect(self) -> Decoder:
        return Decoder(self._address, self._gpu, is_url=self._is_url, is_live=self._is_live)

    def _run(self, decoder: Decoder) -> None:
        try:
            is_a_camera = self._is_live and self._is_url
            bursts = (
                self._reconnecting(decoder)
                if is_a_camera
                else decoder.bursts(1 if self._is_live else _BURST)
            )
            with closing(bursts):
                for burst in bursts:
                    if self._is_live:
                        self._put_each(burst, is_paced=not is_a_camera)
                    elif burst and self._room.acquire():
                        self._bursts.put(burst)
                    if self._is_closing.is_set():
                        break
        except Exception as error:
            self._error = error
        finally:
            self._bursts.close()

    def _put_each(self, frames: list[Frame], *, is_paced: bool) -> None:
        for frame in frames:
            if is_paced and frame.time is not None:
                self._start = self._start or clock.now() - frame.time
                self._is_closing.wait(self._start + frame.time - clock.now())
            self._bursts.put([frame])

    def _reconnecting(self, first: Decoder) -> Generator[list[Frame], None, None]:
        decoder: Decoder | None = first
        pause, name = _FIRST_PAUSE, first.name
        while True:
            try:
                if decoder is None:
                    decoder = self._connect()
                    self._reconnects += 1
                with closing(decoder.bursts(1)) as bursts:
                    for burst in filter(None, bursts):
                        pause = _FIRST_PAUSE
                        yield burst
                cause = f"{name} has ended"
            except InputError as error:
                cause = str(error)
            level = logging.WARNING if pause == _FIRST_PAUSE else logging.INFO
            logger.log(level, "reconnecting, because %s", cause)
            if self._is_closing.wait(pause):
                return
            decoder, pause = None, min(2 * pause, _LONGEST_PAUSE)


@async_with_only
async def open_video(
    source: str | os.PathLike[str], *, device: str = "auto", live: bool | None = None
) -> AsyncIterator[Video]:
    """A file's or a stream's frames: `async with open_video(path) as video: async for ...`.

    The GPU decodes what it can, and its 8-bit frames never reach the host. FFmpeg decodes the rest.
    A frame stays valid while it is held. Its colours and rotation follow the stream, and one that
    names no standard is BT.601. A damaged file gives its good frames, and then an `InputError`.

    Args:
        source: A path, or a URL such as "rtsp://camera/stream".
        device: Where the frames are decoded and kept: "cuda", "cuda:1", "cpu" or "auto".
        live: Whether frames come in real time, and are dropped if they are not taken. By default
            a camera's do. A live URL is opened again whenever it fails or ends.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"open_video takes a path or a URL, not a {type(source).__name__}")
    scheme = _SCHEME.match(source) if isinstance(source, str) else None
    is_a_camera = bool(scheme and scheme[1].lower() in _CAMERAS)
    is_live = is_a_camera if live is None else checks.flag("live", live)
    gpu = await in_a_thread(_gpu_for, checks.devices("device", device)[0])
    video = Video(os.fspath(source), gpu, is_live=is_live, is_url=bool(scheme))
    decoder = await in_a_thread(video._connect)
    thread = Threads(1, "asynctrt-video", _PATIENCE)
    running = thread.submit(video._run, decoder)
    thread.close()
    try:
        yield video
    finally:
        video._is_closing.set()
        video._room.release()
        with anyio.move_on_after(_PATIENCE, shield=True):
            await result_of(running)


def _gpu_for(device: str) -> Device | None:
    try:
        return None if device == "cpu" else get_device(ordinal_of(device))
    except DeviceError:
        if device != "auto":
            raise
        return None
