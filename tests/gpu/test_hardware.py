"""What only a real GPU can show. The pool's own suite runs on it too, from tests/pool."""

from contextlib import closing

import anyio
import numpy as np
import onnxruntime
import pytest

import asynctrt
from asynctrt import DeviceError, ModelError, RequestCancelledError, open_pool
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import api, call
from asynctrt.cuda.stream import EventTimer
from asynctrt.memory import reclaim
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream
from tests import models
from tests.foreign import DLPackArray, InterfaceArray, latch, on_gpu
from tests.models import D, rows
from tests.pool.checks import (
    assert_all_doubled,
    assert_doubled,
    first_stream,
    has_returned,
    polled,
    until,
)

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]


@pytest.fixture
def engine():
    return models.engine(D, 8)


def built_with(*flags):
    """An engine as another tool would build it, and the weights that it multiplies by."""
    library, w = load_library(), np.arange(1 << 16, dtype=np.float32).reshape(256, 256) % 7
    model = models.model("(float[1, 256] x) => (float[1, 256] y)", "y = MatMul(x, w)", w=w)
    with get_device(0):
        builder = library.create_builder()
        network, config = (
            builder.create_network(library.network_flags()),
            builder.create_builder_config(),
        )
        parser = library.trt.OnnxParser(network, library.logger)
        assert parser.parse(model)
        for flag in flags:
            config.set_flag(getattr(library.trt.BuilderFlag, flag))
        return bytes(builder.build_serialized_network(network, config)), w


@pytest.mark.parametrize("has_statistics", [True, False])
async def test_a_stripped_engine_is_refused(monkeypatch, has_statistics):
    if not has_statistics:  # As in TensorRT 10.3.
        monkeypatch.delattr(load_library().trt, "EngineStat", raising=False)
    with pytest.raises(ModelError, match="weight-stripped"):
        async with open_pool(built_with("REFIT", "STRIP_PLAN")[0]):
            pass
    async with open_pool(built_with("REFIT")[0], streams=1) as pool:
        assert pool.device == "cuda:0"


async def test_an_engine_for_weight_streaming_is_served():
    (plan, w), x = built_with("WEIGHT_STREAMING"), np.ones((1, 256), np.float32)
    async with open_pool(plan, streams=2) as pool:
        np.testing.assert_array_equal((await pool.infer(x))["y"], x @ w)


def test_the_timer_runs():
    gpu = get_device(0)
    with gpu, closing(LockingStream(gpu)) as work, closing(EventTimer(work.stream)) as timer:
        with timer:
            work.fill(work.allocate(4), 0)
        assert timer.seconds() > 0


def test_running_out_of_memory_names_the_call_and_the_remedy():
    with get_device(0), pytest.raises(DeviceError, match=r"cuMemAlloc.*OUT_OF_MEMORY.*lower"):
        Buffer.on_device(get_device(0), 1 << 50)


async def test_the_loop_runs_and_cancels_while_a_batch_is_held_on_the_gpu():
    async with open_pool(D, device="cuda", streams=1, max_batch=2) as pool:
        with latch(first_stream(pool)):
            cancelled, kept, queued = (pool.submit(rows(value)) for value in range(3))
            await polled(pool)
            assert (pool.statistics().in_flight, pool.statistics().queued) == (2, 1)
            assert cancelled.cancel()
        assert_doubled(await kept.result(), rows(1))
        assert_doubled(await queued.result(), rows(2))
        with pytest.raises(RequestCancelledError):
            await cancelled.result()


async def test_a_free_that_waits_for_the_device_does_not_stop_the_loop():
    """It holds up every copy and launch in the process, so the loop must make none meanwhile."""
    late, ready = InterfaceArray(rows(1)), DLPackArray(rows(1)).produce(1)
    asynctrt.synchronize()
    ready.stream = None  # Its own event would wait, and that is not ours to mend.
    tensor, doomed = on_gpu(rows(1)), Buffer.on_device(get_device(0), 16 << 20)
    loan = tensor.__dlpack__()
    async with open_pool(D, device="cuda", max_batch=2) as pool:
        await pool.infer(tensor, on_device=True)
        with latch(1):
            given = [rows(1), tensor, late.produce(1), ready]
            del doomed
            await until(lambda: reclaim.stalls)
            await anyio.sleep(0.05)  # Nothing tells when the free has entered the driver.
            del loan
            requests = [pool.submit(value) for value in given]
            assert not await has_returned(requests[2].result)
            assert reclaim.stalls
        for request in requests:
            assert_doubled(await request.result(), rows(1))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("graphs", [False, True])
