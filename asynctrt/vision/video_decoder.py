"""One connection to a video, through PyAV. FFmpeg drives the GPU's decoder where that can be."""

import functools
import logging
import re
from collections.abc import Generator
from contextlib import nullcontext, suppress
from typing import Any

from asynctrt.cuda.captures import disturbing, share_cuda
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.graph.onnx_file import require
from asynctrt.vision.device_memory import DeviceMemory
from asynctrt.vision.frame import Frame, VideoFrame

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
            stream.thread_type = "SLICE" if is_live else "AUTO"

    def frames(self) -> Generator[Frame, None, None]:
        """It closes when they end. A live stream's damaged frames are passed over."""
        av = self._av
        with self._gpu or nullcontext():
            try:
                for packet in self._container.demux(self._stream):
                    with suppress(av.InvalidDataError) if self._forgives else nullcontext():
                        for decoded in packet.decode():
                            if not (decoded.is_corrupt or packet.is_corrupt):
                                yield self._described(decoded)
                            elif not self._forgives:
                                raise InputError(f"{self.name} is damaged at {decoded.time} s")
            except av.FFmpegError as error:
                raise self._failure(error) from None
            finally:
                with disturbing():
                    self._container.close()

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
            memory = DeviceMemory(luma.buffer_ptr, size, decoded, stream=_DEFAULT_STREAM)
            layout = {"stride": luma.line_size, "uv_offset": offset, "uv_stride": stride}
            frame = Frame.nv12(memory, width=width, height=height, **layout, **colours)
        elif kind in ("yuv420p", "yuvj420p") and is_even:
            frame = Frame.i420(decoded.to_ndarray(), **colours)
        else:
            frame = Frame.rgb(decoded.to_ndarray(format="rgb24"))
        return VideoFrame(frame, decoded.time, _ORIENTATIONS.get(decoded.rotation % 360, 1))

    def _failure(self, error: Exception) -> InputError:
        cause = getattr(error, "strerror", None) or type(error).__name__
        return InputError(f"cannot use {self.name}: {cause}")
