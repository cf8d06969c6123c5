"""What a sequence begins with: its constants, and any initial state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asynctrt.admission.conversion import check_kind, convert
from asynctrt.admission.intake import Intake
from asynctrt.admission.produced import Produced
from asynctrt.admission.shared_inputs import MOST_BYTES
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory import operations
from asynctrt.memory.pages import StateTensor
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import wrap
from asynctrt.model.state import ModelState
from asynctrt.policy import POLICY
from asynctrt.spec import FREE, Array, InputSpec, TensorSpec, format_range


class InitialState:
    """The start of a sequence, which is checked as it is made and copies nothing until told to."""

    def __init__(
        self, state: ModelState, gpus: Sequence[Device], constants: object, initial: object
    ) -> None:
        self._state, self._intake = state, Intake(gpus)
        self._specs = {spec.name: spec for spec in state.tensors.profiles.inputs}
        self._constants = {
            name: self._constant(name, value)
            for name, value in _as_mapping("constants", constants).items()
        }
        self.initial = self._given_state(_as_mapping("initial", initial))
        self.length = self._length()
        values = (*self._constants.values(), *self.initial.values())
        found = {value.device for value in values if isinstance(value, Region)} - {None}
        self.gpu: Device | None = found.pop() if len(found) == 1 else None
        """Where they lie, if that is on one GPU."""
        self.is_quick = not self.initial and all(
            isinstance(value, np.ndarray) and value.nbytes <= POLICY.small_constant
            for value in self._constants.values()
        )

    def copy_constants(self, gpu: Device | None) -> dict[str, Any] | None:
        """Blocks, unless it `is_quick`. The large ones go to the GPU, where steps read them."""
        copies: dict[str, Any] = {}
        for name, value in self._constants.items():
            spec = self._specs[name]
            has_rows = self._state.tensors.signature[name].batch is not None
            stays = value.nbytes <= (POLICY.small_constant if has_rows else MOST_BYTES)
            if isinstance(value, np.ndarray) and (gpu is None or stays):
                copies[name] = convert(spec, value)
            else:
                copy = operations.clone(_as_region(spec, value), None if stays else gpu, None)
                copies[name] = wrap(copy) if copy.device else copy.array()
        return copies or None

    def write_state(self, gpu: Device | None, page: int) -> None:
        """Blocks. What `initial` leaves out is zeros."""
        pages = self._state.pages
        for number, tensor in enumerate(pages.layout.tensors):
            target = pages.region(gpu.ordinal if gpu else None, page, number, self.length)
            if (value := self.initial.get(tensor.name)) is None:
                operations.fill(target, np.zeros((), tensor.dtype), None)
            else:
                operations.copy(target, _as_region(TensorSpec(*tensor), value), None)

    def _constant(self, name: str, value: object) -> Array | Region:
        if (spec := self._specs.get(name)) is None:
            advice = "; pass state as initial=" * (name in self._state.plan.links)
            raise InputError(
                f"constants names {name!r}, but a step's inputs are {list(self._specs)}{advice}"
            )
        source = self._take(spec, value)
        if not self._fits(spec, source):
            ends = [spec.min_shape, spec.max_shape]
            if self._state.plan.by_row:
                ends = [self._state.tensors.signature[name].with_rows(end, 1) for end in ends]
            raise InputError(
                f"input {name!r}: the constant's shape {source.shape} is outside "
                f"{format_range(*ends)}"
            )
        return source

    def _fits(self, spec: InputSpec, source: Array | Region) -> bool:
        """Padding may bring a short one into range, so each step checks the rest."""
        batch = self._state.tensors.signature[spec.name].batch if self._state.plan.by_row else None
        lengths = enumerate(zip(source.shape, spec.shape, spec.max_shape, strict=False))
        return len(source.shape) == len(spec.shape) and all(
            n == 1 if axis == batch else n <= most and declared in (n, FREE)
            for axis, (n, declared, most) in lengths
        )

    def _given_state(self, initial: Mapping[str, object]) -> dict[str, Array | Region]:
        plan, found = self._state.plan, {}
        by_output = dict(zip(plan.links.values(), plan.tensors, strict=True))
        tensors: dict[str, StateTensor] = by_output | {t.name: t for t in plan.tensors}
        for name, value in initial.items():
            if (tensor := tensors.get(name)) is None or tensor.name in found:
                raise InputError(
                    f"initial names {name!r}, but takes each of {list(plan.links)} once"
                )
            found[tensor.name] = source = self._take(TensorSpec(*tensor), value)
            lengths = zip(source.shape, tensor.shape, strict=False)
            if len(source.shape) != len(tensor.shape) or any(
                b not in (a, FREE) for a, b in lengths
            ):
                free = ", where -1 is any length" * (FREE in tensor.shape)
                raise InputError(
                    f"initial state {name!r}: got shape {source.shape}, not {tensor.shape}{free}"
                )
        return found

    def _length(self) -> int:
        lengths = {
            tensor.name: self.initial[tensor.name].shape[axis] if tensor.name in self.initial else 0
            for tensor in self._state.plan.tensors
            if (axis := tensor.growing_axis) is not None
        }
        if len(set(lengths.values())) > 1:
            raise InputError(f"initial state must have one length, but has {lengths}")
        length, most = max(lengths.values(), default=0), self._state.pages.layout.capacity
        if length > most:
            raise InputError(
                f"initial state has length {length}, but the most is {most}; open with wider axes="
            )
        return length

    def _take(self, spec: TensorSpec, value: object) -> Array | Region:
        if isinstance(value, Produced):
            raise InputError(f"input {spec.name!r}: pass `await projection.tensor()` here")
        source: Any = self._intake.take(spec, value, [])
        if isinstance(source, np.ndarray) and source.dtype != spec.dtype:
            check_kind(spec, source)
        return source  # type: ignore[no-any-return]


def _as_mapping(name: str, given: object) -> Mapping[str, object]:
    if not isinstance(given, Mapping | None):
        raise InputError(
            f"{name} must map inputs' names to arrays, not be a {type(given).__name__}"
        )
    return given or {}


def _as_region(spec: TensorSpec, value: Array | Region) -> Region:
    if isinstance(value, Region):
        return value
    return Region.of_array(value if value.dtype == spec.dtype else convert(spec, value))
