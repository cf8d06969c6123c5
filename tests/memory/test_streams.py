"""Work on a user's stream, and memory that is lent to other libraries' streams."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import InputError, Stream, Tensor
from asynctrt.cuda.driver import api, call
from asynctrt.cuda.stream import LEGACY_STREAM
from asynctrt.memory import dlpack, reclaim
from asynctrt.memory.blocks import Block
from tests.foreign import DLPackArray, InterfaceArray, latch, raw_stream
from tests.memory.views import assert_same, sample
from tests.pool.checks import has_returned, until
from tests.reachable import held

pytestmark = pytest.mark.anyio


def block_of(tensor):
    return weakref.ref(held(tensor, Block)[0])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_the_same_code_runs_on_any_device(device):
    array, stream = sample((4, 6), np.int16), Stream(device)
    tensor = Tensor.zeros((6, 4), np.int16, device, stream=stream)
    tensor.copy_from(array.T, stream=stream)[::2].fill(258, stream=stream)
    back = tensor.transpose().to("cpu", stream=stream)
    await stream
    expected = array.copy()
    expected[:, ::2] = 258
    assert_same(back.numpy(), expected)
    assert repr(stream) == f"<Stream on {device}>"


async def test_nothing_waits_and_everything_may_be_dropped_early(gpu):
    stream, pageable, pinned = Stream(), np.arange(4.0), asynctrt.pinned_empty(4, np.float64)
    target = asynctrt.pinned_empty((3, 4), np.float64)
    pinned[:], target[:] = 7, 0
    Tensor.zeros(1, device="cuda")
    with latch(stream.handle):
        for row, source in zip(target, (pageable, pinned, pageable), strict=True):
            on_gpu = Tensor.from_numpy(source).to("cuda", stream=stream)
            Tensor.from_numpy(row).copy_from(on_gpu, stream=stream)
            pageable += 10
        block = block_of(on_gpu)
        del on_gpu, pinned, source
        assert not await has_returned(lambda: stream)
        assert block() is not None
        assert not target.any()
    await stream
    assert block() is None
    assert target.tolist() == [[0, 1, 2, 3], [7] * 4, [20, 21, 22, 23]]


@pytest.mark.parametrize("release", ["stream", "device", "nobody"])
async def test_locks_are_released_by_a_sync_or_by_themselves(gpu, release):
    stream = Stream()
    with latch(stream.handle):
        block = block_of(Tensor.ones(4, device="cuda", stream=stream))
        assert block() is not None
    if release == "nobody":
        del stream
        await until(lambda: block() is None)
    elif release == "stream":
        stream.synchronize()
    else:
        asynctrt.synchronize()
    assert block() is None


def test_work_on_one_tensor_runs_in_the_order_of_the_calls(gpu):
    first, second, tensor = Stream(), Stream(), Tensor.zeros(4, device="cuda")
    with latch(first.handle):
        tensor.fill(1, stream=first)
        read = tensor.copy(stream=second)
        tensor[2:].fill(2, stream=first)
        on_host = tensor.to("cpu", stream=second)
    assert on_host.numpy().tolist() == [1, 1, 2, 2]
    assert read.numpy().tolist() == [1] * 4


def test_threads_may_share_a_stream(gpu):
    stream = Stream()

    def round_trip(value):
        tensor = Tensor.from_numpy(np.full(64, value)).to("cuda", stream=stream)
        return set(tensor[::2].to("cpu", stream=stream).numpy().tolist())

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(round_trip, range(100))) == [{value} for value in range(100)]


def test_a_stream_of_another_device_is_refused(simulated):
    tensor = Tensor.zeros(1, device="cuda:0")
    for name in ("cuda:1", "cpu"):
        with pytest.raises(InputError, match=f"stream is on {name}, but the tensor is on cuda:0"):
            tensor.fill(1, stream=Stream(name))


@pytest.mark.parametrize("kind", [InterfaceArray, DLPackArray])
def test_a_borrowed_array_is_read_after_its_producer(gpu, kind):
    array, stream = kind(np.arange(4)), Stream()
    with raw_stream() as producer, latch(producer):
        copied = Tensor.from_dlpack(array.produce(producer)).copy(stream=stream)
    assert copied.numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": object()}, "mask"),
        ({"typestr": "<c8"}, "dtype"),
        ({"data": (4096, False)}, "does not know its address"),
        ({"strides": (3,)}, "multiples of 8"),
        ({"strides": (8, 8)}, "describe no array"),
        ({"shape": (-1,)}, "describe no array"),
    ],
)
def test_a_bad_interface_is_refused(gpu, change, message):
    good = InterfaceArray(np.arange(4))
    bad = type("Bad", (), {"__cuda_array_interface__": good.__cuda_array_interface__ | change})
    with pytest.raises(InputError, match=message):
        Tensor.from_dlpack(bad())


@pytest.mark.parametrize(
    "consumer", ["default", "default, during a free", "unknown", "unnamed", "interface"]
)
async def test_lent_memory_is_kept_until_the_consumers_work_has_ended(gpu, consumer, monkeypatch):
    if "free" in consumer:
        monkeypatch.setattr(reclaim, "stalls", {"a free"})
    tensor, result = Tensor.full(4, 5, device="cuda"), Tensor.zeros(4, device="cuda")
    block = block_of(tensor)
    with raw_stream() as own:
        stream = LEGACY_STREAM if "default" in consumer else own
        if consumer == "interface":
            loan, address = tensor, tensor.__cuda_array_interface__["data"][0]
        else:
            loan = tensor.__dlpack__(stream=-1 if consumer == "unnamed" else stream)
            address = dlpack.read(loan).address
        with latch(stream):
            with gpu:
                call("cuMemcpyDtoDAsync", result.address, address, 16, stream)
            del tensor, loan
            rounds, catch_up = [], reclaim.catch_up
            monkeypatch.setattr(reclaim, "catch_up", lambda *a: (catch_up(*a), rounds.append(1)))
            # The thread that frees has done all that it will, or waits for the whole device.
            await until(lambda: rounds[1:] or reclaim.stalls - {"a free"} or block() is None)
            assert block() is not None
    await until(lambda: block() is None)
    assert result.numpy().tolist() == [5] * 4


@pytest.mark.parametrize("failing", [["cuMemAlloc"], ["cuMemAlloc", "cuMemHostAlloc"]])
async def test_lent_memory_is_kept_when_memory_has_run_out(gpu, failing):
    """The wait for an unknown consumer allocates, and must not use cuCtxSynchronize instead."""
    tensor, tried = Tensor.ones(4, device="cuda"), []
    block, loan = block_of(tensor), tensor.__dlpack__(stream=-1)

    def refuse(name, *_):
        tried.append(name)
        return api().CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0

    with raw_stream() as stream, latch(stream), pytest.MonkeyPatch.context() as patch:
        for name in (*failing, "cuCtxSynchronize"):
            patch.setattr(api(), name, partial(refuse, name))
        del tensor, loan
        await until(lambda: len(tried) >= len(failing))
        await anyio.sleep(0.05)  # Nothing tells when a free has entered the driver.
        assert block() is not None
    await until(lambda: block() is None)
    assert set(tried) == set(failing)


def test_the_consumers_stream_may_be_destroyed_first(gpu):
    tensor = Tensor.ones(4, device="cuda")
    with raw_stream() as stream:
        loan = tensor.__dlpack__(stream=stream)
    assert tensor.numpy().tolist() == [1] * 4
    block = block_of(tensor)
    del tensor, loan
    asynctrt.synchronize()
    assert block() is None


def test_a_consumer_waits_for_our_work_and_we_for_its(gpu):
    stream, tensor = Stream(), Tensor.zeros(2, np.uint8, "cuda")
    with latch(stream.handle):
        tensor.fill(1, stream=stream)
        loan = tensor.__dlpack__(stream=LEGACY_STREAM)
        with gpu:
            call("cuMemsetD8Async", dlpack.read(loan).address, 2, 1, LEGACY_STREAM)
    assert tensor.numpy().tolist() == [2, 1]
