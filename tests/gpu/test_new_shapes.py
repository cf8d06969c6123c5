"""Shapes that arrive after the open, on a real GPU."""

import threading

import numpy as np
import pytest

from asynctrt import open_pool
from asynctrt.backends.tensorrt import shape_memory
from asynctrt.cuda import captures
from tests import models
from tests.pool.checks import answers, until

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

W = np.random.default_rng(0).integers(-2, 3, (16, 16)).astype(np.float32)
MODEL = models.model("(float[n, t, 16] x) => (float[n, t, 16] y)", "y = MatMul(x, w)", w=W)
OPTIONS = {"axes": {"t": (1, 64)}, "buckets": False, "max_batch": 4, "streams": 2}


async def replays(pool, lengths):
    """Every answer is exact. Returns how many batches had a graph."""
    random, before = np.random.default_rng(0), pool.statistics().graph_batches
    for length in lengths:
        given = [random.integers(-8, 9, (1, length, 16)).astype(np.float32) for _ in range(3)]
        for x, outputs in zip(given, await answers(pool, given), strict=True):
            np.testing.assert_array_equal(outputs["y"], x @ W)
    return pool.statistics().graph_batches - before


async def test_graphs_are_captured_dropped_and_forgotten_with_every_answer_right(monkeypatch):
    monkeypatch.setattr(captures, "_CUDA_LIBRARIES", ())
    monkeypatch.setattr(shape_memory, "MOST_SHAPES", 24)
    async with open_pool(MODEL, **OPTIONS) as pool:
        assert await replays(pool, [3, 5, 7] * 10) >= 10
        await replays(pool, [length for length in range(8, 50) for _ in range(5)])
        assert await replays(pool, [3, 5, 7] * 10) >= 10


async def test_a_known_shape_takes_the_detour_while_another_compiles(monkeypatch):
    inside, proceed, counting = threading.Event(), threading.Event(), shape_memory.resident_memory

    def hold_the_first():
        if not inside.is_set():
            inside.set()
            proceed.wait(60)
        return counting()

    async with open_pool(MODEL, **OPTIONS | {"streams": 3, "graphs": False}) as pool:
        await replays(pool, [3, 5] * 2)
        monkeypatch.setattr(shape_memory, "resident_memory", hold_the_first)
        new = pool.submit(x := np.ones((1, 9, 16), np.float32))
        try:
            await until(inside.is_set)
            await replays(pool, [3, 5] * 10)
            assert pool.statistics().in_flight == 1
        finally:
            proceed.set()
        np.testing.assert_array_equal((await new.result())["y"], x @ W)


async def test_torch_may_wait_for_the_device_all_the_while():
    torch = pytest.importorskip("torch")
    done, waits = threading.Event(), []

    def wait():
        while not done.wait(1e-4):
            waits.append(torch.cuda.synchronize())

    async with open_pool(MODEL, **OPTIONS) as pool:
        (thread := threading.Thread(target=wait)).start()
        try:
            assert await replays(pool, [3, 5, 7] * 10) == 0
        finally:
            done.set()
            thread.join()
    assert waits
