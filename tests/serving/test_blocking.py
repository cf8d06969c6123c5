"""The blocking pool, called from threads."""

import asyncio
import copy
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import (
    AsyncTRTError,
    InputError,
    ModelError,
    OverloadedError,
    PoolClosedError,
    Tensor,
)
from asynctrt.backends.cpu import CpuBackend
from asynctrt.blocking import BlockingPool, open_blocking
from asynctrt.blocking.client import pool_of
from tests import models
from tests.inside import dispatcher_of
from tests.models import D, rows
from tests.pool.checks import assert_doubled
from tests.serving.conftest import crash_the_dispatcher, until

open_small = partial(open_blocking, device="cpu", streams=1, max_batch=8)
NEGATIVE = models.rowwise("y = Neg(x)")


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as threads:
        yield threads


def loop_threads():
    return [thread for thread in threading.enumerate() if thread.name == "asynctrt-loop"]


def interrupt_when(condition):
    """As Ctrl-C does."""

    def interrupt():
        until(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()


def occupy(pool, threads, waiting):
    """With the gate shut: one request in the only slot, and some in the queue."""
    calls = [threads.submit(pool.infer, rows(0))]
    until(lambda: pool.statistics().in_flight == 1)
    calls += [threads.submit(pool.infer, rows(value + 1)) for value in range(waiting)]
    until(lambda: pool.statistics().queued == waiting)
    return calls


def test_open_in_one_thread_and_call_from_eight_others(device, threads):
    def call(thread):
        for turn in range(40):
            x = rows(100 * thread + turn, 1 + turn % 11)
            assert_doubled(pool.infer(x if turn % 2 else {"x": x.tolist()}), x)

    with open_blocking(D, device=device, max_batch=8) as pool:
        list(threads.map(call, range(8)))
    assert pool.statistics().answered == 320
    assert loop_threads() == []


def test_callers_batch_together(gate, threads):
    with open_small(D) as pool:
        with gate:
            calls = occupy(pool, threads, 8)
        for value, call in enumerate(calls):
            assert_doubled(call.result(), rows(value))
        assert pool.statistics().batch_sizes == {1: 1, 8: 1}


def test_it_mirrors_the_pool():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(BlockingPool) == public(asynctrt.Pool) - {"submit"} | {"close"}
    with open_small(D) as pool:
        for name in public(BlockingPool):
            if isinstance(getattr(BlockingPool, name), property):
                assert getattr(pool, name) == getattr(pool_of(pool), name)
        assert repr(pool).startswith("<BlockingPool on cpu: 1 streams")
        assert str(pool).startswith(f"{pool!r}\n")
        with pytest.raises(TypeError, match="another process"):
            copy.deepcopy(pool)


def test_a_request_keeps_its_options_and_its_errors(gate, threads):
    with open_small(models.THREE, max_queue=1) as pool:
        outputs = pool.infer(rows(1), outputs=["negative"], on_device=True)
        assert {name: type(value) for name, value in outputs.items()} == {"negative": Tensor}
        with pytest.raises(InputError, match="'x'"):
            pool.infer(rows(1, width=5))
        with pytest.raises(InputError, match="there is no input 'z'"):
            pool.infer({"x": rows(1), "z": 1})
        with pytest.raises(InputError, match="priority"):
            pool.infer(rows(1), priority="high")
        with gate:
            with pytest.raises(TimeoutError):
                pool.infer(rows(1), timeout=0)
            occupy(pool, threads, 1)
            with pytest.raises(OverloadedError):
                pool.infer(rows(1))


def test_an_input_is_not_kept():
    with open_small(D) as pool:
        x = rows(1)
        alive = weakref.ref(x)
        pool.infer(x)
        del x
        until(lambda: alive() is None)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"model": b"junk"}, ModelError), ({"streams": 0}, InputError), ({"stream": 1}, TypeError)],
)
def test_a_failed_open_leaves_no_thread(arguments, error):
    with pytest.raises(error):
        open_small(**{"model": D} | arguments)
    assert loop_threads() == []


