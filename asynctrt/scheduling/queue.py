"""The waiting requests, and the rule that forms a batch from them.

- A batch is formed for a place, which is a GPU, from tickets of one key that may run there.
- The ticket of highest priority leads a batch, the oldest first among equals. Every eighth
  batch of a place is led by its oldest ticket, so no priority starves.
- Others of the leader's key fill the rest of the batch in the same order. The last ticket is cut
  to fit, and keeps its turn for its remaining rows.

Tickets that differ only in age wait in one line, and it is the lines that are ranked, once there
are two. So the usual request costs an append and a pop, and the worst costs O(log n).
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeAlias, TypeVar

from asynctrt.scheduling.heap import Heap

OLDEST_EVERY = 8

Place: TypeAlias = int | None
"""For a ticket, None is anywhere."""


class Ticket:
    """All that scheduling knows of a request."""

    __slots__ = ("key", "place", "priority", "room", "rows", "taken", "turn")
    turn: int

    def __init__(
        self, key: Hashable, rows: int, room: int, priority: float, place: Place = None
    ) -> None:
        self.key = key
        self.rows = rows
        self.room = room  # The most rows in a batch with this key.
        self.priority = priority
        self.place = place
        self.taken = 0


T = TypeVar("T", bound=Ticket)
Part: TypeAlias = tuple[T, int, int]
"""A ticket, and the start and stop of its rows in this batch."""


class _Line(Generic[T]):
    """It is ranked under the turn that its first ticket once had, which may be out of date."""

    __slots__ = ("key", "place", "priority", "room", "tickets", "turn")

    def __init__(self, first: T) -> None:
        self.key, self.priority, self.place = first.key, first.priority, first.place
        self.room, self.turn = first.room, first.turn
        self.tickets: OrderedDict[T, None] = OrderedDict()

    def first(self) -> T:
        return next(iter(self.tickets))


class BatchQueue(Generic[T]):
    def __init__(self) -> None:
        self.count = 0
        self.rows = 0
        self.cut: dict[T, None] = {}  # The tickets that have had some of their rows taken.
        self._turns = 0
        self._batches: Counter[Place] = Counter()
        self._lines: dict[tuple[Hashable, float, Place], _Line[T]] = {}
        self._latest: _Line[T] | None = None
        self._sole: _Line[T] | None = None  # It has never had a rival, and is in no heap.
        self._by_priority: dict[Place, Heap[_Line[T]]] = {}
        self._by_age: dict[Place, Heap[_Line[T]]] = {}
        self._by_key: dict[Hashable, dict[Place, Heap[_Line[T]]]] = {}

    def add(self, ticket: T) -> None:
        ticket.turn = self._turns = self._turns + 1
        self.count += 1
        self.rows += ticket.rows
        line = self._latest
        # Comparing with the latest line is quicker than hashing a key.
        if (
            line is None
            or line.key is not ticket.key
            or line.priority != ticket.priority
            or line.place != ticket.place
        ):
            name = (ticket.key, ticket.priority, ticket.place)
            line = self._lines.get(name)
            if line is None:
                line = self._lines[name] = _Line(ticket)
                self._enter(line)
            self._latest = line
        line.tickets[ticket] = None

    def discard(self, ticket: T) -> None:
        line = self._lines.get((ticket.key, ticket.priority, ticket.place))
        if line is not None and ticket in line.tickets:
            del line.tickets[ticket]
            self.cut.pop(ticket, None)
            self.count -= 1
            self.rows -= ticket.rows - ticket.taken
            if not line.tickets:
                self._drop(line)

    def offers(self, place: Place, *, only_cut: bool = False) -> bool:
        if only_cut:
            return any(ticket.place in (None, place) for ticket in self.cut)
        if self._sole is not None:
            return self._sole.place in (None, place)
        return None in self._by_age or place in self._by_age

    def take(
        self, place: Place = None, enough: Callable[[Hashable], float] | None = None
    ) -> list[Part[T]]:
        """Form a batch for a place that it `offers` one.

        No ticket joins once the batch has the rows that are `enough` for its key.
        """
        self._batches[place] += 1
        by_age = not self._batches[place] % OLDEST_EVERY
        line = self._sole or self._best(self._by_age if by_age else self._by_priority, place)[0]
        key, room = line.key, line.room
        parts: list[Part[T]] = []
        spare = max(room - enough(key), 0) if enough else 0
        # The leader goes alone at first if its line may not be the best of its key.
        last_turn = math.inf if self._is_only_line_of_its_key(line) else line.turn
        while True:
            room = self._take_from(line, parts, room, spare, last_turn)
            heaps = self._by_key.get(key, ())
            if room <= spare or not (None in heaps or place in heaps):
                return parts
            line, last_turn = self._best(self._by_key[key], place)

    def take_cut(self, place: Place = None) -> list[Part[T]]:
        """A batch of a cut ticket's next rows alone, which starts no other."""
        ticket = next(ticket for ticket in self.cut if ticket.place in (None, place))
        parts: list[Part[T]] = []
        line = self._lines[ticket.key, ticket.priority, ticket.place]
        self._take_from(line, parts, ticket.room, 0, ticket.turn)
        return parts

    def _is_only_line_of_its_key(self, line: _Line[T]) -> bool:
        if line is self._sole:
            return True
        heaps = self._by_key[line.key]
        return len(heaps) == len(heaps[line.place].items) == 1

    def _take_from(
        self, line: _Line[T], parts: list[Part[T]], room: int, spare: float, last_turn: float
    ) -> int:
        """Returns the room that is left."""
        tickets, before, emptied = line.tickets, room, 0
        for ticket in tickets:
            if room <= spare or ticket.turn > last_turn:
                break
            start, stop = ticket.taken, ticket.rows
            if stop - start > room:
                stop = start + room
                self.cut[ticket] = None
            else:
                emptied += 1
                if start:
                    del self.cut[ticket]
            ticket.taken = stop
            room -= stop - start
            parts.append((ticket, start, stop))
        self.count -= emptied
        self.rows -= before - room
        if emptied == len(tickets):
            self._drop(line)
        else:
            for _ in range(emptied):
                tickets.popitem(False)
        return room

    def _best(self, heaps: dict[Place, Heap[_Line[T]]], place: Place) -> tuple[_Line[T], float]:
        """The first line for a place, and the turn at which another of its rank comes first."""
        if place is None or place not in heaps or None not in heaps:
            return self._first(heaps, place if place in heaps else None)[2], math.inf
        best, other = sorted([self._first(heaps, None), self._first(heaps, place)])
        return best[2], other[1] if other[0] == best[0] else math.inf

    def _first(
        self, heaps: dict[Place, Heap[_Line[T]]], place: Place
    ) -> tuple[float, int, _Line[T]]:
        while True:
            rank, line = heaps[place].first()
            turn, stale = line.first().turn, line.turn
            if turn == stale:
                return rank, turn, line
            line.turn = turn
            self._rank(line)
            for heap in self._heaps(line):
                heap[line.place].withdraw(stale)

    def _heaps(self, line: _Line[T]) -> tuple[dict[Place, Heap[_Line[T]]], ...]:
        return self._by_age, self._by_priority, self._by_key.setdefault(line.key, {})

    def _enter(self, line: _Line[T]) -> None:
        if len(self._lines) == 1:
            self._sole = line
            return
        if self._sole is not None:
            self._rank(self._sole)
            self._sole = None
        self._rank(line)

    def _rank(self, line: _Line[T]) -> None:
        for heaps in self._heaps(line):
            heap = heaps.get(line.place)
            if heap is None:
                heap = heaps[line.place] = Heap()
            heap.push(0 if heaps is self._by_age else -line.priority, line.turn, line)

    def _drop(self, line: _Line[T]) -> None:
        del self._lines[line.key, line.priority, line.place]
        self._latest = None
        if line is self._sole:
            self._sole = None
            return
        for heaps in self._heaps(line):
            heap = heaps[line.place]
            heap.withdraw(line.turn)
            if not heap.items:
                del heaps[line.place]
        if not heaps:
            del self._by_key[line.key]
