"""The scheduler: it is told what has happened, and says which batch starts next, and where.

The rules, in the order in which `schedule` applies them:

1. The ticket of highest priority leads a batch, the oldest first among equals, and last those
   that would hardly meet their deadlines. Now and then the oldest of all leads instead.
2. The batch takes the first idle stream. With none idle, it is queued behind the oldest running
   batch whose stream has a free slot, but only if the leader's key has rows to fill it.
3. Batches that run side by side end together, and the GPU then idles while the host answers them.
   So where two batches saturate it, and there are rows for three or more, one is queued behind
   although a stream is idle.
4. Tickets of the leader's key fill the batch, in the same order. A few rows are spread over several
   streams if the model runs as fast that way, so that some run while others are answered. On a
   saturated GPU, rows are left behind rather than much padded.
5. The last ticket is cut to fit, and keeps its turn for a few batches. All its rows run on one
   model, with one set of weights.
6. One launch at a time compiles kernels for a new shape. Meanwhile other keys run at the sizes that
   are compiled, and a key that has none is set aside, keeping its turn.
7. A sequence has one step at a time in the queue or in a slot. Its others are held in its `Turns`,
   whatever their priorities, until the one before is over for its caller and has left its slot.

No timer makes a batch wait for more rows. One that is not full waits for a turn of the loop in two
cases: the loop is still gathering another, so it could not be gathered anyway; or the GPU has other
work, only a job's items wait, and the job has just brought more.

Launches are given one at a time, so that callers who were just answered can join the next.
"""

import itertools
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic

from asynctrt.policy import Policy
from asynctrt.scheduling.deadlines import Deadlines
from asynctrt.scheduling.queue import Part, Place, T, Ticket, TicketQueue, standing
from asynctrt.scheduling.sequences import Turns
from asynctrt.scheduling.streams import Capacity, Launch, M, Stream, streams_of

_RECENT_BATCHES = 8


class _Service(Generic[T, M]):
    """A model's streams, and the tickets that wait for them."""

    def __init__(
        self, model: M, streams: list[Stream], queues: dict[Place, TicketQueue[T]]
    ) -> None:
        self.model, self.streams, self.queues = model, streams, queues
        self.slots = sum(len(stream.slots) for stream in streams)
        self.distinct = list(dict.fromkeys(queues.values()))
        # For each place, the queues whose tickets may run there.
        self.reach = {p: list(dict.fromkeys([queues[p], queues[None]])) for p in queues}


