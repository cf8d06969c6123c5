"""Checking a request against what a graph declares, before any engine is chosen for it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asynctrt.admission.checker import misnamed
from asynctrt.admission.conversion import check_kind
from asynctrt.admission.intake import Intake
from asynctrt.admission.produced import Produced
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import wrap
from asynctrt.planning.open_range import Sizes
from asynctrt.planning.range_search import might_hold_a_shape
from asynctrt.planning.stages import Contents
from asynctrt.spec import FREE, DeclaredTensor, is_boxed

Feed = dict[str, Any]
"""By input: a numpy array, a `Tensor`, something `Produced`, or what a box is to hold."""


class Interface:
    def __init__(self, contents: Contents, gpus: Sequence[Device]) -> None:
        self._declared = {tensor.name: tensor for tensor in contents.inputs}
        self._names, self._intake = contents.names, Intake(gpus)
        self._settings = [tensor.name for tensor in contents.inputs if might_hold_a_shape(tensor)]

    def feed(self, inputs: Any) -> Feed:
        """Another library's array is taken now, while its stream is the current one."""
        needed = list(self._declared)
        if not isinstance(inputs, Mapping):
            if len(needed) != 1:
                raise InputError(f"the model has the inputs {needed}; pass a dict with those keys")
            inputs = {needed[0]: inputs}
        if problem := misnamed(inputs, needed, self._names):
            raise InputError(problem)
        return {**inputs, **{n: self._taken(t, inputs[n]) for n, t in self._declared.items()}}

    def sizes(self, feed: Feed) -> Sizes:
        shapes = {name: tuple(feed[name].shape) for name in self._declared}
        settings = (name for name in self._settings if isinstance(feed[name], np.ndarray))
        return Sizes(shapes, {name: tuple(map(int, feed[name].flat)) for name in settings})

    def _taken(self, tensor: DeclaredTensor, value: Any) -> Any:
        if is_boxed(tensor.dtype):
            return copy.deepcopy(value)
        if tensor.dtype.hasobject or not (type(value) is np.ndarray or isinstance(value, Produced)):
            value = self._intake.take(tensor, value, [])
        if isinstance(value, np.ndarray) and value.dtype != tensor.dtype:
            check_kind(tensor, value)
        takes, shape = tensor.shape, tuple(value.shape)
        fits = len(shape) == len(takes) and all(
            n in (FREE, m) for n, m in zip(takes, shape, strict=True)
        )
        if tensor.has_rank and not fits:
            remedy = "resize it" if len(shape) == len(takes) else f"give it {len(takes)} axes"
            raise InputError(
                f"input {tensor.name!r}: got shape {shape}, but the model takes {takes}; {remedy}"
            )
        return wrap(value) if type(value) is Region else value
