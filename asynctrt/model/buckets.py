"""Padding free axes up to a bucket's lengths, and cutting the outputs back."""

import bisect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from asynctrt.errors import InputError
from asynctrt.findings import HIDDEN_BELOW, Cut, PaddedAxis, PaddingPlan
from asynctrt.memory.dtypes import as_element
from asynctrt.model.trims import length_of
from asynctrt.planning.lengths import span
from asynctrt.planning.profiles import Profiles
from asynctrt.signature import Index
from asynctrt.spec import Array, Shape, Shapes

Mask: TypeAlias = tuple[int, int, float]
"""A data input's number, its padded axis, and the value that it is padded with."""


def are_in_sight(masks: Sequence[Mask], sources: Sequence[object]) -> bool:
    """Whether every mask on the host shows its first place, so that no row is all hidden."""
    for index, axis, pad in masks:
        mask = sources[index]
        if isinstance(mask, np.ndarray) and mask.size and mask.ndim > axis:
            firsts = [mask.item(0)] if mask.size == mask.shape[axis] else mask.take(0, axis).flat
            for first in firsts:
                if first == pad or first <= HIDDEN_BELOW:
                    return False
    return True


class Padding(NamedTuple):
    """What is to be done for a request that is shorter than its bucket."""

    values: Sequence[Array | None]
    """For each data input, the value to pad it with."""
    filled: Sequence[Index]
    """For each data input, the part that the request fills."""
    kept: Mapping[str, Index]
    """For each output that is trimmed, the part that is the request's own."""
    masks: Sequence[Mask] = ()
    """Padding keeps the answer only if these `are_in_sight`."""

    def apply(self, arrays: Sequence[Array], shapes: Shapes) -> list[Array]:
        """Padded copies, for the checks. A batch is padded as it is gathered."""
        padded = []
        for array, shape, value, part in zip(arrays, shapes, self.values, self.filled, strict=True):
            padded.append(array.copy() if value is None else np.full(shape, value))
            padded[-1][part] = array
        return padded


class Bucketer:
    def __init__(
        self, profiles: Profiles, plan: PaddingPlan, trims: Mapping[str, Sequence[Cut]]
    ) -> None:
        self.plan, self.trims = plan, trims
        self._specs, self._inputs = profiles.data, profiles.signature.inputs
        self._places = {spec.name: index for index, spec in enumerate(self._specs)}
        values = {**plan.values, **{masking.input: masking.sentinel for masking in plan.maskings}}
        self._pads = [
            as_element(values[spec.name], spec.dtype) if spec.name in values else None
            for spec in self._specs
        ]
        masks = () if plan.asked else plan.masks
        self.masks = [(self._places[name], axis, plan.values[name]) for name, axis in masks]
        self.is_in_sight = partial(are_in_sight, self.masks)

    def round_up(self, shapes: Shapes) -> tuple[Shapes, Padding | None]:
        """A request that no bucket takes is refused only where `Buckets` set them."""
        if any(len(s) != len(spec.shape) for s, spec in zip(shapes, self._specs, strict=True)):
            return shapes, None  # The check of shapes explains this.
        try:
            lengths = tuple(self._length(axis, shapes) for axis in self.plan.axes)
        except InputError:
            if self.plan.asked:
                raise
            return shapes, None
        buckets = tuple(
            axis.lengths[bisect.bisect_left(axis.lengths, length)]
            for axis, length in zip(self.plan.axes, lengths, strict=True)
        )
        return (shapes, None) if buckets == lengths else self.pad(shapes, buckets)

    def pad(self, shapes: Shapes, buckets: Shape) -> tuple[Shapes, Padding]:
        inputs = list(zip(self._inputs, shapes, strict=True))
        named = dict(zip(self._places, shapes, strict=True))
        kept = {name: _kept(trims, named) for name, trims in self.trims.items()}
        filled = [axes.filled(shape) for axes, shape in inputs]
        padding = Padding(self._pads, filled, kept, self.masks)
        return tuple(axes.with_lengths(shape, buckets) for axes, shape in inputs), padding

    def _length(self, padded: PaddedAxis, shapes: Shapes) -> int:
        lengths = {name: shapes[self._places[name]][axis] for name, axis in padded.members}
        name, axis = padded.members[0]
        length = shapes[self._places[name]][axis]
        if any(shapes[self._places[other]][own] != length for other, own in padded.members):
            raise InputError(
                f"inputs disagree in length on axis {axis}, which is padded: {lengths}"
            )
        least = 1 if self.plan.asked else max(span(self._specs, padded.members)[0], 1)
        if not least <= length <= padded.lengths[-1]:
            raise InputError(
                f"input {name!r}: the length {length} on axis {axis} is outside the buckets' "
                f"1..{padded.lengths[-1]}; truncate it, or open with a longer bucket"
            )
        return length


def _kept(trims: Sequence[Cut], shapes: Mapping[str, Shape]) -> Index:
    own = {trim.axis: length_of(trim, shapes) for trim in trims}
    return tuple(slice(own.get(axis)) for axis in range(max(own) + 1))
