"""Replacing weights in a running pool."""

import threading

import anyio
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from asynctrt import AsyncTRTError, DeviceError, InputError, ModelError, PoolClosedError
from tests import models
from tests.foreign import off_the_loop, on_gpu
from tests.inside import dispatcher_of
from tests.models import rows
from tests.pool.checks import assert_doubled, draining, until
from tests.pool.conftest import ON_A_GPU
from tests.simulation import tensorrt as simulation

pytestmark = pytest.mark.anyio

ASYNCIO = pytest.mark.parametrize("anyio_backend", ["asyncio"])
SIMULATED = pytest.mark.parametrize("target", ["tensorrt"], indirect=True)

W = np.arange(12, dtype=np.float32).reshape(4, 3) % 5 - 2
B = np.float32([1, 2, 3])
LINEAR = models.rowwise("h = MatMul(x, w) y = Add(h, b)", "float[n, 3]", w=W, b=B)


async def assert_weights(pool, w, b):
    for x in (rows(0), rows(0, 3), rows(0, 8)):
        np.testing.assert_array_equal((await pool.infer(x))["y"], x @ w + b)


@ASYNCIO
@pytest.mark.parametrize("options", [{}, {"graphs": False}, {"precision": "fp16"}], ids=str)
async def test_refits_build_on_one_another(open_pool, options, tmp_path):
    off_the_loop(save_file, {"w": 3 * W, "b": 3 * B}, tmp_path / "three")
    off_the_loop(lambda: np.savez(tmp_path / "four.npz", b=4 * B))
    async with open_pool(LINEAR, refittable=True, streams=2, **options) as pool:
        await assert_weights(pool, W, B)
        await pool.refit({"w": on_gpu((2 * W).T.copy(), pool.device).transpose()})
        await assert_weights(pool, 2 * W, B)
        await pool.refit({"b": (2 * B).astype(">f4")})
        await assert_weights(pool, 2 * W, 2 * B)
        await pool.refit(tmp_path / "three")
        await assert_weights(pool, 3 * W, 3 * B)
        with np.load(tmp_path / "four.npz") as lazy:
            await pool.refit(lazy)
        await assert_weights(pool, 3 * W, 4 * B)
        with safetensors.safe_open(tmp_path / "three", "numpy") as opened:
            await pool.refit(opened)
        await assert_weights(pool, 3 * W, 3 * B)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pool.refit, {"w": -W})
            tasks.start_soon(pool.refit, {"b": -B})
        await assert_weights(pool, -W, -B)


async def test_under_load_each_answer_is_old_or_new(open_pool):
    seen, scales = set(), (1, 2, 3, 4)

    async def call(x):
        while True:
            y = (await pool.infer(x))["y"]
            (scale,) = [k for k in scales if np.array_equal(y, k * (x @ W + B))]
            seen.add(scale)

    async with open_pool(LINEAR, refittable=True) as pool, anyio.create_task_group() as tasks:
        for count in (1, 1, 2, 19, 43):
            tasks.start_soon(call, rows(0, count))
        for scale in scales:
            await pool.refit({"w": scale * W, "b": scale * B})
            await until(lambda scale=scale: scale in seen)
        tasks.cancel_scope.cancel()
    assert seen == set(scales)


