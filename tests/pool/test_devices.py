"""A pool over two simulated GPUs, or over one real GPU that is named twice."""

import functools

import numpy as np
import pytest
from anyio import to_thread

import asynctrt
from asynctrt import DeviceError, InputError
from asynctrt.model.devices import load_backend
from tests import models
from tests.foreign import latch, on_gpu, values
from tests.models import TRIPLE, D, rows
from tests.pool.checks import (
    assert_all_doubled,
    assert_doubled,
    first_stream,
    has_returned,
    polled,
)
from tests.pool.conftest import ON_A_GPU

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

SIMULATED = pytest.mark.parametrize("target", ["tensorrt"], indirect=True)


@pytest.fixture
def devices(target):
    return ("cuda:0", "cuda:0" if target == "gpu" else "cuda:1")


@pytest.fixture
def open_both(devices):
    return functools.partial(asynctrt.open_pool, device=list(devices), streams=1, max_batch=4)


@ON_A_GPU
async def test_one_queue_feeds_both(open_both, devices):
    async with open_both(D) as pool:
        assert (pool.devices, pool.device, pool.streams) == (devices, "cuda:0", 1)
        await assert_all_doubled(pool, [rows(value, 1 + value % 9) for value in range(50)])
        with latch(first_stream(pool)):
            held = pool.submit(rows(0, 4))
            await assert_all_doubled(pool, [rows(value) for value in range(20)])
            assert not await has_returned(held.result, lambda: polled(pool))
        assert_doubled(await held.result(), rows(0, 4))


@ON_A_GPU
@pytest.mark.parametrize("as_engine", [False, True])
async def test_both_run_one_model_although_its_file_is_replaced_between_them(
    open_both, tmp_path, monkeypatch, as_engine
):
    old, new = D, TRIPLE
    if as_engine:
        old, new = [await to_thread.run_sync(models.engine, model, 4) for model in (old, new)]
    path = tmp_path / "model"
    path.write_bytes(old)

    def load_and_replace(*arguments):
        backend = load_backend(*arguments)
        path.write_bytes(new)
        return backend

    monkeypatch.setattr("asynctrt.model.loader.load_backend", load_and_replace)
    async with open_both(path) as pool:
        with latch(first_stream(pool)):
            on_the_first = pool.submit(rows(0, 4))
            assert_doubled(await pool.infer(rows(1, 4)), rows(1, 4))
        assert_doubled(await on_the_first.result(), rows(0, 4))


@ON_A_GPU
async def test_an_input_on_a_gpu_runs_there(open_both, devices):
    given = [(rows(n, 1 + n % 6), devices[n % 2]) for n in range(12)]
    tensors = [on_gpu(x, device) for x, device in given]
    async with open_both(D) as pool:
        requests = [pool.submit(tensor, on_device=True) for tensor in tensors]
        await assert_all_doubled(pool, [rows(value) for value in range(9)])
        answers = [await request.result() for request in requests]
        async with pool.map(tensors, on_device=True) as results:
            answers += [outputs async for outputs in results]
    for outputs, (x, device) in zip(answers, given * 2, strict=True):
        assert outputs["y"].device == device
        np.testing.assert_array_equal(values(outputs["y"]), 2 * x + 1)


@ON_A_GPU
async def test_a_kept_output_of_a_cut_request_lies_on_one_gpu(open_both):
    async with open_both(D) as pool:
        for value in range(2):
            outputs = await pool.infer(rows(value, 20), on_device=True)
            np.testing.assert_array_equal(values(outputs["y"]), 2 * rows(value, 20) + 1)


@SIMULATED
async def test_a_request_for_a_busy_gpu_holds_up_nobody_else(open_both):
    first, second = on_gpu(rows(1, 4), "cuda:0"), on_gpu(rows(2), "cuda:1")
    async with open_both(D) as pool:
        with latch(first_stream(pool)):
            waiting = [pool.submit(first, priority=9) for _ in range(3)]
            assert_doubled(await pool.infer(second), rows(2))
            assert_doubled(await pool.infer(rows(3)), rows(3))
            assert pool.statistics().queued == 2
        for request in waiting:
            assert_doubled(await request.result(), rows(1, 4))


@SIMULATED
async def test_inputs_on_two_gpus_are_refused(open_both):
    a, b = on_gpu(rows(1), "cuda:0"), on_gpu(rows(2), "cuda:1")
    async with open_both(models.ADD, shapes=dict.fromkeys("ab", ((1, 4), (4, 4)))) as pool:
        with pytest.raises(InputError, match="'a' is on cuda:0, 'b' is on cuda:1"):
            await pool.infer({"a": a, "b": b})


@ON_A_GPU
async def test_a_refit_and_a_swap_reach_both(open_both):
    x = rows(1, 16)
    async with open_both(D, refittable=True) as pool:
        await pool.refit({"one": np.float32(7)})
        np.testing.assert_array_equal((await pool.infer(x))["y"], 2 * x + 7)
        await pool.swap(TRIPLE)
        np.testing.assert_array_equal((await pool.infer(x))["y"], 3 * x)


@ON_A_GPU
async def test_a_missing_second_gpu_frees_the_first(open_both):
    with pytest.raises(DeviceError, match="no device 'cuda:99'"):
        async with open_both(D, device=["cuda:0", "cuda:99"]):
            pass
