"""Checking the values of a batch's inputs, in its slot's host buffers. Any thread may do it.

What the host gathers is checked before the launch. What a GPU reads in place comes back to those
buffers with the outputs, and is checked then.
"""

import numpy as np

from asynctrt.execution.batch import Batch
from asynctrt.execution.rows import are_in_range
from asynctrt.model.buckets import are_in_sight
from asynctrt.policy import POLICY


def is_quick(batch: Batch) -> bool:
    return not batch.tensors.index_limits or batch.tensors.input_size(batch.shapes) <= POLICY.share


def may_have_bad_indices(batch: Batch) -> bool:
    """For one that has been gathered. It is quick."""
    limits = batch.tensors.index_limits
    return not (is_quick(batch) and are_in_range(limits, batch.stage(), batch.rows))


def refuse_bad_indices(batch: Batch) -> None:
    """A request with one fails alone, and its values are brought into range for the launch."""
    buffers = batch.stage()
    for limit in batch.tensors.index_limits:
        axes, buffer = batch.tensors.signature.inputs[limit.input], buffers[limit.input]
        is_merged = axes.batch is not None and batch.rows is not None
        if limit.holds(buffer[axes.span(0, batch.rows or 0)] if is_merged else buffer):
            continue
        indexes = batch.indexes(axes) if is_merged else [...] * len(batch.requests)
        refused = []
        for request, index in zip(batch.requests, indexes, strict=True):
            own = buffer[index]
            if request.padding is not None and request.padding.values[limit.input] is not None:
                own = own[request.padding.filled[limit.input]]
            if not limit.holds(own):
                batch.errors.setdefault(request, limit.error(own))
                refused.append(own)
        for own in refused:
            np.clip(own, limit.low, limit.high, out=own)


def wrongly_padded(batch: Batch) -> list[int]:
    """The parts whose masks, once the host could read them, did not allow their padding."""
    if not batch.awaits_masks:
        return []
    buffers, found = batch.stage(), []
    inputs = batch.tensors.signature.inputs
    for number, (request, span) in enumerate(zip(batch.requests, batch.spans(), strict=True)):
        if request.in_place and request.padding is not None:
            own = [
                buffer if batch.is_one_request or axes.batch is None else buffer[axes.span(*span)]
                for axes, buffer in zip(inputs, buffers, strict=True)
            ]
            found += [number] * (not are_in_sight(request.padding.masks, own))
    return found
