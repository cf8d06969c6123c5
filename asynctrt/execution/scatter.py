"""Giving each request of a batch a copy of its own rows of the outputs. Any thread may do it."""

from collections.abc import Sequence

import numpy as np

from asynctrt.admission.state import RequestState
from asynctrt.errors import DeviceError
from asynctrt.execution.batch import Batch, check_joins
from asynctrt.execution.rows import hand_out
from asynctrt.scheduling.policy import POLICY
from asynctrt.scheduling.queue import Part
from asynctrt.signature import Axes
from asynctrt.spec import Array


def is_quick(batch: Batch, outputs: Sequence[Array]) -> bool:
    size, large = sum([output.nbytes for output in outputs]), POLICY.large_allocation
    return size <= large or size <= min(POLICY.recycled_allocation * len(batch.parts), 2 * large)


def scatter(batch: Batch, outputs: Sequence[Array]) -> None:
    """A ModelError means that the outputs do not have the requests' rows."""
    if not batch.is_one_request:
        batch.check_outputs(tuple([output.shape for output in outputs]))
    is_usual = len(batch.parts) == batch.rows and not (
        batch.is_one_request or batch.has_cut_request or batch.selections
    )
    for (name, axes), output in zip(batch.model.outputs, outputs, strict=True):
        try:
            if is_usual:
                hand_out(batch.requests, name, axes, output)
                continue
        except MemoryError:
            pass  # The way below finds out whose it is.
        for part, index in zip(batch.parts, batch.indexes(axes), strict=True):
            request = part[0]
            if not request.ended and (
                not request.selection or name in request.selection.downloaded
            ):
                _give(batch, part, name, axes, output[index])


def _give(batch: Batch, part: Part[RequestState], name: str, axes: Axes, rows: Array) -> None:
    request, start, stop = part
    if own := request.padding and request.padding.kept.get(name):
        rows = rows[own]
    is_all = stop - start == request.rows
    shape = rows.shape if is_all else axes.with_rows(rows.shape, request.rows)
    try:
        if is_all:
            request.outputs[name] = rows.copy()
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
