"""Copying a batch's inputs into a slot's buffers. `sources` has each part's rows of each input."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from asynctrt.cuda.host_copies import Copy
from asynctrt.memory.region import Region
from asynctrt.pool.bucketing import Cut
from asynctrt.pool.job import Job
from asynctrt.pool.produced import Produced, Source
from asynctrt.spec import Array

Sources: TypeAlias = Sequence[Sequence[Any]]
Share: TypeAlias = tuple[Sequence[Array], Sources]
"""Some rows of some buffers, and what `gather` is to fill them with."""

# Copies beyond these sizes, about a millisecond's work, are never made on the loop in one go.
# Fresh memory costs more to fill than a slot's, because it faults.
LARGE_STAGING = 8 << 20
LARGE_ALLOCATION = 2 << 20
SHARE = 3 << 19  # What is staged at a time: a quarter of a millisecond's work.
# Roughly how much slower numpy copies a strided array than a contiguous one.
_STRIDED_COST = 8
SURELY_QUICK = SHARE // _STRIDED_COST // 8  # In elements of the widest dtype.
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


def in_shares(buffers: Sequence[Array], sources: Sources, rows: int | None) -> list[Share]:
    """The work of `gather`, in pieces of at most `SHARE` that may be done side by side."""
    shares: list[Share] = []
    row = 0
    for some, cost in _groups(sources):
        targets = buffers
        if rows is not None:
            span = slice(row, row := row + sum([len(arrays[0]) for arrays in some]))
            targets = [buffer[span] for buffer in buffers]
        if cost <= SHARE:
            shares.append((targets, some))
        else:
            for target, array in zip(targets, some[0], strict=True):
                shares += _pieces(target, array)
    return shares


def as_copies(shares: Iterable[Share]) -> list[Copy] | None:
    """The same work as copies of bytes, if that is all that it is."""
    copies = []
    for targets, sources in shares:
        for target, column in zip(targets, zip(*sources, strict=True), strict=True):
            address = start = target.ctypes.data
            for array in column:
                if array.dtype != target.dtype or not array.flags.c_contiguous:
                    return None
                if size := array.nbytes:
                    copies.append((address, array.ctypes.data, size))
                    address += size
            if address - start != target.nbytes:
                return None
    return copies


def _groups(sources: Sources) -> Iterator[tuple[Sources, int]]:
    """Neighbours that fit one share together, with their cost. A larger part stands alone."""
    first = total = 0
    for index, cost in enumerate(map(copy_cost, sources)):
        if total + cost > SHARE and index > first:
            yield sources[first:index], total
            first, total = index, 0
        total += cost
    yield sources[first:], total


def _pieces(target: Array, array: Array) -> Iterator[Share]:
    cost = copy_cost([array])
    if cost <= SHARE:
        yield [target], [[array]]
    elif len(array) == 1:
        yield from _pieces(target[0], array[0])
    else:
        step = max(len(array) * SHARE // cost, 1)
        for start in range(0, len(array), step):
            yield from _pieces(target[start : start + step], array[start : start + step])


def gather_padded_rows(buffers: Sequence[Array], sources: Sources, cut: Cut) -> None:
    """For host arrays of one row each, which are padded on their second axis."""
    own_places = None  # The same for all the padded inputs.
    for buffer, pad, column in zip(buffers, cut.pads, zip(*sources, strict=True), strict=True):
        filled = buffer[: len(column)]
        if pad is None:
            np.concatenate(column, out=filled, casting="no")
            continue
        filled[...] = pad
        if filled[0].nbytes > _SHORT_ROW:
            for row, array in zip(filled, column, strict=True):
                row[: array.shape[1]] = array[0]
            continue
        if own_places is None:
            lengths = np.array([array.shape[1] for array in column])
            own_places = np.arange(filled.shape[1]) < lengths[:, None]
        filled[own_places] = np.concatenate(column, 1)[0]


def gather_by_part(
    buffers: Sequence[Array],
    sources: Sources,
    jobs: Sequence[Job],
    spans: Sequence[slice] | None,
    cut: Cut | None,
) -> None:
    """Leave out what the GPU reads in place, and pad what is shorter than its bucket.

    `spans` has each part's rows, or is None for one request that runs whole.
    """
    for index, (buffer, column) in enumerate(zip(buffers, zip(*sources, strict=True), strict=True)):
        if set(map(type, column)) == {Region}:
            continue
        if cut is not None and cut.pads[index] is not None:
            filled = buffer[: spans[-1].stop] if spans else buffer
            filled[...] = cut.pads[index]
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
