from types import SimpleNamespace

import pytest

from asynctrt.backends.tensorrt import overlap
from asynctrt.signature import Signature

SIGNATURE = Signature([SimpleNamespace(name="x")], {})
CAPTURED = [((rows, 4),) for rows in (1, 2, 4, 8, 16, 32)]


def slots_that_take(monkeypatch, streams, replay, seconds_for):
    """`seconds_for` gives the time of so many launches side by side."""
    running, now = [], [0.0]

    def wait():
        now[0] += seconds_for(len(running)) if running else 0
        running.clear()

    monkeypatch.setattr(overlap, "perf_counter", lambda: now[0])
    slot = SimpleNamespace(time_a_replay=lambda _: replay, stage=lambda _: [], wait=wait)
    slot.launch = lambda *_: running.append(slot)
    return [slot] * streams


@pytest.mark.parametrize(
    ("whole", "in_parts", "streams", "captured", "expected"),
    [
        (1e-3, 1e-3, 8, CAPTURED, 4),
        (1e-3, 1e-3, 2, CAPTURED, 2),
        (1e-3, 3e-3, 4, CAPTURED, 1),  # Each part reads all the weights.
        (5e-5, 5e-5, 4, CAPTURED, 1),
        (1e-3, 1e-3, 1, CAPTURED, 1),
        (1e-3, 1e-3, 4, CAPTURED[:1], 1),
        (1e-3, 1e-3, 4, [], 1),
    ],
)
def test_a_few_rows_are_spread_only_where_that_is_no_slower(
    monkeypatch, whole, in_parts, streams, captured, expected
):
    slots = slots_that_take(monkeypatch, streams, whole, lambda n: in_parts if n > 1 else whole)
    assert overlap.find_spread(slots, captured, SIGNATURE) == expected


@pytest.mark.parametrize(
    ("one", "two", "four", "streams", "full", "expected"),
    [
        (2e-3, 3.6e-3, 6.5e-3, 4, 32, CAPTURED[-1]),
        (1e-3, 1.1e-3, 1.4e-3, 4, 32, None),  # Two leave much of the GPU idle.
        (5e-5, 1e-4, 2e-4, 4, 32, None),
        (1, 2, 4, 4, 32, None),
        (2e-3, 3.6e-3, 6.5e-3, 2, 32, None),
        (2e-3, 3.6e-3, 6.5e-3, 4, 64, None),
    ],
)
def test_a_batch_saturates_if_two_run_as_fast_as_four(
    monkeypatch, one, two, four, streams, full, expected
):
    slots = slots_that_take(monkeypatch, streams, one, lambda n: four if n > 2 else two)
    assert overlap.find_saturating(slots, [s for s in CAPTURED if s[0][0] == full]) == expected
