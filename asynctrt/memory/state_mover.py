"""Moving state between its pages and a batch's tensors, with kernels.cu's `move_state`."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from asynctrt.cuda.module import THREADS
from asynctrt.memory import kernels
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.geometry import packed_strides
from asynctrt.memory.pages import PageLayout, StateTensor
from asynctrt.memory.transfers import LockingStream
from asynctrt.spec import Array, Shape

MOST_ROWS, MOST_TENSORS = 128, 24  # In one launch, whose argument may have 4 KiB.

TENSOR = np.dtype(
    [
        *((name, np.int64) for name in ("address", "offset", "slice_size")),
        *((name, np.int64) for name in ("outer", "middle", "length", "inner")),
        *((f"{name}_stride", np.int64) for name in ("outer", "middle", "length", "row")),
    ]
)
ARGUMENT = np.dtype(
    [
        *((name, np.int64) for name in ("pages", "page_size", "is_gather", "count", "first_row")),
        ("tensors", TENSOR, MOST_TENSORS),
        *((name, np.int32, MOST_ROWS) for name in ("page", "start", "length")),
    ]
)
_BYTES_FOR_A_BLOCK = 192 * THREADS
_MOST_BLOCKS = 256

Placed = tuple[int, Shape, int | None]
"""A batch's tensor: its address, its shape, and its batch axis if it has several rows."""


class StateMover:
    """For one stream's tensors at one set of shapes. A gather puts zeros around each state."""

    def __init__(
        self, pages: Buffer, layout: PageLayout, batch: Sequence[Placed], *, is_gather: bool
    ) -> None:
        described = [
            _describe(tensor, offset, layout.slice_size, *placed)
            for tensor, offset, placed in zip(layout.tensors, layout.offsets, batch, strict=True)
        ]
        self._launches = []
        for first in range(0, len(described), MOST_TENSORS):
            some = np.array(described[first : first + MOST_TENSORS], TENSOR)
            argument = np.zeros(1, ARGUMENT)
            argument["pages"], argument["page_size"] = pages.address, layout.size
            argument["is_gather"], argument["count"] = is_gather, len(some)
            argument["tensors"][0, : len(some)] = some
            largest = (some["outer"] * some["middle"] * some["length"] * some["inner"]).max()
            blocks = min(max(math.ceil(largest / _BYTES_FOR_A_BLOCK), 1), _MOST_BLOCKS)
            fields = [argument[name][0] for name in ("page", "start", "length")]
            address = ctypes.c_void_p(argument.ctypes.data)  # The fields keep it alive.
            self._launches.append((address, argument["first_row"], fields, blocks, len(some)))

    def move(self, work: LockingStream, *rows: Array) -> None:
        """`rows` has each row's page; and for state that grows, where it starts and its length.

        The caller locks the memory.
        """
        module, total = kernels.load(work.device), len(rows[0])
        for first in range(0, total, MOST_ROWS):
            count = min(total - first, MOST_ROWS)
            for argument, first_row, fields, blocks, tensors in self._launches:
                first_row[0] = first
                for field, values in zip(fields, rows, strict=False):
                    field[:count] = values[first : first + count]
                module.launch_at("move_state", work.stream, (blocks, count * tensors), argument)


def _describe(
    tensor: StateTensor, offset: int, slice_size: int, address: int, shape: Shape, rows: int | None
) -> tuple[int, ...]:
    """The batch axis and the growing one cut the others into three runs, at most."""
    grows, item = tensor.growing_axis, tensor.dtype.itemsize
    cuts = [axis for axis in (rows, grows) if axis is not None] or [-1]
    low, high = min(cuts), max(cuts)
    strides = packed_strides(shape, item)
    inner = math.prod(shape[high + 1 :]) * item
    return (
        *(address, offset, 0 if grows is None else slice_size),
        *(math.prod(shape[: max(low, 0)]), math.prod(shape[low + 1 : max(high, 0)])),
        *(1 if grows is None else shape[grows], inner),
        *(math.prod(shape[max(axis, 0) :]) * item for axis in (low, high)),
        *(0 if axis is None else strides[axis] for axis in (grows, rows)),
    )
