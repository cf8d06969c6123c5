"""Waiting tickets, in order of priority and then of age, with the late ones last in a priority.

Tickets that differ only in age wait in one lane, and it is the lanes that are ranked. So the usual
request costs an append and a pop, and one with a priority or a shape of its own costs O(log n).

Queueing groups of requests would need a second way to cancel and time out, and gains nothing below
about 200,000 requests a second.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Generic, Protocol, TypeAlias, TypeVar

from asynctrt.scheduling.heap import Heap

_KIND = attrgetter("key", "priority", "is_late")

Place: TypeAlias = int | None
"""A GPU's number. For a ticket, None is anywhere."""


class Ticket(Hashable, Protocol):
    """All that scheduling knows of a request. Only scheduling changes the last three."""

    @property
    def key(self) -> Hashable:
        """Only tickets with equal keys share a batch."""

    rows: int
    room: int
    """The most rows in a batch with this key."""
    priority: float
    place: Place
    deadline: float
    in_bulk: bool
    """Whether it is one of a job's many items. Such a job limits itself, and brings company."""
    taken: int
    """How many of its rows have been given to batches."""
    turn: int
    is_late: bool
    """Whether it would hardly be answered before its deadline."""


T = TypeVar("T", bound=Ticket)
Part: TypeAlias = tuple[T, int, int]
"""A ticket, and the start and stop of its rows in one batch."""


def standing(ticket: Ticket) -> tuple[float, bool]:
    """The lowest goes first."""
    return -ticket.priority, ticket.is_late


class _Lane(Generic[T]):
    """A lane is ranked under the turn that its first ticket once had, which may be out of date."""

    __slots__ = ("group", "key", "standing", "tickets", "turn")

    def __init__(self, first: T, group: "_Group[T]") -> None:
        self.key, self.turn, self.group = first.key, first.turn, group
        self.standing = standing(first)
        self.tickets: OrderedDict[T, None] = OrderedDict()


class _Group(Generic[T]):
    """The lanes of one key."""

    __slots__ = ("by_priority", "lanes", "rows")

    def __init__(self) -> None:
        self.rows = 0
        self.lanes: dict[tuple[float, bool], _Lane[T]] = {}
        self.by_priority: Heap[_Lane[T]] = Heap()


