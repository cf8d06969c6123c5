import pytest

from asynctrt.runtime import clock, gil


@pytest.mark.parametrize(
    ("cores", "threads_come_back", "expected"), [(1, False, 9), (0.2, False, 0), (1, True, 0)]
)
def test_only_a_busy_loop_pauses_and_only_for_a_thread_that_stays_away(
    monkeypatch, cores, threads_come_back, expected
):
    now, pauses = 0.0, []
    monkeypatch.setattr(clock, "now", lambda: now)
    monkeypatch.setattr(gil, "thread_time", lambda: now * cores)
    monkeypatch.setattr(gil, "sleep", pauses.append)
    rule = gil.GilRelief(interval=5, pause=0.1)
    for step in range(30):
        now = step * 2
        if threads_come_back:
            rule.reset()
        rule.pause_if_starved()
    assert len(pauses) == expected
