"""Integer divisions that would kill the process on the CPU."""

import numpy as np
import onnx
import pytest

import asynctrt
from asynctrt import InputError
from asynctrt.graph import ir_model
from asynctrt.graph.passes.division import trapping_divisions
from tests import models


@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_pair_that_would_trap_is_refused(operator, dtype):
    signature = f"({dtype}[n] x, {dtype}[n] by) => ({dtype}[n] y)"
    model, least = models.model(signature, f"y = {operator}(x, by)"), np.iinfo(dtype).min
    good = {"x": np.array([least, 7, -7, least + 1], dtype), "by": np.array([2, -1, 3, -1], dtype)}
    with asynctrt.open_blocking(model, device="cpu") as pool:
        for x, by in ((1, 0), (least, -1)):
            with pytest.raises(InputError, match="divided by zero, or the least one by -1"):
                pool.infer({"x": [4, x], "by": [2, by]})
        np.testing.assert_equal(pool.infer(good), models.alone(model, [good])[0])


def test_one_in_a_branch_is_guarded_too():
    branch = "{name} () => (int64[n] {name}) {{ {name} = {body} }}".format
    body = (
        f"y = If<then_branch = {branch(name='a', body='Div(x, minus)')}, "
        f"else_branch = {branch(name='b', body='Neg(x)')}>(flag)"
    )
    model = models.model("(int64[n] x, bool flag) => (int64[n] y)", body, minus=np.int64(-1))
    with asynctrt.open_blocking(model, device="cpu") as pool:
        with pytest.raises(InputError, match="the least one by -1"):
            pool.infer({"x": [-(2**63)], "flag": True})
        assert pool.infer({"x": [6], "flag": True})["y"].tolist() == [-6]


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("y = Div(x, minus)", 1),
        ("y = Div(two, x)", 1),
        ("y = Div(x, two)", 0),
        ("s = Shape(x) y = Div(s, s)", 0),
        ("f = Cast<to = 1>(x) g = Div(f, f) y = Cast<to = 7>(g)", 0),
    ],
)
def test_only_divisions_that_a_request_can_spoil_are_guarded(body, count):
    constants = {"minus": np.int64(-1), "two": np.int64(2)}
    model = models.model("(int64[n] x) => (int64[n] y)", body, **constants)
    assert len(trapping_divisions(ir_model.read(onnx.load_from_string(model)))) == count
