"""Shapes that arrive after the open: compiling them, capturing them, and forgetting them."""

import itertools
import sys
import threading

import anyio
import pytest

import asynctrt
from asynctrt import DeviceError, ModelError, open_pool
from asynctrt.backends.tensorrt import late_graphs, shape_memory
from tests import models
from tests.models import rows
from tests.pool.checks import assert_all_doubled, assert_doubled, until
from tests.simulation.install import FLAVOURS, RTX
from tests.simulation.tensorrt import fail, state
from tests.simulation.tensorrt.runtime import IExecutionContext

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.usefixtures("alone_with_cuda"),
]


def exact_pool(**options):
    """With no check, which would add a launch for each new shape."""
    options |= {"axes": {"w": (2, 64)}, "buckets": False, "check": False}
    return open_pool(models.double("n, w"), max_batch=4, **options)


@pytest.fixture
def before_launch(monkeypatch):
    """Has a function called with each launch's width. The launch fails if it returns False."""
    execute = IExecutionContext.execute_async_v3

    def install(hook):
        def hooked(context, stream):
            return hook(context._shapes["x"][1]) is not False and execute(context, stream)

        monkeypatch.setattr(IExecutionContext, "execute_async_v3", hooked)

    return install


@pytest.fixture
def compiling():
    """Two events: a width from 10 to 19 is being compiled, and that may go on."""
    begun, proceed = threading.Event(), threading.Event()

    def hold(shapes):
        if 10 <= shapes["x"][1] < 20:
            begun.set()
            proceed.wait(30)

    state.on_compile = hold
    yield begun, proceed
    proceed.set()


@RTX
@pytest.mark.parametrize("options", [{}, {"graphs": False}, {"memory_limit": "2 GiB"}], ids=str)
async def test_known_shapes_run_on_while_many_new_ones_compile(simulated, compiling, options):
    """The simulation reports any launch that shares a runtime cache with one that compiles."""
    building, proceed = compiling
    async with exact_pool(streams=3, **options) as pool:
        await assert_all_doubled(pool, [rows(0, 2, 3), rows(0, 4, 64)])
        given = [rows(width, 1, width) for width in range(10, 20)]
        new = list(map(pool.submit, given))
        await until(building.is_set)
        await assert_all_doubled(pool, [rows(n, 1, (3, 64)[n % 2]) for n in range(40)])
        assert (pool.statistics().in_flight, pool.statistics().queued) == (1, 9)
        assert new.pop().cancel()
        state.launches.clear()
        proceed.set()
        for request, x in zip(new, given, strict=False):
            assert_doubled(await request.result(), x)
        assert [shape[1] for _, shape in state.launches] == list(range(10, 19))


@RTX
async def test_with_no_memory_for_the_detour_they_wait(simulated, compiling, caplog):
    building, proceed = compiling
    caplog.set_level("INFO")
    async with exact_pool(streams=2) as pool:
        await pool.infer(rows(0, 1, 3))
        state.most_contexts = list(simulated.live.values()).count("IExecutionContext")
        new = pool.submit(rows(1, 1, 10))
        await until(building.is_set)
        known = pool.submit(rows(2, 1, 3))
        await until(lambda: "known shapes will wait" in caplog.text)
        proceed.set()
        assert_doubled(await new.result(), rows(1, 1, 10))
        assert_doubled(await known.result(), rows(2, 1, 3))


@RTX
async def test_a_new_shape_waits_for_the_launches_that_are_under_way(simulated, before_launch):
    inside, proceed, widths = threading.Event(), threading.Event(), []
    async with exact_pool(streams=2) as pool:
        await pool.infer(rows(0, 1, 3))
        before_launch(lambda width: widths.append(width) or inside.set() or proceed.wait(30))
        known = pool.submit(rows(1, 1, 3))
        await until(inside.is_set)
        new = pool.submit(rows(2, 1, 5))
        await anyio.sleep(0.05)
        assert widths == [3]
        proceed.set()
        assert_doubled(await known.result(), rows(1, 1, 3))
        assert_doubled(await new.result(), rows(2, 1, 5))


@RTX
async def test_a_batch_is_padded_to_a_size_that_is_compiled(simulated):
    async with exact_pool(streams=1) as pool:
        state.events.clear()
        for count in (3, 1, 2, 4):
            assert_doubled(await pool.infer(rows(1, count, 5)), rows(1, count, 5))
        assert [shapes["x"] for _, shapes in state.events] == [(4, 5)]


