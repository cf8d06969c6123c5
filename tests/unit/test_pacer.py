"""The pacing rule, against a made-up clock."""

from collections import deque

import pytest

from asynctrt.policy import POLICY
from asynctrt.scheduling.pacer import MOST_KINDS, Pacer
from tests.reachable import reachable

LOOK = 10e-6
WAKE_UP = 40e-6


def wait_for(pacer, duration, *, alone=True):
    """Return how late the end was noticed, and how many looks that took."""
    run, now, looks = pacer.start("kind", 0.0), 0.0, 0
    while now < duration:
        run.running_at = now
        when = pacer.next_poll(run, alone=alone)
        now = when + (LOOK if when <= now else WAKE_UP)
        looks += 1
    pacer.finish(run)
    return now - duration, looks


@pytest.mark.parametrize("duration", [30e-6, 750e-6, 5e-3])
@pytest.mark.parametrize("before", [20e-6, 1e-3, 0.2])
def test_it_learns_a_new_duration(before, duration):
    pacer = Pacer(POLICY)
    for _ in range(10):
        wait_for(pacer, before)
    for _ in range(40):
        late, looks = wait_for(pacer, duration)
    assert late <= LOOK * 1.01
    assert looks <= 16


def test_one_slow_run_does_not_make_the_next_late():
    pacer = Pacer(POLICY)
    for duration in [750e-6] * 20 + [50e-3]:
        wait_for(pacer, duration)
    assert wait_for(pacer, 750e-6)[0] <= LOOK * 1.01


def test_with_company_it_never_spins():
    pacer = Pacer(POLICY)
    run = pacer.start("kind", 1.0)
    assert pacer.next_poll(run, alone=True) == 1.0
    assert pacer.next_poll(run, alone=False) > 1.0


def test_its_memory_is_bounded():
    pacer = Pacer(POLICY)
    for kind in range(3 * MOST_KINDS):
        pacer.finish(pacer.start(kind, 0.0))
    assert sum(type(kept) is deque for kept in reachable(pacer)) == MOST_KINDS
