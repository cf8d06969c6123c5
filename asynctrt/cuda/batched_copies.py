"""Many copies in one call to the driver, where it has that."""

from collections.abc import Sequence
from typing import TypeAlias

from asynctrt.cuda.driver import api, call
from asynctrt.cuda.stream import Stream

_SINCE_CUDA = 13000  # 12.8 has an earlier form of the call.

Copy: TypeAlias = tuple[int, int, int]
"""The target's address, the source's, and the size."""


def can_batch() -> bool:
    return bool(min(api().CUDA_VERSION, call("cuDriverGetVersion")) >= _SINCE_CUDA)


def copy_batch(copies: Sequence[Copy], stream: Stream, *, reads_now: bool) -> None:
    """No two targets may overlap. Without `reads_now`, the sources are read in stream order."""
    driver = api()
    targets, sources, sizes = zip(*copies, strict=True)
    pointers = [list(map(driver.CUdeviceptr, addresses)) for addresses in (targets, sources)]
    how, order = driver.CUmemcpyAttributes(), "DURING_API_CALL" if reads_now else "STREAM"
    how.srcAccessOrder = getattr(
        driver.CUmemcpySrcAccessOrder, f"CU_MEMCPY_SRC_ACCESS_ORDER_{order}"
    )
    call("cuMemcpyBatchAsync", *pointers, sizes, len(sizes), [how], [0], 1, stream.handle)
