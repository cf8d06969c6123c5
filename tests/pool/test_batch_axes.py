"""Rows on any axis, inputs with none, and exports that are fixed at one."""

import re

import numpy as np
import pytest

from asynctrt import Buckets, InputError, ModelError
from asynctrt.admission import shared_inputs
from tests import models
from tests.foreign import on_gpu, values
from tests.pool.checks import answers, assert_as_alone

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

STEP = models.model(
    "(float[n, w] x, float[2, n, w] state) => (float[n, w] y, float[2, n, w] after)",
    "y = Add(x, x) after = Add(state, x)",
)


def step(value, count, width):
    x = models.rows(value, count, width)
    return {"x": x, "state": np.stack([x * 3, -x * 2])}


def assert_stepped(outputs, given):
    found = {name: a if isinstance(a, np.ndarray) else values(a) for name, a in outputs.items()}
    np.testing.assert_array_equal(found["y"], 2 * given["x"], strict=True)
    np.testing.assert_array_equal(found["after"], given["state"] + given["x"], strict=True)


@pytest.mark.parametrize("width", [4, 1 << 16])
async def test_requests_are_merged_cut_and_padded_along_each_tensors_own_axis(open_pool, width):
    shapes = {"x": ((1, width), (8, width)), "state": ((2, 1, width), (2, 8, width))}
    async with open_pool(STEP, shapes=shapes, streams=1) as pool:
        assert pool.batching
        for counts in ([1, 1, 1], [1] * 8, [2, 1, 19, 3]):
            given = [step(value, count, width) for value, count in enumerate(counts)]
            for request, inputs in [(pool.submit(inputs), inputs) for inputs in given]:
                assert_stepped(await request.result(), inputs)
            async with pool.map(iter(given)) as results:
                for inputs in given:
                    assert_stepped(await anext(results), inputs)
        assert pool.statistics().batches < pool.statistics().requests


async def test_with_inputs_and_outputs_on_the_device(open_pool):
    shapes = {"x": ((1, 4), (8, 4)), "state": ((2, 1, 4), (2, 8, 4))}
    async with open_pool(STEP, shapes=shapes, streams=1) as pool:
        given = [step(value, count, 4) for value, count in enumerate([1, 2, 11, 1, 3])]
        placed = [
            {name: on_gpu(a, pool.device) if n % 2 else a for name, a in inputs.items()}
            for n, inputs in enumerate(given)
        ]
        requests = [pool.submit(inputs, on_device=n < 3) for n, inputs in enumerate(placed)]
        for request, inputs in zip(requests, given, strict=True):
            assert_stepped(await request.result(), inputs)


async def test_with_the_first_axis_padded(open_pool):
    model = models.model(
        "(float[t, n] steps) => (float[t, n] doubled)", "doubled = Add(steps, steps)"
    )
    async with open_pool(model, buckets=Buckets([4, 8], {"steps": 0}, axis=0), streams=1) as pool:
        for widths in ([1, 1, 1, 1], [1, 2, 11, 1]):
            given = [models.rows(n, 2 + n, width) for n, width in enumerate(widths)]
            for request, x in [(pool.submit(x), x) for x in given]:
                np.testing.assert_array_equal((await request.result())["doubled"], 2 * x)
        assert pool.statistics().batches < pool.statistics().requests


@pytest.mark.parametrize("names", [("batch", "batch"), ("?", "?"), ("s0", "s0")], ids=str)
async def test_a_recurrent_step_batches_with_no_options(open_pool, names):
    model = models.recurrent_step(*names)
    given = [models.step_inputs(number) for number in range(16)]
    async with open_pool(model, streams=1) as pool:
        assert pool.batching, pool.batching
        assert re.search("rows on axis 1 +'after', 'state'", str(pool))
        found = await answers(pool, given)
        assert pool.statistics().batches == 2
    await assert_as_alone(model, given, found)


async def test_an_outputs_axis_is_found_from_the_graph(open_pool):
    async with open_pool(models.rowwise("y = Transpose(x)", "float[4, m]"), streams=1) as pool:
        given = [models.rows(value, count) for value, count in enumerate([1, 4, 2, 9])]
        for x, outputs in zip(given, await answers(pool, given), strict=True):
            np.testing.assert_array_equal(outputs["y"], x.T, strict=True)
        assert pool.statistics().batches == 2


