"""The work that a plain batch does for each of its requests: copying rows in, and out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from asynctrt.admission.state import IS_COMPILED, RequestState
from asynctrt.model.buckets import Padding
from asynctrt.model.index_limits import IndexLimit
from asynctrt.scheduling.queue import Part
from asynctrt.signature import Axes
from asynctrt.spec import Array

if TYPE_CHECKING:
    from asynctrt.memory import raw
if IS_COMPILED:
    raw.prepare()


def survey(
    parts: list[Part[RequestState]],
) -> tuple[list[RequestState], list[Sequence[Any]], int, list[RequestState], Padding | None]:
    """The requests, their sources, all their rows, the special ones, and the padding of any."""
    requests, sources, rows, special, padding = [], [], 0, [], None
    for request, _, _ in parts:
        requests.append(request)
        sources.append(request.sources)
        rows += request.rows
        if not request.is_plain:
            special.append(request)
        if padding is None:
            padding = request.padding
    return requests, sources, rows, special, padding


def join(target: Array, sources: Sequence[Array], axis: int, streams: bool = False) -> None:
    """If it `streams`, compiled code writes past the cache."""
    if IS_COMPILED and raw.join(target, sources, axis, streams):
        return
    if len(sources) == 1:
        target[...] = sources[0]
    else:
        np.concatenate(sources, axis, out=target, casting="no")


def join_all(
    targets: Sequence[Array], axes: list[int | None], requests: list[Sequence[Array]]
) -> bool:
    """Every input of each request, if the code is compiled and they are all plain."""
    return IS_COMPILED and raw.join_all(list(targets), axes, requests)


def join_short(target: Array, rows: Sequence[Array], pad: Array) -> None:
    """Each is one row, which may be short on axis 1."""
    target[...] = pad
    if not (IS_COMPILED and raw.begin_rows(target, rows)):
        lengths = np.array([row.shape[1] for row in rows])
        target[np.arange(target.shape[1]) < lengths[:, None]] = np.concatenate(rows, 1)[0]


def are_in_range(limits: list[IndexLimit], buffers: Sequence[Array], rows: int | None) -> bool:
    """A quick look at a batch's indices, if the code is compiled. After a no, they may still be."""
    for limit in limits:
        number, has_rows_first, low, high = limit.narrowest
        buffer = buffers[number]
        count = rows if has_rows_first and rows is not None else buffer.ndim and len(buffer)
        if not (IS_COMPILED and raw.is_within(buffer, count, low, high)):
            return False
    return True


def hand_out(
    requests: list[RequestState], name: str, axes: Axes, output: Array, copies: bool
) -> None:
    """Each request has one row, and gets it less any padding: as a copy, or else as a view."""
    if IS_COMPILED and copies and (rows := _copy_rows(requests, name, axes.batch or 0, output)):
        for index, request in enumerate(requests):
            request.outputs[name] = rows[index]
        return
    for request, row in zip(requests, axes.each_row(output), strict=False):
        if own := request.padding and request.padding.kept.get(name):
            row = row[own]
        request.outputs[name] = row.copy() if copies else row


def times_of(requests: list[RequestState]) -> tuple[list[float], list[float]]:
    """When each arrived, and when it started."""
    arrivals, starts = [], []
    for request in requests:
        arrivals.append(request.arrived)
        starts.append(request.started)
    return arrivals, starts


def _copy_rows(
    requests: list[RequestState], name: str, axis: int, output: Array
) -> list[Array] | None:
    lengths, uncut = None, (slice(None),) * (axis + 1)
    for index, request in enumerate(requests):
        if request.padding is not None and (own := request.padding.kept.get(name)):
            if own[:-1] != uncut:
                return None  # The output is cut on another axis than the one after its rows.
            lengths = lengths or [output.shape[axis + 1]] * len(requests)
            lengths[index] = own[-1].stop
    return raw.copy_rows(output, axis, len(requests), lengths)
