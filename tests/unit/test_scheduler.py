"""The whole scheduler under one state machine, and a few of its rules by example."""

import dataclasses
import math
import random
import sys
from collections import Counter, deque
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asynctrt.policy import POLICY
from asynctrt.scheduling.scheduler import Scheduler
from asynctrt.scheduling.sequences import Places, Turns
from tests.reachable import reachable

ROOMS = {"a": 8, "b": 8, "c": 2}
WATCHDOG = 50


class Request:
    def __init__(self, key="a", rows=1, priority=0, place=None, deadline=math.inf, in_bulk=False):
        self.key, self.rows, self.room, self.taken = key, rows, ROOMS[key], 0
        self.priority, self.place, self.deadline, self.in_bulk = priority, place, deadline, in_bulk
        self.given = self.answered = 0  # Rows, as the test has seen them come and go.
        self.model, self.is_late = None, False
        self.line = None


def model(places=(0,), slots=1, spread=1, saturating_key=None, compiles=False):
    compiled = set()
    return SimpleNamespace(
        streams=[(place, [object() for _ in range(slots)]) for place in places],
        sizes=lambda key: {"a": [1, 2, 4, 8]}.get(key, ()),
        compiled=compiled,
        is_new=lambda key, size: compiles and (key, size) not in compiled,
        spread=spread,
        saturating_key=saturating_key,
    )


def make(max_queue=None, **options):
    return Scheduler(model(**options), POLICY, max_queue, WATCHDOG)


def launches(scheduler, now=0):
    return list(iter(lambda: scheduler.schedule(now), None))


