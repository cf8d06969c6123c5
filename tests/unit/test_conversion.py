import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from asynctrt import InputError, TensorSpec
from asynctrt.admission.conversion import check_kind, convert

TARGETS = [np.float32, np.float16, bfloat16, np.int8, np.uint8, np.int32, np.int64, np.bool_]
NEAR_POWERS = st.builds(
    lambda sign, bit, offset: sign * 2**bit + offset,
    st.sampled_from([1, -1]),
    st.integers(0, 64),
    st.integers(-2, 2),
)


def converted(array, dtype):
    spec = TensorSpec("x", np.dtype(dtype), array.shape)
    check_kind(spec, array)
    result = convert(spec, array)
    assert (result.dtype, result.shape) == (dtype, array.shape)
    return result


def holds_exactly(dtype, value):
    if dtype is np.bool_:
        return value in (0, 1)
    if np.issubdtype(dtype, np.integer):
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    with np.errstate(over="ignore"):
        return float(dtype(float(value))) == value


@settings(max_examples=600)
@given(NEAR_POWERS.filter(lambda n: -(2**63) <= n < 2**64), st.sampled_from(TARGETS), st.booleans())
def test_an_integer_is_kept_exactly_or_refused(value, dtype, swapped):
    source = np.dtype(np.uint64 if value >= 2**63 else np.int64)
    array = np.array([1, value], source.newbyteorder() if swapped else source)
    if holds_exactly(dtype, value):
        assert [int(n) for n in converted(array, dtype)] == [1, value]
    else:
        with pytest.raises(InputError, match=f"'x'.* {value} "):
            converted(array, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_floats_round_and_keep_what_was_not_finite(dtype):
    result = converted(np.array([0.1, 1e-60, np.inf, np.nan]), dtype).astype(np.float64)
    np.testing.assert_array_equal(result, [float(dtype(0.1)), 0, np.inf, np.nan])


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.array([np.inf, 1e39]), np.float32),
        (np.array(-70000.0, np.float32), np.float16),
        (np.array([1e30], bfloat16), np.float16),
        (np.array([1e300]), bfloat16),
    ],
)
def test_a_finite_float_may_not_overflow(array, dtype):
    with pytest.raises(InputError, match="overflows"):
        converted(array, dtype)


def test_between_the_two_half_precisions():
    assert converted(np.array([1.5], bfloat16), np.float16).tolist() == [1.5]
    assert converted(np.array([1.5], np.float16), bfloat16).tolist() == [1.5]
    assert converted(np.array([1.5], ">f4"), bfloat16).tolist() == [1.5]


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.array([1.0]), np.int32),
        (np.array([1.0], np.float32), np.uint8),
        (np.array([1.0]), np.bool_),
        (np.array([1j]), np.float32),
        (np.array(["1"]), np.float32),
        (np.array([1], "datetime64[s]"), np.int64),
        (np.zeros(1, "V2"), bfloat16),
    ],
)
def test_other_kinds_are_refused(array, dtype):
    with pytest.raises(InputError, match=r"'x': got dtype .* the model takes"):
        converted(array, dtype)
