"""Many copies within host memory in one call, which gives up the GIL once and not for each."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

from asynctrt.cuda.device import Device
from asynctrt.cuda.driver import api, call
from asynctrt.cuda.graph import sparing_captures
from asynctrt.cuda.stream import Stream
from asynctrt.errors import DeviceError

logger = logging.getLogger(__name__)

_SINCE_CUDA = 13000  # 12.8 has an earlier form of the call.

Copy: TypeAlias = tuple[int, int, int]
"""The target's address, the source's, and the size."""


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
            _copy(copies, self._local.stream)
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
        driver = api()
        if min(getattr(driver, "CUDA_VERSION", 0), call("cuDriverGetVersion")) < _SINCE_CUDA:
            return None
        self._device.__enter__()
        sparing_captures().__enter__()
        self._streams.append(stream := Stream())
        return stream


def _copy(copies: Sequence[Copy], stream: Stream) -> None:
    driver = api()
    targets, sources, sizes = zip(*copies, strict=True)
    pointers = [list(map(driver.CUdeviceptr, addresses)) for addresses in (targets, sources)]
    how = driver.CUmemcpyAttributes()
    how.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL
    try:
        call("cuMemcpyBatchAsync", *pointers, sizes, len(sizes), [how], [0], 1, stream.handle)
    finally:
        stream.synchronize()
