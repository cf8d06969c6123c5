"""Order, cancellation and overload, over a backend that the test steps by hand."""

import asyncio
import gc
import time
import weakref
from contextlib import closing, suppress

import anyio
import numpy as np
import pytest

from asynctrt import AsyncTRTError, DeviceError, InputError, OverloadedError, RequestCancelledError
from asynctrt.runtime.loop import current_loop
from asynctrt.runtime.timer import ThreadTimer, make_timer
from tests.inside import dispatcher_of
from tests.models import rows
from tests.pool.checks import (
    assert_all_doubled,
    assert_doubled,
    has_returned,
    until,
)

pytestmark = pytest.mark.anyio


def fail_with(error):
    def fail():
        raise error

    return fail


async def occupy(pool, backend):
    """Fill the only slot with request 0."""
    request = pool.submit(rows(0))
    await backend.launched(1)
    return request


async def test_a_lone_request_launches_at_once_and_later_ones_merge(open_stepped, backend):
    async with open_stepped() as pool:
        await occupy(pool, backend)
        for value in range(1, 7):
            pool.submit(rows(value))
        now = pool.statistics()
        assert (now.requests, now.batches, now.in_flight, now.queued) == (7, 1, 1, 6)
        backend.finish_everything()
    assert backend.batches == [[0], [1, 2, 3, 4], [5, 6]]


async def test_a_lone_caller_is_launched_without_a_turn_of_the_loop(open_stepped, backend):
    backend.finish_everything()
    async with open_stepped(streams=3) as pool:
        await pool.infer(rows(0))
        requests = [pool.submit(rows(value)) for value in (1, 2, 3)]
        assert backend.batches == [[0], [1]]
        await requests[-1].result()
        await assert_all_doubled(pool, [rows(4), rows(5)])
        assert backend.batches == [[0], [1], [2, 3], [4, 5]]


async def test_a_lone_caller_whose_launch_fails_at_once_is_told(open_stepped, backend):
    backend.finish_everything()
    async with open_stepped() as pool:
        await pool.infer(rows(0))
        backend.on_stage = fail_with(DeviceError("hiccup"))
        with pytest.raises(DeviceError, match="hiccup"):
            await pool.infer(rows(1))
        async with pool.map([rows(2)], ordered=False, return_exceptions=True) as results:
            ((index, error),) = [pair async for pair in results]
        assert (index, type(error)) == (0, DeviceError)


async def test_a_rare_shape_is_not_starved(open_stepped, backend):
    async with open_stepped() as pool:
        await occupy(pool, backend)
        for value in range(1, 11):
            pool.submit(rows(value, width=3 if value == 2 else 4))
        backend.finish_everything()
    assert backend.batches == [[0], [1, 3, 4, 5], [2], [6, 7, 8, 9], [10]]


async def test_parts_of_a_request_may_finish_in_any_order(open_stepped, backend):
    async with open_stepped(streams=3) as pool:
        request = pool.submit(rows(1, 10))
        await backend.launched(3)
        assert pool.statistics().in_flight == 1
        for index in (2, 0, 0):
            backend.finish(index)
            await anyio.wait_all_tasks_blocked()
        assert_doubled(await request.result(), rows(1, 10))


async def test_priority_goes_first_but_the_oldest_gets_a_share(open_stepped, backend):
    async with open_stepped(max_batch=1) as pool:
        await occupy(pool, backend)
        pool.submit(rows(1), priority=-1)
        for value in range(2, 11):
            pool.submit(rows(value), priority=value == 5)
        backend.finish_everything()
    assert [value for (value,) in backend.batches] == [0, 5, 2, 3, 4, 6, 7, 1, 8, 9, 10]


@pytest.mark.parametrize("how", ["scope", "task"])
async def test_cancel_one_queued_one_in_flight_and_one_as_it_completes(
    open_stepped, backend, how, anyio_backend_name
):
    if how == "task" and anyio_backend_name == "trio":
        pytest.skip("trio has no Task.cancel")
    cancel, answers = {}, {}

    async def call(pool, value, task_status):
        with anyio.CancelScope() as scope:
            if how == "scope":
                cancel[value], call = scope.cancel, pool.infer(rows(value))
            else:
                call = asyncio.ensure_future(pool.infer(rows(value)))
                cancel[value] = call.cancel
            task_status.started()
            with suppress(*([asyncio.CancelledError] if how == "task" else [])):
                answers[value] = await call

    async with open_stepped(max_batch=2) as pool:
        await occupy(pool, backend)
        async with anyio.create_task_group() as tasks:
            for value in range(1, 9):
                await tasks.start(call, pool, value)
            await until(lambda: pool.statistics().queued == 8)
            cancel[8]()
            await until(lambda: pool.statistics().queued == 7)
            backend.finish()
            await backend.launched(2)
            cancel[1]()
            backend.finish()
            await backend.launched(3)
            backend.on_look = lambda: (cancel[3](), backend.finish_everything(), backend.on_look())
        assert sorted(answers) == [2, 4, 5, 6, 7]
        for value, outputs in answers.items():
            assert_doubled(outputs, rows(value))
        assert backend.batches == [[0], [1, 2], [3, 4], [5, 6], [7]]
        assert pool.statistics().in_flight == 0


