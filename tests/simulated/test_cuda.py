"""The CUDA layer."""

from contextlib import closing

import pytest

from asynctrt import DeviceError
from asynctrt.cuda.device import get_device
from asynctrt.cuda.graph import Graph
from asynctrt.cuda.stream import EventTimer
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream


@pytest.fixture
def work(simulated):
    with get_device(0), closing(LockingStream(get_device(0))) as work:
        yield work


def test_a_failure_names_the_call_the_error_and_the_remedy(simulated):
    simulated.faults["cuMemAlloc"] = simulated.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(DeviceError, match=r"cuMemAlloc.*OUT_OF_MEMORY \(2\).*lower streams="):
        Buffer.on_device(get_device(0), 1)


def test_a_device_that_is_not_there(simulated):
    with pytest.raises(DeviceError, match=r"'cuda:2'.*2 GPU"):
        get_device(2)


def test_the_timer_spans_the_enqueued_work(work):
    buffer = Buffer.on_device(work.device, 4)
    with closing(EventTimer(work.stream)) as timer:
        with timer:
            for _ in range(3):
                work.fill(buffer, 0)
        assert timer.seconds() == 0.003


def test_a_failed_capture_leaves_the_stream_usable(simulated, work):
    with pytest.raises(ZeroDivisionError):
        Graph(work.stream, lambda: 1 / 0)
    work.synchronize()
    assert simulated.live[int(work.stream)].recording is None
