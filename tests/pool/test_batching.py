"""Merging, splitting and padding, and the check that allows them."""

import numpy as np
import pytest

import asynctrt
from asynctrt import InputError, ModelError
from tests import models
from tests.models import D, rows, rowwise
from tests.pool.checks import assert_all_doubled, assert_doubled

pytestmark = pytest.mark.anyio

COUNT = "shape = Shape<end = 1>(x) count = Cast<to = 1>(shape) "
SUM_OF_ALL = rowwise("y = ReduceSum<keepdims = 0>(x)", "float")
DEPENDENT = {
    "faint mean": (
        rowwise(
            "mean = ReduceMean(x) faint = Mul(mean, k) y = Add(x, faint)",
            k=np.float32(1e-4),
        ),
        "the other rows",
    ),
    "maximum": (rowwise("top = ReduceMax(x) y = Sub(x, top)"), "the other rows"),
    "only when large": (
        rowwise("top = ReduceMax(x) k = Max(top, ten) y = Div(x, k)", ten=np.float32(10)),
        "the other rows",
    ),
    "batch size": (rowwise(COUNT + "y = Div(x, count)"), "the size of the batch"),
    "faint position": (
        rowwise(
            "shape = Shape(x) steps = Expand(k, shape) place = CumSum(steps, zero) "
            "y = Add(x, place)",
            k=np.float32([1e-5]),
            zero=np.int64(0),
        ),
        "its position",
    ),
    "one answer for all": (SUM_OF_ALL, "cannot be split by row"),
}


def softmax_over_rows(x):
    exponent = np.exp(x - x.max(axis=0))
    return exponent / exponent.sum(axis=0)


async def test_waiting_requests_merge(open_pool):
    async with open_pool(D, streams=1) as pool:
        assert pool.batching, pool.batching
        await assert_all_doubled(pool, [rows(i) for i in range(20)])
        assert (pool.statistics().requests, pool.statistics().batches) == (20, 3)


async def test_mixed_shapes_do_not_break_batches_up(open_pool):
    async with open_pool(models.double("n, w"), shapes={"x": ((1, 2), (8, 8))}) as pool:
        await assert_all_doubled(pool, [rows(i, width=(2, 5, 8)[i % 3]) for i in range(24)])
        assert pool.statistics().batches == 3


async def test_too_many_rows_are_split_and_rejoined(open_pool):
    async with open_pool(D) as pool:
        await assert_all_doubled(pool, [rows(1, 3), rows(2, 50), rows(3, 3)])
        assert pool.statistics().batches == 7


async def test_a_fixed_batch_is_padded(open_pool):
    async with open_pool(models.double("4, 4")) as pool:
        await assert_all_doubled(pool, [rows(i) for i in range(5)])
        assert (pool.max_batch, pool.statistics().batches) == (4, 2)


async def test_zero_rows_are_refused_unless_the_range_has_them(open_pool):
    empty = np.zeros((0, 4), np.float32)
    async with open_pool(D) as pool:
        with pytest.raises(InputError, match="at least one row"):
            await pool.infer(empty)
    async with open_pool(D, shapes={"x": ((0, 4), (8, 4))}) as pool:
        assert pool.batching, pool.batching
        await assert_all_doubled(pool, [rows(1), empty, empty, rows(2)])


async def test_softmax_over_rows_answers_each_request_as_if_alone(open_pool):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(count, 4)).astype(np.float32) for count in (1, 3, 2, 8, 3)]
    async with open_pool(models.SOFTMAX_OVER_ROWS) as pool:
        assert not pool.batching
        assert "'y' changes with the other rows" in pool.batching.reason
        for x, request in [(x, pool.submit(x)) for x in arrays]:
            y = (await request.result())["y"]
            np.testing.assert_allclose(y, softmax_over_rows(x), rtol=1e-5)
        with pytest.raises(InputError, match=r"\(9, 4\).*batching is off.*other rows"):
            await pool.infer(rows(1, 9))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("name", DEPENDENT)
