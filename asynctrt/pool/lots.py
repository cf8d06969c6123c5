"""Sending collated lots through a model's stages, and giving their rows back to the requests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from asynctrt.admission.layouts import Layout
from asynctrt.admission.selection import Selection, Selector
from asynctrt.admission.state import RequestState
from asynctrt.errors import InputError, RequestCancelledError
from asynctrt.policy import POLICY
from asynctrt.pool.collation import Collated
from asynctrt.pool.routed import Routed
from asynctrt.pool.runners import Runners
from asynctrt.pool.stage import OpenStage
from asynctrt.pool.summary import Summary
from asynctrt.runtime import clock
from asynctrt.runtime.failures import for_caller
from asynctrt.scheduling.queue import Part
from asynctrt.spec import Array, TensorSpec

_WHOLE = Layout((), 1, 1, True, None)


class Lot:
    """Some items of some requests. A request's `room` counts the rows that it still lacks."""

    __slots__ = ("count", "errors", "failure", "outputs", "parts", "routed", "size")

    def __init__(self, parts: Sequence[Part[RequestState]], count: int) -> None:
        self.parts, self.count, self.size = parts, count, 0
        self.outputs: dict[str, Array] = {}
        self.errors: Mapping[int, InputError] = {}
        self.failure: BaseException | None = None
        self.routed: set[Routed] = set()


class Owner(Protocol):
    def answer(self, requests: list[RequestState]) -> None: ...

    def fail(self, request: RequestState, error: BaseException) -> bool: ...

    def again(self, lots: list[Lot]) -> None: ...


