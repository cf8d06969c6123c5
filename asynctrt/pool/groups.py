"""Sending collated groups through a model's stages, and giving each row back to its request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from asynctrt.admission.interface import Feed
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
from asynctrt.runtime.loop import Callback
from asynctrt.spec import Array, TensorSpec

Owner: TypeAlias = tuple[RequestState, int, Any]
"""A request, an item's number in it, and that item. Its `room` counts the rows that it lacks."""

_WHOLE = Layout((), 1, 1, True, None)


class Groups:
    def __init__(
        self,
        root: OpenStage,
        runners: Runners,
        notes: Mapping[str, TensorSpec],
        answer: Callable[[list[RequestState]], None],
        fail: Callable[[RequestState, BaseException], object],
        retry: Callable[[Sequence[Owner], BaseException], None],
        on_room: Callback,
    ) -> None:
        self._root, self._runners, self._notes = root, runners, notes
        self._answer, self._fail, self._retry, self._on_room = answer, fail, retry, on_room
        self.rows = self._size = 0  # From when they are collated until they are answered.
        self._routed: dict[Routed, Sequence[Owner]] = {}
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
        self.most_rows = summary.window + POLICY.collated_ahead
        self._merges = summary.takes_rows

    @property
    def has_room(self) -> bool:
        return self.rows < self.most_rows and self._size < POLICY.map_bytes

    def submit(self, owners: Sequence[Owner], lot: Collated) -> None:
        share = lot.size // len(owners)
        for numbers, feed in lot.groups:
            own = owners if len(numbers) == len(owners) else [owners[n] for n in numbers]
            if self._merges:
                self._submit(own, feed, lot.notes, numbers, share)
                continue
            for row in range(len(numbers)):
                one = (slice(row, row + 1),)
                alone = {name: value[one] for name, value in feed.items()}
                self._submit(own[one[0]], alone, lot.notes, numbers[one[0]], share)

    def answer_empty(self, request: RequestState) -> None:
        specs = {**self.outputs, **self._notes}
        for name in request.selection.names if request.selection else self.outputs:
            shape = (0, *(max(length, 0) for length in specs[name].shape[1:]))
            request.outputs[name] = np.empty(shape, specs[name].dtype)
        self._finish([request])

    def withdraw(self, request: RequestState) -> None:
        """A group that nobody waits for any more is cancelled, once the others have had a turn."""
        if request.taken and not self._is_sweeping:
            self._is_sweeping = True
            self._runners.loop.call_soon(self._sweep)

    def _sweep(self) -> None:
        self._is_sweeping = False
        for routed, owners in list(self._routed.items()):
            if routed in self._routed and all(owner[0].ended for owner in owners):
                routed.cancel(RequestCancelledError())

    def _submit(
        self,
        owners: Sequence[Owner],
        feed: Feed,
        notes: Mapping[str, Array],
        numbers: Sequence[int],
        share: int,
    ) -> None:
        part = RequestState((), _WHOLE)
        part.phase, part.arrived, part.priority = "queued", clock.now(), owners[0][0].priority
        part.in_bulk = owners[0][0].in_bulk
        ended = partial(self._ended, notes, numbers, share)
        routed = Routed(part, feed, self._everything, self._root, self._runners, ended)
        self._routed[routed] = owners
        self.rows, self._size = self.rows + len(owners), self._size + share * len(owners)
        try:
            routed.advance()
        except Exception as error:
            routed.cancel(for_caller(error))

    def _ended(
        self,
        notes: Mapping[str, Array],
        numbers: Sequence[int],
        share: int,
        routed: Routed,
        error: BaseException | None,
    ) -> None:
        owners, part = self._routed.pop(routed), routed.request
        part.phase = "failed" if error else "answered"
        if not self.has_room:
            self._on_room()
        self.rows, self._size = self.rows - len(owners), self._size - share * len(owners)
        if error is not None:
            return self._retry(owners, error)
        outputs, done = [(name, part.outputs[name]) for name in self.outputs], []
        for row, (request, number, _) in enumerate(owners):
            if request.error is not None:
                continue
            if request.rows == 1 and request.selection is None and self._merges:
                for name, output in outputs:
                    request.outputs[name] = output[row : row + 1].copy()
                done.append(request)
            elif self._give(request, number, part.outputs, row, notes, numbers[row], len(owners)):
                done.append(request)
        return self._finish(done)

    def _give(
        self,
        request: RequestState,
        number: int,
        outputs: Mapping[str, Array],
        row: int,
        notes: Mapping[str, Array],
        noted: int,
        count: int,
    ) -> bool:
        """Returns whether the request has all its rows. An output for one item may be any shape."""
        for name in request.selection.names if request.selection else self.outputs:
            if name in notes:
                own = notes[name][noted : noted + 1]
            else:
                own = outputs[name] if count == 1 else outputs[name][row : row + 1]
            if request.rows == 1:
                request.outputs[name] = own.copy()
                continue
            if (joined := request.outputs.get(name)) is None:
                joined = request.outputs[name] = np.empty((request.rows, *own.shape[1:]), own.dtype)
            if own.shape != (1, *joined.shape[1:]):
                problem = f"output {name!r} has no like row for each item; send one at a time"
                self._fail(request, InputError(problem))
                return False
            joined[number : number + 1] = own
        request.room -= 1
        return not request.room

    def _finish(self, requests: list[RequestState]) -> None:
        plain = []
        for request in requests:
            if request.selection is not None and request.selection.as_tensors:
                self._place(request, request.selection)
            else:
                plain.append(request)
        if plain:
            self._answer(plain)

    def _place(self, request: RequestState, selection: Selection) -> None:
        """Rows of several groups are joined on the host, so those for a GPU go up again."""

        def ended(routed: Routed, error: BaseException | None) -> None:
            if error is not None:
                self._fail(request, error)
            elif not request.ended:
                request.outputs = selection.present(routed.request.outputs, None)
                self._answer([request])

        placing, moved = RequestState((), _WHOLE), replace(selection, downloaded=frozenset())
        Routed(placing, request.outputs, moved, self._root, self._runners, ended, []).advance()
