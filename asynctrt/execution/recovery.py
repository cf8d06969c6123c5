"""Running a batch's requests again, each alone: after a failure, so that one request's values do
not cost the rest their answers; or without padding, where that turns out to have been wrong."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from asynctrt.admission.state import RequestState
from asynctrt.errors import InputError, ModelError
from asynctrt.execution.batch import Batch
from asynctrt.execution.device_copies import route_for
from asynctrt.execution.gather import copy, pieces
from asynctrt.execution.input_checks import refuse_bad_indices, wrongly_padded
from asynctrt.execution.scatter import scatter
from asynctrt.runtime.failures import attempt
from asynctrt.spec import Array


def recover(batch: Batch, error: Exception) -> None:
    """Give each request its answer after all, or an error in `batch.errors`.

    Blocks. If this raises, the slot could not be brought to rest, and the device is lost.
    """
    batch.slot.wait()
    if not (_may_be_one_requests_fault(error) and _can_run_otherwise(batch)):
        batch.errors = dict.fromkeys(batch.requests, error) | batch.errors
        return
    for alone in _each_part_alone(batch):
        _run_again(batch, alone.requests[0], partial(_run, alone))
        batch.errors.update(alone.errors)


def answer(batch: Batch, outputs: Sequence[Array], unpadded: Sequence[int]) -> None:
    """Hand out a run's outputs. Then it blocks, to run the parts of these numbers as they came."""
    if batch.is_read_in_place and batch.tensors.index_limits:
        refuse_bad_indices(batch)
    scatter(batch, outputs)
    for number in unpadded:
        _run_again(batch, batch.requests[number], partial(_run_unpadded, batch, number))


def _run_again(batch: Batch, request: RequestState, run: Callable[[], None]) -> None:
    if not (request.ended or request in batch.errors) and (error := attempt(run)[1]) is not None:
        batch.slot.wait()
        batch.errors[request] = error


def _run_unpadded(batch: Batch, number: int) -> None:
    part, sources = batch.parts[number], batch.sources[number]
    request, rows = part[0], part[2] - part[1]
    key = (*(source.shape for source in sources), *request.key[len(sources) :])
    key = key if request.whole else batch.tensors.signature.key(key)
    _run(alone := type(batch)(batch.model, batch.slot, [part], rows, rows, [sources], key))
    batch.errors.update(alone.errors)


def _may_be_one_requests_fault(error: Exception) -> bool:
    is_memory = isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)
    return is_memory or isinstance(error, InputError | ModelError)


def _can_run_otherwise(batch: Batch) -> bool:
    if batch.rows is None or (batch.in_place and not batch.reading):
        return False
    unpadded, _ = batch.model.launch_for(batch.key, batch.rows)
    return len(batch.parts) > 1 or unpadded != batch.launch_shapes


def _each_part_alone(batch: Batch) -> list[Batch]:
    """What was gathered is copied from the slot, because the callers may have reused theirs."""
    inputs, staged, batches = batch.tensors.signature.inputs, batch.stage(), []
    held = batch.sources or [staged] * len(batch.parts)
    for part, span, given in zip(batch.parts, batch.spans(), held, strict=True):
        sources = [
            source
            if batch.spots or (part[0].in_place and not isinstance(source, np.ndarray))
            else (buffer if axes.batch is None else buffer[axes.span(*span)]).copy()
            for axes, buffer, source in zip(inputs, staged, given, strict=True)
        ]
        rows = span[1] - span[0]
        batches.append(type(batch)(batch.model, batch.slot, [part], rows, rows, [sources]))
    return batches


def _run(batch: Batch) -> None:
    copy(batch, pieces(batch))
    if batch.tensors.index_limits and not batch.is_read_in_place:
        refuse_bad_indices(batch)
    route = route_for(batch)
    batch.launch_is_quick(route)  # If it is not, the loop must know to keep off this stream.
    batch.launch(route)
    batch.slot.wait()
    answer(batch, batch.outputs(), wrongly_padded(batch))
