"""Copying a batch's host inputs into its slot, converted and padded. Any thread may do it.

The slot's memory is pinned. Uploads from pageable memory, `process_vm_readv` and `pwritev` are all
slower than this copy, and write-combined memory does not help.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asynctrt.admission.conversion import check_values, convert_into
from asynctrt.admission.state import RequestState
from asynctrt.cuda.batched_copies import Copy
from asynctrt.errors import InputError
from asynctrt.execution.batch import Batch
from asynctrt.execution.rows import join, join_short
from asynctrt.policy import POLICY
from asynctrt.signature import Axes
from asynctrt.spec import Array


class Piece(NamedTuple):
    """Some rows of one input's buffer, and the sources that fill them, one after another."""

    input: int
    axes: Axes
    target: Array
    sources: Sequence[Any]
    request: RequestState | None = None
    """Only where its one source needs more than a copy. The plain piece has many requests'."""


def pieces(batch: Batch, buffers: Sequence[Array] | None = None) -> list[Piece]:
    """All that is to be copied into the staged buffers. What a GPU reads in place is left out."""
    is_plain = not (batch.in_place or batch.computed) and (
        batch.padding is None or batch.rows == len(batch.parts) > 1
    )
    found, buffers = [], buffers or batch.stage()
    for index, column in enumerate(zip(*batch.sources, strict=True)):
        axes, buffer = batch.tensors.signature.inputs[index], buffers[index]
        if axes.batch is None and batch.rows is not None:  # Every request has the same.
            found.append(Piece(index, axes, buffer, column[:1]))
        elif is_plain:
            is_full = batch.rows in (None, batch.launched_rows)
            found.append(
                Piece(
                    index,
                    axes,
                    buffer if is_full else buffer[axes.span(0, batch.rows or 0)],
                    column,
                )
            )
        elif len(batch.in_place) < len(column) or np.ndarray in set(map(type, column)):
            for request, where, source in zip(
                batch.requests, batch.indexes(axes), column, strict=True
            ):
                if isinstance(source, np.ndarray) or not request.in_place:
                    found.append(Piece(index, axes, buffer[where], [source], request))
    return found


def in_shares(work: list[Piece], count: int) -> list[list[Piece]]:
    """About `count` lists of like size, which may be copied in any order or side by side."""
    if count <= 1:
        return [work]
    size = max(sum([piece.target.nbytes for piece in work]) / count, 1)
    shares: list[list[Piece]] = []
    left = 0.0
    for piece in (part for whole in work for part in _divided(whole, size)):
        if left < piece.target.nbytes / 2 or not shares:
            shares.append([])
            left = size
        shares[-1].append(piece)
        left -= piece.target.nbytes
    return shares


def copy(batch: Batch, work: Sequence[Piece]) -> None:
    for index, axes, target, sources, request in work:
        if request is not None:
            _copy_own(batch, request, index, target, sources[0])
        elif batch.padding is not None and (pad := batch.padding.values[index]) is not None:
            _copy_short_rows(target, axes, sources, pad)
        else:
            join(target, sources, axes.batch or 0, target.nbytes >= POLICY.smallest_streamed)


def as_bytes(work: Sequence[Piece]) -> list[Copy] | None:
    """The same work as copies of bytes, if that is all that it is."""
    copies = []
    for _, axes, target, sources, *_ in work:
        if not (
            target.flags.c_contiguous
            and (len(sources) == 1 or axes.rows_are_contiguous(target.shape))
        ):
            return None
        address = start = target.ctypes.data
        for source in sources:
            if not (
                isinstance(source, np.ndarray)
                and source.dtype == target.dtype
                and source.flags.c_contiguous
            ):
                return None
            if size := source.nbytes:
                copies.append((address, source.ctypes.data, size))
                address += size
        if address - start != target.nbytes:
            return None
    return copies


def _divided(piece: Piece, size: float) -> Iterator[Piece]:
    """Into pieces of about this size, by its sources, or else along an axis."""
    _, axes, target, sources, *_ = piece
    count = round(target.nbytes / size)
    if count > 1 and len(sources) > 1:
        step, row = math.ceil(len(sources) / count), 0
        for first in range(0, len(sources), step):
            some = sources[first : first + step]
            rows = axes.span(row, row := row + sum([source.shape[axes.batch] for source in some]))
            part = piece._replace(target=target[rows], sources=some)
            yield from _divided(part, size) if step == 1 else [part]
    elif (
        count > 1
        and target.size > 1
        and isinstance(sources[0], np.ndarray)
        and target.shape == sources[0].shape
    ):
        axis = next(axis for axis, length in enumerate(target.shape) if length > 1)
        slices = (np.array_split(a, min(count, a.shape[axis]), axis) for a in (target, sources[0]))
        for own, source in zip(*slices, strict=True):
            part = piece._replace(target=own, sources=[source])
            yield from _divided(part, size) if target.shape[axis] < count else [part]
    else:
        yield piece


def _copy_own(batch: Batch, request: RequestState, index: int, target: Array, source: Any) -> None:
    """A request with a bad value fails alone. Its rows, and an ended one's, run as zeros."""
    if not isinstance(source, np.ndarray):
        if request.padding is not None and (pad := request.padding.values[index]) is not None:
            target[...], source = pad, source.within(target.shape)
        try:
            source.fill(target)  # Even if it has ended, since later frames may build on it.
        except InputError as error:
            target[...] = 0
            batch.errors.setdefault(request, error)
        return
    if request.converts == "unchecked" and not (request.ended or request in batch.errors):
        try:
            check_values(batch.tensors.profiles.data[index], source)
        except InputError as error:
            batch.errors.setdefault(request, error)
    if request.ended or request in batch.errors:
        target[...] = 0
        return
    if request.padding is not None and target.shape != source.shape:
        target = _inside_margins(target, source, request.padding.values[index])
    if request.converts:
        convert_into(target, source)
    else:
        target[...] = source


def _copy_short_rows(target: Array, axes: Axes, rows: Sequence[Array], pad: Array) -> None:
    """Each source is one row, or less."""
    (axis, _), *more = axes.padded
    if len(rows) == 1:
        _inside_margins(target, rows[0], pad)[...] = rows[0]
    elif (axes.batch, axis, more) == (0, 1, []) and target.nbytes <= POLICY.short_row * len(rows):
        join_short(target, rows, pad)
    else:
        for own, row in zip(axes.each_row(target), rows, strict=True):
            _inside_margins(own, row, pad)[...] = row


def _inside_margins(target: Array, source: Array, pad: Array | None) -> Array:
    """Pad what lies beyond the source's shape, and return the rest."""
    for axis, length in enumerate(source.shape):
        if length < target.shape[axis]:
            before = (slice(None),) * axis
            target[(*before, slice(length, None))] = pad
            target = target[(*before, slice(length))]
    return target
