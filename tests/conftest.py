import functools
import gc
import importlib.util
import os
import signal
import sys
import threading

import pytest
from hypothesis import settings

from asynctrt import DeviceError
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cuda import captures
from asynctrt.cuda.device import get_device
from asynctrt.planning import study
from asynctrt.policy import POLICY
from asynctrt.runtime import clock, timer
from tests.simulation.install import simulate

os.environ["ASYNCTRT_CACHE"] = "off"  # A test that wants a cache names a folder of its own.

# A shell's background jobs start with Ctrl-C ignored, and some tests press it.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@functools.cache
def why_no_gpu():
    try:
        get_device(0)
        load_library().require_builder()
    except DeviceError as error:
        return str(error)
    return None


def pytest_collection_finish():
    """Many tests collect garbage, which is far quicker if it passes over the modules and tests."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU and TensorRT: {reason}")


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def anyio_backend(request):
    if request.param == "uvloop":
        if importlib.util.find_spec("uvloop") is None:
            pytest.skip("uvloop is not installed")
        return "asyncio", {"use_uvloop": True}
    return request.param


@pytest.fixture
def advance(monkeypatch):
    """Moves the pools' clock on by some seconds, and rings their timers."""
    ahead, rings, now, make_timer = [0.0], [], clock.now, timer.make_timer

    def make(loop, ring):
        rings.append(functools.partial(loop.call_from_thread, ring))
        return make_timer(loop, ring)

    def advance(seconds):
        ahead[0] += seconds
        for ring in rings:
            ring()

    monkeypatch.setattr(clock, "now", lambda: now() + ahead[0])
    monkeypatch.setattr(timer, "make_timer", make)
    return advance


@pytest.fixture
def tune(monkeypatch):
    """Changes numbers of the policy, for one test."""

    def tune(**numbers):
        for name, number in numbers.items():
            assert hasattr(POLICY, name)
            monkeypatch.setitem(vars(POLICY), name, number)

    return tune


@pytest.fixture
def alone_with_cuda(monkeypatch):
    """Other tests may have imported torch and its like, which are idle during this one."""
    for name in captures._CUDA_LIBRARIES:
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(captures, "_is_shared", False)


@pytest.fixture
def no_graph(monkeypatch):
    """No graph is studied, as with an engine that another tool has built."""

    def unreadable(*_):
        raise ValueError("unreadable")

    monkeypatch.setattr(study, "study", unreadable)


@pytest.fixture
def simulated(request):
    """The simulated driver, with standard TensorRT unless a test's parameter names another."""
    with simulate(getattr(request, "param", "tensorrt")) as driver:
        if "anyio_backend" in request.fixturenames:
            driver.loop_thread = threading.current_thread()
        yield driver
