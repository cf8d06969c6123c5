"""Decoding JPEGs into a GPU's memory, a batch at a time, on streams that run no model."""

import io
import itertools
import logging
import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue

from asynctrt.cuda.captures import disturbing
from asynctrt.cuda.device import Device
from asynctrt.memory import reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream
from asynctrt.vision.encoded import Encoded
from asynctrt.vision.libraries import library
from asynctrt.vision.nvimgcodec import Codec

logger = logging.getLogger(__name__)

_LANES = 2  # The hardware decodes one's batch while the other's thread waits for the GIL.
_MOST_THREADS = 4  # For each lane. They serve the files that the hardware does not take.
_ALIGNMENT = 256
_SAMPLE = 256, 256

decoders: dict[Device, "Decoder | None"] = {}
_opening = threading.Lock()


class Decoder:
    """A decoder lasts as long as the process. Any thread may use it, with its device current."""

    def __init__(self, device: Device) -> None:
        threads = min(max((os.cpu_count() or 1) // (2 * _LANES), 1), _MOST_THREADS)
        codecs = [Codec(device.ordinal, threads) for _ in range(_LANES)]
        self.streams = [LockingStream(device) for _ in codecs]
        self._free: SimpleQueue[tuple[Codec, LockingStream]] = SimpleQueue()
        for lane in zip(codecs, self.streams, strict=True):
            self._free.put(lane)

    def decode(self, files: Sequence[Encoded]) -> list[Buffer | None]:
        """Each as packed RGB, or None if it was not taken. Blocks."""
        sizes = [3 * file.size[0] * file.size[1] for file in files]
        *starts, total = itertools.accumulate([n + -n % _ALIGNMENT for n in sizes], initial=0)
        codec, work = lane = self._free.get()
        try:
            room = work.allocate(total)
            addresses = [room.address + start for start in starts]
            try:
                with disturbing():  # The decoder frees its own memory when it needs more.
                    taken = codec.decode(files, addresses, int(work.stream))
            except OSError as error:  # One header was beyond it.
                logger.info("nvImageCodec refused a batch: %s", str(error))
                taken = [False] * len(files)
            finally:
                work.publish()
        finally:
            self._free.put(lane)
        return [
            Buffer(room.block, address, size) if is_taken else None
            for address, size, is_taken in zip(addresses, sizes, taken, strict=True)
        ]


def decoder_for(device: Device) -> Decoder | None:
    """Slow the first time. The device must be current."""
    if device not in decoders:
        with _opening, disturbing(), reclaim.stalling():
            if device not in decoders:
                decoders[device] = _open(device)
    return decoders[device]


def warm_up(device: Device) -> None:
    """A first picture takes a second, too. The device must be current."""
    if device not in decoders and (decoder := decoder_for(device)):
        library("PIL.Image").new("RGB", _SAMPLE).save(file := io.BytesIO(), "JPEG")
        for _ in range(_LANES):
            decoder.decode([Encoded(file.getvalue())])


def _open(device: Device) -> Decoder | None:
    try:
        return Decoder(device)
    except (ImportError, OSError) as error:
        logger.info("Pillow decodes JPEGs, as nvImageCodec cannot be used: %s", str(error))
        return None
