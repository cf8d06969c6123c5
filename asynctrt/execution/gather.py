"""Copying a batch's host inputs into its slot, converted and padded. Any thread may do it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asynctrt.admission.conversion import check_values, convert_into, copy_cost
from asynctrt.admission.state import RequestState
from asynctrt.cuda.host_copies import Copy
from asynctrt.errors import InputError
from asynctrt.execution.batch import Batch
from asynctrt.scheduling.policy import POLICY
from asynctrt.signature import Axes
from asynctrt.spec import Array


class Piece(NamedTuple):
    """Some or all of what one request has for one input."""

    request: RequestState
    input: int
    target: Array
    source: Any


def gather(batch: Batch) -> None:
    padding = batch.padding
    if batch.in_place or batch.computed or (padding and batch.rows != len(batch.parts)):
        return copy(batch, pieces(batch))
    # The usual batch takes one call for each input, and none for each request.
    buffers, columns = batch.slot.stage(batch.shapes), zip(*batch.sources, strict=True)
    for index, (axes, column) in enumerate(zip(batch.model.signature.inputs, columns, strict=True)):
        target = buffers[index][... if batch.is_one_request else axes.span(0, batch.rows or 0)]
        if padding and padding.values[index] is not None:
            _pad_rows(target, axes, column, padding.values[index])
        elif len(column) == 1:
            target[...] = column[0]
        else:
            np.concatenate(column, axes.batch, out=target, casting="no")
    return None


def pieces(batch: Batch) -> list[Piece]:
    """The work of `gather`. It leaves out what a GPU reads in place."""
    found = []
    for index, buffer in enumerate(batch.slot.stage(batch.shapes)):
        column = [sources[index] for sources in batch.sources]
        on_host = [
            isinstance(source, np.ndarray) or not request.in_place
            for request, source in zip(batch.requests, column, strict=True)
        ]
        if any(on_host):
            indexes = batch.indexes(batch.model.signature.inputs[index])
            found += [
                Piece(request, index, buffer[where], source)
                for request, where, source, wanted in zip(
                    batch.requests, indexes, column, on_host, strict=True
                )
                if wanted
            ]
    return found


def divided(work: list[Piece], count: int) -> list[list[Piece]]:
    """In up to `count` lists, which may be copied side by side."""
    if count > 1 and len(work) < 2 * count:
        work = [part for piece in work for part in _sliced(piece, count)]
    return [some for some in (work[start::count] for start in range(count)) if some]


def copy(batch: Batch, work: Sequence[Piece]) -> None:
    """A request with a bad value fails alone. Its rows, and an ended one's, run as zeros."""
    for request, index, target, source in work:
        if not isinstance(source, np.ndarray):
            source.fill(target)  # Even if it has ended, since later frames may build on it.
            continue
        if request.converts == "unchecked" and not (request.ended or request in batch.errors):
            try:
                check_values(batch.model.profiles.data[index], source)
            except InputError as error:
                batch.errors.setdefault(request, error)
        if request.ended or request in batch.errors:
            target[...] = 0
            continue
        if request.padding is not None and target.shape != source.shape:
            target[...] = request.padding.values[index]
            target = target[request.padding.filled[index]]
        if request.converts:
            convert_into(target, source)
        else:
            target[...] = source


def as_bytes(work: Sequence[Piece]) -> list[Copy] | None:
    """The same work as copies of bytes, if that is all that it is."""
    copies = []
    for _, _, target, source in work:
        is_plain = (target.shape, target.dtype) == (source.shape, source.dtype)
        if not (
            isinstance(source, np.ndarray)
            and is_plain
            and source.flags.c_contiguous
            and target.flags.c_contiguous
        ):
            return None
        if source.size:
            copies.append((target.ctypes.data, source.ctypes.data, source.nbytes))
    return copies


def _sliced(piece: Piece, count: int) -> Iterator[Piece]:
    request, index, target, source = piece
    if copy_cost([source]) <= POLICY.small_copy or target.shape != source.shape:
        yield piece
        return
    axis = next(axis for axis, length in enumerate(target.shape) if length > 1)
    slices = (
        np.array_split(array, min(count, target.shape[axis]), axis) for array in (target, source)
    )
    yield from (Piece(request, index, *pair) for pair in zip(*slices, strict=True))


def _pad_rows(target: Array, axes: Axes, rows: Sequence[Array], value: Array | None) -> None:
    target[...] = value
    (axis,) = axes.padded
    if (
        len(rows) > 1
        and axis == 1
        and not axes.batch
        and target.nbytes <= POLICY.short_row * len(rows)
    ):
        lengths = np.array([row.shape[axis] for row in rows])
        target[np.arange(target.shape[axis]) < lengths[:, None]] = np.concatenate(rows, axis)[0]
    else:
        for own, row in zip(
            axes.each_row(target) if len(rows) > 1 else [target], rows, strict=True
        ):
            own[axes.unpadded(row.shape[axis])] = row
