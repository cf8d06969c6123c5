"""Tensors and pools against torch, CuPy and JAX. Each test skips if its library is missing."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

import asynctrt
from asynctrt import InputError, Tensor, open_pool
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import api
from tests import models
from tests.foreign import off_the_loop
from tests.memory.views import DTYPES, assert_same, random_view, sample
from tests.models import D, rows
from tests.pool.checks import assert_all_doubled, assert_doubled

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]

EACH_DTYPE = pytest.mark.parametrize("dtype", DTYPES, ids=str)
CYCLES_IN_100_MS = 200_000_000
SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (auto start = clock64(); clock64() - start < cycles;);
}"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jnp():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax.numpy")


@pytest.fixture
async def pool():
    async with open_pool(D, device="cuda", max_batch=8) as pool:
        yield pool


def delay_cupy(cupy):
    cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(CYCLES_IN_100_MS),))


def to_torch(torch, array):
    bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return bits.cuda().view(getattr(torch, array.dtype.name))


def from_torch(torch, tensor, dtype):
    bits = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return bits.cpu().numpy().view(dtype)


@EACH_DTYPE
def test_dtypes_and_views_agree_with_torch(torch, dtype):
    ones = torch.from_dlpack(Tensor.ones(3, dtype, "cuda"))
    assert (ones.dtype, ones.float().tolist()) == (getattr(torch, dtype.name), [1] * 3)

    chance, whole = random.Random(0), to_torch(torch, sample((4, 5, 6), dtype))
    for _ in range(30):
        theirs, ours = whole, Tensor.from_dlpack(whole)
        for _ in range(2):
            step = random_view(chance, ours.shape, steps=(None, 2, 3))
            theirs, ours = step(theirs), step(ours)
        expected = from_torch(torch, theirs, dtype)
        assert_same(ours.numpy(), expected)
        assert_same(Tensor.from_dlpack(theirs).numpy(), expected)
        back = torch.from_dlpack(ours)
        assert_same(from_torch(torch, back, dtype), expected)
        assert ours.contiguous == theirs.is_contiguous()
        assert not ours.size or ours.address == theirs.data_ptr() == back.data_ptr()


def test_cupy_and_jax_share_our_memory(cupy, jnp):
    array = sample((4, 6), np.int32)
    tensor = Tensor.from_numpy(array).to("cuda")
    for read in (cupy.from_dlpack, cupy.asarray):
        shared = read(tensor[::-1, 1::2])
        assert shared.data.ptr == tensor[-1, 1].address
        assert_same(shared.get(), array[::-1, 1::2])
        assert_same(Tensor.from_dlpack(shared).numpy(), array[::-1, 1::2])
    shared = jnp.from_dlpack(tensor)
    assert Tensor.from_dlpack(shared).address == tensor.address
    assert_same(np.asarray(shared), array)


async def test_a_torch_stream_fills_its_tensor_late(torch, pool):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1, 4, device="cuda").fill_(0)
        torch.cuda._sleep(CYCLES_IN_100_MS)
        request = pool.submit(x.fill_(7))
        del x
        for _ in range(10):  # These would take its memory, had it been let go.
            torch.full((1, 4), -1.0, device="cuda")
    assert (await request.result())["y"].tolist() == [[15] * 4]


@pytest.mark.parametrize("stream", ["own", "blocking, and left", "per-thread"])
async def test_a_cupy_stream_fills_its_array_late(cupy, pool, stream):
    own = cupy.cuda.Stream(non_blocking=stream == "own")
    with cupy.cuda.Stream.ptds if stream == "per-thread" else own:
        x = cupy.zeros((1, 4), "f")
        x.fill(1)
        delay_cupy(cupy)
        x.fill(7)
        request = None if "left" in stream else pool.submit(x)
    request = request or pool.submit(x)
    del x, own
    assert (await request.result())["y"].tolist() == [[15] * 4]


async def test_jax_computes_its_array_late(jnp, pool):
    big = jnp.ones((8192, 8192))
    for _ in range(2):  # The first turn compiles.
        x = big
        for _ in range(20):
            x = x @ big / 8192
        outputs = await pool.infer(x[:1, :4] * 7)
    assert outputs["y"].tolist() == [[15] * 4]


async def test_every_kind_of_array_in_one_batch(torch, cupy, jnp, pool):
    ways = [
        lambda x: torch.tensor(x).cuda(),
        lambda x: torch.tensor(x.T.copy(), device="cuda", requires_grad=True).T,
        lambda x: torch.tensor(-1j * x).cuda().conj().imag,
        lambda x: torch.tensor(x).pin_memory(),
        lambda x: torch.tensor(x, requires_grad=True).bfloat16(),
        lambda x: cupy.asarray(x[:, ::-1].copy())[:, ::-1],
        jnp.asarray,
        lambda x: jnp.asarray(x, "int32"),
    ]
    arrays = [rows(0) + 4 * value for value in range(8)]
    given = [way(x) for way, x in zip(ways, arrays, strict=True)]
    requests = [pool.submit(value) for value in given]
    for request, x in zip(requests, arrays, strict=True):
        assert_doubled(await request.result(), x)
    assert pool.statistics().batches == 1
    for bad in (torch.ones(1, 4).cuda().half(), cupy.ones((1, 4)), given[0].to_sparse()):
        with pytest.raises(InputError, match="input 'x'"):
            pool.submit(bad)


async def test_bfloat16_goes_in_and_out_on_the_gpu(torch):
    x = torch.arange(8, device="cuda").bfloat16().reshape(2, 4)
    async with open_pool(models.identity("bfloat16"), device="cuda", max_batch=4) as pool:
        outputs = await pool.infer(x, on_device=True)
    assert torch.equal(torch.from_dlpack(outputs["y"]), x)


@pytest.mark.parametrize("consumer", ["torch", "torch, default", "cupy", "cupy.asarray"])
async def test_an_output_is_reused_only_after_its_consumer(torch, cupy, pool, consumer):
    def consume(tensor):
        if consumer.startswith("cupy"):
            with cupy.cuda.Stream(non_blocking=True):  # It is destroyed with work on it.
                shared = cupy.from_dlpack(tensor) if consumer == "cupy" else cupy.asarray(tensor)
                delay_cupy(cupy)
                return shared + 0
        with torch.cuda.stream(None if "default" in consumer else torch.cuda.Stream()):
            shared = torch.from_dlpack(tensor)
            torch.cuda._sleep(CYCLES_IN_100_MS)
            return shared + 0

    for value in range(3):  # The first turn loads kernels, which hides any race.
        late = consume((await pool.infer(rows(value), on_device=True))["y"])
        for _ in range(100):
            await pool.infer(rows(-9), on_device=True)
        asynctrt.synchronize()
        assert late.tolist() == (2 * rows(value) + 1).tolist()


async def test_a_consumers_writes_are_seen_by_the_next_pool(torch, pool):
    for _ in range(2):
        y = (await pool.infer(rows(1), on_device=True))["y"]
        with torch.cuda.stream(torch.cuda.Stream()):
            shared = torch.from_dlpack(y)
            torch.cuda._sleep(CYCLES_IN_100_MS)
            shared.fill_(7)
        assert (await pool.infer(y))["y"].tolist() == [[15] * 4]


@pytest.mark.parametrize("device_wide_sync", [False, True])
async def test_torch_works_in_another_thread_while_graphs_are_captured(
    torch, monkeypatch, device_wide_sync, caplog
):
    stream, begin, sums = torch.cuda.Stream(), api().cuStreamBeginCapture, []

    def work():
        with torch.cuda.stream(stream):
            sums.append(torch.ones(len(sums) + 1 << 20, device="cuda").mean().item())
        if device_wide_sync:
            with get_device(0):
                api().cuCtxSynchronize()

    def begin_and_let_torch_work(*arguments):
        result = begin(*arguments)
        off_the_loop(work)
        return result

    monkeypatch.setattr(api(), "cuStreamBeginCapture", begin_and_let_torch_work)
    async with open_pool(D, device="cuda", streams=1, max_batch=2) as pool:
        for _ in range(2):
            assert bool(pool.graphs) != device_wide_sync, pool.graphs
            await assert_all_doubled(pool, [rows(value) for value in range(9)])
            await pool.swap(D)
    assert set(sums) == {1}
    assert ("CUDA graphs are off" in caplog.text) == device_wide_sync


def test_exit_and_fork_with_work_and_loans_outstanding(torch):
    program = f"""
import os, sys, warnings, numpy as np, torch, asynctrt
stream, array = asynctrt.Stream(), np.ones(1 << 20)
asynctrt.pinned(array).__enter__()
shared = torch.from_dlpack(asynctrt.Tensor.ones(4, device="cuda"))
with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
    torch.cuda._sleep({5 * CYCLES_IN_100_MS})
tensor = asynctrt.Tensor.from_numpy(array).to("cuda", stream=stream)
back = tensor.to("cpu", stream=stream)
warnings.simplefilter("ignore")
if not os.fork():
    del shared, tensor, back, stream
    os._exit(0)
assert os.wait()[1] == 0
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
