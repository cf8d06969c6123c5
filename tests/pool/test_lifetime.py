"""Opening and closing."""

import asyncio
import os
import threading

import anyio
import pytest

import asynctrt
from asynctrt import InputError, ModelError, PoolClosedError
from asynctrt.runtime.loop import current_loop
from tests import models
from tests.models import D, rows
from tests.pool.checks import assert_doubled, until
from tests.sequences.models import COUNTER, LINK

pytestmark = pytest.mark.anyio


async def heartbeats(count):
    for _ in range(count):
        await anyio.sleep(0.005)


async def test_what_must_be_entered_says_so_when_it_is_awaited():
    with pytest.raises(TypeError, match=r"use `async with open_pool\(\.\.\.\) as"):
        await asynctrt.open_pool(D)
    async with asynctrt.open_pool(COUNTER, device="cpu", state=LINK) as pool:
        for name, block in (("map", pool.map([])), ("sequence", pool.sequence())):
            with pytest.raises(TypeError, match=rf"use `async with pool\.{name}\("):
                await block


async def test_a_plain_with_is_told_of_the_two_ways_that_work():
    async with asynctrt.open_pool(COUNTER, device="cpu", state=LINK) as pool:
        for block in (asynctrt.open_pool(D), pool.map([]), pool.sequence()):
            with pytest.raises(TypeError, match=r"use `async with .*open_blocking"), block:
                pytest.fail("it was entered")


async def test_a_path_or_bytes(open_pool, tmp_path):
    path = tmp_path / "módel [1]"
    await anyio.Path(path).write_bytes(D)
    for model in (path, str(path), bytearray(D)):
        async with open_pool(model, streams=1, max_batch=2) as pool:
            assert_doubled(await pool.infer(rows(1)), rows(1))


async def test_closing_finishes_the_accepted_requests(open_pool):
    async with open_pool(D) as pool:
        requests = [pool.submit(rows(value)) for value in range(100)]
    for value, request in enumerate(requests):
        assert_doubled(await request.result(), rows(value))
    for call in (pool.submit, pool.map):
        with pytest.raises(PoolClosedError):
            call(rows(1))


async def test_the_bodys_error_is_not_wrapped_and_fails_the_rest(open_pool):
    requests = []

    async def use():
        async with open_pool(D) as pool:
            requests.extend(pool.submit(rows(value)) for value in range(1000))
            await requests[0].consumed()
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await use()
    with pytest.raises(PoolClosedError):
        await requests[-1].result()
    for request in requests:
        await request.consumed()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (b"", {}, "empty"),
        (b"hello, world", {}, "neither an ONNX model nor"),
        (b"version https://git-lfs.github.com/spec/v1", {}, "Git LFS"),
        ("no/such/model.onnx", {}, "cannot read.*no/such"),
        (D[: len(D) // 2], {}, "cannot (load|parse)"),
        (D, {"shapes": {"z": ((1, 4), (2, 4))}}, r"'z'.*\['x'\]"),
        (D, {"shapes": {"x": ((1, 4), (2, 5))}}, r"\(1\.\.2, 4\.\.5\).*\(-1, 4\)"),
        (models.double("4, 4"), {"max_batch": 2}, "at least 4 rows"),
    ],
    ids=range(8),
)
async def test_a_model_that_cannot_be_served(open_pool, model, options, message):
    with pytest.raises(ModelError, match=message):
        async with open_pool(model, **options):
            pass


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "options",
    [
        {"model": None},
        {"device": "gpu"},
        {"device": "cuda:-1"},
        {"device": []},
        {"device": ["cuda:0", "cpu"]},
        {"grace": -1},
        {"grace": "1"},
        {"watchdog": 0},
        {"watchdog": float("nan")},
        {"nvtx": 1},
        {"streams": 0},
        {"streams": 1.5},
        {"max_batch": True},
        {"max_queue": -1},
        {"batching": "no"},
        {"graphs": None},
        {"shapes": [(1, 4), (8, 4)]},
        {"shapes": {"x": (1, 4)}},
        {"shapes": {"x": ((8, 4), (1, 4))}},
        {"shapes": {"x": ((1, 4), (8,))}},
        {"shapes": {"x": ((1, 4), (9, 4), (8, 4))}},
        {"shapes": {"x": ((1, 4),) * 4}},
    ],
    ids=str,
)
async def test_a_bad_option_is_named(options):
    (name,) = options
    with pytest.raises(InputError, match=name):
        async with asynctrt.open_pool(**{"model": D, "device": "cpu"} | options):
            pass


async def test_the_loop_runs_during_loading_and_inference(open_stepped, backend):
    loaded = threading.Event()
    backend.on_load = loaded.wait

    async def beat():
        await heartbeats(10)
        loaded.set()
        await backend.launched(1)
        await heartbeats(40)
        backend.finish()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(beat)
        async with open_stepped() as pool:
            assert_doubled(await pool.infer(rows(1)), rows(1))


async def test_a_cancelled_open_returns_at_once_and_rolls_back(open_stepped, backend):
    loaded, loop = threading.Event(), current_loop()
    backend.on_load = lambda: (loop.call_from_thread(scope.cancel), loaded.wait())
    with anyio.CancelScope() as scope:
        async with open_stepped():
            pass
    assert scope.cancelled_caught
    loaded.set()
    assert await anyio.to_thread.run_sync(backend.closed.wait, 30)


async def test_cancelling_the_drain_fails_the_rest_and_still_closes(open_stepped, backend):
    with anyio.move_on_after(1000) as scope:
        async with open_stepped() as pool:
            request = pool.submit(rows(1))
            await backend.launched(1)
            scope.cancel()
    assert backend.closed.is_set()
    with pytest.raises(PoolClosedError):
        await request.result()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_cancellation_cannot_free_a_slot_that_is_in_use(
    open_stepped, backend, held_copy
):
    copying, proceed = held_copy

    async def use():
        async with open_stepped() as pool:
            await pool.infer(rows(1, width=1 << 22))

    task = asyncio.create_task(use())
    await anyio.to_thread.run_sync(copying.wait)
    await until(lambda: not task.cancel())
    closed_early = backend.closed.is_set()
    proceed.set()
    assert not closed_early
    assert await anyio.to_thread.run_sync(backend.closed.wait, 30)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
async def test_no_thread_or_file_descriptor_is_left(open_pool):
    before = [t for t in threading.enumerate() if t.name == "asynctrt-free"]  # Tensors start it.

    async def cycle():
        async with open_pool(D, streams=2, max_batch=2) as pool:
            await pool.infer(rows(1))
        await until(lambda: all(t in before for t in threading.enumerate() if "asynctrt" in t.name))
        return len(os.listdir("/proc/self/fd"))

    first = await cycle()
    assert await cycle() <= first
