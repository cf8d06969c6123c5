import threading
import time

import pytest

from asynctrt.backends.cpu import CpuBackend, CpuSlot
from tests.simulation.install import simulate

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
PATIENCE = 30


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.001)


@pytest.fixture(params=["cpu", "tensorrt", GPU])
def device(request):
    """The CPU, the simulated driver, or a real GPU."""
    if request.param == "tensorrt":
        with simulate():
            yield "cuda"
    else:
        yield "cpu" if request.param == "cpu" else "cuda"


class Gate:
    """`with gate:` holds up the CPU backend's launches until the block is left."""

    def __init__(self):
        self.open = threading.Event()
        self.open.set()

    def __enter__(self):
        self.open.clear()

    def __exit__(self, *_):
        self.open.set()


@pytest.fixture
def gate(monkeypatch):
    gate, run = Gate(), CpuBackend.run

    def run_when_open(*arguments):
        assert gate.open.wait(PATIENCE)
        return run(*arguments)

    monkeypatch.setattr(CpuBackend, "run", run_when_open)
    return gate


def crash_the_dispatcher(patch=setattr):
    """The next batch on the CPU does it."""

    def done(self):
        raise RuntimeError("a bug")

    patch(CpuSlot, "done", done)
