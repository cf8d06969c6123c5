"""Checking a sequence's steps. Its state's length decides whether one fits, and where it merges."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from asynctrt.admission.checker import Checker
from asynctrt.admission.layouts import CACHED, Layout, Layouts
from asynctrt.admission.selection import Selection, Selector
from asynctrt.admission.state import RequestState
from asynctrt.admission.table import Tally
from asynctrt.errors import InputError
from asynctrt.model.buckets import Bucketer, Padding
from asynctrt.model.loaded import LoadedModel
from asynctrt.model.padding import Padded
from asynctrt.model.state import ModelState, Past
from asynctrt.planning.profiles import Profiles
from asynctrt.spec import Decision, Shapes


class SequenceChecker(Checker):
    def __init__(self, model: LoadedModel, state: ModelState, tally: Tally) -> None:
        self.state = state
        super().__init__(model.backend, model.batching, model.buckets, tally)
        names = [spec.name for spec in model.backend.outputs]
        self.selector = _StepSelector(names, state, on_gpu=bool(self.gpus))

    def serve(self, profiles: Profiles, batching: Decision, buckets: Padded) -> None:
        """The arguments are the whole model's."""
        view, bucketer = self.state.tensors.profiles, buckets.step_bucketer
        if not self.state.plan.by_row and batching:
            batching = Decision(False, "some state has no rows")
        if own := buckets.bucketer:
            bucketer = Bucketer(view, own.plan, own.trims)
        super().serve(view, batching, buckets._replace(bucketer=bucketer))

    def with_constants(self, inputs: Any, constants: dict[str, Any]) -> dict[str, Any]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            needed = [n for n in self._names if n not in constants and n not in self._defaults]
            if len(needed) != 1:
                self.count_invalid()
                raise InputError(f"a step has the inputs {needed}; pass a dict with those keys")
            inputs = {needed[0]: inputs}
        merged = {**constants, **inputs}
        if len(merged) < len(constants) + len(inputs):
            self.count_invalid()
            name = next(name for name in inputs if name in constants)
            raise InputError(f"input {name!r} is one of the sequence's constants; leave it out")
        return merged

    def fit(self, request: RequestState, length: int) -> None:
        """For state that grows. A step is not padded, if it would then be too long."""
        try:
            request.key, room = self._step_layouts.after(request.key, length)
        except InputError:
            if request.padding is None:
                raise
            self.lay_out_again(request, pads=False)
            request.key, room = self._step_layouts.after(request.key, length)
        request.room = request.room if request.whole else room

    def _layouts(self) -> Callable[..., Layout]:
        self._step_layouts = _StepLayouts(self.state, self.batching, self.buckets)
        return self._step_layouts.of

    def _in_order(self, inputs: Any) -> Sequence[object]:
        for name in inputs if isinstance(inputs, Mapping) else ():
            if name in self.state.plan.filled_names:
                raise InputError(
                    f"input {name!r} is filled by the sequence, so a step cannot give it; "
                    f"a step's inputs are {self._names}"
                )
        if not (self._names or isinstance(inputs, Mapping)):
            raise InputError("all of the model's inputs are filled by the sequence; pass {}")
        return super()._in_order(inputs)


class _StepLayouts(Layouts):
    def __init__(self, state: ModelState, batching: Decision, buckets: Padded) -> None:
        super().__init__(state.tensors.profiles, batching, buckets)
        self._state, self._pads_state = state, buckets.pads_state
        self._at = functools.lru_cache(CACHED)(self._find)

    def after(self, key: Shapes, length: int) -> tuple[Shapes, int]:
        """The key and the room of a step that follows a state of this length."""
        found, room, most = self._at(key, None if self._pads_state else length)
        if length > most:
            plan = self._state.plan
            raise InputError(
                f"the sequence's state has length {length}, and the most that takes a step of "
                f"length {plan.step_length(key)} is {most}; begin a new sequence, or open with "
                "wider axes="
            )
        if not room:
            raise InputError(self._misfit(found, length))
        return found, room

    def _check(
        self, shapes: Shapes, padding: Padding | None, values: Shapes, shared: int | None
    ) -> Layout:
        layout, plan = super()._check(shapes, padding, values, shared), self._state.plan
        if plan.by_row and (rows := self._profiles.signature.rows(shapes)) != 1:
            raise InputError(f"a step has one row, not {rows}; open a sequence for each")
        key: Any = (*layout.key, Past(None, layout.whole))
        if plan.grows:
            return layout._replace(key=key)
        key, room = self.after(key, 0)
        return layout._replace(key=key, room=layout.room if layout.whole else room)

    def _find(self, key: Shapes, length: int | None) -> tuple[Shapes, int, int]:
        state = self._state
        key = self._same_object(state.at_length(key, length))
        most = state.plan.longest_before(state.plan.step_length(key))
        if length is not None:
            return key, state.room(key), most
        lengths = state.lengths(key)
        rooms = [state.room(state.at_length(key, own)) for own in lengths]
        return key, min(rooms, default=0), max(lengths, default=most)

    def _misfit(self, key: Shapes, length: int) -> str:
        if length < (least := self._state.plan.shortest) and not self._pads_state:
            return (
                f"the sequence's state has length {length}, but the model takes {least} or more; "
                "pass initial=, or open with axes= that begin at 0"
            )
        shapes = self._state.models_key(self._state.at_length(key, length))
        return f"with its state, the step has the shapes {shapes}, which fit none of the profiles"


class _StepSelector(Selector):
    """State that is asked for is read from its page, so a batch has only the other outputs."""

    def __init__(self, names: Sequence[str], state: ModelState, *, on_gpu: bool) -> None:
        super().__init__(names, on_gpu=on_gpu)
        self._by_default = tuple(name for name, _ in state.tensors.outputs)

    def _check(
        self, outputs: tuple[str, ...] | None, on_device: bool | tuple[str, ...]
    ) -> Selection:
        whole = super()._check(outputs, on_device)
        downloaded = whole.downloaded.intersection(self._by_default)
        return replace(
            whole,
            names=tuple(name for name in whole.names if name in self._by_default),
            downloaded=downloaded,
            kept=whole.kept.intersection(self._by_default),
            routed=self._on_gpu and len(downloaded) < len(self._by_default),
            with_state=whole.names if {*whole.names} - {*self._by_default} else (),
        )
