"""Padding one axis up to a bucket's length, and cutting the outputs back."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asynctrt.backends.protocol import Backend, run_blocking
from asynctrt.errors import InputError, ModelError
from asynctrt.memory.dtypes import as_element
from asynctrt.signature import Index
from asynctrt.spec import Array, Buckets, Shapes


class Padding(NamedTuple):
    """What is to be done for a request that is shorter than its bucket."""

    values: Sequence[Array | None]
    """For each data input, the value to pad it with."""
    filled: Sequence[Index | None]
    """For each data input, the part that the request fills."""
    kept: Mapping[str, Index]
    """For each output that is trimmed, the part that is the request's own."""


class Bucketing:
    def __init__(self, backend: Backend, buckets: Buckets, merges: bool) -> None:
        """Blocks, and uses the first slot."""
        self._specs = backend.profiles.data
        self._lengths = buckets.lengths
        self._axis = buckets.axis
        self._pads: list[Array | None] = []
        for spec in self._specs:
            try:
                pad = buckets.pad.get(spec.name)
                self._pads.append(None if pad is None else as_element(pad, spec.dtype))
            except InputError as error:
                raise InputError(f"buckets= cannot pad input {spec.name!r}: {error}") from None
        signature = backend.profiles.signature
        trims = _given_trims(backend, buckets) or _found_trims(backend, buckets)
        self.trims = {
            name: [axis for axis in axes if not (merges and axis == signature[name].batch)]
            for name, axes in trims.items()
        }
        self._inputs, self._outputs = signature.inputs, signature.with_padded(self.trims)

    def round_up(self, shapes: Shapes) -> tuple[Shapes, Padding | None]:
        axis = self._axis
        if any(len(s) != len(spec.shape) for s, spec in zip(shapes, self._specs, strict=True)):
            return shapes, None  # The check of shapes explains this.
        padded = [index for index, pad in enumerate(self._pads) if pad is not None]
        lengths = {self._specs[index].name: shapes[index][axis] for index in padded}
        name, length = next(iter(lengths.items()))
        if set(lengths.values()) != {length}:
            raise InputError(
                f"inputs disagree in length on axis {axis}, which is padded: {lengths}"
            )
        if not 0 < length <= self._lengths[-1]:
            raise InputError(
                f"input {name!r}: the length {length} on axis {axis} is outside the buckets' "
                f"1..{self._lengths[-1]}; truncate it, or open with a longer bucket"
            )
        bucket = self._lengths[bisect.bisect_left(self._lengths, length)]
        if bucket == length:
            return shapes, None
        inputs = zip(self._inputs, shapes, strict=True)
        rounded = tuple(axes.with_length(shape, bucket) for axes, shape in inputs)
        kept = {name: own for name in self.trims if (own := self._outputs[name].unpadded(length))}
        return rounded, Padding(self._pads, [axes.unpadded(length) for axes in self._inputs], kept)


def _given_trims(backend: Backend, buckets: Buckets) -> dict[str, Sequence[int]]:
    if buckets.trim is None:
        return {}
    ranks = {spec.name: len(spec.shape) for spec in backend.outputs}
    trims: dict[str, Sequence[int]] = dict.fromkeys(ranks, ())
    for name, given in buckets.trim.items():
        if name not in ranks:
            raise ModelError(f"trim= names {name!r}, but the model's outputs are {list(ranks)}")
        trims[name] = (given,) if isinstance(given, int) else given
        if not all(0 <= axis < ranks[name] for axis in trims[name]):
            raise ModelError(
                f"trim= gives output {name!r} the axes {given}, but it has {ranks[name]}"
            )
    return trims


def _found_trims(backend: Backend, buckets: Buckets) -> dict[str, Sequence[int]]:
    """Run two lengths, and see which axes of the outputs follow."""
    advice = (
        "say which axes to cut back with Buckets(..., trim={output: axis}), or trim={} for none"
    )
    longest = buckets.lengths[-1]
    runs: dict[int, Shapes] = {}
    for length in (longest, *buckets.lengths[:-1][:1], longest - 1, longest + 1):
        if len(runs) < 2 and (shapes := _output_shapes(backend, buckets, length)):
            runs[length] = shapes
    if len(runs) < 2:
        raise ModelError(f"the padded axis takes one length only, so {advice}")
    trims: dict[str, Sequence[int]] = {}
    for spec, a, b in zip(backend.outputs, *runs.values(), strict=True):
        varying = [axis for axis, pair in enumerate(zip(a, b, strict=False)) if len(set(pair)) > 1]
        if any((a[axis], b[axis]) != tuple(runs) for axis in varying):
            raise ModelError(
                f"output {spec.name!r} has shapes {a} and {b} for lengths {list(runs)}; {advice}"
            )
        trims[spec.name] = varying
    return trims


def _output_shapes(backend: Backend, buckets: Buckets, length: int) -> Shapes | None:
    for profile in backend.profiles:
        shapes = profile.tuned(max(profile.row_limits[0], 1), length)
        if length and profile.fits(shapes):
            arrays = [
                np.zeros(s, spec.dtype) for spec, s in zip(profile.data, shapes, strict=False)
            ]
            try:
                outputs = run_blocking(backend.slots[0], arrays, shapes[len(arrays) :])
            except InputError as error:
                raise ModelError(
                    f"buckets= must pad every input that shares the axis: {error}"
                ) from None
            return tuple(output.shape for output in outputs)
    return None