@pytest.mark.parametrize("by_graph", [True, False])
async def test_the_check_finds_dependence(open_pool, name, by_graph, request):
    model, reason = DEPENDENT[name]
    if not by_graph:
        request.getfixturevalue("no_graph")
    async with open_pool(model, batching="declared", streams=1) as pool:
        assert not pool.batching
        assert reason in pool.batching.reason
        assert ("node that makes" in pool.batching.reason) == by_graph


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("word", [None, "declared", True])
async def test_without_a_graph_only_the_users_word_merges(open_pool, no_graph, word, caplog):
    caplog.set_level("INFO", "asynctrt")
    async with open_pool(models.D, batching=word, streams=1) as pool:
        assert bool(pool.batching) == bool(word)
    assert caplog.text.count("merged on your word" if word else "pass batching=True") == 1


async def test_with_batching_off_nothing_is_merged_split_or_padded(open_pool):
    async with open_pool(models.double("4, 4"), batching=False) as pool:
        assert str(pool.batching) == "off: batching=False was passed"
        for count in (1, 5):
            with pytest.raises(InputError, match="neither split nor padded"):
                await pool.infer(rows(1, count))
        await assert_all_doubled(pool, [rows(i, 4) for i in range(3)])
        assert pool.statistics().batches == 3


async def test_one_row_a_launch_is_split_only_on_request(open_pool):
    async with open_pool(models.double("1, 4"), max_batch=1) as pool:
        with pytest.raises(InputError, match="pass batching=True"):
            await pool.infer(rows(1, 3))
    async with open_pool(models.double("1, 4"), max_batch=1, batching=True) as pool:
        assert_doubled(await pool.infer(rows(1, 3)), rows(1, 3))


async def test_with_scalars_alone_there_are_no_rows(open_pool):
    model = models.model("(float x, float k) => (float y)", "y = Mul(x, k)")
    async with open_pool(model) as pool:
        assert "no input has rows" in pool.batching.reason
        assert (await pool.infer({"x": 2, "k": 3}))["y"] == 6
    with pytest.raises(ModelError, match=r"batching=True is impossible.*scalar"):
        async with open_pool(model, batching=True):
            pass


async def test_forced_batching_never_cuts_up_an_output_that_has_no_rows(open_pool):
    flat = rowwise("y = Reshape(x, all)", "float[k]", all=np.array([-1]))
    arrays = [rows(1), rows(2, 3), rows(3, 2)]
    async with open_pool(flat, batching=True) as pool:
        for x, request in [(x, pool.submit(x)) for x in arrays]:
            np.testing.assert_array_equal((await request.result())["y"], x.ravel())
        np.testing.assert_array_equal((await pool.infer(rows(4, 2)))["y"], rows(4, 2).ravel())
        with pytest.raises(ModelError, match="cannot be split"):
            await pool.infer(rows(5, 9))


async def test_a_value_that_fails_a_launch_fails_only_its_own_request():
    table = np.arange(10, dtype=np.float32) * 3
    lookup = models.model("(int64[n] x) => (float[n] y)", "y = Gather(table, x)", table=table)
    async with asynctrt.open_pool(lookup, device="cpu", streams=1) as pool:
        first, bad, last = (pool.submit(x) for x in ([1, 2], [99], [3]))
        with pytest.raises(InputError, match="out of data bounds"):
            await bad.result()
        assert (await first.result())["y"].tolist() == [3, 6]
        assert (await last.result())["y"].tolist() == [9]
        assert pool.statistics().batches == 1


async def test_outputs_of_data_dependent_size_run_unbatched_on_the_cpu():
    async with asynctrt.open_pool(models.NON_ZERO, device="cpu") as pool:
        assert not pool.batching
        assert (await pool.infer([0, 3, 0, 5]))["y"].tolist() == [[1, 3]]
        assert (await pool.infer([0, 0]))["y"].shape == (1, 0)
