"""Giving each request of a batch its own rows of the outputs. Any thread may do it."""

from collections.abc import Sequence

import numpy as np

from asynctrt.admission.state import RequestState
from asynctrt.errors import DeviceError
from asynctrt.execution.batch import Batch, check_joins
from asynctrt.execution.rows import hand_out
from asynctrt.policy import POLICY
from asynctrt.scheduling.queue import Part
from asynctrt.signature import Axes
from asynctrt.spec import Array, is_boxed


def is_quick(batch: Batch, outputs: Sequence[Array]) -> bool:
    given, large = _not_copied(batch, outputs), POLICY.large_allocation
    size = sum([output.nbytes for index, output in enumerate(outputs) if index not in given])
    return size <= large or size <= min(POLICY.recycled_allocation * len(batch.parts), 2 * large)


def scatter(batch: Batch, outputs: Sequence[Array]) -> None:
    """A ModelError means that the outputs do not have the requests' rows."""
    if not batch.is_one_request:
        batch.check_outputs(tuple([output.shape for output in outputs]))
    is_plain = batch.has_single_rows and not (
        batch.is_one_request or batch.has_cut_request or batch.selections
    )
    given = _not_copied(batch, outputs)
    for number, ((name, axes), output) in enumerate(
        zip(batch.tensors.outputs, outputs, strict=True)
    ):
        try:
            if is_plain:
                hand_out(batch.requests, name, axes, output, number not in given)
                continue
        except MemoryError:
            pass  # The way below finds out whose it is.
        for part, index in zip(batch.parts, batch.indexes(axes), strict=True):
            request = part[0]
            if not request.ended and (
                not request.selection or name in request.selection.downloaded
            ):
                _give(batch, part, name, axes, output[index], number not in given)


def _not_copied(batch: Batch, outputs: Sequence[Array]) -> Sequence[int]:
    """The outputs that the slot gives away, and in which each request's part is contiguous."""
    if not batch.gives_away or batch.has_cut_request:
        return ()
    found = []
    for index in batch.gives_away:
        name, axes = batch.tensors.outputs[index]
        kept = batch.padding.kept.get(name, ()) if batch.padding else ()
        is_a_prefix = not kept or (len(kept) == 2 + (axes.batch or 0) and batch.has_single_rows)
        if is_a_prefix and axes.rows_are_contiguous(outputs[index].shape):
            found.append(index)
    return found


def _give(
    batch: Batch, part: Part[RequestState], name: str, axes: Axes, rows: Array, copies: bool
) -> None:
    request, start, stop = part
    if own := request.padding and request.padding.kept.get(name):
        rows = rows[own]
    is_all = stop - start == request.rows
    shape = rows.shape if is_all else axes.with_rows(rows.shape, request.rows)
    try:
        if is_all:
            rows = rows.copy() if copies else rows
            request.outputs[name] = rows.item() if is_boxed(rows.dtype) else rows
            return
        joined = request.outputs.get(name)
        if (
            joined is None
        ):  # Two threads may bring the first rows at once, and setdefault is atomic.
            joined = request.outputs.setdefault(name, np.empty(shape, rows.dtype))
    except (MemoryError, ValueError):  # The second is for a size that no address space holds.
        batch.errors[request] = DeviceError(
            f"output {name!r}: there is not enough host memory for its shape {shape}; "
            "send fewer rows at a time"
        )
        return
    check_joins(name, joined.shape, shape)
    joined[axes.span(start, stop)] = rows