class Machine(RuleBasedStateMachine):
    """It keeps its own plain record of what waits and runs, and holds the scheduler to that."""

    @initialize(
        places=st.sampled_from([(0,), (0, 0), (0, 0, 0, 0), (0, 1), (0, 0, 1)]),
        slots=st.integers(1, 2),
        spread=st.sampled_from([1, 4]),
        saturating_key=st.sampled_from([None, "a"]),
        compiles=st.booleans(),
        max_queue=st.sampled_from([None, 3]),
        oldest_every=st.sampled_from([2, 8]),
    )
    def open(self, max_queue, oldest_every, **options):
        self.options, self.max_queue, self.now = options, max_queue, 0.0
        self.policy = dataclasses.replace(POLICY, oldest_every=oldest_every)
        self.model = model(**options)
        self.scheduler = Scheduler(self.model, self.policy, max_queue, WATCHDOG)
        self.requests, self.running, self.ends = [], [], Counter()
        self.lines = {
            Turns(): [] for _ in range(3)
        }  # Each with the steps that still need its state.
        self.settled = set()  # The steps that are over for their callers.
        self.compiling = None
        self.old = None  # The model that is draining.
        self.since_priority = Counter()  # For each place, the batches since one last gave way.

    @property
    def waiting(self):
        unsent = [r for r in self.requests if not self.ends[r] and r.given < r.rows]
        return [r for r in unsent if r.line is None or self.lines[r.line][0] is r]

    @property
    def held(self):
        return [r for steps in self.lines.values() for r in steps[1:] if not self.ends[r]]

    @property
    def unsettled(self):
        return [r for r in self.requests if r.line and self.ends[r] and r not in self.settled]

    def may_run(self, request, served, place):
        if request.place not in (None, place):
            return False
        sizes = served.sizes(request.key) or [request.room]
        is_compiled = any((request.key, size) in served.compiled for size in sizes)
        if self.compiling and self.old is None and not is_compiled:
            return False
        return request.model is served if request.model else served is not self.old

    @rule(
        key=st.sampled_from("aabc"),
        rows=st.sampled_from([1, 1, 1, 3, 8, 11, 70]),
        priority=st.sampled_from([0, 0, 0, 1, -1]),
        place=st.sampled_from([None, None, 0, 1]),
        timeout=st.sampled_from([math.inf, math.inf, -math.inf, 0, 2e-4, 1, 20, 1e308]),
        in_bulk=st.booleans(),
        count=st.sampled_from([1, 1, 5, 20]),
    )
    def arrive(self, key, rows, priority, place, timeout, in_bulk, count):
        place = place if place in self.options["places"] else None
        for _ in range(count if rows < 70 else 1):
            if not (in_bulk or self.scheduler.has_room()):
                return
            self.add(Request(key, rows, priority, place, self.now + timeout, in_bulk))

    @rule(
        which=st.integers(0, 2),
        key=st.sampled_from("ab"),
        priorities=st.lists(st.integers(-1, 1), min_size=1, max_size=4),
        timeout=st.sampled_from([math.inf, math.inf, 0, 1]),
    )
    def send_steps(self, which, key, priorities, timeout):
        line, places = list(self.lines)[which], self.options["places"]
        for priority in priorities:
            if not self.scheduler.has_room():
                return
            step = Request(key, 1, priority, places[which % len(places)], self.now + timeout)
            step.line = line
            self.lines[line].append(step)
            if line.current is None:
                line.current = step
                self.add(step)
            else:
                self.requests.append(step)
                self.scheduler.hold(line, step)

    @precondition(lambda self: self.unsettled)
    @rule(chance=st.randoms(use_true_random=False), is_cancelled=st.booleans())
    def resume_a_steps_caller(self, chance, is_cancelled):
        self.settle(chance.choice(self.unsettled), is_cancelled)

    def settle(self, step, is_cancelled=False):
        """As a sequence does: a step that has not happened takes those behind it along."""
        line, steps = step.line, self.lines[step.line]
        self.settled.add(step)
        if is_cancelled or not step.answered:
            behind = line.cut(step)
            assert behind == steps[steps.index(step) + 1 :]
            for other in behind:
                self.settled.add(other)
                steps.remove(other)
                if not self.ends[other]:
                    self.end(other)
        is_in_a_slot = any(step is part[0] for launch in self.running for part in launch.parts)
        if step is line.current:
            assert self.scheduler.advance(line) != is_in_a_slot
        if not is_in_a_slot:
            steps.remove(step)

    def add(self, request):
        self.requests.append(request)
        if not self.scheduler.expects_single_caller:
            self.scheduler.add(request)
        elif launch := self.scheduler.add_alone(request, self.now):
            assert (self.running, self.waiting) == ([], [request])
            assert request.deadline > self.now
            self.check(launch)

    @rule(
        keys=st.text("aabc", min_size=1, max_size=12),
        priority=st.sampled_from([0, 0, 1]),
        timeout=st.sampled_from([math.inf, 1]),
        in_bulk=st.booleans(),
    )
    def arrive_together(self, keys, priority, timeout, in_bulk):
        if in_bulk or self.max_queue is None:
            deadline = self.now + timeout
            new = [Request(key, 1, priority, None, deadline, in_bulk) for key in keys]
            self.requests += new
            groups = [[r for r in new if r.key == key] for key in dict.fromkeys(keys)]
            self.scheduler.add_all(new, groups)
            assert self.scheduler.waiting_tickets()[-len(new) :] == new

    @precondition(lambda self: any(not self.ends[request] for request in self.requests))
    @rule(chance=st.randoms(use_true_random=False))
    def cancel(self, chance):
        self.end(chance.choice([request for request in self.requests if not self.ends[request]]))

    @rule(seconds=st.sampled_from([1e-4, 1e-2, 1, 60]))
    def wait(self, seconds):
        self.now += seconds

    @rule(is_gathering=st.booleans())
    def start_one(self, is_gathering=False):
        self.look_at_the_time()
        if launch := self.scheduler.schedule(self.now, is_gathering=is_gathering):
            self.check(launch)

    @rule()
    def start_all(self):
        """As the dispatcher does: it asks again whenever `next_time` says, and at no other time."""
        self.start_one()
        while (when := self.scheduler.next_time()) <= self.now:
            self.start_one()
        self.check_that_no_slot_idles()
        deadlines = [request.deadline for request in self.requests if not self.ends[request]]
        dues = [launch.due for launch in self.running]
        assert when <= min([*deadlines, *dues], default=math.inf)

    @precondition(lambda self: self.running)
    @rule(chance=st.randoms(use_true_random=False))
    def finish_one(self, chance):
        self.finish(chance.choice(self.running))

    @rule(place=st.sampled_from([None, 0, 1]), during=st.sampled_from([None, "refit", "swap"]))
    def serve_a_lone_caller(self, place, during):
        """Chance alone would seldom reach this, or the next."""
        self.run_dry()
        self.arrive("a", 1, 0, None, math.inf, False, 1)
        self.run_dry()
        if during:
            self.begin_a_change(is_swap=during == "swap")
        self.arrive("a", 1, 0, place, math.inf, False, 1)
        self.start_all()

    @rule()
    def outlast_the_watchdog(self):
        for seconds in (WATCHDOG, 1):
            self.wait(seconds)
            self.look_at_the_time()
        assert self.scheduler.stuck == self.running
        self.arrive("a", 8, 0, None, math.inf, True, 2)
        self.start_all()

    @precondition(lambda self: self.options["compiles"] and not self.running)
    @rule()
    def forget_the_kernels(self):
        self.model.compiled.clear()

    @precondition(lambda self: self.old is None)
    @rule(is_swap=st.booleans())
    def begin_a_change(self, is_swap):
        self.old = self.model
        if is_swap:
            self.model = model(**self.options)
        self.scheduler.drain(self.model if is_swap else None)

    @precondition(lambda self: self.old is self.model or self.scheduler.is_drained)
    @rule()
    def end_the_change(self):
        self.old = None
        self.scheduler.end_drain()
        self.start_all()

    @invariant()
    def its_account_is_true(self):
        scheduler, waiting = self.scheduler, self.waiting
        assert (scheduler.waiting, set(scheduler.waiting_tickets())) == (len(waiting), set(waiting))
        assert scheduler.running == self.running
        assert scheduler.held == set(self.held)
        for line, steps in self.lines.items():
            assert [line.current, *line.held] == (steps or [None])
        limited = [request for request in (*waiting, *self.held) if not request.in_bulk]
        assert scheduler.is_full() == (len(limited) >= (self.max_queue or math.inf))
        begun = [r for r in waiting if r.model is self.old]
        begun += [launch for launch in self.running if launch.model is self.old]
        assert scheduler.is_drained == (self.old is not None and not begun)

    def teardown(self):
        """Left to itself, it ends every request, and each once."""
        if hasattr(self, "requests"):
            self.run_dry()

    def run_dry(self):
        while self.waiting or self.running or self.old or self.unsettled:
            while self.unsettled:
                self.settle(self.unsettled[0])
            if self.old is self.model or self.scheduler.is_drained:
                self.end_the_change()
            self.start_all()
            assert self.running or not self.waiting
            for launch in self.running[:]:
                self.finish(launch)
        assert all(self.ends[request] == 1 for request in self.requests)

    def look_at_the_time(self):
        for request in self.scheduler.expired(self.now):
            assert request.deadline <= self.now
            self.end(request)
        assert all(self.ends[r] or r.deadline > self.now for r in self.requests)
        for launch in self.scheduler.overdue(self.now):
            assert self.now >= launch.started + WATCHDOG

    def end(self, request):
        self.ends[request] += 1
        self.scheduler.remove([request])

    def finish(self, launch):
        self.running.remove(launch)
        launch.model.compiled.add((launch.key, launch.size))
        self.compiling = None if launch is self.compiling else self.compiling
        for request, start, stop in launch.parts:
            request.answered += stop - start
        done = [r for r, _, _ in launch.parts if r.answered == r.rows and not self.ends[r]]
        self.ends.update(done)
        self.scheduler.answered(done)
        self.scheduler.finished(launch, self.now)
        for step in [request for request, _, _ in launch.parts if request in self.settled]:
            self.lines[step.line].remove(step)

    def check(self, launch):
        place, leader = launch.stream.place, launch.parts[0][0]
        rivals = [r for r in self.waiting if self.may_run(r, launch.model, place)]
        ahead = [other for other in self.running if other.stream is launch.stream]

        assert any(launch.slot in slots and at == place for at, slots in launch.model.streams)
        assert launch.slot not in [other.slot for other in self.running]
        assert not any(other.is_stuck for other in ahead)
        assert {request.key for request, _, _ in launch.parts} == {launch.key}
        assert launch.rows == sum(stop - start for _, start, stop in launch.parts)
        assert 0 < launch.rows <= launch.size <= ROOMS[launch.key]
        assert self.compiling not in ahead
        if launch.model.is_new(launch.key, launch.size):
            assert self.compiling is None or self.old is not None
            self.compiling = self.compiling or launch
        if ahead:  # Fullness is judged for each key.
            assert sum(r.rows - r.given for r in rivals if r.key == leader.key) >= leader.room

        # Priorities hold, except for the leader of one batch in every few.
        self.since_priority[place] += 1
        if leader.priority < max(request.priority for request in rivals):
            assert self.since_priority[place] >= self.policy.oldest_every
            self.since_priority[place] = 0
        members = [request for request, _, _ in launch.parts]
        for request in rivals:
            if (
                request.key == leader.key
                and request not in members
                and len(set(self.options["places"])) == 1
            ):
                assert all(request.priority <= other.priority for other in members[1:])

        for request, start, stop in launch.parts:
            assert request in rivals
            assert request.given == start < stop <= request.rows
            request.given, request.model = stop, launch.model
        self.running.append(launch)

    def check_that_no_slot_idles(self):
        """Beside work that it may run. The exception is a GPU that full batches have saturated."""
        busy = {id(slot) for launch in self.running for slot in launch.stream.slots}
        for served in filter(None, (self.old, self.model)):
            for place, slots in served.streams:
                rivals = [r for r in self.waiting if self.may_run(r, served, place)]
                if rivals and id(slots[0]) not in busy:
                    full = {n.stream for n in self.running if (n.key, n.size) == ("a", 8)}
                    assert served.saturating_key in {request.key for request in rivals}
                    assert len(full) >= 2


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=100, stateful_step_count=40)


