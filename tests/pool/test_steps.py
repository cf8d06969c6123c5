"""The steps of `asynctrt.steps`."""

import pickle

import numpy as np
import pytest

import asynctrt
from asynctrt import Buckets, InputError, ModelError, steps
from asynctrt.backends.cpu import CpuBackend
from examples import gpt2
from tests import models
from tests.sequences.models import CACHE, gpt2_weights
from tests.step_models import (
    BEST,
    LENGTHS,
    MEAN,
    OPSETS,
    PIXELS,
    POOLED,
    SCALE,
    TABLE,
    at_opset,
    embedding,
    negating,
)

pytestmark = pytest.mark.anyio

PROVEN = "the graph keeps rows independent"
TOP_TWO = {"after": {"y": steps.top_k(2)}}


def image(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def text(length, shown=None):
    mask = np.arange(length) < (length if shown is None else shown)
    return {"ids": np.arange(length)[None] % 50, "mask": mask[None].astype(np.int64)}


@pytest.mark.parametrize(
    ("shape", "element", "order"),
    [
        ("n, 3, 5, 6", "float", (0, 3, 1, 2)),
        ("n, 5, 6, 3", "float", (0, 1, 2, 3)),
        ("n, 3, 5, 6", "float16", (0, 3, 1, 2)),
        ("1, 3, 5, 6", "float", (0, 3, 1, 2)),
    ],
)
async def test_pixels_reach_the_model_in_its_layout(open_pool, shape, element, order):
    async with open_pool(negating(shape, element), **PIXELS) as pool:
        assert (pool.inputs["x"].dtype, pool.inputs["x"].max_shape) == (np.uint8, (8, 5, 6, 3))
        assert PROVEN in pool.batching.reason
        y = (await pool.infer(x := image(3, 5, 6, 3)))["y"]
        assert y.dtype == {"float": np.float32, "float16": np.float16}[element]
        assert y.tolist() == (-(x - np.array(MEAN)) * SCALE).transpose(order).tolist()


@pytest.mark.parametrize("shape", ["n, 1, 5, 6", "n, 5, 6, 1"])
async def test_grey_pixels(open_pool, shape):
    async with open_pool(negating(shape), before={"*": steps.pixels(128, 0.5)}) as pool:
        y = (await pool.infer(x := image(2, 5, 6, 1)))["y"]
        assert y.ravel().tolist() == ((128.0 - x) / 2).ravel().tolist()


async def test_free_sides_keep_their_names(open_pool):
    sides = {"h": (2, 8), "w": (2, 16)}
    async with open_pool(negating("n, 3, h, w"), axes=sides, buckets=False, **PIXELS) as pool:
        spec = pool.inputs["x"]
        assert (spec.axis_names, spec.max_shape) == (("n", "h", "w", ""), (8, 8, 16, 3))
        assert (await pool.infer(image(1, 5, 7, 3)))["y"].shape == (1, 3, 5, 7)


async def test_a_convolution_shows_where_the_channels_are(open_pool):
    convolving = models.model(
        "(float[n, 4, 5, 3] x) => (float[n, 1, 5, 3] y)",
        "y = Conv(x, k)",
        k=np.ones((1, 4, 1, 1), np.float32),
    )
    async with open_pool(convolving, before={"x": steps.pixels()}) as pool:
        y = (await pool.infer(x := image(1, 5, 3, 4)))["y"]
        assert y[0, 0].tolist() == x[0].sum(-1).tolist()


@pytest.mark.parametrize("opset", OPSETS)
async def test_pixels_and_top_k_at_any_opset(open_pool, opset):
    model = at_opset(opset, negating("n, 3, 5, 6"))
    x = np.random.default_rng(0).permutation(180).astype(np.uint8).reshape(2, 5, 6, 3)
    scores = (-(x - np.array(MEAN)) * SCALE).transpose(0, 3, 1, 2)
    async with open_pool(model, after={"y": steps.top_k(2, axis=-2)}, **PIXELS) as pool:
        shapes = {name: spec.shape for name, spec in pool.outputs.items()}
        assert shapes == {"y": (-1, 3, 2, 6), "y.indices": (-1, 3, 2, 6)}
        assert PROVEN in pool.batching.reason
        found = await pool.infer(x)
        assert found["y.indices"].tolist() == np.argsort(-scores, 2)[:, :, :2].tolist()
        assert found["y"].tolist() == (-np.sort(-scores, 2))[:, :, :2].tolist()


@pytest.mark.parametrize("opset", OPSETS)
async def test_mean_pool_at_any_opset_is_padded(open_pool, opset):
    async with open_pool(at_opset(opset, embedding()), **POOLED) as pool:
        assert pool.outputs["y"].shape == (-1, 6)
        assert PROVEN in pool.batching.reason
        assert "the graph shows that this keeps the answer" in pool.buckets.reason
        mean = TABLE[:3].mean(0)
        for request in (text(3), text(5, shown=3)):
            y = (await pool.infer(request))["y"]
            np.testing.assert_allclose(y, [mean / np.linalg.norm(mean)], rtol=1e-5)
        assert (await pool.infer(text(5, shown=0)))["y"].tolist() == [[0] * 6]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("normalize", "wanted"), [(False, 30000), (True, 6**-0.5)])
