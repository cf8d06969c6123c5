"""The pool's record of one accepted request. It is touched only on the event loop."""

from collections.abc import Callable, Sequence
from typing import Any

from asynctrt.memory.pins import Lease
from asynctrt.pool.checking import Checked
from asynctrt.pool.loop import Waiter, wake_all
from asynctrt.pool.selection import Selection
from asynctrt.scheduling.queue import Ticket
from asynctrt.spec import Shapes


class Job(Ticket):
    """Two facts about a job become true once each, in either order: `ended` and `consumed`."""

    __slots__ = (
        "arrays",
        "consumed",
        "consumed_waiters",
        "cut",
        "ended",
        "error",
        "in_place",
        "leases",
        "on_end",
        "outputs",
        "produced",
        "readers",
        "routed",
        "selection",
        "unanswered",
        "waiters",
        "whole",
    )
    key: Shapes

    def __init__(
        self, serial: int, checked: Checked, selection: Selection | None, priority: float
    ) -> None:
        key, rows, room, self.whole, self.cut = checked.layout
        Ticket.__init__(self, serial, key, rows, room, priority)
        self.arrays = checked.sources
        self.in_place = checked.in_place
        self.produced = checked.produced
        self.selection = selection
        self.routed = checked.in_place or (selection is not None and selection.routed)
        self.leases: Sequence[Lease] = [Lease(pin) for pin in checked.pins] if checked.pins else ()
        self.outputs: dict[str, Any] = {}
        self.error: BaseException | None = None
        self.unanswered = rows
        self.readers = 0  # Copies of the inputs that are under way.
        self.ended = False
        self.consumed = False
        self.waiters: list[Waiter] = []
        self.consumed_waiters: list[Waiter] = []
        self.on_end: Callable[[], None] | None = None

    def end(self, error: BaseException | None) -> None:
        self.ended = True
        if error is not None:
            self.error = error
            self.outputs = {}
            self._note_consumed()
        else:
            if self.cut is not None:
                self.outputs = self.cut.trim(self.outputs)
            if self.selection is not None:
                self.outputs = self.selection.present(self.outputs)
        wake_all(self.waiters)
        if self.on_end is not None:
            on_end, self.on_end = self.on_end, None
            on_end()

    def finish_reading(self) -> None:
        self.readers -= 1
        self._note_consumed()

    def answer(self) -> dict[str, Any]:
        if self.error is not None:
            raise self.error.with_traceback(None)
        return self.outputs

    def _note_consumed(self) -> None:
        if not self.readers and (self.ended or self.taken == self.rows):
            self.consumed = True
            self.arrays = ()
            if self.leases:
                for lease in self.leases:
                    lease.end()
                self.leases = ()
            if self.consumed_waiters:
                wake_all(self.consumed_waiters)
