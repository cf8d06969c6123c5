"""Inputs that the GPU reads where they lie: its own arrays, and pinned ones."""

import threading
import weakref
from functools import partial

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import AsyncTRTError, InputError, PoolClosedError, Stream, Tensor
from tests import models
from tests.foreign import (
    DLPackArray,
    InterfaceArray,
    copied_bytes,
    latch,
    off_the_loop,
    on_gpu,
    raw_stream,
)
from tests.inside import dispatcher_of
from tests.models import D, rows
from tests.pool.checks import (
    assert_all_doubled,
    assert_doubled,
    backend_of,
    first_stream,
    has_returned,
    polled,
    until,
)
from tests.pool.conftest import ON_A_GPU

pytestmark = pytest.mark.anyio

FOREIGN = pytest.mark.parametrize("kind", [InterfaceArray, DLPackArray])
ASYNCIO = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def pinned_copy(array):
    copy = off_the_loop(asynctrt.pinned_empty, array.shape, array.dtype)
    copy[...] = array
    return copy


WAYS = [
    lambda x: x,
    on_gpu,
    pinned_copy,
    lambda x: on_gpu(x.T.copy()).transpose(),
    lambda x: x.tolist(),
    InterfaceArray,
    lambda x: on_gpu(x[::-1].copy())[::-1],
    Tensor.from_numpy,
    lambda x: pinned_copy(x.T).T,
    DLPackArray,
]


def given_as(way, x):
    value = WAYS[way % len(WAYS)](x)
    return value.produce(1) if isinstance(value, InterfaceArray | DLPackArray) else value


@ON_A_GPU
@pytest.mark.parametrize("graphs", [True, False])
async def test_inputs_from_anywhere_share_batches(open_pool, graphs):
    arrays = [rows(value, (1, 2, 1, 19)[value % 4]) for value in range(30)]
    async with open_pool(D, streams=2, graphs=graphs) as pool:
        given = [given_as(way, x) for way, x in enumerate(arrays)]
        requests = [pool.submit(value) for value in given]
        for request, x in zip(requests, arrays, strict=True):
            assert_doubled(await request.result(), x)
        assert pool.statistics().batches <= sum(map(len, arrays)) // 8 + 2