async def test_mean_pool_does_not_overflow(open_pool, dtype, normalize, wanted):
    model, after = embedding(np.full((50, 6), 30000, dtype)), steps.mean_pool("mask", normalize)
    async with open_pool(model, axes=LENGTHS, after={"y": after}, precision="fp16") as pool:
        y = (await pool.infer(text(32)))["y"]
        assert y.dtype == dtype
        np.testing.assert_allclose(y, wanted, rtol=1e-3)


@pytest.mark.parametrize("buckets", [None, Buckets([8, 16], {"x": 0})], ids=["found", "asked"])
async def test_top_k_never_returns_padding(open_pool, buckets):
    axes = {} if buckets else {"w": (2, 16)}
    async with open_pool(negating("n, w"), axes=axes, buckets=buckets, **TOP_TWO) as pool:
        assert "top_k could choose the padding along axis 1 of 'x'" in pool.buckets.reason
        found = await pool.infer(np.float32([[3, 1, 2]]))
        assert (found["y"].tolist(), found["y.indices"].tolist()) == ([[-1, -2]], [[1, 2]])


async def test_inexact_padding_of_a_ranked_axis_is_refused(open_pool):
    inexact = Buckets([8, 16], {"x": 0}, exact=False)
    with pytest.raises(ModelError, match=r"could choose the padding.*leave that axis out"):
        async with open_pool(negating("n, w"), buckets=inexact, **TOP_TWO):
            pass


def test_an_engine_remembers_its_ranked_axis(simulated):
    plan = models.engine(negating("n, w"), axes={"w": (2, 16)}, **TOP_TWO)
    with pytest.raises(ModelError, match="could choose the padding"):
        asynctrt.open_blocking(plan, buckets=Buckets([8, 16], {"x": 0}, exact=False))


def test_buckets_are_refused_if_the_graph_cannot_be_read(no_graph):
    with pytest.raises(ModelError, match="cannot be read to rule that out"):
        asynctrt.open_blocking(negating("n, w"), device="cpu", buckets=Buckets([8]), **TOP_TWO)


async def test_another_axis_than_the_ranked_one_is_padded(open_pool):
    axes, buckets = {"w": (2, 4)}, Buckets([8], {"x": 0}, exact=False, trim={"*": 1})
    async with open_pool(negating("n, h, w"), axes=axes, buckets=buckets, **TOP_TWO) as pool:
        assert pool.buckets
        found = await pool.infer(np.float32([[[3, 1, 2], [4, 6, 5]]]))
        assert found["y.indices"].tolist() == [[[1, 2], [0, 2]]]
    async with open_pool(embedding(), axes=LENGTHS, **TOP_TWO) as pool:
        assert "the graph shows that this keeps the answer" in pool.buckets.reason
        assert (await pool.infer(text(3)))["y"][0].tolist() == np.sort(TABLE[:3])[:, :3:-1].tolist()


