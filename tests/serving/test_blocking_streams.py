"""A GPU input is ordered after the stream that is current in the thread that passes it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from asynctrt import InputError
from asynctrt.blocking import open_blocking
from tests.foreign import DLPackArray, InterfaceArray, latch, raw_stream
from tests.gpu.test_frameworks import CYCLES_IN_100_MS, delay_cupy
from tests.models import D
from tests.serving.conftest import GPU, until

ON_A_GPU = pytest.mark.parametrize("device", ["tensorrt", GPU], indirect=True)
SEVENS = np.full((1, 4), 7, np.float32)


def by_map(pool, x):
    with pool.map([x]) as results:
        return next(results)


EACH_WAY = pytest.mark.parametrize(
    "run",
    [lambda pool, x: pool.infer(x), lambda pool, x: pool.infer({"x": x}), by_map],
    ids=["infer", "dict", "map"],
)


@ON_A_GPU
@EACH_WAY
@pytest.mark.parametrize("kind", [InterfaceArray, DLPackArray])
def test_the_callers_stream_is_followed(device, kind, run):
    current, asked = threading.local(), []

    class Array(kind):
        @property
        def stream(self):
            asked.append(threading.current_thread())
            return getattr(current, "stream", None)

        @stream.setter
        def stream(self, stream):
            current.stream = stream

    def call():
        return run(pool, array.produce(producer)), threading.current_thread()

    array = Array(SEVENS)
    with (
        open_blocking(D, device=device, max_batch=8) as pool,
        ThreadPoolExecutor(1) as threads,
        raw_stream() as producer,
    ):
        with latch(producer):
            answer = threads.submit(call)
            until(lambda: asked)
            assert not answer.done()
        outputs, caller = answer.result()
    assert outputs["y"].tolist() == [[15] * 4]
    assert set(asked) == {caller}


@ON_A_GPU
def test_a_gpu_array_that_cannot_be_read_in_place_is_left_to_the_pool(device):
    class Downloadable(InterfaceArray):
        def __array__(self, dtype=None, copy=None):
            return SEVENS

    wrong = SEVENS.astype(np.float16)
    with open_blocking(D, device=device, max_batch=8) as pool:
        with pytest.raises(InputError, match="input 'x': got dtype float16 on the GPU"):
            pool.infer(InterfaceArray(wrong))
        assert pool.infer(Downloadable(wrong))["y"].tolist() == [[15] * 4]
    with open_blocking(D, device="cpu") as pool:
        with pytest.raises(InputError, match="the pool runs on the CPU"):
            pool.infer(InterfaceArray(SEVENS))
        assert pool.infer(Downloadable(SEVENS))["y"].tolist() == [[15] * 4]


@pytest.mark.gpu
@EACH_WAY
def test_torchs_current_stream(run):
    torch = pytest.importorskip("torch")
    with open_blocking(D, device="cuda", max_batch=8) as pool:
        for value in (5, 6, 7):  # The first turn loads kernels, which waits for the GPU.
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.zeros(1, 4, device="cuda")
                torch.cuda._sleep(CYCLES_IN_100_MS)
                assert run(pool, x.fill_(value))["y"].tolist() == [[2 * value + 1] * 4]


@pytest.mark.gpu
@EACH_WAY
def test_cupys_current_stream(run):
    cupy = pytest.importorskip("cupy")
    with open_blocking(D, device="cuda", max_batch=8) as pool:
        for value in (5, 6, 7):
            with cupy.cuda.Stream(non_blocking=True):
                x = cupy.zeros((1, 4), np.float32)
                delay_cupy(cupy)
                x.fill(value)
                assert run(pool, x)["y"].tolist() == [[2 * value + 1] * 4]
