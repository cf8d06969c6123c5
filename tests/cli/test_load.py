"""The load generators, on a clock that the test moves."""

import asyncio
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from asynctrt.cli.benchmark import load


@pytest.fixture
def clock(monkeypatch):
    """An timer rings at the loop's next turn, having moved the clock on to its time."""
    clock = SimpleNamespace(now=100.0, closed=False)

    def make_timer(loop, ring):
        def expire(due):
            clock.now = max(clock.now, due + 1e-9)
            ring()

        return SimpleNamespace(
            set=lambda delay: loop.call_soon(lambda due=clock.now + delay: expire(due)),
            close=lambda: setattr(clock, "closed", True),
        )

    monkeypatch.setattr(load, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(load, "make_timer", make_timer)
    return clock


def meeting_of(count):
    """A call that returns its place in the order of arrival, once `count` have been made."""
    places, complete = itertools.count(), asyncio.Event()

    async def meet():
        if (place := next(places)) == count - 1:
            complete.set()
        await complete.wait()
        return place

    return meet


def test_a_closed_loop_times_each_request_and_takes_the_requests_in_turn(clock):
    async def call(seconds):
        clock.now += seconds

    found = asyncio.run(load.closed_loop(call, [1, 1, 4], callers=1, seconds=11))
    assert list(found.latencies) == [1, 1, 4, 1, 1, 4]
    assert (found.throughput, found.p50, found.p99, found.kept_up) == (0.5, 1, 4, True)


def test_all_callers_wait_at_once_and_each_is_answered_however_short_the_run(clock):
    async def main():
        meet = meeting_of(5)

        async def call(_):
            if await meet() == 4:
                clock.now += 2

        return await load.closed_loop(call, [None], callers=5, seconds=0)

    found = asyncio.run(main())
    assert (list(found.latencies), found.throughput) == ([2] * 5, 2.5)


def test_arrivals_have_the_rate_and_exponential_gaps():
    times = load.arrivals(1000, 20)
    gaps = np.diff(times)
    assert (len(times), gaps.min() >= 0, times[-1] <= 20) == (20_000, True, True)
    assert (gaps.mean(), gaps.std()) == pytest.approx((1e-3, 1e-3), rel=0.03)
    assert len(load.arrivals(0.1, 1)) == 1


def test_a_stall_counts_against_the_requests_that_it_kept_from_being_sent(clock):
    async def call(index):
        if index == 0:
            clock.now = 105.0

    found = asyncio.run(load.poisson(call, range(50), rate=50, seconds=1))
    assert found.latencies == pytest.approx(5 - load.arrivals(50, 1))
    assert clock.closed


def test_arrivals_wait_for_their_time_and_not_for_answers(clock):
    sent = []

    async def main():
        meet = meeting_of(30)

        async def call(_):
            sent.append(clock.now - 100)
            await meet()

        return await load.poisson(call, [None], rate=30, seconds=1)

    assert asyncio.run(main()).unanswered == 0
    assert sent == pytest.approx(load.arrivals(30, 1), abs=1e-6)


def test_an_overload_is_bounded_and_given_up(monkeypatch):
    monkeypatch.setattr(load, "MOST_WAITING", 3)
    monkeypatch.setattr(load, "arrivals", lambda *_: np.zeros(10))
    cancelled = []

    async def call(index):
        try:
            if index:
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.append(index)
            raise

    found = asyncio.run(load.poisson(call, range(10), rate=10, seconds=1, patience=0))
    assert (cancelled, found.unanswered, found.p99, found.kept_up) == ([1, 2], 9, math.inf, False)


@pytest.mark.parametrize(
    ("latencies", "throughput", "kept_up"),
    [
        (np.full(10_000, 3.0), 10_000, True),  # Slow, but no queue grows.
        (np.linspace(0.001, 0.011, 10_000), 9_901, True),
        (np.linspace(0.001, 0.101, 10_000), 9_091, False),
    ],
)
def test_a_growing_queue_is_falling_behind(latencies, throughput, kept_up):
    planned = np.linspace(0, 1, 10_000)
    found = load.from_arrivals(planned, planned + latencies, 10_000, cores=0)
    assert (round(found.throughput), found.kept_up) == (throughput, kept_up)


@pytest.mark.parametrize(
    ("generator", "amount"), [(load.closed_loop, {"callers": 4}), (load.poisson, {"rate": 10})]
)
def test_an_error_ends_the_run_and_leaves_no_task(clock, generator, amount):
    async def call(index):
        if index == 2:
            raise KeyError(index)
        await asyncio.Event().wait()

    async def main():
        with pytest.raises(KeyError):
            await generator(call, range(10), seconds=1, **amount)
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())
