"""Checking a request's inputs before it is queued."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from asynctrt.backends.profiles import Profiles
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory.operations import host_array
from asynctrt.memory.pins import Pin, pins
from asynctrt.memory.region import Region
from asynctrt.pool.conversion import check_kind, convert
from asynctrt.pool.intake import Intake
from asynctrt.pool.job import Job
from asynctrt.pool.layouts import Layouts
from asynctrt.pool.produced import Produced, Source
from asynctrt.pool.selection import Selection
from asynctrt.spec import InputSpec, Shape, Shapes, format_range


class _HasDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _HasCudaInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Input: TypeAlias = ArrayLike | Produced | _HasDLPack | _HasCudaInterface
Inputs: TypeAlias = Mapping[str, Input] | Input


class Checker:
    def __init__(self, profiles: Profiles, layouts: Layouts, gpus: Sequence[Device]) -> None:
        self.gpus = gpus
        self._in_turn = itertools.cycle(gpus)
        self._intake = Intake(gpus)
        self._inputs = inputs = profiles.inputs
        self.specs = profiles.data
        self._names = [spec.name for spec in inputs]
        self._only_dtype = inputs[0].dtype if len(inputs) == 1 and profiles.data else None
        self._dtypes = [] if profiles.valued else [(spec.name, spec.dtype) for spec in inputs]
        self._layout = layouts.of

    def check(self, inputs: Inputs) -> Job:
        if type(inputs) is np.ndarray and inputs.dtype is self._only_dtype and not pins:
            return Job([inputs], self._layout((inputs.shape,)))  # The usual request.
        if type(inputs) is dict and 0 < len(inputs) == len(self._dtypes) and not pins:
            arrays, shapes = [], []
            for name, dtype in self._dtypes:
                array = inputs.get(name)
                if type(array) is not np.ndarray or array.dtype != dtype:
                    break
                arrays.append(array)
                shapes.append(array.shape)
            else:
                return Job(arrays, self._layout(tuple(shapes)))
        return self._check_each(inputs)

    def _check_each(self, inputs: Inputs) -> Job:
        sources = []
        shapes = []
        values: Shapes = ()
        held: list[Pin] = []
        foreign = in_place = produced = False
        for spec, value in zip(self._inputs, self._in_order(inputs), strict=True):
            if spec.min_values is not None:
                values += (self._values(spec, value),)
                continue
            source = self._intake.take(spec, value, held)
            if isinstance(source, Region):
                in_place = True
            elif not isinstance(source, np.ndarray):
                in_place, produced = bool(self.gpus), True
            elif source.dtype != spec.dtype:
                check_kind(spec, source)
                foreign = True
            sources.append(source)
            shapes.append(source.shape)
        job = Job(sources, self._layout(tuple(shapes), values))
        if produced and job.cut is not None:
            for spec, source, pad in zip(self.specs, sources, job.cut.pads, strict=True):
                if pad is not None and isinstance(source, Produced):
                    raise InputError(
                        f"input {spec.name!r}: a projection is not padded to a bucket; give its "
                        "Projector a bucket's size="
                    )
        job.foreign, job.in_place, job.produced, job.pins = foreign, in_place, produced, held
        if in_place:
            job.place = self.place(sources)
        return job

    def select(self, job: Job, selection: Selection | None) -> None:
        job.selection = selection
        # An output that is kept lies on one GPU, however its request is cut.
        if selection and selection.kept and job.rows > 1 and job.place is None and self.gpus[1:]:
            job.place = self.any_gpu().ordinal

    def any_gpu(self) -> Device:
        return next(self._in_turn)

    def convert(self, sources: Sequence[Source], copy: bool = False) -> list[Source]:
        """Bring host arrays to the model's dtypes. With `copy`, none of them is shared."""
        return [
            source
            if not isinstance(source, np.ndarray) or not (copy or source.dtype != spec.dtype)
            else convert(spec, source)
            for spec, source in zip(self.specs, sources, strict=True)
        ]

    def place(self, sources: Sequence[Source]) -> int | None:
        """The GPU that a request must run on, where the pool has a choice."""
        if len(self.gpus) < 2:
            return None
        found = {
            spec.name: source.device
            for spec, source in zip(self.specs, sources, strict=True)
            if not isinstance(source, np.ndarray) and source.device is not None
        }
        ordinals = {device.ordinal for device in found.values()}
        if len(ordinals) > 1:
            where = ", ".join(f"{name!r} is on {device}" for name, device in found.items())
            raise InputError(f"a request's inputs must lie on one GPU, but {where}")
        return ordinals.pop() if ordinals else None

    def _in_order(self, inputs: Any) -> Sequence[object]:
        names = self._names
        kind: Any = type(inputs)
        if not _is_mapping(kind):
            if len(names) > 1:
                raise InputError(f"the model has the inputs {names}; pass a dict with those keys")
            return (inputs,)
        if len(inputs) == len(names) and all(name in inputs for name in names):
            return [inputs[name] for name in names]
        problems = [f"input {name!r} is missing" for name in names if name not in inputs]
        problems += [f"there is no input {name!r}" for name in inputs if name not in names]
        raise InputError(f"{', and '.join(problems)}; the model's inputs are {names}")

    def _values(self, spec: InputSpec, value: object) -> Shape:
        """A shape tensor's values, which become a part of the request's key."""
        source = self._intake.take(spec, value, [])
        if not isinstance(source, np.ndarray):
            if isinstance(source, Produced) or source.device is not None:
                raise InputError(f"input {spec.name!r} is a shape tensor, so pass it on the host")
            source = host_array(source)
        check_kind(spec, source)
        low, high = spec.min_values or (), spec.max_values or ()
        if source.shape != spec.shape:
            raise InputError(f"input {spec.name!r}: got shape {source.shape}, not {spec.shape}")
        values = tuple(map(int, source.flat))
        if not all(a <= n <= b for a, n, b in zip(low, values, high, strict=True)):
            raise InputError(
                f"input {spec.name!r}: the values {values} are outside {format_range(low, high)}; "
                "open with wider shapes="
            )
        return values


@functools.lru_cache(64)
def _is_mapping(kind: type) -> bool:
    return issubclass(kind, Mapping)
