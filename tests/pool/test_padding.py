"""Padding where that keeps the answer, and only there."""

import re

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import Buckets, InputError, Tensor
from asynctrt.admission.layouts import MANY_SHAPES
from tests import models
from tests.foreign import off_the_loop
from tests.models import rows
from tests.pool.checks import answers, assert_as_alone
from tests.pool.conftest import ON_A_GPU

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

ONE = np.int64([1])
TEXT = "(float[n, length] x, float[n, length] mask) => (float[n, 1] y)"
SUMS = "kept = Mul(x, mask) total = ReduceSum(kept, one) count = ReduceSum(mask, one) "
MASKED_MEAN = models.model(TEXT, SUMS + "y = Div(total, count)", one=ONE)
READS_THE_LAST = models.model(
    TEXT, SUMS + "last = Gather<axis = 1>(kept, end) y = Add(total, last)", one=ONE, end=-ONE
)
MEAN = models.model("(float[n, t] x) => (float[n, 1] y)", "y = ReduceMean(x, one)", one=ONE)
RANGE = {"length": (1, 64)}


def sentences(lengths):
    return [{"x": rows(0, 1, n) + 1, "mask": np.ones((1, n), np.float32)} for n in lengths]


@pytest.mark.parametrize("from_engine", [False, True])
async def test_a_masked_model_is_padded_with_only_its_range_given(open_pool, target, from_engine):
    given, model, options = sentences(range(1, 65)), MASKED_MEAN, {"axes": RANGE}
    if from_engine and target != "cpu":
        model, options = (
            await anyio.to_thread.run_sync(lambda: models.engine(model, axes=RANGE)),
            {},
        )
    async with open_pool(model, max_batch=32, streams=1, **options) as pool:
        assert (
            "'x' and 1 more is padded to [16, 32, 48, 64]; the graph shows" in pool.buckets.reason
        )
        found = await answers(pool, given)
        assert pool.statistics().batches == 4
        with pytest.raises(InputError, match=r"\(1, 65\) is outside"):
            await pool.infer(sentences([65])[0])
    await assert_as_alone(MASKED_MEAN, given, found)


async def test_a_mask_alone_is_not_proof_and_many_shapes_bring_one_warning(open_pool, caplog):
    given = sentences(range(1, MANY_SHAPES + 3))
    async with open_pool(READS_THE_LAST, axes=RANGE, streams=1) as pool:
        assert str(pool.buckets) == (
            "off: padding changes output 'y', at the Gather node that makes 'last'"
        )
        found = await answers(pool, given[: MANY_SHAPES - 1])
        assert "Buckets" not in caplog.text
        found += await answers(pool, given[MANY_SHAPES - 1 :])
    await assert_as_alone(READS_THE_LAST, given, found)
    (line,) = re.findall(r"buckets=(asynctrt.Buckets\(.*\))", caplog.text)
    async with open_pool(READS_THE_LAST, buckets=eval(line, {"asynctrt": asynctrt})) as pool:
        assert "[16, 32, 48, 64]; exact=False" in pool.buckets.reason


@pytest.mark.parametrize(
    ("kind", "hiding", "shown", "hidden"),
    [
        (
            "int64",
            "f = Cast<to = 1>(mask) off = Sub(f, unit) b = Mul(off, far) s = Add(x, b)",
            1,
            0,
        ),
        ("bool", "low = Neg(far) s = Where(mask, low, x)", False, True),
        ("float", "s = Add(x, mask)", 0, -1e9),
    ],
    ids=["ones show", "true hides", "added"],
)
async def test_attention_under_each_kind_of_mask(open_pool, kind, hiding, shown, hidden):
    model = models.model(
        f"(float[n, length] x, {kind}[n, length] mask) => (float[n, length] y)",
        f"{hiding} y = Softmax(s)",
        unit=np.float32(1),
        far=np.float32(1e9),
    )
    patterns = [[[1, 1, 1]], [[1, 0, 1, 1, 0]], [[0, 0, 0]], [[1, 1], [0, 0]]]
    masks = [np.where(p, shown, hidden).astype("f" if kind == "float" else kind) for p in patterns]
    given = [{"x": rows(0, *mask.shape) + 1, "mask": mask} for mask in masks]
    async with open_pool(model, axes=RANGE, streams=1, graphs=False) as pool:
        found = await answers(pool, given)
        assert pool.statistics().batches == 1
    await assert_as_alone(model, given, found)