async def test_a_cancelled_caller_is_not_launched_before_it_has_noticed(open_stepped, backend):
    async def call(pool, scope):
        with scope:
            await pool.infer(rows(1))

    scope = anyio.CancelScope()
    async with open_stepped() as pool, anyio.create_task_group() as tasks:
        await occupy(pool, backend)
        tasks.start_soon(call, pool, scope)
        await until(lambda: pool.statistics().queued)
        backend.on_look = lambda: (scope.cancel(), backend.finish_everything(), backend.on_look())
    assert (backend.batches, pool.statistics().cancelled) == ([[0]], 1)


async def test_a_cancelled_request_keeps_its_slot_until_the_run_ends(open_stepped, backend):
    async with open_stepped() as pool:
        first = await occupy(pool, backend)
        second = pool.submit(rows(1))
        assert (repr(first), repr(second)) == ("<Request in flight>", "<Request queued>")
        assert (first.cancel(), first.cancel()) == (True, False)
        with pytest.raises(RequestCancelledError):
            await first.result()
        await anyio.wait_all_tasks_blocked()
        assert (pool.statistics().in_flight, len(backend.launches)) == (1, 1)
        backend.finish_everything()
        assert_doubled(await second.result(), rows(1))
        assert not second.cancel()


async def test_cancelling_a_split_request_drops_its_remaining_rows(open_stepped, backend):
    async with open_stepped() as pool:
        request = pool.submit(rows(0, 100))
        await backend.launched(1)
        request.cancel()
        await request.consumed()
        backend.finish_everything()
        await pool.infer(rows(1))
    assert backend.batches == [[0] * 4, [1]]


async def test_giving_up_on_result_leaves_the_request_running(open_stepped, backend):
    async with open_stepped() as pool:
        request = await occupy(pool, backend)
        with anyio.move_on_after(0):
            await request.result()
        backend.finish()
        assert_doubled(await request.result(), rows(0))


async def test_consumed_comes_after_the_last_row_is_read_and_before_the_answer(
    open_stepped, backend
):
    x = rows(1, 6)
    seen = []

    async def overwrite(request):
        await request.consumed()
        seen.append(len(backend.launches))
        x[:] = -1

    async with open_stepped() as pool:
        request = pool.submit(x)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(overwrite, request)
            await backend.launched(1)
            await anyio.wait_all_tasks_blocked()
            backend.finish()
        assert seen == [2]
        backend.finish()
        assert_doubled(await request.result(), rows(1, 6))


async def test_consumed_waits_for_a_copy_that_is_under_way(open_stepped, backend, held_copy):
    copying, proceed = held_copy
    async with open_stepped() as pool:
        request = pool.submit(np.zeros((1, 1 << 22), np.float32))
        await anyio.to_thread.run_sync(copying.wait)
        request.cancel()
        assert not await has_returned(request.consumed)
        proceed.set()
        await request.consumed()
    assert backend.launches == []


async def test_an_ended_request_is_let_go(open_stepped, backend):
    async with open_stepped() as pool:
        await occupy(pool, backend)
        x = rows(1).copy()
        reference = weakref.ref(x)
        pool.submit(x, timeout=1000).cancel()
        del x
        gc.collect()
        assert reference() is None
        backend.finish()


async def test_timeouts_in_flight_and_in_the_queue(open_stepped, backend, advance):
    async with open_stepped() as pool:
        with pytest.raises(TimeoutError):
            await pool.infer(rows(9), timeout=0)
        await occupy(pool, backend)
        queued, slow = pool.submit(rows(8), timeout=1000), pool.submit(rows(1), timeout=9000)
        advance(1000)
        with pytest.raises(TimeoutError):
            await queued.result()
        assert pool.statistics().queued == 1
        backend.finish()
        await backend.launched(2)
        advance(8000)
        with pytest.raises(TimeoutError):
            await slow.result()
        backend.finish_everything()
        assert_doubled(await pool.infer(rows(2), timeout=float("inf")), rows(2))
    assert not {8, 9} & {value for batch in backend.batches for value in batch}


@pytest.mark.parametrize("option", ["timeout", "priority"])
@pytest.mark.parametrize("value", ["1", float("nan")])
async def test_timeout_and_priority_must_be_numbers(open_stepped, option, value):
    async with open_stepped() as pool:
        with pytest.raises(InputError, match=option):
            pool.submit(rows(1), **{option: value})