@ASYNCIO
@pytest.mark.parametrize("from_engine", [False, True])
@ON_A_GPU
async def test_bad_weights_change_nothing(open_pool, from_engine, tmp_path):
    model = LINEAR
    if from_engine:
        model = await anyio.to_thread.run_sync(lambda: models.engine(LINEAR, 8, refittable=True))
    off_the_loop((tmp_path / "junk").write_bytes, b"not safetensors")
    async with open_pool(model, refittable=not from_engine, streams=1) as pool:
        for weights, message in (
            ({"w": 2 * W, "bias": B}, r"no weight 'bias'.*\['b'"),
            ({"w": 2 * W, "b": np.ones(4, np.float32)}, r"'b': got shape \(4,\)"),
            ({"w": 2 * W, "b": B.astype(np.float16)}, "'b': got dtype float16.*float32"),
            ({"w": (2 * W)[:3] if from_engine else W.T}, "'w': got shape"),
            ({}, "no weights"),
            ([W], "not a list"),
            (tmp_path / "junk", "as a safetensors file"),
            (tmp_path / "missing", "as a safetensors file"),
        ):
            with pytest.raises(InputError, match=message):
                await pool.refit(weights)
        await assert_weights(pool, W, B)
        await pool.refit({"w": 2 * W, "b": -B})
        await assert_weights(pool, 2 * W, -B)


@ASYNCIO
@pytest.mark.parametrize(
    ("target", "from_engine"),
    [("cpu", False), ("tensorrt", False), ("tensorrt", True)],
    indirect=["target"],
)
async def test_pythons_numbers_take_the_weights_dtype(open_pool, from_engine):
    weights = {"w": W, "b": B, "gain": np.float32(1), "shift": np.float32([0])}
    body = "h = MatMul(x, w) i = Add(h, b) j = Mul(i, gain) y = Add(j, shift)"
    model = models.rowwise(body, "float[n, 3]", **weights)
    if from_engine:
        model = await anyio.to_thread.run_sync(lambda: models.engine(model, 8, refittable=True))
    async with open_pool(model, refittable=not from_engine, streams=1) as pool:
        for given, message in (
            ({"gain": 1e39}, r"'gain': 1e\+39 cannot be held in the model's float32"),
            ({"b": 1.0}, r"'b': got shape \(\)"),
            ({"gain": np.float64(2)}, "got dtype float64"),
        ):
            with pytest.raises(InputError, match=message):
                await pool.refit(given)
        await pool.refit({"w": W.tolist(), "b": (-B).tolist(), "gain": 2.0, "shift": 3})
        await assert_weights(pool, 2 * W, 3 - 2 * B)


@ASYNCIO
async def test_it_must_be_asked_for_at_open(open_pool):
    async with open_pool(LINEAR, streams=1) as pool:
        with pytest.raises(ModelError, match="refittable=True"):
            await pool.refit({"b": B})
    with pytest.raises(PoolClosedError):
        await pool.refit({"b": B})


@ASYNCIO
async def test_a_convolution_and_the_batch_norm_folded_into_it(open_pool):
    ones, kernel = np.ones(8, np.float32), np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1)
    network = models.model(
        "(float[n, 8, 4, 4] x) => (float[n, 8, 4, 4] y)",
        "c = Conv(x, k) y = BatchNormalization<epsilon = 0.0>(c, gain, shift, mean, variance)",
        k=kernel,
        gain=2 * ones,
        shift=3 * ones,
        mean=0 * ones,
        variance=ones,
    )
    async with open_pool(network, refittable=True, streams=2) as pool:
        await pool.refit({"k": 5 * kernel})
        await pool.refit({"gain": 4 * ones})
        requests = [pool.submit(np.ones((count, 8, 4, 4))) for count in (8, 8, 8, 1)]
        assert {float(v) for r in requests for v in (await r.result())["y"].flat} == {23}


@ASYNCIO
@ON_A_GPU
async def test_a_constant_that_is_built_into_the_engine_is_refused(open_pool):
    shape = np.int64([-1, 2, 2])
    network = models.rowwise(
        "h = Mul(x, k) y = Reshape(h, s)", "float[n, a, b]", s=shape, k=W[:, 0]
    )
    async with open_pool(network, refittable=True, streams=1) as pool:
        await pool.refit({"s": shape})
        with pytest.raises(InputError, match=r"built \['s'\] into the engine"):
            await pool.refit({"s": np.int64([-1, 4, 1])})


