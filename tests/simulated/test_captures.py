"""Opening and closing beside another library's graph capture, and capturing beside its waits."""

import sys
import threading
from types import SimpleNamespace

import anyio
import pytest

import asynctrt
from asynctrt import open_pool
from asynctrt.cuda import captures
from tests.models import D, rows
from tests.pool.checks import assert_doubled, until
from tests.simulation.driver import ACTIVE, INVALIDATED
from tests.simulation.install import FLAVOURS, RTX
from tests.simulation.tensorrt import state
from tests.simulation.tensorrt.runtime import IExecutionContext

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

USUAL_STREAM, OTHER_STREAM = 1001, 1002


@pytest.fixture
def torch(monkeypatch, alone_with_cuda):
    """What a pool looks at in it. Its wait says whether one of our streams is being captured."""

    def wait():
        return any(
            getattr(own, "recording", None) is not None for own in state.driver.live.values()
        )

    monkeypatch.setattr(captures, "_has_waited_in_vain", False)
    stream = SimpleNamespace(cuda_stream=USUAL_STREAM)
    graphs = SimpleNamespace(graph=SimpleNamespace(default_capture_stream=stream))
    core = SimpleNamespace(_cuda_synchronize=wait)
    for name, module in {"torch": sys, "torch.cuda.graphs": graphs, "torch._C": core}.items():
        monkeypatch.setitem(sys.modules, name, module)
    return core


def contexts(simulated):
    return list(simulated.live.values()).count("IExecutionContext")


@RTX
@pytest.mark.parametrize(
    ("stream", "status"), [(USUAL_STREAM, ACTIVE), (OTHER_STREAM, INVALIDATED)]
)
async def test_contexts_outlast_a_capture_in_which_their_pool_closes(
    simulated, torch, stream, status
):
    async with open_pool(D, streams=1) as pool:
        assert_doubled(await pool.infer(rows(1)), rows(1))
        simulated.captures[stream], held = ACTIVE, contexts(simulated)
    assert (contexts(simulated), state.emptied) == (held, [])
    assert "ICudaEngine" in simulated.live.values()
    assert simulated.captures.pop(stream) == status
    await until(lambda: "ICudaEngine" not in list(simulated.live.values()))
    assert not contexts(simulated)


@RTX
async def test_contexts_outlast_a_capture_that_torch_is_slow_to_begin(simulated, torch):
    module, has_begun = {"__name__": "torch.cuda.graphs"}, threading.Event()
    exec("def capture_begin(event): event.wait(60)", module)
    thread = threading.Thread(target=module["capture_begin"], args=[has_begun])
    async with open_pool(D, streams=1):
        held = contexts(simulated)
        thread.start()
    left = contexts(simulated)
    has_begun.set()
    assert left == held
    await until(lambda: "ICudaEngine" not in list(simulated.live.values()))


@RTX
async def test_an_open_waits_for_torchs_capture(simulated, torch):
    async def end_the_capture():
        await until(lambda: "deserialize_cuda_engine" in simulated.calls)
        await anyio.sleep(0.05)
        assert simulated.captures.pop(USUAL_STREAM) == ACTIVE

    simulated.captures[USUAL_STREAM] = ACTIVE
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(end_the_capture)
        async with open_pool(D, streams=1) as pool:
            assert_doubled(await pool.infer(rows(1)), rows(1))


@RTX
async def test_but_not_for_ever(simulated, torch, monkeypatch):
    monkeypatch.setattr(captures, "_LONGEST_CAPTURE", 0.01)
    simulated.captures[USUAL_STREAM] = ACTIVE
    async with open_pool(D, streams=1):
        assert simulated.captures.pop(USUAL_STREAM) == INVALIDATED


@FLAVOURS
@pytest.mark.parametrize("waiter", ["torch", "asynctrt"])
async def test_a_wait_for_the_device_falls_between_our_captures(
    simulated, torch, monkeypatch, waiter
):
    own, execute = torch._cuda_synchronize, IExecutionContext.execute_async_v3
    threads, found = [], []
    monkeypatch.setattr(asynctrt.memory.streams, "call", lambda _: found.append(own()))
    wait = {"torch": lambda: found.append(torch._cuda_synchronize())}.get(
        waiter, asynctrt.synchronize
    )

    def begin_a_wait(context, stream):
        if own() and not threads:
            threads.append(threading.Thread(target=wait))
            threads[0].start()
            threads[0].join(0.05)
        return execute(context, stream)

    monkeypatch.setattr(IExecutionContext, "execute_async_v3", begin_a_wait)
    async with open_pool(D, streams=1) as pool:
        await anyio.to_thread.run_sync(threads[0].join)
        assert (bool(pool.graphs), found, torch._cuda_synchronize) == (True, [False], own)
