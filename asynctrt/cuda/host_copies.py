"""Many copies within host memory in one call, which gives up the GIL once and not for each."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress

from asynctrt.cuda.batched_copies import Copy, can_batch, copy_batch
from asynctrt.cuda.device import Device
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError

logger = logging.getLogger(__name__)


class HostCopier:
    """Only for threads that do nothing else: it leaves the device current in them.

    Restoring that would take further calls, and each is another wait for the GIL.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._local = threading.local()
        self._streams: list[Stream] = []

    def is_usable(self) -> bool:
        """On this thread, which the first call prepares."""
        if not hasattr(self._local, "stream"):
            self._local.stream = None
            try:
                self._local.stream = self._prepare_thread()
            except DeviceError as error:
                logger.debug("%s", str(error))
        return self._local.stream is not None

    def copy(self, copies: Sequence[Copy]) -> bool:
        """After `is_usable`. Blocks. If the driver refuses, returns False, and writes no more."""
        try:
            try:
                copy_batch(copies, self._local.stream, reads_now=True)
            finally:
                self._local.stream.synchronize()
        except DeviceError as error:  # As when only a part of a source is pinned.
            logger.debug("%s", str(error))
            return False
        return True

    def close(self) -> None:
        """Once the threads have ended."""
        while self._streams:
            stream = self._streams.pop()
            with suppress(DeviceError), self._device:
                stream.close()

    def _prepare_thread(self) -> Stream | None:
        if not can_batch():
            return None
        self._device.__enter__()
        self._streams.append(stream := Stream())
        return stream