def test_a_model_is_no_pool():
    with pytest.raises(InputError, match="open_blocking"):
        BlockingPool("model.onnx")


def test_under_a_running_loop_as_in_a_notebook():
    async def cell():
        with open_small(D) as pool:
            return pool.infer(rows(1))

    assert_doubled(asyncio.run(cell()), rows(1))


def test_swap_and_refit_under_load(device, threads):
    linear = models.rowwise("y = MatMul(x, w)", w=np.eye(4, dtype="f"))
    x, done = rows(1), threading.Event()

    def load():
        while not done.is_set():
            assert pool.infer(x)["y"].tolist() in [(x * k).tolist() for k in (1, 3, -1)]

    with open_blocking(linear, device=device, max_batch=8, streams=1, refittable=True) as pool:
        callers = [threads.submit(load) for _ in range(2)]
        try:
            pool.refit({"w": 3 * np.eye(4, dtype="f")})
            np.testing.assert_array_equal(pool.infer(x)["y"], 3 * x)
            with pytest.raises(InputError):
                pool.refit({})
            with pytest.raises(ModelError):
                pool.swap(b"junk")
            pool.swap(NEGATIVE)
            np.testing.assert_array_equal(pool.infer(x)["y"], -x)
        finally:
            done.set()
        for caller in callers:
            caller.result()


# Closing


def test_close_finishes_what_it_has_accepted(gate, threads):
    pool = open_small(D)
    with gate:
        calls = occupy(pool, threads, 3)
        closers = [threads.submit(pool.close) for _ in range(2)]
        until(lambda: pool.health.state == "closing")
        with pytest.raises(PoolClosedError):
            pool.infer(rows(9))
    for value, call in enumerate(calls):
        assert_doubled(call.result(), rows(value))
    for closer in closers:
        closer.result()
    pool.close()
    assert (pool.health.state, loop_threads()) == ("closed", [])
    for method in (pool.infer, pool.map, pool.swap, pool.refit):
        with pytest.raises(PoolClosedError):
            method([])


def test_an_exception_in_the_block_fails_the_waiters_and_comes_through(gate, threads):
    def fail():
        with open_small(D) as pool:
            gate.open.clear()
            calls.extend(occupy(pool, threads, 2))
            calls[0].add_done_callback(lambda _: gate.open.set())
            raise KeyError("mine")

    calls = []
    with pytest.raises(KeyError, match="mine"):
        fail()
    assert [type(call.exception()) for call in calls] == [PoolClosedError] * 3


def test_calls_that_race_with_close_all_end(threads):
    def call(pool):
        try:
            while True:
                assert_doubled(pool.infer(rows(1)), rows(1))
        except PoolClosedError:
            return "refused"

    for _ in range(10):
        with open_small(D) as pool:
            callers = [threads.submit(call, pool) for _ in range(8)]
            until(lambda: pool.statistics().answered > 8)
        assert [caller.result() for caller in callers] == ["refused"] * 8


def test_a_pool_that_nothing_refers_to_closes():
    with open_small(D).map([rows(1)]) as results:
        assert_doubled(next(results), rows(1))
    until(lambda: loop_threads() == [])


def test_a_crash_fails_every_caller(gate, threads, monkeypatch):
    with open_small(D) as pool:
        with gate:
            calls = occupy(pool, threads, 3)
            crash_the_dispatcher(monkeypatch.setattr)
        assert all("broken" in str(call.exception()) for call in calls)
        assert pool.health.state == "broken"
        with pytest.raises(AsyncTRTError, match="broken"):
            pool.infer(rows(1))


# Ctrl-C


def test_ctrl_c_cancels_the_callers_request(gate, threads):
    with open_small(D) as pool:
        with gate:
            (other,) = occupy(pool, threads, 0)
            interrupt_when(lambda: pool.statistics().queued == 1)
            with pytest.raises(KeyboardInterrupt):
                pool.infer(rows(1))
            until(lambda: pool.statistics().cancelled == 1)
        assert_doubled(other.result(), rows(0))
        assert_doubled(pool.infer(rows(2)), rows(2))
        assert pool.statistics().rows == 2


