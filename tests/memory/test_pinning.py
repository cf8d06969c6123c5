"""Pinned arrays by themselves. tests/pool has them as inputs."""

import asyncio
import logging
import threading

import numpy as np
import pytest

import asynctrt
from asynctrt import InputError, Stream, Tensor, pinned, pinned_empty
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import api
from asynctrt.memory import pins
from asynctrt.memory.blocks import Block
from asynctrt.memory.buffers import Buffer
from tests.foreign import latch
from tests.pool.checks import until

pytestmark = pytest.mark.anyio


def is_pinned(array):
    with get_device(0):
        return not api().cuMemHostGetFlags(array.ctypes.data)[0]


async def test_an_array_is_pinned_inside_the_block_alone(gpu):
    array = np.arange(5000)
    async with pinned(array) as same:
        assert same is array
        assert is_pinned(array)
    assert not is_pinned(array)
    with pytest.raises(KeyError), pinned(array):
        raise KeyError(is_pinned(array))
    assert not is_pinned(array)


def test_blocks_share_a_pin_in_any_order(gpu):
    array = np.arange(5000)
    whole, part = pinned(array), pinned(array[10:20])
    whole.__enter__()
    with part:
        whole.__exit__(None, None, None)
        assert is_pinned(array)
    assert not is_pinned(array)


def test_a_pinned_array_needs_no_pinning_and_lasts_as_long_as_its_views(gpu):
    array = pinned_empty((4, 100), np.int32)
    with pinned(array):
        array[:] = 3
    row = array[2]
    del array
    asynctrt.synchronize()
    assert is_pinned(row)
    assert Tensor.from_numpy(row).to("cuda").numpy().tolist() == [3] * 100


def test_a_copy_may_start_inside_a_pinned_range_and_end_outside(gpu):
    array = np.arange(5000)
    with pinned(array[:100]):
        tensor = Tensor.from_numpy(array).to("cuda")
        Tensor.from_numpy(array).copy_from(tensor[::-1])
        with pytest.raises(InputError, match="a part of this array is pinned"), pinned(array):
            pass
    assert array.tolist() == list(range(5000))[::-1]


def test_a_read_only_file_can_be_pinned(gpu, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5000))
    with pinned(np.load(tmp_path / "a.npy", mmap_mode="r")) as array:
        assert Tensor.from_numpy(array).to("cuda")[-1].numpy() == 4999


async def test_leaving_waits_for_a_copy_even_if_cancelled(gpu, monkeypatch):
    array, stream, tensor = np.arange(4.0), Stream(), Tensor.zeros(4, np.float64, "cuda")
    copying, waits, settle = asyncio.Event(), [], Block.settle
    monkeypatch.setattr(Block, "settle", lambda block: (waits.append(1), settle(block)))

    async def upload():
        async with pinned(array):
            tensor.copy_from(array, stream=stream)
            copying.set()

    with latch(stream.handle):
        task = asyncio.create_task(upload())
        await copying.wait()
        await until(lambda: waits)
        assert not task.done()
        task.cancel()
        await asyncio.wait([task])
        assert is_pinned(array)
    await until(lambda: not is_pinned(array))
    assert tensor.numpy().tolist() == [0, 1, 2, 3]


async def test_a_cancelled_entry_leaves_nothing_pinned(simulated):
    array, proceed, register = np.arange(4), threading.Event(), simulated.cuMemHostRegister
    simulated.cuMemHostRegister = lambda *given: proceed.wait() and register(*given)
    task = asyncio.create_task(pinned(array).__aenter__())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    proceed.set()
    await until(lambda: "cuMemHostRegister" in simulated.calls and not is_pinned(array))


@pytest.mark.parametrize(
    ("array", "message"),
    [([1], "not list"), (np.ones(4)[::2], "contiguous"), (np.array([None]), "of numbers")],
)
def test_what_cannot_be_pinned(array, message):
    with pytest.raises(InputError, match=message):
        pinned(array)


def test_memory_that_another_library_pinned_is_left_to_it(gpu):
    array = Buffer.pinned(gpu, 64).bytes()
    with pytest.raises(InputError, match="another library"), pinned(array):
        pass
    assert is_pinned(array)


@pytest.mark.parametrize("trouble", ["no GPU", "no memory"])
def test_without_pinning_they_are_ordinary_arrays(simulated, caplog, trouble):
    if trouble == "no GPU":
        simulated.device_count = 0
    for name in ("cuMemHostAlloc", "cuMemHostRegister"):
        simulated.faults[name] = simulated.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pinned(pinned_empty((2, 3))) as array, pinned(array[:0]):
        array[:] = 1
    assert (array.shape, array.dtype, array.sum()) == ((2, 3), np.float32, 6)
    assert pins.touching(array.ctypes.data, array.ctypes.data + 1) is None
    warnings = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(warnings) == (trouble == "no memory")
