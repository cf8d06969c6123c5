"""The scheduler against a plain list that follows the same rules."""

import math
import random
import sys
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asynctrt.scheduling.queue import OLDEST_EVERY, BatchQueue, Ticket

PLACES = st.sampled_from([0, 1])


class Scheduling(RuleBasedStateMachine):
    @initialize(max_rows=st.integers(1, 6), one_row_each=st.booleans())
    def start(self, max_rows, one_row_each):
        self.one_row_each = one_row_each
        self.room = {"a": max_rows, "b": max_rows, "c": 2}
        self.queue = BatchQueue()
        self.tickets = []
        self.left = {}  # The rows that each waiting ticket has yet to be given, the oldest first.
        self.batches = Counter()

    @rule(
        key=st.sampled_from("aabc"),
        rows=st.sampled_from([1, 1, 1, 2, 3, 9]),
        priority=st.integers(-1, 1),
        place=st.none() | PLACES,
        copies=st.integers(1, 3),
    )
    def add(self, key, rows, priority, place, copies):
        rows = 1 if self.one_row_each else rows
        for _ in range(copies):
            ticket = Ticket(key, rows, self.room[key], priority, place)
            self.tickets.append(ticket)
            self.left[ticket] = list(range(rows))
            self.queue.add(ticket)

    @precondition(lambda self: self.tickets)
    @rule(index=st.integers(0))
    def discard(self, index):
        ticket = self.tickets[index % len(self.tickets)]
        self.left.pop(ticket, None)
        self.queue.discard(ticket)

    @rule(place=PLACES, enough=st.sampled_from([math.inf, math.inf, 1, 2]))
    def take(self, place, enough):
        fitting = [ticket for ticket in self.left if ticket.place in (None, place)]
        assert self.queue.offers(place) == bool(fitting)
        if fitting:
            self.batches[place] += 1
            ranked = sorted(fitting, key=lambda ticket: -ticket.priority)
            lead = ranked[0] if self.batches[place] % OLDEST_EVERY else fitting[0]
            expected = []
            for ticket in [lead, *(t for t in ranked if t.key == lead.key and t is not lead)]:
                if len(expected) < enough:
                    expected += [(ticket, row) for row in self.left[ticket]]
            self.check(self.queue.take(place, lambda _: enough), expected[: lead.room])

    @rule(place=PLACES)
    def take_cut(self, place):
        if self.queue.offers(place, only_cut=True):
            parts = self.queue.take_cut(place)
            ((ticket, start, _),) = parts
            assert start > 0
            assert ticket.place in (None, place)
            self.check(parts, [(ticket, row) for row in self.left[ticket]][: ticket.room])

    def check(self, parts, expected):
        assert [(t, row) for t, start, stop in parts for row in range(start, stop)] == expected
        for ticket, row in expected:
            self.left[ticket].remove(row)
            if not self.left[ticket]:
                del self.left[ticket]

    @invariant()
    def holds_exactly_what_waits(self):
        assert self.queue.count == len(self.left)
        assert self.queue.rows == sum(map(len, self.left.values()))
        ranked = () if self.queue._sole else self.left
        assert set(self.queue._by_key) == {ticket.key for ticket in ranked}
        cut = {ticket for ticket, left in self.left.items() if len(left) < ticket.rows}
        assert set(self.queue.cut) == cut


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=60, stateful_step_count=80)


def test_cancelled_tickets_do_not_pile_up_behind_a_waiting_one():
    queue = BatchQueue()
    queue.add(first := Ticket("a", 1, 4, 0))
    for number in range(1, 10_000):
        queue.add(ticket := Ticket("a", 1, 4, -number))
        queue.discard(ticket)
    for heaps in (queue._by_priority, queue._by_age, queue._by_key["a"]):
        assert len(heaps[None]._entries) < 100
    assert queue.take() == [(first, 0, 1)]


def lines_run(waiting, priorities):
    """The Python lines that a thousand rounds of adding, cancelling and taking run."""
    chance, queue, count = random.Random(0), BatchQueue(), 0

    def add():
        queue.add(ticket := Ticket(chance.randrange(3), 1, 1, chance.randrange(priorities)))
        return ticket

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    doomed = chance.sample([add() for _ in range(waiting)], 1000)
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        for ticket in doomed:
            add(), add()
            queue.discard(ticket)
            queue.take()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("priorities", [1, 10**9])
def test_the_work_does_not_grow_with_100_000_waiting(priorities):
    assert lines_run(100_000, priorities) < 1.5 * lines_run(1000, priorities)
