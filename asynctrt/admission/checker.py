"""Checking what a caller sent, and making a `RequestState` of it. Nothing large is copied here."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Container, Mapping, Sequence
from numbers import Real
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from asynctrt.admission.conversion import check_kind, check_values, convert, copy_cost
from asynctrt.admission.fast_path import FastPath
from asynctrt.admission.intake import Intake
from asynctrt.admission.layouts import Layout, Layouts
from asynctrt.admission.produced import Produced, Source
from asynctrt.admission.selection import Names, Selection, Selector
from asynctrt.admission.shared_inputs import SharedInputs
from asynctrt.admission.state import RequestState
from asynctrt.admission.table import Tally
from asynctrt.backends.protocol import Backend
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory.operations import host_array
from asynctrt.memory.pins import Pin
from asynctrt.memory.region import Region
from asynctrt.model.padding import Padded
from asynctrt.planning.profiles import Profiles
from asynctrt.policy import POLICY
from asynctrt.runtime import clock
from asynctrt.spec import Decision, InputSpec, Shape, Shapes, as_float, format_range


class _HasDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _HasCudaInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Input: TypeAlias = (
    ArrayLike
    | os.PathLike[str]
    | Sequence[os.PathLike[str]]
    | Produced
    | _HasDLPack
    | _HasCudaInterface
)
Inputs: TypeAlias = Mapping[str, Input] | Input

DEFAULT_PRIORITY = 0  # Any other object is checked, even an equal one.


class Checker:
    def __init__(
        self,
        backend: Backend,
        batching: Decision,
        buckets: Padded,
        tally: Tally,
        *,
        counts_refusals: bool = True,
    ) -> None:
        """Refusals are not counted where another of the pool's models may yet take the inputs."""
        self._tally, memory = tally, backend.memory
        spare = (memory.limit or math.inf) - (memory.weights or 0)
        self._most_bytes = spare / memory.streams
        self.advice = ""  # For a request whose inputs are not the model's.
        self.gpus = gpus = backend.gpus
        self.selector = Selector([spec.name for spec in backend.outputs], on_gpu=bool(gpus))
        self._in_turn = itertools.cycle(gpus)
        self._intake = Intake(gpus)
        refused = self.count_invalid if counts_refusals else lambda: None
        self.fast_path = FastPath(self._check_each, refused, self._find_pinned)
        self.check: Callable[[Inputs], RequestState] = self.fast_path.check
        self.serve(backend.profiles, batching, buckets)

    def serve(self, profiles: Profiles, batching: Decision, buckets: Padded) -> None:
        self.profiles, self.batching, self.buckets = profiles, batching, buckets
        self._inputs = inputs = profiles.inputs
        self._names = [spec.name for spec in inputs]
        self._defaults = profiles.defaults()
        self._shared = SharedInputs(profiles) if batching and profiles.signature.shared else None
        self._masked = buckets.bucketer if buckets.bucketer and buckets.bucketer.masks else None
        is_plain = not (profiles.valued or self._shared or any(s.dtype.hasobject for s in inputs))
        self._layout = self._layouts()
        may_pad = self._masked.is_in_sight if self._masked else None
        self.fast_path.serve(inputs if is_plain else (), self._layout, may_pad)

    def check_options(
        self,
        request: RequestState,
        timeout: float | None,
        priority: float,
        outputs: Names | None,
        on_device: bool | Names,
    ) -> None:
        try:
            set_urgency(request, timeout, priority)
            if outputs is not None or on_device is not False:
                self.select(request, self.selector.select(outputs, on_device))
        except InputError:
            self.count_invalid()
            raise

    def select(self, request: RequestState, selection: Selection | None) -> None:
        request.selection = selection
        request.is_plain &= selection is None
        # An output that is kept lies on one GPU, however its request is cut.
        is_free = request.rows > 1 and request.place is None and len(self.gpus) > 1
        if selection and selection.kept and is_free:
            request.place = self.any_gpu().ordinal

    def lay_out_again(self, request: RequestState, *, pads: bool = True) -> None:
        """For one that was checked before `serve`."""
        request.sources = sources = list(request.sources)
        for index in request.defaulted:  # Another model may have other defaults.
            sources[index] = self._defaults.get(self.profiles.data[index].name, sources[index])
        layout = self._lay_out(sources, request.key[len(sources) : len(self._inputs)], pads)
        request.key, request.rows, request.room, request.whole, request.padding = layout

    def count_invalid(self) -> None:
        self._tally.invalid += 1

    def use_copies(self, request: RequestState, sources: Sequence[Source]) -> None:
        """Give it private inputs of the model's dtypes, which may lie elsewhere."""
        request.converts, request.pins = False, ()
        self._use(request, sources)

    def copy_arrays(self, sources: Sequence[Source]) -> list[Source]:
        """Any thread may call this."""
        pairs = zip(self.profiles.data, sources, strict=True)
        return [convert(spec, s) if isinstance(s, np.ndarray) else s for spec, s in pairs]

    def any_gpu(self) -> Device:
        return next(self._in_turn)

    def place(self, sources: Sequence[Source]) -> int | None:
        """The GPU that a request must run on, where the pool has a choice."""
        if len(self.gpus) < 2:
            return None
        found = {
            spec.name: source.device
            for spec, source in zip(self.profiles.data, sources, strict=True)
            if not isinstance(source, np.ndarray) and source.device is not None
        }
        ordinals = {device.ordinal for device in found.values()}
        if len(ordinals) > 1:
            where = ", ".join(f"{name!r} is on {device}" for name, device in found.items())
            raise InputError(f"a request's inputs must lie on one GPU, but {where}")
        return ordinals.pop() if ordinals else None

    def _layouts(self) -> Callable[..., Layout]:
        return Layouts(self.profiles, self.batching, self.buckets, self._most_bytes).of

    def _check_each(self, inputs: Inputs) -> RequestState:
        sources = []
        values: Shapes = ()
        held: list[Pin] = []
        converts = False
        for spec, value in zip(self._inputs, self._in_order(inputs), strict=True):
            if spec.min_values is not None:
                values += (self._values(spec, value),)
                continue
            sources.append(source := self._intake.take(spec, value, held))
            if isinstance(source, np.ndarray) and source.dtype != spec.dtype:
                check_kind(spec, source)
                converts = True
        request = RequestState(sources, self._lay_out(sources, values))
        request.pins = held
        if self._defaults:
            given = inputs if isinstance(inputs, Mapping) else ()
            names = enumerate(spec.name for spec in self.profiles.data)
            request.defaulted = [
                n for n, name in names if name in self._defaults and name not in given
            ]
        self._use(request, sources)
        if request.produced:
            self._check_produced(request)
        if converts:
            self._check_conversion(request)
        return request

    def _find_pinned(self, request: RequestState) -> None:
        """For a plain request, whose arrays are on the host and have the model's dtypes."""
        held: list[Pin] = []
        sources: list[Any] = list(request.sources)
        for index, array in enumerate(sources):
            sources[index] = source = self._intake.take_array(array, array.dtype, held)
            if source is not array:
                request.in_place, request.is_plain = True, False
        if held:
            request.sources, request.pins = sources, held

    def _lay_out(self, sources: list[Source], values: Shapes, pads: bool = True) -> Layout:
        shared = self._shared.share(sources) if self._shared else None
        pads = pads and (self._masked is None or self._masked.is_in_sight(sources))
        return self._layout(tuple([source.shape for source in sources]), values, shared, pads)

    def _use(self, request: RequestState, sources: Sequence[Source]) -> None:
        others = [type(s) is Region for s in sources if not isinstance(s, np.ndarray)]
        request.sources, request.produced = sources, not all(others)
        request.in_place, request.is_plain = bool(others and self.gpus), not others
        request.place = self.place(sources) if others else None

    def _check_produced(self, request: RequestState) -> None:
        signature = self.profiles.signature
        for index, spec in enumerate(self.profiles.data):
            if not isinstance(source := request.sources[index], Produced):
                continue
            if request.padding is not None and request.padding.values[index] is not None:
                try:
                    source.within(request.key[index])
                except InputError as error:
                    raise InputError(f"input {spec.name!r}: {error}") from None
            if not (request.whole or signature[spec.name].rows_are_contiguous(spec.max_shape)):
                raise InputError(f"input {spec.name!r}: a projection needs the batch axis first")

    def _check_conversion(self, request: RequestState) -> None:
        """A bad value is refused here, where that is quick. Or else it fails the request later."""
        cost = copy_cost(request.sources)
        if cost <= POLICY.converted_at_once:
            request.sources = self.copy_arrays(request.sources)
        elif cost <= POLICY.large_allocation:
            for spec, source in zip(self.profiles.data, request.sources, strict=True):
                if isinstance(source, np.ndarray):
                    check_values(spec, source)
            request.converts, request.is_plain = "checked", False
        else:
            request.converts, request.is_plain = "unchecked", False

    def _in_order(self, inputs: Any) -> Sequence[object]:
        names = self._names
        kind: Any = type(inputs)
        if not _is_mapping(kind):
            needed = [name for name in names if name not in self._defaults]
            if len(needed) > 1:
                raise InputError(
                    f"the model has the inputs {needed}; pass a dict with those keys{self.advice}"
                )
            return [self._defaults.get(name, inputs) for name in names]
        if self._defaults:
            inputs = {**self._defaults, **inputs}
        if len(inputs) == len(names) and all(map(inputs.__contains__, names)):
            return [inputs[name] for name in names]
        raise InputError(misnamed(inputs, names, names) + self.advice)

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


def set_urgency(request: RequestState, timeout: float | None, priority: float) -> None:
    request.priority = priority if type(priority) is int else _number("priority", priority)
    if timeout is not None:
        request.deadline = clock.now() + _number("timeout", timeout)


@functools.lru_cache(64)
def _is_mapping(kind: type) -> bool:
    return issubclass(kind, Mapping)


def _number(name: str, value: object) -> float:
    if not (type(value) is float or isinstance(value, Real)) or value != value:
        raise InputError(f"{name} must be a number, not {value!r}")
    return as_float(value)


def misnamed(given: Mapping[str, object], needed: list[str], known: Container[str]) -> str:
    """What is wrong with the names of a request's inputs, if anything."""
    problems = [f"input {name!r} is missing" for name in needed if name not in given]
    problems += [f"there is no input {name!r}" for name in given if name not in known]
    return f"{', and '.join(problems)}; the model's inputs are {needed}" if problems else ""