@RTX
async def test_a_first_launch_that_fails_holds_up_nobody(simulated, before_launch):
    async with exact_pool() as pool:
        outcomes = [True, False]
        before_launch(lambda _: outcomes.pop())
        failing, waiting = pool.submit(rows(0, 1, 5)), pool.submit(rows(1, 1, 6))
        with pytest.raises(DeviceError, match="execute_async_v3 failed"):
            await failing.result()
        assert_doubled(await waiting.result(), rows(1, 1, 6))


async def replays(pool, width, count=late_graphs.LAUNCHES_FIRST + 2):
    simulated = state.driver
    simulated.calls.clear()
    for value in range(count):
        assert_doubled(await pool.infer(rows(value, 1, width)), rows(value, 1, width))
    return simulated.calls.count("cuGraphLaunch")


@FLAVOURS
async def test_a_shape_that_recurs_gets_one_of_a_few_graphs(simulated, monkeypatch):
    monkeypatch.setattr(late_graphs, "MOST_GRAPHS", 2)
    async with exact_pool(streams=1) as pool:
        assert [await replays(pool, width) for width in (5, 6, 5, 7)] == [2, 2, 5, 2]
        held = len(simulated.live)
        assert [await replays(pool, width) for width in (5, 6, 8, 9)] == [5, 2, 2, 2]
        assert len(simulated.live) == held


@FLAVOURS
async def test_nothing_is_captured_beside_another_cuda_library(simulated, monkeypatch):
    async with exact_pool(streams=1) as pool:
        monkeypatch.setitem(sys.modules, "pycuda", sys)
        assert await replays(pool, 5) == 0
        assert "cuStreamBeginCapture" not in simulated.calls


@FLAVOURS
async def test_nor_while_our_own_code_waits_for_the_device(simulated, monkeypatch):
    waiting, proceed = threading.Event(), threading.Event()
    async with exact_pool(streams=1) as pool, anyio.create_task_group() as tasks:
        with monkeypatch.context() as patch:
            patch.setattr(
                asynctrt.memory.streams, "call", lambda _: (waiting.set(), proceed.wait(30))
            )
            tasks.start_soon(anyio.to_thread.run_sync, asynctrt.synchronize)
            await until(waiting.is_set)
        assert await replays(pool, 5) == 0
        proceed.set()


@FLAVOURS
async def test_a_capture_that_fails_costs_no_answer(simulated, caplog):
    async with exact_pool(streams=1) as pool:
        simulated.faults["cuGraphInstantiate"] = simulated.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        assert await replays(pool, 5, count=8) == 0
    assert caplog.text.count("no more CUDA graphs") == 1


@RTX
async def test_compiled_shapes_are_forgotten_at_a_limit_of_memory(simulated, monkeypatch):
    def compiled():
        return sum(event[0] == "compiled" for event in state.events)

    monkeypatch.setenv("ASYNCTRT_SHAPE_MEMORY_LIMIT", "12 MiB")
    monkeypatch.setattr(shape_memory, "resident_memory", lambda: compiled() << 20)
    async with exact_pool(streams=2) as pool:
        at_first = compiled()
        for _ in range(2):
            await assert_all_doubled(pool, [rows(width, 1, width) for width in range(2, 40)])
            assert await replays(pool, 50) > 0
        held = len(simulated.live)
        assert await replays(pool, 64) == 5
        # Each later cache begins with the first one's kernels, from the open.
        assert max(state.emptied) - at_first == 5
    assert held < 100


@pytest.mark.parametrize(
    "sizes",
    [[1], [30], [1] * 9 + [9], [40] + [1] * 200],
    ids=["small", "large", "mixed", "one-off"],
)
def test_two_caches_of_shapes_stay_within_the_limit(anyio_backend, monkeypatch, sizes):
    resident, memory = [0], shape_memory.ShapeMemory(limit := 200)
    monkeypatch.setattr(shape_memory, "resident_memory", lambda: resident[0])
    held, growths = [], itertools.cycle(sizes)
    for is_reused in (False, False, True):
        held.append(0)
        while not memory.is_full:
            with memory.counting():
                held[-1] += (growth := next(growths))
                resident[0] += 0 if is_reused else growth
        memory.forget()
    assert limit / 2 < held[0] + max(held[1:]) <= limit


@RTX
async def test_a_node_that_cannot_be_compiled_is_named_with_a_remedy(simulated, monkeypatch):
    log = "Myelin (In ixn_conv_cudnn_graph_t `$$myelin$$then^stft/Conv`:  In shapeChangeHelper at"
    monkeypatch.setattr(
        IExecutionContext, "execute_async_v3", lambda self, _: fail(self._engine._logger, log)
    )
    with pytest.raises(
        ModelError, match=r"stft/Conv' \(conv\).*shapes=\{'x': \(\(4, 64\), \(4, 64"
    ):
        async with exact_pool(fallback=False):
            pass
