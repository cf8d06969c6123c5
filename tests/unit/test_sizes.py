import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asynctrt import InputSpec
from asynctrt.findings import Findings
from asynctrt.planning.lengths import MOST_SIZES, batch_sizes
from asynctrt.planning.profiles import Profiles


def test_the_default_batch_sizes():
    assert batch_sizes(1, 32) == [1, 2, 4, 8, 16, 32]


@given(st.integers(1, 100), st.integers(0, 10**6))
def test_batch_sizes_are_few_and_keep_both_ends(low, span):
    sizes = batch_sizes(low, low + span)
    assert (sizes[0], sizes[-1]) == (low, low + span)
    assert sizes == sorted(set(sizes))
    assert len(sizes) <= MOST_SIZES


def test_a_launch_skips_the_gap_between_profiles():
    def profile(low, high):
        return [InputSpec("x", np.dtype("f"), (-1, 4), (low, 4), (high, 4), (high, 4))]

    profiles = Profiles({0: profile(2, 3), 1: profile(8, 16)}, Findings())
    assert [profiles.fewest_rows(((-1, 4),), rows) for rows in (1, 3, 4, 9)] == [2, 3, 8, 9]