async def test_with_no_input_for_a_sentinel_a_row_that_is_wholly_hidden_is_not_padded(open_pool):
    model = models.model(
        "(uint8[n, length] x, bool[n, length] mask) => (float[n, length] y)",
        "f = Cast<to = 1>(x) s = Where(mask, f, least) y = Softmax(s)",
        least=np.finfo(np.float32).min,
    )
    masks = [np.bool_(p) for p in ([[1, 1, 1]], [[1, 0, 1, 1, 0]], [[0, 0, 0]], [[1, 1], [0, 0]])]
    given = [{"x": np.uint8(mask) + 1, "mask": mask} for mask in masks]
    async with open_pool(model, axes=RANGE, streams=1, graphs=False) as pool:
        found = await answers(pool, given)
        assert pool.statistics().batches == 3
    await assert_as_alone(model, given, found)


@ON_A_GPU
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("options", [{}, {"batching": False}], ids=str)
async def test_a_mask_on_the_gpu_that_hides_a_whole_row(open_pool, on_device, options):
    model = models.model(
        "(float[n, length] x, float[n, length] mask) => (float[n, length] y)",
        "s = Add(x, mask) y = Softmax(s)",
    )
    patterns = [[[1, 1, 1]], [[0, 0, 0]], [[1, 0]], [[1, 1], [0, 0]], [[0] * 16]]
    patterns += [] if options else [[[1, 1, 0]] * 9 + [[0, 0, 0]] * 2]  # It is cut across batches.
    masks = [np.where(pattern, 0, -1e9).astype("f") for pattern in patterns]
    given = [{"x": rows(0, *mask.shape) + 1, "mask": mask} for mask in masks]
    sent = [
        inputs | {"mask": off_the_loop(Tensor.from_numpy(inputs["mask"]).to, "cuda")}
        for inputs in given
    ]
    async with open_pool(model, axes=RANGE, streams=1, **options) as pool:
        assert pool.buckets
        requests = [pool.submit(inputs, on_device=on_device) for inputs in sent]
        found = [await request.result() for request in requests]
        assert options or pool.statistics().batches < len(given)
    found = [{"y": off_the_loop(own["y"].numpy)} for own in found] if on_device else found
    await assert_as_alone(model, given, found)


@pytest.mark.parametrize("buckets", [None, Buckets([4, 8], {"x": 0})], ids=["own", "given"])
async def test_padding_that_shows_only_in_a_request_of_several_rows(open_pool, buckets):
    model = models.model("(float[n, t] x) => (float[k] y)", "y = Reshape(x, all)", all=-ONE)
    async with open_pool(model, axes={"t": (1, 8)}, buckets=buckets, graphs=False) as pool:
        assert (await pool.infer(rows(0, 2, 3)))["y"].tolist() == [0, 1, 2, 3, 4, 5]


async def test_false_never_pads(open_pool, caplog):
    async with open_pool(MASKED_MEAN, axes=RANGE, buckets=False, streams=1) as pool:
        assert str(pool.buckets) == "off: buckets=False was passed"
        await answers(pool, sentences([3, 4, 5]))
        assert pool.statistics().batches == 3


@pytest.mark.parametrize("by_graph", [True, False])
async def test_buckets_that_would_change_the_answer(open_pool, caplog, by_graph, request):
    options = {}
    if not by_graph:
        request.getfixturevalue("no_graph")
        options = {"shapes": {"x": ((1, 1), (8, 8))}}
    async with open_pool(MEAN, buckets=Buckets([4, 8], {"x": 0}), **options) as pool:
        assert (await pool.infer([[2, 4]]))["y"] == 3
        assert not pool.buckets
    assert re.search("exact shapes.*padding changes output 'y'.*exact=False", caplog.text)
    async with open_pool(MEAN, buckets=Buckets([4, 8], {"x": 0}, exact=False)) as pool:
        assert (await pool.infer([[2, 4]]))["y"] == 1.5


