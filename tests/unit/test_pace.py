"""The choice between one thread and many for a map's `prepare`."""

import pytest

from asynctrt.pool.worker_count import Pace


def share_of_the_best(rates, seconds=10):
    """`rates` gives the items a second of many threads, and of one, at a time."""
    pace, done, best = Pace(0), 0, 0
    for tick in range(1, seconds * 1000):
        many, one = rates(tick / 1000)
        items = (one if pace.is_alone else many) / 1000
        pace.count(items, tick / 1000)
        done, best = done + items, best + max(many, one) / 1000
    return done / best


@pytest.mark.parametrize(
    "rates",
    [
        lambda _: (2000, 10_000),
        lambda _: (10_000, 2000),
        lambda now: (2000, 10_000) if now < 5 else (3000, 200),
        lambda now: (0, 0) if 3 < now < 3.2 else (2000, 10_000),
    ],
    ids=["brief calls", "calls without the GIL", "calls grow long", "a stall"],
)
def test_it_comes_close_to_the_quicker_way(rates):
    assert share_of_the_best(rates) > 0.9


def test_long_calls_are_never_left_to_one_thread():
    assert share_of_the_best(lambda _: (900, 60)) == pytest.approx(1)