def test_places_go_to_the_longest_waiting_and_each_to_one_at_a_time():
    places, chance, holders, waiting = Places(3), random.Random(0), {}, []
    for taker in range(2000):
        action = chance.choice(["take", "take", "withdraw", "give back"])
        if action == "take" and (place := places.take(taker)) is not None:
            assert (place not in holders, waiting) == (True, [])
            holders[place] = taker
        elif action == "take":
            assert len(holders) == 3
            waiting.append(taker)
        elif action == "withdraw" and waiting:
            places.withdraw(waiting.pop(chance.randrange(len(waiting))))
        elif holders:
            del holders[place := chance.choice(list(holders))]
            heir = places.give_back(place)
            assert heir == (waiting.pop(0) if waiting else None)
            holders |= {} if heir is None else {place: heir}


def test_nobody_starves_beside_an_endless_supply_of_higher_priority():
    scheduler, low = make(), [Request("b", priority=-1), Request("a", priority=-2)]
    for request in low:
        scheduler.add(request)
    for _ in range(2 * POLICY.oldest_every):
        for _ in range(9):
            scheduler.add(Request(priority=1))
        (launch,) = launches(scheduler)
        scheduler.finished(launch, 0)
    assert [request.taken for request in low] == [1, 1]


@pytest.mark.parametrize("key", ["a", "b"])
def test_a_long_request_gives_others_a_turn_every_few_batches(key):
    scheduler, short = make(), Request(key)
    scheduler.add(Request(rows=40_000))
    scheduler.add(short)
    for _ in range(POLICY.batches_per_turn + 1):
        (launch,) = launches(scheduler)
        scheduler.finished(launch, 0)
    assert short.taken


