"""A failure reaches only those whom it concerns, as the error that it is."""

import asyncio

import anyio
import numpy as np
import onnxruntime
import pytest

import asynctrt
from asynctrt import AsyncTRTError, DeviceError, InputError, PoolClosedError
from asynctrt.backends.cpu import CpuBackend
from asynctrt.blocking.portal import RequestCall
from asynctrt.runtime.loop import Condition, current_loop
from tests import models
from tests.foreign import values
from tests.inside import dispatcher_of
from tests.models import D, rows
from tests.pool.checks import Falsy, assert_doubled, until
from tests.pool.conftest import ON_A_GPU
from tests.pool.test_dispatch import fail_with
from tests.reachable import reachable

pytestmark = pytest.mark.anyio

LOOK_UP = models.model(
    "(int64[n] x) => (float[n] y)", "y = Gather(table, x)", table=np.float32([5, 6])
)
WIDEN = models.model(
    "(float[n, 1] x) => (float[n, 1048576] y)", "y = Expand(x, shape)", shape=np.int64([1, 1 << 20])
)


async def test_a_lone_request_with_a_bad_value_runs_once(monkeypatch):
    async with asynctrt.open_pool(LOOK_UP, device="cpu", batching=True) as pool:
        runs, run = [], CpuBackend.run
        monkeypatch.setattr(CpuBackend, "run", lambda *a: (runs.append(1), run(*a))[1])
        with pytest.raises(InputError, match="out of data bounds"):
            await pool.infer(np.int64([7]))
        assert len(runs) == 1
        bad, good = pool.submit(np.int64([7])), pool.submit(np.int64([1]))
        with pytest.raises(InputError, match="out of data bounds"):
            await bad.result()
        assert (await good.result())["y"].tolist() == [6]


@pytest.mark.parametrize("phase", ["on_stage", "on_launch"])
async def test_a_launch_that_fails_at_once_leaves_the_callers_own_error_alone(
    open_stepped, backend, phase
):
    async def fails():
        kept = "mine"
        raise KeyError(kept)

    backend.finish_everything()
    async with open_stepped() as pool:
        await pool.infer(rows(0))
        setattr(backend, phase, fail_with(DeviceError("hiccup")))
        try:
            await fails()
        except KeyError as mine:
            with pytest.raises(DeviceError, match="hiccup"):
                await pool.infer(rows(1))
            frame = mine.__traceback__.tb_next.tb_frame
        assert frame.f_locals == {"kept": "mine"}
        setattr(backend, phase, lambda: None)
        assert_doubled(await pool.infer(rows(2)), rows(2))


async def test_an_output_too_large_to_allocate_fails_only_its_own_request():
    endless = np.broadcast_to(np.float32(1), (1 << 40, 1))
    async with asynctrt.open_pool(WIDEN, device="cpu", max_batch=4, batching=True) as pool:
        small, huge = pool.submit(np.float32([[3]])), pool.submit(endless)
        with pytest.raises(DeviceError, match="not enough host memory"):
            await huge.result()
        assert ((await small.result())["y"] == 3).all()
        assert pool.statistics().batch_sizes.keys() == {4}


@ON_A_GPU
async def test_nor_does_one_that_is_to_stay_on_the_gpu(open_pool):
    endless = np.broadcast_to(rows(1), (1 << 42, 4))
    async with open_pool(D, streams=1) as pool:
        small, huge = (pool.submit(x, on_device=True) for x in (rows(3), endless))
        with pytest.raises(DeviceError, match=r"output 'y'.*OUT_OF_MEMORY"):
            await huge.result()
        assert values((await small.result())["y"]).tolist() == (2 * rows(3) + 1).tolist()


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        onnxruntime.capi.onnxruntime_pybind11_state.RuntimeException(
            "Non-zero status code returned while running Mul node. Failed to allocate memory for "
            "requested buffer of size 9"
        ),
        onnxruntime.capi.onnxruntime_pybind11_state.EPFail("the provider failed"),
    ],
)
async def test_onnx_runtimes_own_failure_is_not_blamed_on_the_input(monkeypatch, error):
    async with asynctrt.open_pool(D, device="cpu") as pool:
        monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: fail_with(error)())
        with pytest.raises(DeviceError):
            await pool.infer(rows(1))
        monkeypatch.undo()
        assert_doubled(await pool.infer(rows(1)), rows(1))


@pytest.mark.parametrize("phase", ["on_stage", "on_launch"])
async def test_an_error_that_is_falsy_is_an_error(open_stepped, backend, phase):
    backend.finish_everything()
    async with open_stepped() as pool:
        setattr(backend, phase, fail_with(Falsy()))
        for width in (4, 1 << 22):
            with pytest.raises(AsyncTRTError, match="Falsy"):
                await pool.infer(rows(1, 1, width))


async def test_so_is_one_from_loading(open_stepped, backend):
    backend.on_load = fail_with(Falsy())
    with pytest.raises(Falsy):
        async with open_stepped():
            pass


async def test_a_time_too_large_for_a_float_is_no_limit(open_stepped, backend):
    backend.finish_everything()
    async with open_stepped(grace=10**400, watchdog=10**400) as pool:
        assert_doubled(await pool.infer(rows(1), timeout=10**400, priority=10**400), rows(1))
        with pytest.raises(TimeoutError):
            await pool.infer(rows(1), timeout=-(10**400))


def test_a_second_event_loop_is_refused_and_may_close_the_pool():
    async def use():
        for call in (pool.submit, pool.map):
            with pytest.raises(AsyncTRTError, match="belongs to the event loop that opened it"):
                call([rows(1)])
        with pytest.raises(AsyncTRTError, match="belongs to the event loop that opened it"):
            await pool.infer(rows(1))
        await opening.__aexit__(None, None, None)

    opening, first = asynctrt.open_pool(D, device="cpu"), asyncio.new_event_loop()
    pool = first.run_until_complete(opening.__aenter__())
    asyncio.run(use())
    first.close()
    assert pool.health.state == "closed"


async def test_each_cancelled_wait_costs_the_same_however_many_there_are():
    class Counted:
        """Removing it from a list would compare it with those before it."""

        def __init__(self):
            self.waiter = loop.waiter()

        def __eq__(self, other):
            comparisons.append(None)
            return self is other

        def __hash__(self):
            return id(self)

        def __await__(self):
            return self.waiter.__await__()

    async def wait(scope):
        with scope:
            await condition.wait_until(counting, lambda: False)

    loop, condition, comparisons = current_loop(), Condition(), []
    counting, scopes = (
        type("Loop", (), {"waiter": Counted}),
        [anyio.CancelScope() for _ in range(500)],
    )
    async with anyio.create_task_group() as tasks:
        for scope in scopes:
            tasks.start_soon(wait, scope)
        await until(lambda: len(reachable(condition)) > len(scopes))
        for scope in reversed(scopes):
            scope.cancel()
    assert (len(reachable(condition)) < 10, len(comparisons)) == (True, 0)


async def test_a_threads_call_may_be_cancelled_while_the_process_exits(open_stepped, monkeypatch):
    """Ctrl-C does that, and an error on the loop would print a second traceback."""
    async with open_stepped(grace=0) as pool:
        dispatcher, call = dispatcher_of(pool), RequestCall(lambda: pool.submit(rows(1)))
        call.begin(dispatcher)
        with monkeypatch.context() as exiting:
            exiting.setattr(dispatcher, "is_disowned", True)
            exiting.setattr(dispatcher, "refusal", PoolClosedError("the process is exiting"))
            call.cancel(dispatcher)
        assert not call.ended
