"""What the pool chooses from the model: its batch size, and a profile for one row."""

import itertools
import sys

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import Buckets
from tests import models
from tests.models import D, rows
from tests.pool.checks import assert_all_doubled, assert_doubled, backend_of
from tests.pool.conftest import GPU
from tests.simulation.tensorrt import state

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

SIMULATED = pytest.mark.parametrize("target", ["tensorrt", "tensorrt_rtx"], indirect=True)
WIDE = models.double("n, 1024")  # A row moves 8 KiB, and computes 3,072 values.


@pytest.fixture
def open_pool(target):
    device = "cpu" if target == "cpu" else "cuda"
    return lambda model, **options: asynctrt.open_pool(model, device=device, **options)


@pytest.fixture
def heavy(tune):
    tune(heavy_row=1, light_batch=1)


async def profiles_used(pool, count=1):
    state.launches.clear()
    await assert_all_doubled(pool, [rows(value) for value in range(count)])
    return [profile for profile, _ in state.launches]


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ({}, 128),
        ({"light_batch": 64 * 3072}, 64),
        ({"light_batch": 1}, 32),
        ({"most_batch_bytes": 12 * 8192}, 8),
        ({"most_batch_bytes": 1}, 4),
    ],
    ids=str,
)
async def test_the_default_batch_follows_the_model(open_pool, tune, numbers, expected):
    tune(**numbers)
    async with open_pool(WIDE, streams=1) as pool:
        assert pool.max_batch == expected
        await assert_all_doubled(pool, [rows(1, count, 1024) for count in (1, 32, 200)])


@SIMULATED
@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (D, {"max_batch": 5}, 5),
        (D, {"shapes": {"x": ((1, 4), (6, 4))}}, 6),
        (D, {"axes": {"n": (1, 7)}}, 7),
        (D, {"memory_limit": "1 GiB"}, 32),
        (D, {"batching": False}, 32),
        (models.SOFTMAX_OVER_ROWS, {}, 32),
        (models.double("n, w"), {"buckets": Buckets([4], {"x": 0}), "axes": {"w": (1, 4)}}, 32),
    ],
)
async def test_the_batch_is_raised_only_where_nothing_speaks_against_it(
    open_pool, model, options, expected
):
    async with open_pool(model, streams=1, **options) as pool:
        assert pool.max_batch == expected


@SIMULATED
async def test_a_built_engine_has_the_batch_size_that_a_pool_would(open_pool, tune):
    tune(most_batch_bytes=1)
    async with open_pool(await anyio.to_thread.run_sync(models.engine, D)) as pool:
        assert pool.max_batch == 4


@SIMULATED
async def test_a_full_batch_has_a_profile_of_its_own(open_pool, heavy):
    async with open_pool(D) as pool:
        for count, profile in (32, 2), (16, 0):
            state.launches.clear()
            assert_doubled(await pool.infer(x := rows(1, count)), x)
            assert state.launches == [(profile, (count, 4))]


@SIMULATED
async def test_a_model_that_fails_as_tuned_opens_as_it_is(open_pool):
    def spoil(context, captured, outputs):
        outputs["y"][32:] = 0

    state.tamper = spoil
    async with open_pool(D, streams=1) as pool:
        assert (pool.max_batch, pool.batching.enabled) == (32, True)
        await assert_all_doubled(pool, [rows(1, 100)])


@SIMULATED
@pytest.mark.parametrize(("first", "second"), [*itertools.permutations([128, 32, 8], 2)])
async def test_models_of_other_default_batches_can_be_swapped(open_pool, tune, first, second):
    def choose(size):
        tune(light_batch=size * 12, most_batch_bytes=size * 32)

    choose(first)
    async with open_pool(D, streams=1) as pool:
        choose(second)
        await pool.swap(D)
        assert pool.max_batch == first
        await assert_all_doubled(pool, [rows(1, count) for count in (1, 8, 32, 200)])


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt_rtx", GPU], indirect=True)
@pytest.mark.parametrize("is_built", [False, True])
async def test_a_heavy_model_has_a_profile_that_callers_never_see(
    open_pool, heavy, alone_with_cuda, is_built
):
    model = await anyio.to_thread.run_sync(models.engine, D) if is_built else D
    async with open_pool(model) as pool:
        assert [profile["x"].max_shape for profile in pool.profiles] == [(32, 4)]
        assert list(backend_of(pool).slots[0].graphs.one_row) == [((1, 4),)]
        for count in (1, 1, 2, 1, 9):
            await assert_all_doubled(pool, [rows(count + value) for value in range(count)])