@ASYNCIO
@ON_A_GPU
@pytest.mark.parametrize("batching", [True, False])
async def test_one_request_may_mix_them(open_pool, batching):
    shapes = dict.fromkeys("ab", ((1, 1), (8, 4)))
    async with open_pool(models.ADD, shapes=shapes, batching=batching) as pool:
        pairs = [(rows(v, 2, 3 + v % 2), rows(50 + v, 2, 3 + v % 2)) for v in range(20)]
        given = [{"a": given_as(v, a), "b": given_as(v // 2, b)} for v, (a, b) in enumerate(pairs)]
        requests = [pool.submit(inputs) for inputs in given]
        for request, (a, b) in zip(requests, pairs, strict=True):
            np.testing.assert_array_equal((await request.result())["y"], a + b)


@ON_A_GPU
@FOREIGN
@pytest.mark.parametrize("stalls", [set(), {"a free"}], ids=["quiet", "during a free"])
async def test_an_input_is_read_after_its_producer_and_kept_until_then(
    open_pool, kind, stalls, monkeypatch
):
    monkeypatch.setattr("asynctrt.memory.reclaim.stalls", set(stalls))
    array = kind(np.full((1, 4), 7, np.float32))
    alive = weakref.ref(array)
    async with open_pool(D, streams=2) as pool:
        with raw_stream() as producer, latch(producer):
            request = pool.submit(array.produce(producer))
            del array
            assert not await has_returned(request.consumed, partial(polled, pool))
            assert alive() is not None
        assert (await request.result())["y"].tolist() == [[15] * 4]
        # A thread that launched it lets go only after it has told the loop.
        await until(lambda: not dispatcher_of(pool).executor.has_work_in_threads())
        assert alive() is None


@ASYNCIO
@ON_A_GPU
async def test_a_tensor_is_read_after_the_work_on_its_stream(open_pool):
    stream, source, tensor = off_the_loop(Stream), pinned_copy(rows(1)), on_gpu(rows(0))
    target = pinned_copy(rows(0))
    async with open_pool(D) as pool:
        with latch(stream.handle):
            tensor.copy_from(source, stream=stream)
            Tensor.from_numpy(target).copy_from(tensor, stream=stream)
            requests = [pool.submit(tensor), pool.submit(target)]
            await until(lambda: pool.statistics().in_flight == 2)
        for request in requests:
            assert_doubled(await request.result(), rows(1))


@ON_A_GPU
@pytest.mark.parametrize("place", [on_gpu, pinned_copy])
async def test_consumed_comes_before_the_answer(open_pool, place, monkeypatch):
    value, stream = place(rows(1)), off_the_loop(Stream)
    async with open_pool(D, streams=1) as pool:
        slot = backend_of(pool).slots[0]
        with latch(stream.handle):
            # The run waits for the held stream, and the copy before it does not.
            gate, run = stream._mark(), slot.graphs.main[((1, 4),)].run
            launch = run.launch
            monkeypatch.setattr(run, "launch", lambda s: (gate.hold_back(int(s)), launch(s)))
            request = pool.submit(value)
            await request.consumed()
            assert not await has_returned(request.result, partial(polled, pool))
            Tensor.from_dlpack(value).fill(0, stream=stream)
        assert_doubled(await request.result(), rows(1))


@ON_A_GPU
@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_consumed_waits_for_the_gpu_after_the_request_has_ended(open_pool, ending, advance):
    tensor = on_gpu(rows(1))
    async with open_pool(D, streams=1) as pool:
        with latch(first_stream(pool)):
            request = pool.submit(tensor, timeout=1000)
            await until(lambda: pool.statistics().in_flight)
            queued = pool.submit(tensor)
            assert queued.cancel()
            await queued.consumed()
            if ending == "cancel":
                request.cancel()
            advance(1000)
            with pytest.raises((TimeoutError, asynctrt.RequestCancelledError)):
                await request.result()
            assert not await has_returned(request.consumed, partial(polled, pool))
        await request.consumed()


@ON_A_GPU
async def test_consumed_waits_for_the_gpu_after_the_pool_has_failed_its_requests(open_pool):
    tensor = on_gpu(rows(1))
    async with open_pool(D, streams=1) as pool:
        with latch(first_stream(pool)):
            request = pool.submit(tensor)
            await until(lambda: pool.statistics().in_flight)
            await polled(pool)
            slot, waiting = backend_of(pool).slots[0], threading.Event()
            slot.wait = lambda wait=slot.wait: (waiting.set(), wait())
            dispatcher_of(pool).stop(PoolClosedError("as on leaving by an exception"))
            with pytest.raises(PoolClosedError):
                await request.result()
            assert not await has_returned(request.consumed, partial(until, waiting.is_set))
        await request.consumed()


@ASYNCIO
@ON_A_GPU
async def test_a_pinned_array_is_uploaded_with_no_staging_copy(open_pool):
    array = rows(1, 6)
    async with open_pool(D, streams=1) as pool, asynctrt.pinned(array):
        (staging,) = backend_of(pool).slots[0].stage(((8, 4),))
        staging[...] = -1
        with copied_bytes() as copied:
            assert_doubled(await pool.infer(array[2:5]), array[2:5])
        assert copied["HtoD"] == 3 * 16
        assert (staging == -1).all()
        del staging


async def test_leaving_pinned_waits_for_queued_requests_too(open_pool):
    array = rows(1, 40)
    async with open_pool(D, streams=1, max_batch=2) as pool:
        async with asynctrt.pinned(array):
            requests = [pool.submit(row[None]) for row in array]
        array[:] = 0
        for request, row in zip(requests, rows(1, 40), strict=True):
            assert_doubled(await request.result(), row[None])


@ASYNCIO
@pytest.mark.parametrize("target", ["cpu"], indirect=True)
async def test_a_blocking_exit_does_not_wait_for_its_own_loop(open_pool):
    array = rows(1)
    async with open_pool(D) as pool:
        with pytest.raises(AsyncTRTError, match="async with"), asynctrt.pinned(array):
            request = pool.submit(array)
        assert_doubled(await request.result(), array)
        with asynctrt.pinned(array):
            assert_doubled(await pool.infer(array), array)


@ASYNCIO
@ON_A_GPU
async def test_a_refused_request_does_not_hold_a_pin(open_pool):
    array = rows(1, 1, 5)
    async with open_pool(D) as pool:
        with pytest.raises(InputError, match="outside"), anyio.fail_after(10):
            async with asynctrt.pinned(array):
                await pool.infer(array)


@ON_A_GPU
@pytest.mark.parametrize("place", [on_gpu, pinned_copy])
async def test_map_lets_its_source_reuse_a_buffer(open_pool, place):
    buffer = place(rows(0))

    def refill():
        for value in range(40):
            off_the_loop(Tensor.from_dlpack(buffer).copy_from, rows(value))
            yield buffer

    async with open_pool(D, streams=1) as pool, pool.map(refill()) as results:
        answers = [outputs async for outputs in results]
    for value, outputs in zip(range(40), answers, strict=True):
        assert_doubled(outputs, rows(value))


@ASYNCIO
@ON_A_GPU
async def test_a_gpu_input_needs_the_exact_dtype_and_a_fitting_shape(open_pool):
    async with open_pool(D) as pool:
        for wrap in (on_gpu, InterfaceArray, DLPackArray):
            with pytest.raises(InputError, match=r"'x'.*float16 on the GPU.*takes float32"):
                pool.submit(wrap(rows(1).astype(np.float16)))
            with pytest.raises(InputError, match=r"'x': shape \(1, 5\)"):
                pool.submit(wrap(rows(1, 1, 5)))
        assert pool.statistics().requests == 0


class DownloadsItself(DLPackArray):
    def __array__(self, dtype=None, copy=None):
        return off_the_loop(self._values.numpy)


@ASYNCIO
@pytest.mark.parametrize("target", ["tensorrt"], indirect=True)
async def test_an_array_on_the_wrong_device(open_pool):
    async with open_pool(D) as pool, open_pool(D, device="cpu") as on_cpu:
        for wrap in (on_gpu, InterfaceArray, DLPackArray, DownloadsItself):
            with pytest.raises(InputError, match=r"'x': it is on cuda:1.*runs on cuda:0"):
                pool.submit(wrap(rows(1), "cuda:1"))
        with pytest.raises(InputError, match=r"'x': it is on cuda:0.*on the CPU"):
            on_cpu.submit(on_gpu(rows(1)))

        # Like JAX's arrays, it offers numpy its values, and so converts as a host array does.
        x = rows(1).astype(np.int32)
        assert_doubled(await on_cpu.infer(DownloadsItself(x)), x)
        assert_doubled(await pool.infer(DownloadsItself(x)), x)


@ASYNCIO
async def test_a_host_array_that_speaks_only_dlpack(open_pool):
    x = rows(1, 4).astype(np.float64).T
    members = {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__}
    async with open_pool(D) as pool:
        assert_doubled(await pool.infer(type("Foreign", (), members)()), x)


@ASYNCIO
@ON_A_GPU
async def test_a_batch_that_cannot_be_split_is_rerun_from_the_gpus_inputs(open_pool):
    total = models.rowwise("y = ReduceSum(x, axes)", "float[1, 4]", axes=np.int64([0]))
    async with open_pool(total, batching=True) as pool:
        given = [given_as(way, rows(way)) for way in range(4)]
        requests = [pool.submit(value) for value in given]
        for way, request in enumerate(requests):
            np.testing.assert_array_equal((await request.result())["y"], rows(way))


@ASYNCIO
@ON_A_GPU
@pytest.mark.parametrize("can_batch", [True, False])
async def test_many_pinned_arrays_in_one_batch(open_pool, monkeypatch, can_batch):
    if not can_batch:
        monkeypatch.setattr("asynctrt.memory.transfers.can_batch", lambda: False)
    array = rows(1, 16)
    async with open_pool(D, streams=1) as pool, asynctrt.pinned(array):
        arrays = [rows(n) if n % 5 == 0 else array[n : n + 1] for n in reversed(range(16))]
        await assert_all_doubled(pool, arrays)
        assert max(pool.statistics().batch_sizes) > 5