@ASYNCIO
@SIMULATED
async def test_an_engine_needs_fused_weights_together_and_a_failure_midway_breaks_it(open_pool):
    network = models.rowwise("h = Mul(x, fused1) y = Add(h, fused2)", fused1=B[0], fused2=B[1])
    engine = simulation.serialize(network, {"x": ((1, 4), (8, 4), (8, 4))}, refittable=True)
    async with open_pool(engine) as pool:
        with pytest.raises(InputError, match=r"1 more must be given, such as \['fused2'\]"):
            await pool.refit({"fused1": B[1]})
        driver = simulation.state.driver
        driver.faults["refit_cuda_engine"] = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        for call in (lambda: pool.refit({"fused1": B[1], "fused2": B[0]}), lambda: pool.infer(W)):
            with pytest.raises(DeviceError, match=r"broken.*midway"):
                await call()


async def test_a_cut_request_ends_on_the_old_weights_and_the_next_waits(open_stepped, backend):
    async with open_stepped() as pool, anyio.create_task_group() as tasks:
        cut, later = pool.submit(rows(1, 6)), pool.submit(rows(2))
        await backend.launched(1)
        tasks.start_soon(pool.refit, {"one": 5})
        await draining(pool)
        backend.finish()
        await backend.launched(2)
        assert (len(backend.launches[1]), backend.offset) == (2, 1)
        backend.finish_everything()
        assert_doubled(await cut.result(), rows(1, 6))
        assert (await later.result())["y"].tolist() == (2 * rows(2) + 5).tolist()


async def test_a_cancelled_refit_lets_the_pool_go_on(open_stepped, backend):
    async with open_stepped() as pool:
        running = pool.submit(rows(1))
        await backend.launched(1)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pool.refit, {"one": 5})
            await draining(pool)
            tasks.cancel_scope.cancel()
        backend.finish_everything()
        assert_doubled(await running.result(), rows(1))
        assert_doubled(await pool.infer(rows(2)), rows(2))


async def test_closing_waits_for_a_refit_that_is_being_applied(open_stepped, backend):
    applying, proceed, errors = threading.Event(), threading.Event(), []
    backend.on_apply = lambda: (applying.set(), proceed.wait(30))

    async def refit(pool):
        try:
            await pool.refit({"one": 5})
        except AsyncTRTError as error:
            errors.append(type(error))
        await until(joining.is_set)
        assert not backend.closed.is_set()
        proceed.set()

    async with anyio.create_task_group() as tasks, open_stepped() as pool:
        joining, join = threading.Event(), dispatcher_of(pool).wait_for_changes
        dispatcher_of(pool).wait_for_changes = lambda: (joining.set(), join())
        tasks.start_soon(refit, pool)
        await until(applying.is_set)
    assert errors == [PoolClosedError]


MIXING = models.model(
    "(float[n, 1] x) => (float[n, 1] y)",
    "mean = ReduceMean(x, first) gap = Sub(mean, x) pull = MatMul(gap, w) y = Add(x, pull)",
    first=np.int64([0]),
    w=np.zeros((1, 1), np.float32),
)


@ASYNCIO
@pytest.mark.usefixtures("no_graph")
async def test_a_refit_that_makes_rows_depend_on_each_other_turns_batching_off(open_pool, caplog):
    async def answers(pool):
        requests = [pool.submit(np.float32([[value]])) for value in (1, 101, 1, 101)]
        return [(await request.result())["y"].item() for request in requests]

    async def load(pool):
        while not done:
            assert await answers(pool) == [1, 101, 1, 101]

    async with open_pool(MIXING, refittable=True, batching="declared", streams=1) as pool:
        for w in (1, 0, 1):
            done = False
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(load, pool)
                await pool.refit({"w": np.float32([[w]])})
                done = True
            assert (bool(pool.batching), await answers(pool)) == (not w, [1, 101, 1, 101])
        assert "after a refit, a row of output 'y' changes" in pool.batching.reason
        assert "batching is off" in caplog.text
        await pool.swap(MIXING)
        assert pool.batching
