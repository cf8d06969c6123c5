"""Copying a batch's inputs into a slot's buffers. `sources` has each part's rows of each input."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from asynctrt.memory.region import Region
from asynctrt.pool.job import Job
from asynctrt.pool.produced import Produced, Source
from asynctrt.spec import Array

Sources: TypeAlias = Sequence[Sequence[Any]]

# Copies beyond these sizes, about a millisecond's work, go to a thread. Smaller ones are
# faster on the loop. Fresh memory costs more to fill than a slot's, because it faults.
LARGE_STAGING = 8 << 20
LARGE_ALLOCATION = 2 << 20
SLICE = 3 << 19  # The loop stages this much, a fifth of a millisecond's work, at a turn.
# Roughly how much slower numpy copies a strided array than a contiguous one.
_STRIDED_COST = 8
SURELY_QUICK = SLICE // _STRIDED_COST // 8  # In elements of the widest dtype.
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


def gather_in_slices(buffers: Sequence[Array], sources: Sources, count: int) -> Iterator[bool]:
    """Yields True between slices."""
    step, row = -(-len(sources) // count), 0
    for first in range(0, len(sources), step):
        if first:
            yield True
        some = sources[first : first + step]
        rows = sum([len(arrays[0]) for arrays in some])
        gather([buffer[row:] for buffer in buffers], some, rows)
        row += rows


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