@pytest.mark.parametrize(("key", "expected"), [("a", [4, 1]), (None, [5])])
def test_beside_other_batches_rows_are_left_behind_rather_than_padded(key, expected):
    scheduler = make(places=(0,) * 4, saturating_key=key)
    for arriving, sizes in ((5, [5]), (5, expected)):
        for _ in range(arriving):
            scheduler.add(Request())
        assert [launch.rows for launch in launches(scheduler)] == sizes


def test_a_few_rows_of_each_of_many_shapes_are_no_full_batch():
    scheduler = make(slots=2)
    for request in (Request(), Request("b", 7), Request("c"), *(Request() for _ in range(6))):
        scheduler.add(request)
    assert [launch.rows for launch in launches(scheduler)] == [7]
    scheduler.add(Request("b"))
    assert [launch.rows for launch in launches(scheduler)] == [8]


@pytest.mark.parametrize(("in_bulk", "starts"), [(True, False), (False, True)])
def test_a_busy_gpu_lets_a_job_fill_its_batch_unless_a_caller_waits(in_bulk, starts):
    scheduler = make(places=(0, 0))
    scheduler.add(Request(in_bulk=True))
    assert scheduler.schedule(0)
    scheduler.add(Request(in_bulk=in_bulk))
    scheduler.add(Request(in_bulk=True))
    assert bool(scheduler.schedule(0)) == starts
    assert bool(scheduler.schedule(0)) != starts  # The job has brought no more.