@SIMULATED
async def test_only_a_row_that_runs_alone_uses_that_profile(open_pool, heavy):
    async with open_pool(D) as pool:
        assert await profiles_used(pool) == [1]
        assert await profiles_used(pool, 2) == [1, 0]
        assert await profiles_used(pool, 2) == [1, 0]
        state.launches.clear()
        assert_doubled(await pool.infer(rows(1, 2)), rows(1, 2))
        assert state.launches == [(0, (2, 4))]


@SIMULATED
@pytest.mark.parametrize(
    "options",
    [
        {"profiles": [{}]},
        {"shapes": {"x": ((1, 4), (2, 4), (8, 4))}},
        {"memory_limit": "1 GiB"},
        {"refittable": True},
        {"batching": False},
        {"graphs": False},
    ],
    ids=str,
)
async def test_these_options_leave_that_profile_out(open_pool, heavy, options):
    async with open_pool(D, **options) as pool:
        assert await profiles_used(pool) == [0]


@SIMULATED
async def test_other_pools_and_libraries_do_not_rule_it_out(open_pool, heavy, monkeypatch):
    state.driver.capability = (9, 0)
    async with open_pool(D) as pool, open_pool(D):
        monkeypatch.setitem(sys.modules, "cupy", np)
        assert await profiles_used(pool) == [1]


@SIMULATED
async def test_a_profile_that_answers_otherwise_is_dropped_at_open(open_pool, heavy):
    def spoil(context, captured, outputs):
        outputs["y"] += context._profile

    state.tamper = spoil
    async with open_pool(D) as pool:
        assert pool.batching
        assert await profiles_used(pool) == [0]


def perceptron(shape):
    """TensorRT-RTX 1.4 gets it wrong with kernels that it first specialised for one row."""
    random, widths = np.random.default_rng(0), [352, 256, 128, 64]
    weights = {}
    for n, (before, after) in enumerate(itertools.pairwise([*widths, 1])):
        weights[f"w{n}"] = random.standard_normal((before, after), "f4") * before**-0.5
        weights[f"b{n}"] = random.standard_normal(after, "f4") / 10
    layers = [
        f"p{n} = MatMul(h{n}, w{n}) s{n} = Add(p{n}, b{n}) h{n + 1} = {kind}(s{n})"
        for n, kind in enumerate(["Relu", "Relu", "Relu", "Sigmoid"])
    ]
    signature = f"(float[{shape}, 352] h0) => (float[{shape}, 1] h4)"
    return models.model(signature, " ".join(layers), **weights)


async def assert_scores_are_right(pool, model, shapes):
    given = [{"h0": np.random.default_rng(0).random((*shape, 352), "f4")} for shape in shapes]
    for inputs, expected in zip(given, models.alone(model, given), strict=True):
        np.testing.assert_allclose((await pool.infer(inputs))["h4"], expected["h4"], atol=1e-3)


@pytest.mark.parametrize("target", ["tensorrt_rtx", GPU], indirect=True)
async def test_a_perceptron_is_right_whatever_was_compiled_before(open_pool, tmp_path):
    model = perceptron("n")
    engine = await anyio.to_thread.run_sync(lambda: asynctrt.build(model, max_batch=8))
    for most in (1, 8, 8, 2):
        async with open_pool(engine, max_batch=most, cache=tmp_path, streams=2) as pool:
            await assert_scores_are_right(pool, model, [(n,) for n in range(1, most + 1)])


@pytest.mark.parametrize("target", ["tensorrt_rtx", GPU], indirect=True)
async def test_kernels_for_a_length_of_one_serve_no_longer_input(open_pool):
    model, shapes = perceptron("1, n"), {"h0": ((1, 1, 352), (1, 1, 352), (1, 8, 352))}
    async with open_pool(model, shapes=shapes, buckets=False, batching=False, streams=1) as pool:
        await assert_scores_are_right(pool, model, [(1, n) for n in (1, 2, 8, 8, 8, 1)])


@SIMULATED
async def test_rows_that_mix_only_in_the_engine_get_a_warning(open_pool, caplog):
    def spoil(context, captured, outputs):
        outputs["y"][1:] = 0

    state.tamper = spoil
    async with open_pool(D, check=False) as pool:
        assert not pool.batching
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "the engine's answers may be wrong" in warning.getMessage()
