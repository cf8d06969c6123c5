"""The waiting requests, and the rule that forms a batch from them.

- Tickets wait in one lane for each key, and a batch comes from one lane.
- The ticket of highest priority leads a batch, the oldest first among equals. Every eighth
  batch is led by the oldest ticket of all, so no priority starves.
- The leader's lane fills the rest of the batch in the same order. The last ticket is cut to
  fit, and keeps its place for its remaining rows.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeAlias, TypeVar

from asynctrt.scheduling.heap import Heap

OLDEST_EVERY = 8


class Ticket:
    """All that scheduling knows of a request. Serial numbers rise with arrival."""

    __slots__ = ("key", "priority", "room", "rows", "serial", "taken")

    def __init__(self, serial: int, key: Hashable, rows: int, room: int, priority: float) -> None:
        self.serial = serial
        self.key = key
        self.rows = rows
        self.room = room  # The most rows in a batch with this key.
        self.priority = priority
        self.taken = 0


T = TypeVar("T", bound=Ticket)
Part: TypeAlias = tuple[T, int, int]
"""A ticket, and the start and stop of its rows in this batch."""


class BatchQueue(Generic[T]):
    def __init__(self) -> None:
        self.cut: dict[int, T] = {}  # The tickets that have had some of their rows taken.
        self._by_age: OrderedDict[int, T] = OrderedDict()
        self._by_priority: Heap[T] = Heap()
        self._lanes: dict[Hashable, Heap[T]] = {}
        self._batches = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, ticket: T) -> None:
        lane = self._lanes.get(ticket.key)
        if lane is None:
            lane = self._lanes[ticket.key] = Heap()
        rank, serial = -ticket.priority, ticket.serial
        lane.push(rank, serial, ticket)
        self._by_priority.push(rank, serial, ticket)
        self._by_age[serial] = ticket

    def discard(self, ticket: T) -> None:
        serial = ticket.serial
        if self._by_age.pop(serial, None) is not None:
            if self.cut:
                self.cut.pop(serial, None)
            self._by_priority.withdraw(serial)
            lane = self._lanes[ticket.key]
            lane.withdraw(serial)
            if not lane.items:
                del self._lanes[ticket.key]

    def take(self) -> list[Part[T]]:
        """Form the next batch. The queue must not be empty."""
        self._batches += 1
        if self._batches % OLDEST_EVERY:
            _, ticket = self._by_priority.first()
        else:
            ticket = next(iter(self._by_age.values()))
        return self._fill(ticket, self._lanes[ticket.key])

    def take_cut(self) -> list[Part[T]]:
        """A batch of a cut ticket's next rows alone, which starts no other. There must be one."""
        return self._fill(next(iter(self.cut.values())), Heap())

    def _fill(self, ticket: T, lane: Heap[T]) -> list[Part[T]]:
        parts: list[Part[T]] = []
        room = ticket.room
        while True:
            start = ticket.taken
            stop = ticket.taken = min(ticket.rows, start + room)
            parts.append((ticket, start, stop))
            room -= stop - start
            if stop == ticket.rows:
                self.discard(ticket)
            else:
                self.cut[ticket.serial] = ticket
            if not room or not lane.items:
                return parts
            _, ticket = lane.first()
