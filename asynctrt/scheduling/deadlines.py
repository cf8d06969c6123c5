"""Tickets by deadline.

An overloaded pool spends much of its time on requests that will time out. So those that fall due
together share a bucket, and it is the buckets that are ranked.
"""

import math
from collections.abc import Iterable
from typing import Generic

from asynctrt.scheduling.heap import Heap
from asynctrt.scheduling.queue import T


class _Bucket(Generic[T]):
    __slots__ = ("earliest", "number", "tickets")

    def __init__(self, number: float) -> None:
        self.number = number
        self.earliest = math.inf  # That ticket may have been withdrawn.
        self.tickets: dict[T, None] = {}


class Deadlines(Generic[T]):
    def __init__(self, grain: float) -> None:
        """A bucket spans `grain` seconds."""
        self.tickets: dict[T, _Bucket[T]] = {}
        self._grain = grain
        self._buckets: dict[float, _Bucket[T]] = {}
        self._all: Heap[_Bucket[T]] = Heap()
        self._unseen: Heap[_Bucket[T]] = Heap()  # Those with tickets that `near` has not given.

    def next_time(self) -> float:
        """No ticket is due before this."""
        return self._all.first().earliest if self.tickets else math.inf

    def add(self, tickets: Iterable[T]) -> None:
        bucket, grain, known = None, self._grain, self.tickets
        for ticket in tickets:
            deadline = ticket.deadline
            number = deadline // grain if deadline > 0 else 0
            if bucket is None or bucket.number != number:
                bucket = self._bucket(number)
            if deadline < bucket.earliest:
                bucket.earliest = deadline
            bucket.tickets[ticket], known[ticket] = None, bucket

    def withdraw(self, tickets: Iterable[T]) -> None:
        pop = self.tickets.pop
        for ticket in tickets:
            if bucket := pop(ticket, None):
                del bucket.tickets[ticket]
                if not bucket.tickets:
                    del self._buckets[bucket.number]
                    self._all.withdraw(bucket)
                    self._unseen.withdraw(bucket)

    def near(self, until: float) -> list[T]:
        """The tickets due by then, or within a grain of it. Each is given at least once."""
        found: list[T] = []
        while self._unseen.items and (bucket := self._unseen.first()).earliest <= until:
            self._unseen.withdraw(bucket)
            found += bucket.tickets
        return found

    def take_due(self, now: float) -> list[T]:
        found: list[T] = []
        while self.tickets and (bucket := self._all.first()).earliest <= now:
            due = [ticket for ticket in bucket.tickets if ticket.deadline <= now]
            self.withdraw(due)
            bucket.earliest = min([t.deadline for t in bucket.tickets], default=math.inf)
            found += due
        return found

    def _bucket(self, number: float) -> _Bucket[T]:
        if (bucket := self._buckets.get(number)) is None:
            bucket = self._buckets[number] = _Bucket(number)
            self._all.push(number, bucket)
        if bucket not in self._unseen.items:
            self._unseen.push(number, bucket)
        return bucket
