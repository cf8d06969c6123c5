from hypothesis import given
from hypothesis import strategies as st

from asynctrt.backends.tensorrt.sizing import MOST_GRAPHS, batch_sizes
from asynctrt.scheduling.padding import Padding


def test_the_default_batch_sizes():
    assert batch_sizes(1, 32) == [1, 2, 4, 8, 16, 32]


@given(st.integers(1, 100), st.integers(0, 10**6))
def test_batch_sizes_are_few_and_keep_both_ends(low, span):
    sizes = batch_sizes(low, low + span)
    assert (sizes[0], sizes[-1]) == (low, low + span)
    assert sizes == sorted(set(sizes))
    assert len(sizes) <= MOST_GRAPHS


def test_padding_reaches_a_captured_size_of_the_same_row_shape_only():
    padding = Padding(1, lambda key: [(2, 8)], [((8, 4),), ((2, 4),), ((4, 4),)])
    for width, rows, launched in [(4, 1, 2), (4, 2, 2), (4, 3, 4), (4, 5, 8), (5, 1, 2), (5, 3, 3)]:
        assert padding.launch_shapes(((width,),), rows) == ((launched, width),)


def test_padding_skips_the_gap_between_profiles_and_leaves_shape_values_alone():
    padding = Padding(1, lambda key: [(1, 2), (8, 16)], [((4, 4), (7, 7))])
    assert padding.launch_shapes(((4,), (7, 7)), 3) == ((4, 4), (7, 7))
    assert padding.launch_shapes(((4,), (7, 6)), 3) == ((8, 4), (7, 6))
    assert padding.launch_shapes(((4,), (7, 6)), 2) == ((2, 4), (7, 6))