async def test_steps_first_and_rows_second(open_pool):
    model = models.model("(float[t, r] x) => (float[t, r] y)", "y = CumSum(x, a)", a=np.int64(0))
    async with open_pool(model, axes={"t": (3, 3)}, streams=1) as pool:
        given = [models.rows(value, 3, 1) for value in range(8)]
        for x, outputs in zip(given, await answers(pool, given), strict=True):
            np.testing.assert_array_equal(outputs["y"], x.cumsum(0))
        assert pool.statistics().batches == 1


SCALED = models.model(
    "(float[n, 4] x, int64 sr) => (float[n, 4] y)", "k = Cast<to = 1>(sr) y = Mul(x, k)"
)


@pytest.mark.parametrize("shapes", [None, {"sr": ((2,), (2,), (3,))}, {"sr": ((), ())}], ids=str)
async def test_requests_merge_where_a_shared_input_is_equal(open_pool, shapes):
    given = [{"x": models.rows(n, 1 + 10 * (n == 5)), "sr": 2 + n % 2} for n in range(22)]
    async with open_pool(SCALED, shapes=shapes, streams=1) as pool:
        for inputs, outputs in zip(given, await answers(pool, given), strict=True):
            np.testing.assert_array_equal(outputs["y"], inputs["x"] * inputs["sr"])
        assert pool.statistics().batches == 5
        async with pool.map(iter(given), on_device=True) as results:
            for inputs in given:
                y = values((await anext(results))["y"])
                np.testing.assert_array_equal(y, inputs["x"] * inputs["sr"])


async def test_a_caller_who_overwrites_a_shared_input_harms_nobody(open_pool):
    async with open_pool(SCALED, streams=1) as pool:
        mine, x = np.array(2), on_gpu(models.rows(2), pool.device)
        first, second = (
            pool.submit({"x": models.rows(1), "sr": mine}),
            pool.submit({"x": x, "sr": 2}),
        )
        mine[...] = 7
        await first.result()
        np.testing.assert_array_equal((await second.result())["y"], 2 * models.rows(2))
        assert pool.statistics().batches == 1


async def test_a_shared_input_that_cannot_be_compared_runs_alone(open_pool):
    width = shared_inputs.MOST_BYTES // 4 + 1
    model = models.model(
        f"(float[n, 1] x, float[{width}] k) => (float[n, {width}] y)", "y = Mul(x, k)"
    )
    given = [{"x": np.float32([[n]]), "k": np.full(width, n + 1, np.float32)} for n in range(3)]
    async with open_pool(model, streams=1) as pool:
        assert [found["y"][0, -1] for found in await answers(pool, given)] == [0, 2, 6]
        assert pool.statistics().batches == 3


async def test_batch_axes_overrides_what_is_found(open_pool):
    model = models.model(
        "(float[n, 4] x, float[m, 4] keys) => (float[n, m] y)", "y = Gemm<transB = 1>(x, keys)"
    )
    keys = np.eye(4, dtype=np.float32)[:3]
    options = {"batch_axes": {"k*": None}, "axes": {"m": (3, 3)}}
    async with open_pool(model, **options, streams=1) as pool:
        found = await answers(pool, [{"x": models.rows(n), "keys": keys} for n in range(2)])
        assert [outputs["y"].tolist() for outputs in found] == [[[0, 1, 2]], [[1000, 1001, 1002]]]
        assert pool.statistics().batches == 1
    async with open_pool(models.ADD, batch_axes={"y": 1}, axes={"w": (2, 2)}) as pool:
        assert "cannot be split by row" in pool.batching.reason


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_axes": {"z": 0}}, r"names 'z'.*\['y', 'x'\]"),
        ({"batch_axes": {"x": 2}}, "axis 2, but it has 2"),
        ({"batch_axes": {"x": -1}}, "at least 0"),
        ({"batch_axes": {"y": None}}, "only an input"),
        ({"batch_axes": [1]}, "must map"),
        ({"axes": {"w": (1, 2)}}, r"names 'w'.*\['n'\]"),
        ({"axes": {"n": (3, 2)}}, "min <= opt <= max"),
        ({"axes": {"n": 3}}, r"must be \(min, max\)"),
    ],
    ids=str,
)
async def test_axis_options_that_cannot_work(open_pool, options, message):
    with pytest.raises((InputError, ModelError), match=message):
        async with open_pool(models.D, **options):
            pass


