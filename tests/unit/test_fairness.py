import pytest

from asynctrt.pool import fairness


@pytest.mark.parametrize(
    ("cores", "threads_come_back", "expected"), [(1, False, 9), (0.2, False, 0), (1, True, 0)]
)
def test_only_a_busy_loop_pauses_and_only_for_a_thread_that_stays_away(
    monkeypatch, cores, threads_come_back, expected
):
    now, pauses = 0.0, []
    monkeypatch.setattr(fairness, "monotonic", lambda: now)
    monkeypatch.setattr(fairness, "thread_time", lambda: now * cores)
    monkeypatch.setattr(fairness, "sleep", pauses.append)
    rule = fairness.Fairness()
    for step in range(30):
        now = step * fairness.INTERVAL * 0.4
        if threads_come_back:
            rule.reset()
        rule.look()
    assert len(pauses) == expected


def test_a_pause_that_is_refused_is_no_error(monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr(fairness, "monotonic", lambda: next(clock))
    monkeypatch.setattr(fairness, "thread_time", lambda: next(clock))
    monkeypatch.setattr(fairness, "sleep", lambda _: 1 / 0)
    rule = fairness.Fairness()
    rule.look()
    earlier = rule.due
    rule.look()
    assert rule.due > earlier
