"""Programs that use asynctrt while torch captures a graph. Each prints what the capture survived.

They need processes of their own: once JAX 0.11 has used the GPU, one of its threads wakes every
five seconds, and ends any capture in torch's default mode.
"""

import asyncio
import gc
import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

import asynctrt
from asynctrt import Tensor
from asynctrt.backends.tensorrt import disposal
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import api
from asynctrt.memory import reclaim
from tests.models import D, exact_convolutions, rows
from tests.pool.checks import assert_all_doubled, assert_doubled


@contextmanager
def capturing(name, mode="global", collects=True):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    if collects:  # An earlier graph, if collected during this capture, would end it.
        gc.collect()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        y = x + 1
        yield
    graph.replay()
    assert y.tolist() == [2] * 4
    print(name)


def beside_a_capture(name, work, mode="global"):
    with capturing(name, mode), ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def freeing():
    def drop(name, make):
        doomed, freed = [make()], threading.Event()
        with capturing(name):
            doomed.clear()
            for _ in range(2):  # The first round may be past its barrier already.
                freed.clear()
                reclaim.free_when_quiet(get_device(0), freed.set)
                assert freed.wait(10)
            assert not reclaim._behind_barrier

    def blind_loan():
        return Tensor.ones(4, device="cuda").__dlpack__(stream=-1)

    drop("tensor", lambda: Tensor.ones(4, device="cuda"))
    drop("pinned", lambda: asynctrt.pinned_empty(300 << 18))
    drop("stream", asynctrt.Stream)
    drop("loan", lambda: Tensor.ones(4, device="cuda").__dlpack__())
    drop("blind loan", blind_loan)
    with patch.object(api(), "cuMemAlloc", lambda _: (api().CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0)):
        drop("full GPU", blind_loan)


def serving():
    x = rows(3, 2)
    theirs = torch.tensor(x).cuda()

    def pinned():
        with asynctrt.pinned(x):
            return pool.infer(x)

    async def on_a_stream():
        stream = asynctrt.Stream()
        tensor = Tensor.from_numpy(x).to("cuda", stream=stream)
        await stream
        return tensor

    requests = {
        "array": lambda: pool.infer(x),
        "on_device": lambda: {"y": pool.infer(x, on_device=True)["y"].numpy()},
        "torch": lambda: pool.infer(theirs),
        "pinned": pinned,
        "stream": lambda: pool.infer(asyncio.run(on_a_stream())),
    }
    with asynctrt.open_blocking(D, device="cuda", streams=2, max_batch=4) as pool:
        for name, request in requests.items():
            assert_doubled(beside_a_capture(name, request), x)


def batching():
    async def serve():
        requests, loop = [rows(n, 1 + n % 3) for n in range(30)], asyncio.get_running_loop()

        def send():
            asyncio.run_coroutine_threadsafe(assert_all_doubled(pool, requests), loop).result()

        async with asynctrt.open_pool(D, device="cuda", max_batch=4) as pool:
            await asyncio.to_thread(beside_a_capture, "many at once", send)

    asyncio.run(serve())


PICTURES = np.ones((4, 8, 16, 16), np.float32)


def open_convolutions():
    shapes = {"x": (PICTURES.shape, PICTURES.shape)}
    return asynctrt.open_blocking(exact_convolutions(), device="cuda", streams=2, shapes=shapes)


def opening():
    beside = partial(beside_a_capture, mode="thread_local")
    pool = beside("open", open_convolutions)
    before = pool.infer(PICTURES)["y"]
    beside("swap", lambda: pool.swap(exact_convolutions()))
    np.testing.assert_array_equal(pool.infer(PICTURES)["y"], before)
    beside("close", pool.close)


def closing():
    """In the global mode, in which TensorRT-RTX ends a capture as it destroys a context."""
    pool, doomed = open_convolutions(), [open_convolutions()]
    with capturing("close"):
        pool.close()
    with capturing("collected"):
        doomed.clear()
        time.sleep(0.5)
    pool = open_convolutions()
    (thread := threading.Thread(target=pool.close)).start()
    with redirect_stdout(None):
        while thread.is_alive():
            with capturing("one of many", collects=False):
                time.sleep(1e-3)
    print("many captures")
    pool, x = open_convolutions(), torch.ones(4, device="cuda")
    capture = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream())
    with pytest.raises(RuntimeError, match="capture"), capture:
        x.add_(1), pool.close()
    reclaim.flush()
    assert not disposal.waiting
    print("an error on another stream")


def waiting():
    def wait():
        while not done.wait(1e-4):
            torch.cuda.synchronize()

    done, own = threading.Event(), torch._C._cuda_synchronize
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as thread:
        waits = thread.submit(wait)
        try:
            with asynctrt.open_blocking(D, device="cuda") as pool:
                assert pool.graphs
                assert_doubled(pool.infer(rows(1)), rows(1))
        finally:
            done.set()
        waits.result()
    assert torch._C._cuda_synchronize is own
    print("waits")


if __name__ == "__main__":
    logging.getLogger("asynctrt").addHandler(logging.NullHandler())
    globals()[sys.argv[1]]()