@pytest.mark.parametrize(("rows", "starts"), [(7, False), (8, True)])
def test_only_a_full_batch_starts_while_the_loop_gathers_another(rows, starts):
    scheduler = make()
    scheduler.add(Request(rows=rows))
    assert bool(scheduler.schedule(0, is_gathering=True)) == starts
    assert bool(scheduler.schedule(0)) != starts


def test_a_request_that_would_be_too_late_goes_behind_those_that_would_not():
    scheduler = make()
    for second in range(8):  # So a batch is known to take a second.
        scheduler.add(Request())
        scheduler.finished(scheduler.schedule(second), second + 1)
    late, hopeful = Request("a", deadline=8.5), Request("b", deadline=100)
    scheduler.add(late)
    scheduler.add(hopeful)
    assert not scheduler.expired(8)
    assert scheduler.schedule(8).parts == [(hopeful, 0, 1)]
    assert scheduler.expired(8.5) == [late]


def share_in_time(load, timeout):
    """Of a GPU's capacity. It runs a batch in about a second, and eight are in line for it."""
    scheduler = make(places=(0,) * 4, slots=2)
    chance, running, in_time = random.Random(0), deque(), 0
    now = free_at = 0
    while (now := now + chance.expovariate(8 * load)) < 400:
        scheduler.add(Request(deadline=now + timeout))
        scheduler.remove(scheduler.expired(now))
        while running and running[0][0] <= now:
            launch = running.popleft()[1]
            answered = [request for request, _, _ in launch.parts if request.deadline > now]
            in_time += len(answered) * (now > 100)
            scheduler.answered(answered)
            scheduler.finished(launch, now)
        for launch in launches(scheduler, now):
            free_at = max(free_at, now) + launch.size / 8 * chance.uniform(0.7, 1.3)
            running.append((free_at, launch))
    return in_time / (8 * 300)


@pytest.mark.parametrize("timeout", [16, 24, 30, 100])
@pytest.mark.parametrize("load", [1.25, 2])
def test_an_overloaded_gpu_works_on_requests_that_it_can_answer_in_time(load, timeout):
    assert share_in_time(load, timeout) > 0.95


def test_withdrawn_requests_leave_nothing_behind():
    scheduler = make()
    scheduler.add(Request())
    for number in range(1, 10_000):
        scheduler.add(request := Request(priority=-number, deadline=number))
        scheduler.remove([request])
    assert len(reachable(scheduler)) < 1000


def lines_run(waiting, priorities):
    """The Python lines that a thousand rounds of adding, cancelling and scheduling run."""
    chance, scheduler, count = random.Random(0), make(), 0

    def add():
        request = Request(chance.choice("abc"), 8, chance.randrange(priorities), deadline=1e9)
        scheduler.add(request)
        return request

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    doomed = chance.sample([add() for _ in range(waiting)], 1000)
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        for request in doomed:
            add(), add()
            scheduler.remove([request])
            scheduler.finished(scheduler.schedule(0), 0)
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("priorities", [1, 10**9])
def test_the_work_does_not_grow_with_100_000_waiting(priorities):
    assert lines_run(100_000, priorities) < 1.5 * lines_run(1000, priorities)
