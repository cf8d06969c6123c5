import math

import pytest

from asynctrt.scheduling.portions import portion, should_hold

SIZES = [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize(
    ("waiting", "running", "ways", "expected"),
    [
        (16, 0, 4, 4),
        (4, 12, 4, 4),
        (1, 0, 4, 1),
        (32, 224, 4, 32),
        (200, 0, 4, math.inf),
        (17, 0, 1, 32),  # An idle GPU has time for padding.
        (17, 32, 1, 16),
        (24, 32, 1, 32),
        (3, 32, 1, 4),
    ],
)
def test_portions(waiting, running, ways, expected):
    assert portion(waiting, running, SIZES, ways) == expected


@pytest.mark.parametrize(
    ("waiting", "running", "batches", "expected"),
    [(7, 16, 2, True), (8, 16, 2, False), (1, 32, 1, False), (1, 12, 3, False)],
)
def test_holding(waiting, running, batches, expected):
    assert should_hold(waiting, running, batches) == expected


def test_without_graphs_a_batch_takes_all():
    assert portion(5, 5, [], 4) == math.inf
