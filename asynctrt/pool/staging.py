"""Copying a batch's inputs into a slot's buffers. `sources` has each part's rows of each input."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from asynctrt.memory.region import Region
from asynctrt.pool.job import Job
from asynctrt.pool.produced import Produced, Source
from asynctrt.spec import Array

Sources: TypeAlias = Sequence[Sequence[Any]]

# A copy up to this size, a quarter of a millisecond's work, is over before a thread would be back.
LARGE_STAGING = 3 << 19
# A millisecond's work, since fresh memory faults.
LARGE_ALLOCATION = 2 << 20
SHARE = 1 << 20  # About the least that is worth waking a further thread for.
MOST_SHARES = 4
# Roughly how much slower numpy copies a strided array than a contiguous one.
_STRIDED_COST = 8
SURELY_QUICK = LARGE_STAGING // _STRIDED_COST // 8  # In elements of the widest dtype.
_SHORT_ROW = 2048  # In bytes. For such rows, the calls cost more than a second copy.


def copy_cost(sources: Iterable[Source]) -> int:
    """The host's work in copying the arrays, in bytes of a contiguous copy."""
    cost = 0
    for array in sources:
        if isinstance(array, np.ndarray):
            cost += array.nbytes if array.flags.c_contiguous else array.nbytes * _STRIDED_COST
    return cost


def gather(buffers: Sequence[Array], sources: Sources, rows: int | None) -> None:
    for index, buffer in enumerate(buffers):
        filled = buffer if rows is None else buffer[:rows]
        if len(sources) == 1:
            filled[...] = sources[0][index]
        else:
            np.concatenate([arrays[index] for arrays in sources], out=filled, casting="no")


def in_shares(
    buffers: Sequence[Array], sources: Sources, rows: int | None, count: int
) -> Iterator[Callable[[], None]]:
    """The work of `gather`, in at most `count` pieces that may be done side by side."""
    step, ways, row = -(-len(sources) // count), count // len(sources), 0
    for first in range(0, len(sources), step):
        some, targets = sources[first : first + step], buffers
        if rows is not None:
            span = slice(row, row := row + sum([len(arrays[0]) for arrays in some]))
            targets = [buffer[span] for buffer in buffers]
        if ways > 1:
            yield from (partial(_copy_share, targets, some[0], way, ways) for way in range(ways))
        else:
            yield partial(gather, targets, some, None)


def _copy_share(targets: Sequence[Array], arrays: Sequence[Array], way: int, ways: int) -> None:
    for target, array in zip(targets, arrays, strict=True):
        axis = next((axis for axis, length in enumerate(array.shape) if length >= ways), None)
        if axis is not None:
            start, stop = (array.shape[axis] * edge // ways for edge in (way, way + 1))
            share = (*[slice(None)] * axis, slice(start, stop))
            target[share] = array[share]
        elif not way:
            target[...] = array


def gather_by_part(
    buffers: Sequence[Array], sources: Sources, jobs: Sequence[Job], spans: Sequence[slice] | None
) -> None:
    """Leave out what the GPU reads in place, and pad what is shorter than its bucket.

    `spans` has each part's rows, or is None for one request that runs whole.
    """
    cut = next((job.cut for job in jobs if job.cut is not None), None)
    for index, buffer in enumerate(buffers):
        column = [own[index] for own in sources]
        kinds = set(map(type, column))
        if kinds == {Region}:
            continue
        if cut is not None and cut.pads[index] is not None:
            filled = buffer[: spans[-1].stop] if spans else buffer
            filled[...] = cut.pads[index]
            one_row_each = len(filled) == len(jobs) > 1 and kinds == {np.ndarray}
            if one_row_each and len(cut.filled) == 2 and filled[0].nbytes <= _SHORT_ROW:
                lengths = np.array([source.shape[1] for source in column])
                filled[np.arange(filled.shape[1]) < lengths[:, None]] = np.concatenate(column, 1)[0]
                continue
        for number, (job, source) in enumerate(zip(jobs, column, strict=True)):
            if job.in_place and not isinstance(source, np.ndarray):
                continue
            target = buffer[spans[number]] if spans else buffer
            if job.produced and isinstance(source, Produced):
                source.fill(target)
            elif job.cut is not None and target.shape != source.shape:
                target[job.cut.filled] = source
            else:
                target[...] = source