class TicketQueue(Generic[T]):
    def __init__(self, turns: Iterator[int]) -> None:
        """Queues that share `turns` can compare their tickets' ages."""
        self.count = 0
        self._turns = turns
        self._groups: dict[Hashable, _Group[T]] = {}
        self._by_priority: Heap[_Lane[T]] = Heap()
        self._by_age: Heap[_Lane[T]] = Heap()
        # The lane last added to. It is left open when the whole queue empties, to be used again.
        self._latest: _Lane[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return (ticket for lane in self._by_age.items for ticket in lane.tickets)

    def add(self, tickets: Iterable[T]) -> None:
        """At the back."""
        for _, group in groupby(tickets, _KIND):
            alike = list(group)
            for ticket, turn in zip(alike, self._turns, strict=False):
                ticket.turn = turn
            self.extend(alike)

    def extend(self, tickets: Sequence[T]) -> None:
        """The tickets have one key and standing, and the latest turns of that key."""
        first, lane = tickets[0], self._latest  # Comparing with it is quicker than hashing a key.
        if lane is None or lane.key is not first.key or lane.standing != standing(first):
            if lane is not None and not self.count:
                self._close_lane(lane)
            lane = self._latest = self._lane_of(first) or self._open_lane(first)
        waiting, rows = lane.tickets, 0
        for ticket in tickets:
            waiting[ticket] = None
            rows += ticket.rows - ticket.taken
        lane.group.rows += rows
        self.count += len(tickets)

    def remove(self, tickets: Iterable[T]) -> list[T]:
        """Returns those that were here."""
        removed, lane = [], None
        for ticket in tickets if self.count else ():
            if lane is None or ticket not in lane.tickets:
                lane = self._lane_of(ticket)
                if lane is None or ticket not in lane.tickets:
                    continue
            del lane.tickets[ticket]
            lane.group.rows -= ticket.rows - ticket.taken
            self.count -= 1
            removed.append(ticket)
            if not lane.tickets:
                self._close_if_empty(lane)
        return removed

    def with_key(self, key: Hashable) -> list[T]:
        group = self._groups.get(key)
        return [
            ticket for lane in (group.lanes.values() if group else ()) for ticket in lane.tickets
        ]

    def rows(self, key: Hashable) -> int:
        group = self._groups.get(key)
        return 0 if group is None else group.rows

    def first(self, *, by_age: bool) -> T:
        """The oldest ticket of the highest priority, or of all. There must be one."""
        if self._latest is not None and len(self._latest.tickets) == self.count:
            return next(iter(self._latest.tickets))
        while True:
            lane = (self._by_age if by_age else self._by_priority).first()
            ticket = next(iter(lane.tickets))
            if ticket.turn == lane.turn:
                return ticket
            self._unrank(lane)
            lane.turn = ticket.turn
            self._rank(lane)

    def fill(self, parts: list[Part[T]], leader: T, rows: int, enough: int, room: int) -> int:
        """Add tickets of the leader's key to a batch that has `rows`, and return how many it has.

        None joins once there are `enough`, and the last is cut to fit the room. In an empty batch
        the leader, which must be first in its lane, goes ahead of higher priorities.
        """
        group = self._groups.get(leader.key)
        if group is not None and not parts and len(group.lanes) > 1:
            rows = self._take(group.lanes[standing(leader)], parts, rows, 1, room)
        while group is not None and group.rows and rows < enough:
            rows = self._take(group.by_priority.first(), parts, rows, enough, room)
        return rows

    def _take(self, lane: _Lane[T], parts: list[Part[T]], rows: int, enough: int, room: int) -> int:
        tickets, before, earlier, is_cut = lane.tickets, rows, len(parts), False
        for ticket in tickets:
            start, stop = ticket.taken, ticket.rows
            rows += stop - start
            if rows > room:
                stop, rows, is_cut = stop - (rows - room), room, True
            ticket.taken = stop
            parts.append((ticket, start, stop))
            if rows >= enough:
                break
        emptied = len(parts) - earlier - is_cut
        self.count -= emptied
        lane.group.rows -= rows - before
        if emptied == len(tickets):
            tickets.clear()
            self._close_if_empty(lane)
        else:
            for part in parts[earlier : earlier + emptied]:
                del tickets[part[0]]
        return rows

    def _lane_of(self, ticket: T) -> _Lane[T] | None:
        group = self._groups.get(ticket.key)
        return None if group is None else group.lanes.get(standing(ticket))

    def _open_lane(self, ticket: T) -> _Lane[T]:
        group = self._groups.get(ticket.key) or self._groups.setdefault(ticket.key, _Group())
        lane = group.lanes[standing(ticket)] = _Lane(ticket, group)
        group.by_priority.push(lane.standing, lane)
        self._rank(lane)
        return lane

    def _close_if_empty(self, lane: _Lane[T]) -> None:
        if not lane.tickets and (self.count or lane is not self._latest):
            self._close_lane(lane)

    def _close_lane(self, lane: _Lane[T]) -> None:
        if lane is self._latest:
            self._latest = None
        self._unrank(lane)
        lane.group.by_priority.withdraw(lane)
        del lane.group.lanes[lane.standing]
        if not lane.group.lanes:
            del self._groups[lane.key]

    def _rank(self, lane: _Lane[T]) -> None:
        self._by_priority.push((lane.standing, lane.turn), lane)
        self._by_age.push(lane.turn, lane)

    def _unrank(self, lane: _Lane[T]) -> None:
        self._by_priority.withdraw(lane)
        self._by_age.withdraw(lane)
