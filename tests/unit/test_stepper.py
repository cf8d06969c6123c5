from types import SimpleNamespace

import pytest

from asynctrt.pool import stepper


@pytest.mark.parametrize(
    ("leg", "other_tasks", "turns"), [(10e-6, 0, 1), (200e-6, 0, 3), (200e-6, 10e-3, 1)]
)
def test_a_long_step_gives_way_unless_that_costs_far_more(monkeypatch, leg, other_tasks, turns):
    clock, ready, ran = SimpleNamespace(now=0.0), [], []

    def run_leg():
        clock.now += leg
        ran.append(len(ready))
        return len(ran) < 3

    monkeypatch.setattr(stepper, "monotonic", lambda: clock.now)
    monkeypatch.setattr(stepper, "make_alarm", lambda *_: None)
    loop = SimpleNamespace(call_soon=ready.append)
    stepper.Stepper(loop, [run_leg] * 3, lambda step: step()).soon()
    for step in ready:
        clock.now += other_tasks
        step()
    assert (len(ran), len(ready)) == (3, turns)