async def test_every_slot_may_meet_a_new_shape_at_once(tmp_path, graphs):
    """TensorRT-RTX compiles for it in a cache that they share, which the second open restores."""
    blur = models.exact_convolutions()
    reference, random = onnxruntime.InferenceSession(blur), np.random.default_rng(1)
    shapes = {"x": ((1, 8, 4, 4), (1, 8, 96, 96))}
    for _ in range(2):
        options = {"shapes": shapes, "graphs": graphs, "cache": tmp_path, "batching": False}
        async with open_pool(blur, device="cuda", streams=8, **options) as pool:
            for size in random.integers(4, 97, (12, 2)):
                given = random.integers(-2, 3, (8, 1, 8, *size)).astype(np.float32)
                for x, request in [(x, pool.submit(x)) for x in given]:
                    expected = reference.run(None, {"x": x})[0]
                    np.testing.assert_array_equal((await request.result())["y"], expected)
            assert pool.statistics().failed == 0


async def test_an_engine_from_bytes_or_a_path(engine, tmp_path):
    (tmp_path / "plan").write_bytes(engine)
    for model, options in ((engine, {}), (tmp_path / "plan", {"shapes": {"x": ((2, 4), (5, 4))}})):
        async with open_pool(model, **options) as pool:
            assert pool.max_batch == (5 if options else 8)
            await assert_all_doubled(pool, [rows(1), rows(2, 20)])


async def test_half_an_engine_is_refused_with_tensorrts_reason(engine):
    with pytest.raises(ModelError, match=r"cannot load.*truncated.*\n  TensorRT: "):
        async with open_pool(engine[: len(engine) // 2]):
            pass


async def test_an_engine_behind_ultralytics_metadata(engine):
    async with open_pool(b'\x0e\0\0\0{"stride": 32}' + engine) as pool:
        assert pool.metadata == {"stride": 32}
        assert_doubled(await pool.infer(rows(1)), rows(1))


async def test_pageable_memory(monkeypatch):
    failure = (api().CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
    monkeypatch.setattr(api(), "cuMemHostAlloc", lambda *_: failure)
    async with open_pool(D, device="cuda", max_batch=4) as pool:
        await assert_all_doubled(pool, [rows(value) for value in range(50)])


async def test_a_broken_capture_falls_back_to_plain_launches(monkeypatch):
    begin = api().cuStreamBeginCapture

    def begin_and_break(stream, mode):
        result = begin(stream, mode)
        api().cuStreamSynchronize(stream)  # Not allowed in a capture, which it invalidates.
        return result

    monkeypatch.setattr(api(), "cuStreamBeginCapture", begin_and_break)
    async with open_pool(D, device="cuda", max_batch=4) as pool:
        assert "capture failed" in pool.graphs.reason
        await assert_all_doubled(pool, [rows(value) for value in range(50)])


async def test_no_context_is_left_current():
    call("cuCtxSetCurrent", 0)  # An earlier test's torch may have left one.
    async with open_pool(D, device="cuda", max_batch=2) as pool:
        await pool.infer((await pool.infer(rows(1), on_device=True))["y"])
        assert int(call("cuCtxGetCurrent")) == 0


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_closing_and_a_failed_open_give_back_all_memory():
    """Other processes may share the GPU, so this asks the driver about each allocation."""
    wide = models.double(f"n, {1 << 20}")
    addresses = []
    allocate = api().cuMemAlloc

    def allocate_and_note(size):
        if len(addresses) == fail_at:
            return allocate(1 << 50)
        result = allocate(size)
        addresses.append(result[1])
        return result

    async def cycle():
        async with open_pool(wide, device="cuda", streams=2, max_batch=2) as pool:
            await pool.infer(rows(0, width=1 << 20))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api(), "cuMemAlloc", allocate_and_note)
        fail_at = 4
        with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
            await cycle()
        fail_at = None
        await cycle()
    with get_device(0):
        assert len(addresses) == 10
        assert all(api().cuMemGetAddressRange(address)[0] for address in addresses)
