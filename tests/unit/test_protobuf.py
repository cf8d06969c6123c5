import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

from asynctrt.graph.protobuf import without_weights
from tests import models

MODEL = models.rowwise("h = MatMul(x, w) y = Add(h, b)", w=np.ones((4, 5000)), b=np.ones(5000))


def test_only_the_large_weights_are_left_out():
    expected = onnx.load_from_string(MODEL)
    onnx.helper.set_model_props(expected, {"note": "x" * 20_000})
    slim = without_weights(expected.SerializeToString())
    expected.graph.initializer[0].ClearField("raw_data")
    assert slim == expected.SerializeToString()


@given(st.integers(20, len(MODEL) - 20))
def test_a_model_that_is_cut_short_is_left_for_the_parser_to_refuse(length):
    assert without_weights(MODEL[:length]) == MODEL[:length]


@given(st.binary(max_size=40))
def test_no_bytes_make_it_fail_or_grow(data):
    assert len(without_weights(data)) <= len(data)
