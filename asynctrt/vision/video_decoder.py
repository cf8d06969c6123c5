"""One connection to a video, through PyAV. FFmpeg drives the GPU's decoder where that can be.

PyNvVideoCodec would be a second path, since RTSP and the CPU need PyAV anyway.
"""

import functools
import logging
import re
from collections.abc import Generator, Iterator
from contextlib import nullcontext, suppress
from typing import Any

from asynctrt.cuda.captures import disturbing, share_cuda
from asynctrt.cuda.device import Device
from asynctrt.cuda.driver import call
from asynctrt.errors import InputError
from asynctrt.graph.onnx_file import require
from asynctrt.memory.blocks import Block
from asynctrt.memory.buffers import Buffer
from asynctrt.vision.frame import Frame, VideoFrame, on_a_gpu

logger = logging.getLogger(__name__)

_SILENCE = 10.0  # Seconds, after which a connection counts as lost.
_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")
# By FFmpeg's numbers. One that says nothing is BT.601 to OpenCV and torchvision too.
_STANDARDS = {1: "bt709", 9: "bt2020", 10: "bt2020"}
_FULL_RANGE = 2
_ORIENTATIONS = {0: 1, 90: 8, 180: 3, 270: 6}  # EXIF's, by degrees anticlockwise.
_IN_OUR_CONTEXT = {"primary_ctx": "0", "current_ctx": "1"}  # FFmpeg would change its flags.
_DEFAULT_STREAM = 0


class Decoder:
    """It blocks. Its errors are InputErrors, which leave out a URL's password."""

    def __init__(self, address: str, gpu: Device | None, *, is_url: bool, is_live: bool) -> None:
        self._av = require("av", "reading video", "video")
        self.name = repr(_SECRETS.sub("", address) if is_url else address)
        self._gpu, self._forgives = gpu, is_live and is_url
        opened = functools.partial(
            self._av.open,
            address if is_url else f"file:{address}",
            timeout=_SILENCE if is_url else None,
            options={"rtsp_flags": "prefer_tcp"} if address.lower().startswith("rtsp") else {},
        )
        try:
            self._container = opened() if gpu is None else self._on(gpu, opened)
        except (self._av.FFmpegError, ValueError) as error:
            raise self._failure(error) from None
        if (stream := self._container.streams.best("video")) is None:
            self._container.close()
            raise InputError(f"cannot use {self.name}: it has no video")
        self._stream = stream
        if not stream.codec_context.is_hwaccel:
            stream.codec_context.thread_type = "SLICE" if is_live else "AUTO"

    def bursts(self, most: int) -> Generator[list[Frame], None, None]:
        """About this many frames at a time, ready to be read. It closes when they end."""
        frames: list[Frame] = []
        with self._gpu or nullcontext():
            try:
                for packet in self._container.demux(self._stream):
                    frames += self._decoded(packet)
                    if len(frames) >= most:
                        yield self._ready(frames)
                        frames = []
                yield self._ready(frames)
            except (self._av.FFmpegError, InputError) as error:
                yield self._ready(frames)
                raise self._failure(error) from None
            finally:
                with disturbing():
                    self._container.close()

    def _decoded(self, packet: Any) -> Iterator[Frame]:
        """A live stream's damaged frames are passed over."""
        with suppress(self._av.InvalidDataError) if self._forgives else nullcontext():
            for decoded in packet.decode():
                if not (decoded.is_corrupt or packet.is_corrupt):
                    yield self._described(decoded)
                elif not self._forgives:
                    raise InputError(f"it is damaged at {decoded.time} s")

    def _ready(self, frames: list[Frame]) -> list[Frame]:
        if frames and frames[-1].device != "cpu":  # FFmpeg copies each on the default stream.
            call("cuStreamSynchronize", _DEFAULT_STREAM)
        return frames

    def _on(self, gpu: Device, opened: Any) -> Any:
        share_cuda()
        accelerator = self._av.codec.hwaccel.HWAccel(
            "cuda", str(gpu.ordinal), options=_IN_OUR_CONTEXT, is_hw_owned=True
        )
        try:
            with gpu:
                return opened(hwaccel=accelerator)
        except (self._av.FFmpegError, NotImplementedError, RuntimeError) as error:
            logger.info("%s is tried without the GPU: %s", self.name, self._failure(error))
            return opened()

    def _described(self, decoded: Any) -> Frame:
        kind, width, height = decoded.format.name, decoded.width, decoded.height
        colours: dict[str, Any] = {
            "standard": _STANDARDS.get(decoded.colorspace, "bt601"),
            "full_range": decoded.color_range == _FULL_RANGE or kind.startswith("yuvj"),
        }
        is_even = not (width % 2 or height % 2)
        if kind == "cuda" and decoded.sw_format.name == "nv12":
            luma, chroma = decoded.planes
            offset, stride = chroma.buffer_ptr - luma.buffer_ptr, chroma.line_size
            size = offset + stride * ((height + 1) // 2)
            block = Block(luma.buffer_ptr, size, decoded, self._gpu)
            layout = luma.line_size, offset, stride, *colours.values()
            frame = on_a_gpu(Buffer(block, block.address, size), (width, height), *layout)
        elif kind in ("yuv420p", "yuvj420p") and is_even:
            frame = Frame.i420(decoded.to_ndarray(), **colours)
        else:
            frame = Frame.rgb(decoded.to_ndarray(format="rgb24"))
        return VideoFrame(frame, decoded.time, _ORIENTATIONS.get(decoded.rotation % 360, 1))

    def _failure(self, error: Exception) -> InputError:
        own = str(error) if isinstance(error, InputError) else type(error).__name__
        cause = getattr(error, "strerror", None) or own
        return InputError(f"cannot use {self.name}: {cause}")
