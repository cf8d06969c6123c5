"""A pool's sequences: who has a place, who waits for one, and copies to and from their state."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from asynctrt.admission.sequence_checker import SequenceChecker
from asynctrt.errors import AsyncTRTError
from asynctrt.execution.dispatcher import Dispatcher
from asynctrt.execution.sequences.record import SequenceRecord
from asynctrt.model.state import ModelState
from asynctrt.runtime.failures import for_caller
from asynctrt.runtime.loop import Condition
from asynctrt.scheduling.sequences import Places

T = TypeVar("T")

_NOT_OPEN = "the sequence is not open; use `async with pool.sequence() as sequence`"
_CLOSED = "the sequence is closed"


class Sequences:
    def __init__(self, dispatcher: Dispatcher, state: ModelState) -> None:
        self.dispatcher = dispatcher
        self.checker = SequenceChecker(dispatcher.model, state, dispatcher.tally)
        self.open: set[Reservation] = set()
        self.places: Places[Reservation] = Places(state.pages.sequences)
        dispatcher.on_stop(self._wake_all)

    def _wake_all(self, reason: AsyncTRTError) -> None:
        for reservation in (*self.open, *self.places.waiting):
            reservation.record.constants = None
            reservation.changed.notify()


class _Copy:
    """Work on a sequence's pages, which takes its turn among the steps and runs in a thread."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work
        self.has_begun = False
        self.outcome: tuple[Any, Exception | None] | None = None


class Reservation:
    """One sequence's hold on a place. That is given back once nothing can write to its pages."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences, self._dispatcher = sequences, sequences.dispatcher
        self.record = SequenceRecord(self._dispatcher, sequences.checker, AsyncTRTError(_NOT_OPEN))
        self.changed = Condition()
        self.place: int | None = None
        self.is_closed = False

    async def take_a_place(self) -> None:
        """`close` must follow, whatever becomes of this."""
        if (place := self._sequences.places.take(self)) is not None:
            self._settle_in(place)
        await self._wait(lambda: self.place is not None)

    async def in_turn(self, work: Callable[[], T]) -> T:
        """Run it after the steps sent so far, and before any others."""
        turns, copy = self.record.turns, _Copy(work)
        if turns.current is None:
            turns.current = copy
            self._on_turn()
        else:
            turns.held.append(copy)
        return await self._result(copy)  # type: ignore[no-any-return]

    async def at_once(self, work: Callable[[], T]) -> T:
        """For a step that is answered, and still has the turn. It may only read."""
        self._begin(copy := _Copy(work))
        return await self._result(copy)  # type: ignore[no-any-return]

    def close(self) -> None:
        if self.is_closed or self._dispatcher.is_disowned:
            return
        self.is_closed, record = True, self.record
        self._sequences.places.withdraw(self)
        self._sequences.open.discard(self)
        record.constants = None
        record.refuse(AsyncTRTError(_CLOSED))
        self.changed.notify()
        self._on_turn()

    def _settle_in(self, place: int) -> None:
        self.place, record = place, self.record
        record.reads, record.writes = self._sequences.checker.state.pages.blank, 2 * place
        record.on_turn = self._on_turn
        self._sequences.open.add(self)
        self.changed.notify()

    def _on_turn(self) -> None:
        current = self.record.turns.current
        if isinstance(current, _Copy) and not current.has_begun:
            self._begin(current)
        elif current is None and self.is_closed:
            place, self.place = self.place, None
            self.record.on_turn = self.record.turns.on_move = None  # Both are cycles.
            if place is not None and (heir := self._sequences.places.give_back(place)):
                heir._settle_in(place)

    def _begin(self, copy: _Copy) -> None:
        copy.has_begun = True
        self._dispatcher.copy_state(copy.work or (lambda: None), partial(self._ended, copy))

    def _ended(self, copy: _Copy, result: object, error: Exception | None) -> None:
        copy.outcome = result, error
        self.changed.notify()
        if self.record.turns.current is copy:
            self.record.advance()

    async def _result(self, copy: _Copy) -> Any:
        try:
            await self._wait(lambda: copy.outcome is not None)
        finally:
            copy.work = None
        result, error = copy.outcome or (None, None)
        copy.outcome = None
        if error is not None:
            raise for_caller(error)
        return result

    async def _wait(self, is_true: Callable[[], bool]) -> None:
        dispatcher = self._dispatcher
        await self.changed.wait_until(
            dispatcher.loop, lambda: is_true() or self.is_closed or dispatcher.is_stopped
        )
        if dispatcher.is_stopped:
            dispatcher.check_open()
        if self.is_closed:
            raise AsyncTRTError(_CLOSED)
