"""What `precision="fp16"` converts, and what it keeps."""

import anyio
import numpy as np
import onnx
import pytest

from asynctrt import InputError
from asynctrt.findings import Findings
from asynctrt.graph.rewriter import Rewriter
from tests import models
from tests.pool.checks import assert_close
from tests.pool.conftest import ON_A_GPU

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

F = np.float32
EYE, LAST = np.eye(4, dtype=F), np.int64([-1])


def after_a_product(body, output="float[n, 4]", **constants):
    return models.rowwise(f"h = MatMul(x, eye) {body}", output, eye=EYE, **constants)


def norm(square):
    return after_a_product(
        f"m = ReduceMean(h, last) d = Sub(h, m) p = {square} v = ReduceMean(p, last) "
        "e = Add(v, eps) s = Sqrt(e) o = Div(d, s) y = MatMul(o, eye)",
        last=LAST,
        two=F(2),
        eps=F(1e-12),
    )


ONES = np.ones(4, F)
CASES = {
    "norm by Pow": (norm("Pow(d, two)"), [400, 1, 2, 3]),
    "norm by Mul": (norm("Mul(d, d)"), [400, 1, 2, 3]),
    "norm of a constant row": (norm("Pow(d, two)"), [1, 1, 1, 1]),
    "large variance": (
        after_a_product("y = BatchNormalization(h, g, b, b, v)", g=ONES, b=0 * ONES, v=1e6 * ONES),
        [1000] * 4,
    ),
    "large constant": (after_a_product("a = Mul(h, k) y = Div(a, k)", k=F(1e6)), [1, 2, 3, 4]),
    "tiny constant": (after_a_product("y = Mul(h, k)", k=F(1e-9)), [1, 2, 3, 4]),
    "large weights": (after_a_product("y = MatMul(h, w)", w=EYE * 2.0**20), [1, 2, 3, 4]),
    "large input": (
        models.rowwise("a = Mul(x, k) y = MatMul(a, eye)", k=F(1e-3), eye=EYE),
        [1e6] * 4,
    ),
    "exponential": (after_a_product("a = Exp(h) y = Log(a)"), [20, 1, 2, 3]),
    "to an integer": (
        after_a_product("a = Mul(h, k) y = Cast<to = 6>(a)", "int32[n, 4]", k=F(1001)),
        [3, 5, 7, 9],
    ),
    "sizes from the shape": (
        after_a_product(
            "s = Shape(h) f = Cast<to = 1>(s) g = Mul(f, k) r = Floor(g) z = Cast<to = 7>(r) "
            "y = Resize(h, , , z)",
            "float[n, m]",
            k=F([1, 1025.25]),
        ),
        [1, 2, 3, 4],
    ),
}


@ON_A_GPU
@pytest.mark.parametrize("name", CASES)
async def test_the_answer_is_within_a_hundredth(open_pool, name):
    model, row = CASES[name]
    (expected,) = await anyio.to_thread.run_sync(models.alone, model, [{"x": F([row])}])
    async with open_pool(model, precision="fp16", streams=1, graphs=False) as pool:
        y = (await pool.infer(F([row])))["y"]
    allowed = np.abs(expected["y"]).max() / 100 if y.dtype == F else 0
    assert_close(y, expected["y"], rtol=0, atol=allowed)


def converted(model):
    result = onnx.load_from_string(
        Rewriter(Findings(), "fp16", for_gpu=True).rewrite(onnx.load_from_string(model))
    )
    onnx.checker.check_model(result, full_check=True)
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in result.graph.initializer}


@pytest.mark.parametrize("name", CASES)
def test_the_product_is_still_converted(anyio_backend, name):
    assert converted(CASES[name][0])["eye"].dtype == np.float16


def test_quantisation_scales_keep_their_type(anyio_backend):
    model = after_a_product(
        "q = QuantizeLinear(h, scale, zero) d = DequantizeLinear(q, scale, zero) y = MatMul(d, w)",
        scale=F(0.1234567),
        zero=np.int8(0),
        w=EYE,
    )
    found = converted(model)
    assert (found["scale"], found["scale"].dtype, found["w"].dtype) == (F(0.1234567), F, F)


def test_branches_that_read_an_input_pass_the_checker(anyio_backend):
    model = models.model(
        "(float[n, 4] x, bool c) => (float[n, 4] y)",
        "y = If<then_branch = a () => (float[n, 4] p) { p = MatMul(x, w) }, "
        "else_branch = b () => (float[n, 4] q) { t = MatMul(x, w) q = Neg(t) }>(c)",
        w=EYE,
    )
    assert converted(model)["w"].dtype == np.float16


@ON_A_GPU
async def test_a_refit_with_weights_that_do_not_fit_is_refused(open_pool):
    model = models.rowwise("y = MatMul(x, w)", w=EYE)
    async with open_pool(model, precision="fp16", refittable=True, streams=1) as pool:
        with pytest.raises(InputError, match="do not fit in fp16"):
            await pool.refit({"w": EYE * 1e6})
        await pool.refit({"w": EYE * 3})
        assert (await pool.infer([[1, 2, 3, 4]]))["y"].tolist() == [[3, 6, 9, 12]]
