"""A GPU's stream-ordered memory. Unlike cuMemFree, freeing it does not wait for the device."""

from contextlib import ExitStack, closing

from asynctrt.cuda.device import Device
from asynctrt.cuda.driver import api, call, release
from asynctrt.cuda.stream import Stream

# Past this size, the driver takes back unused memory at each synchronisation.
_RELEASE_THRESHOLD = 1 << 30


class Heap:
    """A memory pool of our own, so that its settings affect no other library."""

    def __init__(self, device: Device) -> None:
        driver = api()
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device.ordinal
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with ExitStack() as stack:
            self._pool = call("cuMemPoolCreate", properties)
            stack.callback(release, "cuMemPoolDestroy", self._pool)
            limit = driver.cuuint64_t(_RELEASE_THRESHOLD)
            call("cuMemPoolSetAttribute", self._pool, threshold, limit)
            self._idle_stream = stack.enter_context(closing(Stream()))
            self.close = stack.pop_all().close

    def allocate(self, size: int, stream: Stream) -> int:
        """The memory may be used by the work that follows on `stream`."""
        return int(call("cuMemAllocFromPoolAsync", size, self._pool, stream.handle))

    def free(self, address: int) -> None:
        """All work on the memory must have ended."""
        release("cuMemFreeAsync", address, self._idle_stream.handle)

    def trim(self, keep: int) -> None:
        """Give unused memory back to the driver, down to `keep` bytes. Blocks."""
        self._idle_stream.synchronize()
        call("cuMemPoolTrimTo", self._pool, keep)
