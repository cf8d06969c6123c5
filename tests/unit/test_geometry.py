"""Views of host tensors against numpy's own."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from asynctrt import InputError, Tensor


def assert_same_view(tensor, array):
    assert (tensor.shape, tensor.contiguous) == (array.shape, array.flags.c_contiguous)
    assert (tensor.ndim, tensor.size, tensor.nbytes) == (array.ndim, array.size, array.nbytes)
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    if array.size:
        assert tensor.address == array.ctypes.data
        axes = zip(array.shape, tensor.strides, array.strides, strict=True)
        assert all(ours == theirs for length, ours, theirs in axes if length > 1)


@st.composite
def factors(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if not size % n])))
        size //= shape[-1]
    return (*shape, draw(st.sampled_from([size, -1])))


@settings(max_examples=400)
@given(st.data(), array_shapes(min_dims=0, max_dims=4, max_side=6))
def test_any_chain_of_views_agrees_with_numpy(data, shape):
    array = np.arange(np.prod(shape, dtype=int), dtype=np.int16).reshape(shape)
    tensor = Tensor.from_numpy(array)
    for step in data.draw(st.lists(st.sampled_from("itr"), max_size=4)):
        if step == "i":
            key = data.draw(basic_indices(array.shape, allow_newaxis=True))
            # Without an ellipsis, numpy gives one element as a copy.
            viewing = (*np.index_exp[key], ...) if np.isscalar(array[key]) else key
            array, tensor = array[viewing], tensor[key]
        elif step == "t":
            axes = data.draw(st.permutations(range(array.ndim)))
            array, tensor = array.transpose(axes), tensor.transpose(axes)
        else:
            wanted = data.draw(factors(array.size)) if array.size else (0, 2)
            if array.size and not np.shares_memory(array.reshape(wanted), array):
                with pytest.raises(InputError, match=r"copy\(\)"):
                    tensor.reshape(wanted)
            else:
                array, tensor = array.reshape(wanted), tensor.reshape(wanted)
        assert_same_view(tensor, array)


def test_numpys_other_spellings():
    array = np.arange(24).reshape(2, 3, 4)
    tensor = Tensor.from_numpy(array)
    assert_same_view(tensor.transpose(), array.transpose())
    assert_same_view(tensor.transpose(-1, 0, 1), array.transpose(-1, 0, 1))
    assert_same_view(tensor.reshape(6, -1), array.reshape(6, -1))
    assert_same_view(tensor.reshape(-1)[np.int64(2) :], array.reshape(-1)[2:])
    assert_same_view(tensor[0, 0, :1].reshape(()), array[0, 0, :1].reshape(()))
    assert [row.numpy().tolist() for row in tensor] == array.tolist()


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda t: t[2], IndexError, "index 2 is outside axis 0, of length 2"),
        (lambda t: t[0, -4], IndexError, "axis 1"),
        (lambda t: t[0, 0, 0], IndexError, "too many"),
        (lambda t: t[..., ...], IndexError, "one ellipsis"),
        (lambda t: t[[0, 1]], InputError, "not by a list"),
        (lambda t: t[True], InputError, "not by a bool"),
        (lambda t: t[np.ones(2, bool)], InputError, "not by a ndarray"),
        (lambda t: t[::0], InputError, "cannot slice"),
        (lambda t: t[1.5:], InputError, "cannot slice"),
        (lambda t: t.reshape(4), InputError, r"\(2, 3\) to \(4,\)"),
        (lambda t: t.reshape(-1, -1), InputError, "cannot reshape"),
        (lambda t: t.reshape(-2, -3), InputError, "cannot reshape"),
        (lambda t: t[:0].reshape(0, -1), InputError, "cannot reshape"),
        (lambda t: t.reshape(2.0, 3), InputError, "integers"),
        (lambda t: t.transpose(0, 0), InputError, "each of the tensor's 2 axes"),
        (lambda t: t.transpose(0), InputError, "each of the tensor's 2 axes"),
        (lambda t: len(t[0, 0]), TypeError, "no length"),
    ],
)
def test_a_bad_view_is_explained(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(Tensor.zeros((2, 3)))