@pytest.mark.parametrize(("max_queue", "accepted"), [(0, 2), (3, 9)])
async def test_overload_begins_only_when_the_slots_are_full(
    open_stepped, backend, max_queue, accepted
):
    async with open_stepped(streams=2, max_queue=max_queue) as pool:
        for value in range(accepted):
            pool.submit(rows(value))
        with pytest.raises(OverloadedError, match=f"max_queue={max_queue}"):
            pool.submit(rows(99))
        backend.finish_everything()
        await until(lambda: not (pool.statistics().queued or pool.statistics().in_flight))
        assert_doubled(await pool.infer(rows(1)), rows(1))


@pytest.mark.parametrize("phase", ["on_stage", "on_launch"])
async def test_a_failed_batch_fails_its_requests_and_frees_its_slot(open_stepped, backend, phase):
    async with open_stepped() as pool:
        setattr(backend, phase, fail_with(DeviceError("hiccup")))
        errors = []
        for request in [pool.submit(rows(1)), pool.submit(rows(2))]:
            with pytest.raises(DeviceError, match="hiccup") as raised:
                await request.result()
            await request.consumed()
            errors.append(raised.value)
        assert errors[0] is not errors[1]
        setattr(backend, phase, lambda: None)
        backend.finish_everything()
        await assert_all_doubled(pool, [rows(3), rows(4)])


async def test_a_crash_in_the_dispatcher_fails_everyone(open_stepped, backend):
    async with open_stepped() as pool:
        requests = [await occupy(pool, backend), pool.submit(rows(1))]
        backend.on_look = fail_with(ZeroDivisionError())
        for request in requests:
            with pytest.raises(AsyncTRTError, match=r"broken.*ZeroDivisionError"):
                await request.result()
        with pytest.raises(AsyncTRTError, match="broken"):
            pool.submit(rows(2))
        assert repr(pool).endswith("broken>")
        assert (bool(pool.health), "ZeroDivisionError" in pool.health.reason) == (False, True)
    assert backend.closed.is_set()


async def test_another_thread_is_told_how_to_call(open_stepped, backend):
    backend.finish_everything()
    async with open_stepped() as pool:
        with pytest.raises(AsyncTRTError, match="from another thread"):
            await anyio.to_thread.run_sync(pool.submit, rows(1))
        outputs = await anyio.to_thread.run_sync(anyio.from_thread.run, pool.infer, rows(1))
        assert_doubled(outputs, rows(1))


async def test_an_idle_pool_takes_no_steps(open_stepped, backend):
    backend.finish_everything()
    async with open_stepped() as pool:
        await pool.infer(rows(1))
        await anyio.wait_all_tasks_blocked()
        ticks = dispatcher_of(pool).ticks
        assert not ticks.is_pending


@pytest.mark.parametrize("make", [make_timer, ThreadTimer])
async def test_a_timer_rings_at_its_latest_setting_and_not_before(make):
    rings = []
    with closing(make(current_loop(), lambda: rings.append(time.perf_counter()))) as timer:
        for earlier in (1000, 1):
            timer.set(earlier)
            due = time.perf_counter() + 2e-3
            timer.set(2e-3 + 1e-6)
            await until(lambda: rings)
            assert rings.pop() >= due


@pytest.mark.parametrize(("tick_time", "launches"), [(1000, 2), (-1, 1)])
async def test_a_long_step_lets_its_callers_run_before_it_starts_a_batch(
    open_stepped, backend, tune, tick_time, launches, anyio_backend_name
):
    if anyio_backend_name == "trio":
        pytest.skip("trio runs what is ready in any order")
    tune(tick_time=tick_time, tick_share=-1)
    async with open_stepped(max_batch=1) as pool:
        first = await occupy(pool, backend)
        pool.submit(rows(1))
        backend.finish()
        await first.result()
        assert len(backend.launches) == launches
        backend.finish_everything()


async def test_steps_that_always_give_way_still_serve(open_stepped, backend, tune):
    tune(tick_time=-1, tick_share=-1)
    async with open_stepped() as pool:
        request = await occupy(pool, backend)
        with pytest.raises(TimeoutError):
            await pool.infer(rows(1), timeout=1e-3)
        backend.finish_everything()
        assert_doubled(await request.result(), rows(0))
        await assert_all_doubled(pool, [rows(n, 3, 1 << 18 >> n % 2 * 16) for n in range(9)])


async def test_without_timerfd(open_stepped, backend, monkeypatch):
    monkeypatch.setattr("asynctrt.runtime.timer.Timerfd.__init__", lambda *_: fail_with(OSError)())
    async with open_stepped() as pool:
        request = await occupy(pool, backend)
        with pytest.raises(TimeoutError):
            await pool.infer(rows(1), timeout=0.05)
        backend.finish()
        assert_doubled(await request.result(), rows(0))