class Lots:
    def __init__(
        self,
        root: OpenStage,
        runners: Runners,
        notes: Mapping[str, TensorSpec],
        owner: Owner,
        on_room: Callable[[], None],
    ) -> None:
        self._root, self._runners, self._notes = root, runners, notes
        self._owner, self._on_room = owner, on_room
        self.rows = self._size = 0  # From when they are collated until they are answered.
        self._running: set[Lot] = set()
        self._is_sweeping = False
        self.refresh()
        names = list(Summary(root, runners.gpus).outputs)
        everything = Selector(names, on_gpu=False).select(names, False)
        assert everything is not None
        self._everything = everything

    def refresh(self) -> None:
        """Whenever the model's engines have changed."""
        summary = Summary(self._root, self._runners.gpus)
        self.outputs = {n: spec for n, spec in summary.outputs.items() if n not in self._notes}
        self._most_rows = summary.window + POLICY.collated_ahead
        self.merge = summary.takes_rows
        """If not, a lot has one item, whose outputs may have any shapes."""

    @property
    def has_room(self) -> bool:
        return self.rows < self._most_rows and self._size < POLICY.map_bytes

    def run(self, lot: Lot, collated: Collated) -> None:
        """Its rows have been counted."""
        lot.outputs, lot.errors, lot.size = dict(collated.notes), collated.errors, collated.size
        self._size += lot.size
        self._running.add(lot)
        first = lot.parts[0][0]
        for numbers, feed in collated.groups:
            part = RequestState((), _WHOLE)
            part.phase, part.arrived = "queued", clock.now()
            part.priority, part.in_bulk = first.priority, first.in_bulk
            ended = partial(self._ended, lot, numbers)
            lot.routed.add(Routed(part, feed, self._everything, self._root, self._runners, ended))
        for routed in list(lot.routed):
            try:
                routed.advance()
            except Exception as error:
                routed.cancel(for_caller(error))
        if not collated.groups:
            self.end(lot)

    def end(self, lot: Lot) -> None:
        if not self.has_room:
            self._on_room()
        self._running.discard(lot)
        self.rows, self._size = self.rows - lot.count, self._size - lot.size
        if isinstance(lot.failure, InputError) and len(each := _apart(lot)) > 1:
            return self._owner.again(each)  # One bad item must not fail the others.
        done, first = [], 0
        outputs = [(name, lot.outputs.get(name)) for name in self.outputs]
        is_plain = lot.count > 1 and not (lot.failure or lot.errors)
        for request, start, stop in lot.parts:
            if request.error is not None:
                pass
            elif is_plain and stop - start == request.rows and request.selection is None:
                for name, output in outputs:
                    request.outputs[name] = output[first : first + stop].copy()  # type: ignore[index]
                done.append(request)
            elif self._give(lot, first, request, start, stop):
                self._finish(request, done)
            first += stop - start
        return self._owner.answer(done)

    def answer_empty(self, request: RequestState) -> None:
        specs, done = {**self.outputs, **self._notes}, list[RequestState]()
        for name in request.selection.names if request.selection else self.outputs:
            shape = (0, *(max(length, 0) for length in specs[name].shape[1:]))
            request.outputs[name] = np.empty(shape, specs[name].dtype)
        self._finish(request, done)
        self._owner.answer(done)

    def withdraw(self, request: RequestState) -> None:
        """A lot that nobody waits for any more is cancelled, once the others have had a turn."""
        if request.taken and not self._is_sweeping:
            self._is_sweeping = True
            self._runners.loop.call_soon(self._sweep)

    def _sweep(self) -> None:
        self._is_sweeping = False
        for lot in [lot for lot in self._running if all(part[0].ended for part in lot.parts)]:
            for routed in list(lot.routed):
                routed.cancel(RequestCancelledError())

    def _ended(
        self, lot: Lot, numbers: Sequence[int], routed: Routed, error: BaseException | None
    ) -> None:
        routed.request.phase = "failed" if error else "answered"
        lot.failure = lot.failure or error
        for name, output in routed.request.outputs.items():
            if len(numbers) == lot.count:
                lot.outputs[name] = output
                continue
            if name not in lot.outputs:
                lot.outputs[name] = np.empty((lot.count, *output.shape[1:]), output.dtype)
            lot.outputs[name][numbers] = output
        lot.routed.remove(routed)
        if not lot.routed:
            self.end(lot)

    def _give(self, lot: Lot, first: int, request: RequestState, start: int, stop: int) -> bool:
        """Returns whether the request has all its rows."""
        count, errors = stop - start, dict[int, BaseException]()
        for number in range(first, first + count) if lot.failure or lot.errors else ():
            if error := lot.errors.get(number, lot.failure):
                errors[start + number - first] = for_caller(error)
        if request.row_errors is not None:
            request.row_errors.update(errors)
        elif errors:
            self._owner.fail(request, errors[min(errors)])
            return False
        names = request.selection.names if request.selection else self.outputs
        for name in names if len(errors) < count else ():
            own = lot.outputs[name][first : first + count] if lot.count > 1 else lot.outputs[name]
            if count == request.rows:
                request.outputs[name] = own.copy()
                continue
            if (joined := request.outputs.get(name)) is None:
                joined = request.outputs[name] = np.empty((request.rows, *own.shape[1:]), own.dtype)
            if own.shape != (count, *joined.shape[1:]):
                problem = f"output {name!r} has no like row for each item; send one at a time"
                self._owner.fail(request, InputError(problem))
                return False
            joined[start:stop] = own
        request.room -= count
        return not request.room

    def _finish(self, request: RequestState, done: list[RequestState]) -> None:
        if request.selection is not None and request.selection.as_tensors:
            self._place(request, request.selection)
        else:
            done.append(request)

    def _place(self, request: RequestState, selection: Selection) -> None:
        """Rows of several groups are joined on the host, so those for a GPU go up again."""

        def ended(routed: Routed, error: BaseException | None) -> None:
            if error is not None:
                self._owner.fail(request, error)
            elif not request.ended:
                request.outputs = selection.present(routed.request.outputs, None)
                self._owner.answer([request])

        placing, moved = RequestState((), _WHOLE), replace(selection, downloaded=frozenset())
        Routed(placing, request.outputs, moved, self._root, self._runners, ended, []).advance()


def _apart(lot: Lot) -> list[Lot]:
    """One for each request, or for each item that may fail by itself."""
    each = []
    for request, start, stop in lot.parts:
        step = stop - start if request.row_errors is None else 1
        each += [Lot([(request, n, n + step)], step) for n in range(start, stop, step)]
    return each