def fixed(body, x="1, 2, 3", y="1, 6", **constants):
    return models.model(f"(float[{x}] x) => (float[{y}] y)", body, **constants)


FREEABLE = {
    "flattened": fixed("y = Reshape(x, s)", s=np.int64([1, -1])),
    "rows folded into an axis": fixed(
        "a = Reshape(x, s) b = Softmax(a) y = Reshape(b, t)", s=np.int64([2, 3]), t=np.int64([1, 6])
    ),
    "rows folded into heads": fixed(
        "a = Transpose<perm = [1, 0, 2]>(x) b = Reshape(a, s) c = Transpose<perm = [1, 0, 2]>(b) "
        "d = Softmax<axis = 1>(c) y = Reshape(d, t)",
        s=np.int64([2, 3, 1]),
        t=np.int64([1, 6]),
    ),
    "a class token": fixed(
        "y = Concat<axis = 1>(token, x)", y="1, 3, 3", token=np.float32([[[1, 2, 3]]])
    ),
    "resized": fixed("y = Resize(x, , , s)", y="1, 2, 6", s=np.int64([1, 2, 6])),
    "free in name only": fixed("y = Reshape(x, s)", x="n, 2, 3", y="n, 6", s=np.int64([1, 6])),
}


@pytest.mark.parametrize("name", FREEABLE)
async def test_an_export_that_holds_one_row_is_freed(open_pool, name):
    given = [{"x": models.rows(n, 2, 3)[None] / 1000} for n in range(8)]
    async with open_pool(FREEABLE[name], streams=1) as pool:
        assert pool.batching, pool.batching
        declared = -1 if name == "free in name only" else 1
        assert (pool.inputs["x"].shape, pool.max_batch) == ((declared, 2, 3), 8)
        assert declared == -1 or pool.outputs["y"].shape[0] == 1
        found = await answers(pool, given)
        assert pool.statistics().batches == 1
    await assert_as_alone(FREEABLE[name], given, found)


@pytest.mark.parametrize(
    "model",
    [
        fixed("m = ReduceMean(x) y = Sub(x, m)", y="1, 2, 3"),
        fixed("y = Squeeze(x, a)", y="2, 3", a=np.int64([0])),
        fixed("y = Reshape(x, s)", x="n, 2, 3", y="6", s=np.int64([6])),
    ],
    ids=["mixes", "drops its rows", "free in name only"],
)
async def test_one_that_cannot_be_freed_is_served_as_it_is(open_pool, model):
    given = [{"x": models.rows(n, 2, 3)[None]} for n in range(3)]
    async with open_pool(model, max_batch=None, streams=1) as pool:
        assert (bool(pool.batching), pool.max_batch) == (False, 1)
        await assert_as_alone(model, given, await answers(pool, given))


async def test_freeing_gives_way_to_the_options_and_to_a_swap(open_pool):
    model = models.double("1, 65536")
    async with open_pool(model, batching=False, streams=1) as pool:
        assert pool.inputs["x"].max_shape == (1, 65536)
    async with open_pool(model, max_batch=1, streams=1) as pool:
        limit = pool.memory.total + (600 << 10)
    async with open_pool(model, memory_limit=limit, streams=1) as pool:
        assert pool.max_batch == 1
    async with open_pool(fixed("y = Neg(x)", y="1, 2, 3"), streams=1) as pool:
        await pool.swap(fixed("m = ReduceMax(x) y = Sub(x, m)", y="1, 2, 3"))
        given = [models.rows(n, 2, 3)[None] for n in range(3)]
        assert [found["y"].min() for found in await answers(pool, given)] == [-5] * 3
        assert not pool.batching
