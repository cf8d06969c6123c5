"""The state that a model keeps for its sequences, and the keys by which their steps merge."""

import functools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from asynctrt.backends.protocol import Backend
from asynctrt.errors import InputError, ModelError
from asynctrt.findings import PaddedAxis, PaddingPlan
from asynctrt.memory.pages import Pages
from asynctrt.model.tensors import CACHED, Tensors
from asynctrt.planning.lengths import doublings
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.state import StatePlan
from asynctrt.spec import FREE, Shapes

_SHORTEST_PADDED_STEP = 16


@dataclass(frozen=True, slots=True)
class Past:
    """This ends a step's key, so that steps share batches only with steps."""

    length: int | None
    """The state's. With None, states of any length merge, and are padded to suit the longest."""
    is_whole: bool


class ModelState:
    pages: Pages
    """The loader provides these, since they can outlive the model."""

    def __init__(self, backend: Backend, plan: StatePlan) -> None:
        self.plan, self._whole_model = plan, backend.profiles
        self._has_few_shapes = backend.prefers_few_shapes
        shown = [backend.outputs[number] for number in plan.shown]
        profiles = _without_state(backend.profiles, plan)
        self.tensors = Tensors(profiles, shown, on_gpu=backend.gpu is not None)
        """A step's, which are without the state, the mask and the positions."""
        self.movers: dict[object, Any] = {}
        self._count = len(profiles.inputs)
        self.step_of = functools.lru_cache(CACHED)(plan.step_of)
        self.lengths = functools.lru_cache(CACHED)(self._lengths)

    def models_key(self, key: Any) -> Shapes:
        """The same key for the whole model. Where any length will do, it has the least."""
        past: Past = key[-1]
        length = self.lengths(key)[0] if past.length is None else past.length
        return self.plan.launch_of(key[: self._count], None if past.is_whole else FREE, length)

    def at_length(self, key: Any, length: int | None) -> Any:
        return (*key[:-1], Past(length, key[-1].is_whole))

    def padded_length(self, key: Any, longest: int) -> int:
        """To which a batch with this key is padded."""
        lengths = self.lengths(key)
        if not self._has_few_shapes and len(self._whole_model) == 1:
            return max(longest, self.plan.shortest)
        return lengths[bisect_left(lengths, longest)]

    def room(self, key: Any) -> int:
        """The most rows in a launch with this key, which has a length. With none, it cannot run."""
        shapes = self.models_key(key)
        if key[-1].is_whole:
            return int(self._whole_model.choose(shapes) is not None)
        return max((high for _, high in self._whole_model.row_ranges(shapes)), default=0)

    def key_like(self, key: Shapes) -> Any:
        """The key of the steps whose launches have this one, if their state does not grow."""
        return (*self.plan.step_of(key), Past(0, self._whole_model.signature.rows(key) != FREE))

    def length_after(self, outputs: Shapes, rows: int) -> int:
        """The state's, in a launch with these outputs. They must fit the inputs that they feed."""
        plan, length = self.plan, None
        for tensor, number, batch in zip(plan.tensors, plan.outputs, plan.batch_axes, strict=True):
            shape, axis = outputs[number], tensor.growing_axis
            if length is None and axis is not None and axis < len(shape):
                length = shape[axis]
            wanted = tensor.at_length(length or 0)
            wanted = tuple(rows if own == batch else n for own, n in enumerate(wanted))
            if shape != wanted:
                advice = "; all state that may vary must have one length" * (axis is not None)
                raise InputError(
                    f"output {plan.links[tensor.name]!r} has shape {shape}, but input "
                    f"{tensor.name!r}, which it feeds, needs {wanted}{advice}"
                )
        return length or 0

    def _lengths(self, key: Any) -> Sequence[int]:
        lengths = self.plan.lengths(self.plan.step_length(key))
        return [length for length in lengths if self.room(self.at_length(key, length))]


def is_step(key: Sequence[object]) -> bool:
    return type(key[-1]) is Past


def _without_state(profiles: Profiles, plan: StatePlan) -> Profiles:
    names = {spec.name for spec in (*(profiles.data[n] for n in plan.given), *profiles.valued)}
    padding = profiles.findings.padding
    if padding and padding.asked and (plan.grows or not names.issuperset(padding.values)):
        raise ModelError(
            "Buckets cannot pad state, or a model whose state grows; leave buckets= out, and name "
            "the mask in State(mask=...)"
        )
    if plan.grows:
        low, high = plan.step_range
        lengths = tuple(sorted({low, *doublings(max(low, _SHORTEST_PADDED_STEP), high)}))
        zeros = {name: 0 for name, _ in plan.step_axes}
        is_padded = plan.may_pad and high > low + 1
        padding = PaddingPlan((PaddedAxis(tuple(plan.step_axes), lengths),), zeros)
        padding = padding if is_padded else None
    numbered = {
        number: [spec for spec in profile.inputs if spec.name in names]
        for number, profile in profiles.numbered.items()
    }
    return Profiles(numbered, replace(profiles.findings, padding=padding))
