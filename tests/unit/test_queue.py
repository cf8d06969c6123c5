"""The scheduler against a plain list that follows the same rules."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asynctrt.scheduling.queue import OLDEST_EVERY, BatchQueue, Ticket


class Scheduling(RuleBasedStateMachine):
    @initialize(max_rows=st.integers(1, 6))
    def start(self, max_rows):
        self.room = {"a": max_rows, "b": max_rows, "c": 2}
        self.queue = BatchQueue()
        self.tickets = []
        self.left = {}  # The rows that each waiting ticket has yet to be given.
        self.batches = 0

    @rule(key=st.sampled_from("abc"), rows=st.integers(1, 9), priority=st.integers(-1, 1))
    def add(self, key, rows, priority):
        ticket = Ticket(len(self.tickets), key, rows, self.room[key], priority)
        self.tickets.append(ticket)
        self.left[ticket] = list(range(rows))
        self.queue.add(ticket)

    @precondition(lambda self: self.tickets)
    @rule(index=st.integers(0))
    def discard(self, index):
        ticket = self.tickets[index % len(self.tickets)]
        self.left.pop(ticket, None)
        self.queue.discard(ticket)

    @precondition(lambda self: self.left)
    @rule()
    def take(self):
        self.batches += 1
        ranked = sorted(self.left, key=lambda ticket: (-ticket.priority, ticket.serial))
        lead = ranked[0] if self.batches % OLDEST_EVERY else next(iter(self.left))
        lane = [lead, *(t for t in ranked if t.key == lead.key and t is not lead)]
        expected = [(ticket, row) for ticket in lane for row in self.left[ticket]][: lead.room]
        self.check(self.queue.take(), expected)

    @precondition(lambda self: self.queue.cut)
    @rule()
    def take_cut(self):
        parts = self.queue.take_cut()
        ((ticket, start, _),) = parts
        assert start > 0
        self.check(parts, [(ticket, row) for row in self.left[ticket]][: ticket.room])

    def check(self, parts, expected):
        assert [(t, row) for t, start, stop in parts for row in range(start, stop)] == expected
        for ticket, row in expected:
            self.left[ticket].remove(row)
            if not self.left[ticket]:
                del self.left[ticket]

    @invariant()
    def holds_exactly_what_waits(self):
        assert len(self.queue) == len(self.left)
        assert set(self.queue._lanes) == {ticket.key for ticket in self.left}
        cut = {ticket for ticket, left in self.left.items() if len(left) < ticket.rows}
        assert set(self.queue.cut.values()) == cut


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=60, stateful_step_count=80)


def test_cancelled_tickets_do_not_pile_up_behind_a_waiting_one():
    queue = BatchQueue()
    queue.add(first := Ticket(0, "a", 1, 4, 0))
    for serial in range(1, 10_000):
        queue.add(ticket := Ticket(serial, "a", 1, 4, 0))
        queue.discard(ticket)
    assert len(queue._by_priority._entries) < 100
    assert len(queue._lanes["a"]._entries) < 100
    assert queue.take() == [(first, 0, 1)]