class Scheduler(Generic[T, M]):
    def __init__(self, model: M, policy: Policy, max_queue: int | None, watchdog: float) -> None:
        self._policy = policy
        self._max_queue = max_queue
        self._watchdog = watchdog
        self._turns = itertools.count()
        self._current = self._service(model, streams_of(model))
        self._draining: _Service[T, M] | None = None  # With the tickets that were cut before.
        self._compiling: Launch[T, M] | None = None
        self._aside: TicketQueue[T] = TicketQueue(self._turns)  # These wait for it to end.
        self._serve(self._current)
        self._running: dict[Launch[T, M], int] = {}  # The oldest first, with their rows.
        self._running_rows = 0
        self._limited: set[T] = set()  # The waiting tickets that count against max_queue.
        self.held: set[T] = set()  # Steps that wait for their turn, and not yet for a slot.
        self._deadlines: Deadlines[T] = Deadlines(policy.deadline_grain)
        self._durations: deque[float] = deque([0], _RECENT_BATCHES)
        self._batches = dict.fromkeys(self._current.queues, 0)  # So far, for each place.
        # The last batch held one request and none has come since: the next is likely alone too.
        self.expects_single_caller = False
        self._is_settled = True  # Nothing can start, and nothing has happened since that was found.
        self._next_due = math.inf  # No launch is due before this.
        self._callers_wait = False  # Whether any ticket since the queue was last empty is no job's.
        self._latest_item: T | None = None  # Of a job, if one has come since the last `schedule`.
        self.is_held = False  # Whether it may start nothing for now.
        self._is_holding = False  # Whether the last `schedule` waited for more such items.

    # What is so

    @property
    def model(self) -> M:
        return self._current.model

    @property
    def waiting(self) -> int:
        count = 0
        for queue in self._queues:
            count += queue.count
        return count

    @property
    def limited(self) -> int:
        return len(self._limited)

    @property
    def running(self) -> list[Launch[T, M]]:
        return list(self._running)

    @property
    def stuck(self) -> list[Launch[T, M]]:
        return [launch for launch in self.running if launch.is_stuck]

    @property
    def is_drained(self) -> bool:
        """Whether all that was under way at `drain` has ended."""
        old = self._draining
        return old is not None and not (
            any(queue.count for queue in old.distinct)
            or any(stream.launches for stream in old.streams)
        )

    @property
    def is_stalled(self) -> bool:
        """Whether nothing more can happen unless a stuck launch ends."""
        return 0 < len(self.stuck) == len(self._running) and self._choose() is None

    def is_full(self, more: int = 0) -> bool:
        return self._max_queue is not None and len(self._limited) + more >= self._max_queue

    def has_idle_stream(self) -> bool:
        streams = self._current.streams if self._current in self._serving else ()
        return not all(stream.launches for stream in streams)

    def has_free_slot(self) -> bool:
        return len(self._running) < self._current.slots or self._draining is not None

    def has_room(self) -> bool:
        """Whether one more request may be accepted."""
        return not self.is_full() or (not self._limited and self.has_idle_stream())

    def next_time(self) -> float:
        """When to call `expired`, `overdue` and `schedule` again, if nothing happens before."""
        if self._is_holding or not (self._is_settled or self._choose() is None):
            return -math.inf
        return min(self._next_due, self._deadlines.next_time())

    def due(self) -> float:
        """By when all that runs should have ended. A batch behind another begins only after it."""
        if self.stuck:
            return -math.inf
        ends = [
            launch.due + (self._watchdog if launch is not launch.stream.launches[0] else 0)
            for launch in self._running
        ]
        return max(ends, default=math.inf)

    def waiting_tickets(self) -> list[T]:
        return sorted(itertools.chain(*self._queues), key=lambda ticket: ticket.turn)

    # What has happened

    def add(self, ticket: T) -> None:
        self.add_all((ticket,), ((ticket,),))

    def add_all(self, tickets: Sequence[T], by_key: Iterable[Sequence[T]]) -> None:
        """The tickets came in this order, and differ only in keys, rows and finite deadlines."""
        first = tickets[0]
        for ticket, turn in zip(tickets, self._turns, strict=False):
            ticket.turn = turn
        for group in by_key:
            self._current.queues[first.place].extend(group)
        self._is_settled = self.expects_single_caller = False
        if first.in_bulk:
            self._latest_item = tickets[-1]
        else:
            self._callers_wait = True
            if self._max_queue is not None:
                self._limited.update(tickets)
        if first.deadline < math.inf:
            self._deadlines.add(tickets)

    def add_alone(self, ticket: T, now: float) -> Launch[T, M] | None:
        """In place of `add`, when it `expects_single_caller`: the ticket may skip the queue."""
        self.expects_single_caller = False
        stream = self._current.streams[0]
        is_simple = ticket.rows <= ticket.room and ticket.place in (None, stream.place)
        must_wait = self._draining or self.is_held
        if not is_simple or ticket.in_bulk or ticket.deadline <= now or must_wait:
            self.add(ticket)
            return None
        if ticket.deadline < math.inf:
            self._deadlines.add((ticket,))
        ticket.taken = ticket.rows
        return self._launch(self._current, stream, [(ticket, 0, ticket.rows)], ticket.rows, now)

    def hold(self, turns: Turns, ticket: T) -> None:
        """In place of `add`, for a step whose sequence has something `current`."""
        turns.held.append(ticket)
        self.held.add(ticket)
        if self._max_queue is not None:
            self._limited.add(ticket)
        if ticket.deadline < math.inf:
            self._deadlines.add((ticket,))

    def advance(self, turns: Turns) -> bool:
        """The current entry is over. False if a slot has that still: `finished` then does this."""
        for launch in self._running if getattr(turns.current, "taken", 0) else ():
            if launch.holds(turns.current):
                launch.lines.append(turns)
                return False
        ticket: Any = turns.held.popleft() if turns.held else None
        turns.current = ticket
        if ticket in self.held:
            self.held.remove(ticket)
            self._current.queues[ticket.place].add([ticket])
            self._is_settled = self.expects_single_caller = False
            self._callers_wait = True
        return True

    def remove(self, tickets: Sequence[T]) -> None:
        """The tickets have ended without an answer. Rows of them that are in a batch run on."""
        for queue in self._queues:
            queue.remove(tickets)
        self._limited.difference_update(tickets)
        self.held.difference_update(tickets)
        self._is_settled = False
        self._callers_wait &= self.waiting > 0
        self.answered(tickets)

    def answered(self, tickets: Iterable[T]) -> None:
        if self._deadlines.tickets:
            self._deadlines.withdraw(tickets)

    def finished(self, launch: Launch[T, M], now: float) -> None:
        self._running_rows -= self._running.pop(launch)
        launch.stream.launches.remove(launch)
        if launch is self._compiling:
            self._compiling = None
            self._bring_back()
        self._durations.append(now - launch.started)
        for behind in launch.stream.launches:  # The next launch's own run begins only now.
            behind.watch_until(now + self._watchdog)
            self._next_due = min(self._next_due, behind.due)
        for turns in launch.lines:
            self.advance(turns)
        self._is_settled = not self.waiting
        if not self._running:
            self._next_due = math.inf
            self.expects_single_caller = self._is_settled and len(launch.parts) == 1

    def drain(self, successor: M | None) -> None:
        """Let the model finish only what it has begun. The rest go to `successor`, or else wait."""
        self._bring_back()
        old = self._current
        self._draining = self._service(old.model, old.streams)
        for ticket in [ticket for ticket in self.waiting_tickets() if ticket.taken]:
            self._draining.queues[ticket.place].add(old.queues[ticket.place].remove([ticket]))
        if successor is None:
            self._serve(self._draining)
        else:
            self._current = _Service(successor, streams_of(successor), old.queues)
            self._serve(self._draining, self._current)

    def hold_back(self, is_held: bool) -> None:
        self.is_held, self._is_settled = is_held, False

    def end_drain(self) -> None:
        """With a successor, this must wait until `is_drained`."""
        for queue in self._draining.distinct if self._draining else ():
            for ticket in queue:
                self._current.queues[ticket.place].add([ticket])
        self._draining = None
        self._serve(self._current)

    # What is to be done

    def expired(self, now: float) -> Sequence[T]:
        """The tickets whose time is up. Those that would hardly make it become late."""
        if not self._deadlines.tickets:
            return ()
        due = self._deadlines.take_due(now)
        near = self._deadlines.near(now + min(self._durations) * self._policy.late_factor)
        if late := [ticket for ticket in near if not (ticket.taken or ticket.is_late)]:
            self._send_to_back(late, are_late=True)
        return due

    def overdue(self, now: float) -> list[Launch[T, M]]:
        """The launches that are stuck from now on. All must just have been seen unfinished."""
        if now < self._next_due:
            return []
        later = now + self._policy.second_look
        stuck = [launch for launch in self._running if launch.due <= now and launch.strike(later)]
        self._next_due = min([launch.due for launch in self._running], default=math.inf)
        self._is_settled = False
        return stuck

    def schedule(self, now: float, *, is_gathering: bool = False) -> Launch[T, M] | None:
        """The next batch to start. One at a time, so that whoever arrives meanwhile can join."""
        item, self._latest_item = self._latest_item, None
        is_fed = item is not None and not self._callers_wait
        self._is_holding = False
        if item is not None and is_fed and self._running:
            self._is_holding = self._current.queues[item.place].rows(item.key) < item.room
        while True:
            if self._is_holding or self._is_settled or (choice := self._choose()) is None:
                return None
            service, stream, leader, waiting = choice
            room = leader.room
            if self._compiling is None or self._draining is not None:
                break
            if compiled := _compiled_sizes(service.model, leader):
                room = min(room, compiled[-1])
                break
            self._set_aside(leader.key)
        if is_gathering and waiting < leader.room and not self.is_full():
            return None
        enough = room if is_fed else min(self._enough(service.model, leader, waiting), room)
        parts: list[Part[T]] = []
        own = service.queues[leader.place]
        rows = own.fill(parts, leader, 0, enough, room)
        for queue in service.reach[stream.place] if rows < min(enough, waiting) else ():
            rows = queue.fill(parts, leader, rows, enough, room)

        last, start, stop = parts[-1]
        turn = self._policy.batches_per_turn * last.room
        if stop < last.rows and stop // turn > start // turn:
            self._send_to_back([last])
        if self._limited:
            self._limited.difference_update([t for t, _, stop in parts if stop == t.rows])
        self._batches[stream.place] += 1
        if not self.waiting:
            self._is_settled, self._callers_wait = True, False
        return self._launch(service, stream, parts, rows, now)

    def _launch(
        self, service: _Service[T, M], stream: Stream, parts: list[Part[T]], rows: int, now: float
    ) -> Launch[T, M]:
        launch = Launch(service.model, stream, parts, rows, now, now + self._watchdog)
        if service.model.is_new(launch.key, launch.size):
            self._avoid_compiling(launch)
        stream.launches.append(launch)
        self._running[launch] = rows
        self._running_rows += rows
        if launch.due < self._next_due:
            self._next_due = launch.due
        return launch

    def _avoid_compiling(self, launch: Launch[T, M]) -> None:
        most = math.inf if self._compiling else launch.size * self._policy.padding_to_spare
        compiled = _compiled_sizes(launch.model, launch.parts[0][0])
        if sizes := [size for size in compiled if launch.rows <= size <= most]:
            launch.pad_to(sizes)
        elif self._compiling is None:
            self._compiling = launch

    def _set_aside(self, key: Hashable) -> None:
        for queue in self._current.distinct:
            for ticket in queue.remove(queue.with_key(key)):
                self._aside.extend((ticket,))

    def _bring_back(self) -> None:
        for key in {ticket.key for ticket in self._aside}:
            self._set_aside(key)
        for ticket in self._aside.remove(sorted(self._aside, key=lambda ticket: ticket.turn)):
            self._current.queues[ticket.place].extend((ticket,))

    def _choose(self) -> tuple[_Service[T, M], Stream, T, int] | None:
        """A stream, the ticket that leads its next batch, and the rows that wait with that key."""
        for service in self._serving if self.has_free_slot() and not self.is_held else ():
            place: Place = -1  # That of no stream.
            led = None
            for stream in self._streams_with_a_free_slot(service):
                if stream.place != place:
                    place, led = stream.place, self._leader(service, stream.place)
                if led is None:
                    continue
                leader, waiting = led
                if stream.launches and waiting < leader.room:
                    continue
                if stream.launches or not self._is_crowded(service, leader, waiting):
                    return service, stream, leader, waiting
        self._is_settled = True
        return None

    def _streams_with_a_free_slot(self, service: _Service[T, M]) -> Iterator[Stream]:
        """The idle ones in order, since TensorRT-RTX gives the first its best kernels."""
        for stream in service.streams:
            if not stream.launches:
                yield stream
        for launch in self._running:
            stream = launch.stream
            is_free = len(stream.launches) < len(stream.slots) and not launch.is_stuck
            if is_free and launch is not self._compiling and launch.model is service.model:
                yield stream

    def _leader(self, service: _Service[T, M], place: Place) -> tuple[T, int] | None:
        by_age = (self._batches[place] + 1) % self._policy.oldest_every == 0
        queues = service.reach[place]
        firsts = [queue.first(by_age=by_age) for queue in queues if queue.count]
        if not firsts:
            return None
        if len(queues) == 1:
            return firsts[0], queues[0].rows(firsts[0].key)
        leader = min(firsts, key=lambda ticket: (() if by_age else standing(ticket), ticket.turn))
        return leader, sum([queue.rows(leader.key) for queue in queues])

    def _is_crowded(self, service: _Service[T, M], leader: T, waiting: int) -> bool:
        is_light = waiting + self._running_rows < 3 * leader.room
        if is_light or leader.key != service.model.saturating_key or self.is_full():
            return False
        abreast = set()
        for launch in self._running:
            is_alike = launch.key == leader.key and launch.priority >= leader.priority
            if is_alike and not launch.is_stuck:
                waiting += launch.rows
                if launch.size == leader.room:
                    abreast.add(launch.stream)
        batches = waiting // leader.room
        return batches > 2 and len(abreast) >= batches - 1

    def _enough(self, model: M, leader: T, waiting: int) -> int:
        """The rows after which no further ticket joins: a size that has a graph, if possible."""
        is_busy = self._running and 2 * (waiting + self._running_rows) > leader.room
        spares_padding = is_busy and leader.key == model.saturating_key
        if (model.spread == 1 and not spares_padding) or waiting == 1 or self.is_full():
            return leader.room
        share = min(waiting, math.ceil((waiting + self._running_rows) / model.spread))
        sizes = model.sizes(leader.key)
        index = bisect_left(sizes, share)
        if spares_padding and 0 < index < len(sizes):
            index -= waiting < sizes[index] * self._policy.least_filled
        return min(sizes[index], leader.room) if index < len(sizes) else leader.room

    def _send_to_back(self, tickets: Sequence[T], *, are_late: bool = False) -> None:
        self._is_settled = False
        for queue in self._queues:
            removed = queue.remove(tickets)
            for ticket in removed:
                ticket.is_late = are_late
            queue.add(removed)

    def _serve(self, *services: _Service[T, M]) -> None:
        self._serving, self._is_settled = services, False
        self._queues = [
            *self._current.distinct,
            *(self._draining.distinct if self._draining else ()),
        ]
        self._queues.append(self._aside)

    def _service(self, model: M, streams: list[Stream]) -> _Service[T, M]:
        places = {stream.place for stream in streams}
        anywhere: TicketQueue[T] = TicketQueue(self._turns)
        queues = {p: TicketQueue(self._turns) if len(places) > 1 else anywhere for p in places}
        return _Service(model, streams, {**queues, None: anywhere})


def _compiled_sizes(model: Capacity, ticket: Ticket) -> list[int]:
    sizes = model.sizes(ticket.key) or [ticket.room]
    return [size for size in sizes if not model.is_new(ticket.key, size)]
