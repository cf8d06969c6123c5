import functools
import threading

import pytest
from blockbuster import blockbuster_ctx

import asynctrt
from asynctrt.execution import copy_workers
from tests.models import D
from tests.simulation.install import simulate
from tests.stepped import SteppedBackend

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
ON_A_GPU = pytest.mark.parametrize("target", ["tensorrt", GPU], indirect=True)


@pytest.fixture(autouse=True)
def no_blocking_calls():
    with blockbuster_ctx("asynctrt") as guard:
        # Pytest keeps log records in memory, but the logging module takes a lock to do so.
        locks = guard.functions["threading.Lock.acquire"]
        locks.can_block_in("logging/__init__.py", "handle")
        locks.can_block_in("tests/foreign.py", "off_the_loop")
        # The one wait that the loop makes on purpose: invariant 9 in docs/design.md.
        guard.functions["time.sleep"].can_block_in("runtime/gil.py", "pause_if_starved")
        yield


@pytest.fixture(params=["cpu", "tensorrt", "tensorrt_rtx", GPU])
def target(request):
    """Where a test runs: the CPU, a simulated flavour of TensorRT, or a real GPU."""
    if request.param in ("cpu", "gpu"):
        yield request.param
    else:
        with simulate(request.param) as driver:
            driver.loop_thread = threading.current_thread()
            yield "simulated"


@pytest.fixture
def open_pool(target):
    device = "cpu" if target == "cpu" else "cuda"
    return functools.partial(asynctrt.open_pool, device=device, max_batch=8)


@pytest.fixture
async def backend(monkeypatch):
    stepped = SteppedBackend()
    monkeypatch.setattr("asynctrt.model.loader.load_backend", stepped.load)
    return stepped


@pytest.fixture
def held_copy(monkeypatch):
    """Two events: a thread has begun a large copy, and it may go on."""
    copying, proceed = threading.Event(), threading.Event()
    copy, loop = copy_workers.copy, threading.current_thread()

    def held(*arguments):
        if threading.current_thread() is not loop:
            copying.set()
            proceed.wait()
        copy(*arguments)

    monkeypatch.setattr(copy_workers, "copy", held)
    yield copying, proceed
    proceed.set()


@pytest.fixture
def open_stepped(backend):
    return functools.partial(asynctrt.open_pool, D, streams=1, max_batch=4, batching=True)