def along_t(body, **constants):
    return models.model("(float[n, 1, t] x) => (float[n, 1, u] y)", body, **constants)


KERNEL = np.float32([[[1, 2, 4]]])
FOLLOWING = {
    "twice": along_t("y = Resize(x, , k)", k=np.float32([1, 1, 2])),
    "half": along_t("y = Conv<strides = [2], pads = [1, 1]>(x, k)", k=KERNEL),
    "a third": along_t("y = Conv<strides = [3]>(x, k)", k=KERNEL),
    "two fewer": along_t("y = Conv(x, k)", k=KERNEL),
}


@pytest.mark.parametrize("name", FOLLOWING)
@pytest.mark.parametrize(
    "buckets", [None, Buckets([8, 16], {"x": 0}, 2, {"y": 2})], ids=["own", "given"]
)
async def test_an_output_is_trimmed_in_proportion(open_pool, name, buckets):
    given = [{"x": rows(0, 1, length)[None]} for length in range(3, 17)]
    options = {"buckets": buckets} if buckets else {"axes": {"t": (3, 16)}}
    async with open_pool(FOLLOWING[name], **options, streams=1, graphs=False) as pool:
        assert pool.buckets, pool.buckets
        found = await answers(pool, given)
        assert pool.statistics().batches == 2
    await assert_as_alone(FOLLOWING[name], given, found)


async def test_a_model_that_rounds_to_its_stride_is_cut_back_to_the_requests_length(open_pool):
    model = along_t(
        "h = Conv<strides = [4]>(x, one) y = Resize(h, , k)",
        one=np.float32([[[1]]]),
        k=np.float32([1, 1, 4]),
    )
    async with open_pool(model, buckets=Buckets([8, 16], {"x": 0}, 2, exact=False)) as pool:
        assert (await pool.infer(rows(0, 1, 12)[None]))["y"].shape == (1, 1, 12)


PAGES = [(3, 5), (4, 4), (8, 2), (7, 7), (2, 3), (5, 8)]


@pytest.mark.parametrize(
    ("options", "batches"),
    [
        ({"buckets": Buckets([4, 8], {"x": 0}, axis=(2, 3))}, 4),
        ({"buckets": Buckets([[1, 8], [4, 8]], {"x": 0}, axis=(2, 3))}, 2),
        ({"axes": {"h": (1, 8), "w": (1, 8)}}, 1),
        ({"axes": {"h": (1, 8), "w": (1, 8)}, "buckets": Buckets(exact=False)}, 1),
    ],
    ids=range(4),
)
async def test_height_and_width_together(open_pool, options, batches):
    model = models.model(
        "(float[n, 1, h, w] x) => (float[n, 1, a, b] y)",
        "y = Conv<strides = [1, 2], pads = [1, 1, 1, 1]>(x, k)",
        k=np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3),
    )
    given = [{"x": rows(0, *page)[None, None]} for page in PAGES]
    async with open_pool(model, **options, streams=1, graphs=False) as pool:
        found = await answers(pool, given)
        assert pool.statistics().batches == batches
    await assert_as_alone(model, given, found)


async def test_a_swap_stops_and_resumes_the_pools_own_padding(open_pool):
    given = sentences([3, 4, 5])
    async with open_pool(MASKED_MEAN, axes=RANGE, streams=1, graphs=False) as pool:
        for model, pads in ((READS_THE_LAST, False), (MASKED_MEAN, True)):
            await pool.swap(model)
            assert bool(pool.buckets) == pads
            await assert_as_alone(model, given, await answers(pool, given))


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
async def test_a_refit_that_unmasks_the_padding_stops_it(open_pool):
    body = (
        "m = Add(mask, leak) shifted = Add(x, unit) kept = Mul(shifted, m) y = ReduceSum(kept, one)"
    )
    model = models.model(TEXT, body, one=ONE, leak=np.float32(0), unit=np.float32(1))
    async with open_pool(model, axes=RANGE, refittable=True) as pool:
        assert pool.buckets
        await pool.refit({"leak": np.float32(1)})
        assert "after a refit" in pool.buckets.reason
        assert (await pool.infer(sentences([2])[0]))["y"] == 10