def test_ctrl_c_just_before_the_loop_is_woken_strands_nobody(monkeypatch):
    def interrupted(callback):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with open_small(D) as pool:
        monkeypatch.setattr(dispatcher_of(pool_of(pool)).loop, "call_from_thread", interrupted)
        with pytest.raises(KeyboardInterrupt):
            pool.infer(rows(1))
        assert_doubled(pool.infer(rows(2)), rows(2))
        assert pool.statistics().requests == 1


@pytest.fixture
def slow_load(monkeypatch, gate):
    loading, load = threading.Event(), CpuBackend.__init__

    def load_when_open(*arguments):
        if not gate.open.is_set():
            loading.set()
            gate.open.wait()
        return load(*arguments)

    monkeypatch.setattr(CpuBackend, "__init__", load_when_open)
    return loading


def test_ctrl_c_while_opening(gate, slow_load):
    with gate:
        interrupt_when(slow_load.is_set)
        with pytest.raises(KeyboardInterrupt):
            open_small(D)
        until(lambda: loop_threads() == [])


def test_ctrl_c_drops_a_swap(gate, slow_load):
    with open_small(D) as pool:
        with gate:
            interrupt_when(slow_load.is_set)
            with pytest.raises(KeyboardInterrupt):
                pool.swap(NEGATIVE)
        assert_doubled(pool.infer(rows(1)), rows(1))
    assert pool.statistics().swaps == 0


def test_ctrl_c_while_closing_fails_the_rest(gate, threads):
    pool = open_small(D)
    with gate:
        calls = occupy(pool, threads, 1)
        interrupt_when(lambda: pool.health.state == "closing")
        with pytest.raises(KeyboardInterrupt):
            pool.close()
        assert [type(call.exception()) for call in calls] == [PoolClosedError] * 2
    pool.close()


# SharedInputs an async pool


@pytest.mark.anyio
async def test_threads_share_an_async_pool():
    in_thread = anyio.to_thread.run_sync

    def map_all(shared):
        with shared.map(rows(value) for value in range(50)) as results:
            return list(results)

    async with asynctrt.open_pool(D, device="cpu") as pool:
        with await in_thread(BlockingPool, pool) as shared:
            assert_doubled(await in_thread(shared.infer, rows(1)), rows(1))
            answers = await in_thread(map_all, shared)
            assert [answer["y"][0, 0] for answer in answers] == list(range(1, 100_000, 2000))
            await in_thread(shared.swap, NEGATIVE)
            for method in (shared.infer, shared.map, shared.swap, shared.refit):
                with pytest.raises(AsyncTRTError, match="await the Pool"):
                    method([])
        with pytest.raises(PoolClosedError):
            await in_thread(shared.infer, rows(1))
        np.testing.assert_array_equal((await pool.infer(rows(1)))["y"], -rows(1))


def test_ctrl_c_on_a_shared_pools_loop_strands_no_caller(threads, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    async def main():
        async with asynctrt.open_pool(D, device="cpu") as pool:
            monkeypatch.setattr(pool, "submit", interrupted)
            calls.append(threads.submit(BlockingPool(pool).infer, rows(1)))
            await anyio.sleep_forever()

    calls = []
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert "interrupted" in str(calls[0].exception())


def test_a_call_that_the_loop_never_sees_is_refused(threads, monkeypatch):
    async def main():
        async with asynctrt.open_pool(D, device="cpu") as pool:
            shared, rung = BlockingPool(pool), threading.Event()
            monkeypatch.setattr(dispatcher_of(pool).loop, "call_from_thread", lambda _: rung.set())
            call = threads.submit(shared.infer, rows(1))
            rung.wait()
            monkeypatch.undo()
            return call

    assert type(asyncio.run(main()).exception()) is PoolClosedError