@pytest.mark.parametrize("step", [steps.top_k(2), BEST], ids=["top_k", "ArgMax"])
def test_a_choice_may_tip_if_the_graph_keeps_rows_apart(monkeypatch, step):
    def other_kernels_for_one_row(self, arrays, values):
        *scores, places = run(self, arrays, values)
        return [*scores, (places + (len(places) == 1)) % 8]

    run = CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", other_kernels_for_one_row)
    model = models.rowwise("a = Neg(x) y = Concat<axis = 1>(x, a)", "float[n, 8]")
    with asynctrt.open_blocking(model, device="cpu", after={"y": step}) as pool:
        assert PROVEN in pool.batching.reason


@pytest.mark.parametrize(("axis", "is_padded"), [(-1, True), (1, False)])
def test_a_decoder_is_padded_unless_top_k_would_see_that(axis, is_padded):
    model = gpt2.export(gpt2_weights(1, 64, 50), np.float32)
    ranking = {"logits": steps.top_k(2, axis)}
    options = {"state": CACHE, "axes": {"length": (2, 8), "past": (0, 16)}, "after": ranking}
    with asynctrt.open_blocking(model, device="cpu", **options) as pool:
        assert bool(pool.buckets) == is_padded, pool.buckets
        assert ("top_k could choose the padding" in pool.buckets.reason) != is_padded


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (models.D, PIXELS, r"before input 'x'.*\(n, 3, h, w\).*takes float32 of shape \(n, 4\)"),
        (negating("n, 1, 5, 6"), PIXELS, r"\(n, 3, h, w\).*\(n, 1, 5, 6\); give one number"),
        (negating("n, c, 64, 64"), PIXELS, "does not show where its channels are"),
        (models.identity("uint8"), PIXELS, "leave the step out"),
        (models.D, {"after": {"y": steps.top_k(5)}}, r"\(n, 5\).*only float32 of shape \(n, 4\)"),
        (models.D, {"after": {"y": steps.top_k(1, 2)}}, r"needs an axis 2.*\(n, 4\)"),
        (models.identity("bool"), TOP_TWO, "it ranks floats.*gives bool"),
        (negating("n, w"), TOP_TWO | {"axes": {"w": (1, 8)}}, r"\(1, 1\).*raise the least length"),
        (models.D, {"after": {"y": steps.mean_pool("x")}}, r"\(n, length, width\).*\(n, 4\)"),
        (embedding(), {"after": {"y": steps.mean_pool("m")}}, r"'m' too.*\['ids', 'mask', 'y'\]"),
        (models.D, {"after": {"z": steps.top_k(1)}}, r"after= names 'z'.*outputs are \['y'\]"),
        (models.D, {"after": {"y": [steps.top_k(2)] * 2}}, "gives 'y.indices', but a tensor has"),
        (at_opset(6, models.D), TOP_TWO, "steps need opset 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_that_does_not_fit_fails_at_build(simulated, model, options, message):
    with pytest.raises(ModelError, match=message):
        models.engine(model, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: steps.pixels("128"), "finite number"),
        (lambda: steps.pixels([]), "finite number"),
        (lambda: steps.pixels([1, [2]]), "finite number"),
        (lambda: steps.pixels(scale=float("nan")), "finite number"),
        (lambda: steps.pixels([1, 2], [1, 2, 3]), "as many means as scales"),
        (lambda: steps.top_k(0), "from 1 to 3840"),
        (lambda: steps.top_k(3841), "TensorRT's limit"),
        (lambda: steps.top_k(2.0), "must be an integer"),
        (lambda: steps.mean_pool(None), "must be a name"),
        (lambda: steps.mean_pool("mask", 1), "True or False"),
        (lambda: asynctrt.build(models.D, after=steps.top_k(1)), "must map tensors' names"),
        (lambda: asynctrt.build(models.D, after={"y": steps.top_k}), "not a function"),
        (lambda: asynctrt.build(models.D, after={"y": steps.pixels()}), "pass that in before="),
        (lambda: asynctrt.build(models.D, before={"x": steps.top_k(1)}), "pass that in after="),
    ],
)
def test_a_bad_argument(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_steps_pickle():
    given = [steps.pixels(np.float32(MEAN), 2), steps.top_k(3), steps.mean_pool("mask")]
    assert pickle.loads(pickle.dumps(given)) == given
