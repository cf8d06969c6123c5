"""Health, the watchdog, and the grace period."""

import logging
import threading

import anyio
import pytest

from asynctrt import DeviceError, PoolClosedError
from tests.foreign import latch
from tests.inside import dispatcher_of
from tests.models import D, rows
from tests.pool.checks import assert_doubled, backend_of, draining, until
from tests.pool.conftest import ON_A_GPU
from tests.pool.test_dispatch import fail_with, occupy

pytestmark = pytest.mark.anyio


@pytest.fixture
def never_ending(backend):
    """Waiting for a slot blocks until this is set, as it does for a kernel that spins."""
    ended = threading.Event()
    backend.on_wait = ended.wait
    yield ended
    ended.set()


async def test_from_ok_through_closing_to_closed(open_stepped, backend):
    async def watch(pool):
        await until(lambda: not pool.health)
        assert pool.health.state == "closing"
        with pytest.raises(PoolClosedError):
            pool.submit(rows(1))
        backend.finish()

    async with anyio.create_task_group() as tasks, open_stepped(grace=1000) as pool:
        assert (bool(pool.health), str(pool.health)) == (True, "ok")
        request = await occupy(pool, backend)
        tasks.start_soon(watch, pool)
    assert_doubled(await request.result(), rows(0))
    assert (bool(pool.health), pool.health.state) == (False, "closed")


async def test_when_the_grace_period_ends_the_rest_fail(open_stepped, backend):
    async with open_stepped(max_batch=1, grace=0.05) as pool:
        first, running, queued = (pool.submit(rows(value)) for value in range(3))
        await backend.launched(1)
        backend.finish()
        await backend.launched(2)
    assert_doubled(await first.result(), rows(0))
    for request in (running, queued):
        with pytest.raises(PoolClosedError):
            await request.result()
    assert (backend.batches, backend.closed_while_running) == ([[0], [1]], False)


async def test_a_slot_is_not_reused_until_it_has_recovered(open_stepped, backend, never_ending):
    async with open_stepped() as pool:
        backend.on_launch = fail_with(DeviceError("hiccup"))
        failing = pool.submit(rows(0))
        await until(lambda: pool.health.state == "recovering")
        assert (bool(pool.health), "hiccup" in pool.health.reason) == (True, True)
        backend.on_launch = lambda: None
        backend.finish_everything()
        later = pool.submit(rows(1))
        await anyio.wait_all_tasks_blocked()
        assert backend.launches == []
        never_ending.set()
        with pytest.raises(DeviceError, match="hiccup"):
            await failing.result()
        assert_doubled(await later.result(), rows(1))
        assert pool.health.state == "ok"


async def test_a_stuck_launch_is_reported_and_may_yet_end(open_stepped, backend, caplog, advance):
    async with open_stepped(streams=2, watchdog=1000) as pool:
        stuck = await occupy(pool, backend)
        advance(1000)
        await until(lambda: not pool.health)
        assert str(pool.health) == "stuck: a launch has not ended after 1000 s"
        (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
        assert "((1, 4),)" in record.getMessage()
        other = pool.submit(rows(1))
        await backend.launched(2)
        backend.finish(1)
        assert_doubled(await other.result(), rows(1))
        backend.finish()
        assert_doubled(await stuck.result(), rows(0))
        assert pool.health.state == "ok"


async def test_a_blocked_loop_makes_no_launch_stuck(open_stepped, backend, caplog, advance):
    async with open_stepped(streams=4, max_batch=1, watchdog=1000) as pool:
        requests = [pool.submit(rows(value)) for value in range(4)]
        await backend.launched(4)
        backend.finish_everything()
        advance(2000)
    for value, request in enumerate(requests):
        assert_doubled(await request.result(), rows(value))
    assert "not ended" not in caplog.text


async def test_a_batch_behind_another_is_timed_from_its_own_turn(open_stepped, backend, advance):
    backend.has_second_slots = True
    async with open_stepped(max_batch=1, watchdog=1000) as pool:
        first, second = pool.submit(rows(0)), pool.submit(rows(1))
        await backend.launched(2)
        advance(1000)
        await until(lambda: len(dispatcher_of(pool).scheduler.stuck) == 2)
        backend.finish()
        await first.result()
        assert pool.health.state == "ok"
        backend.finish()
        assert_doubled(await second.result(), rows(1))


async def test_nothing_is_queued_behind_a_stuck_launch_and_no_refit_waits_for_it(
    open_stepped, backend, advance
):
    backend.has_second_slots = True
    async with open_stepped(streams=2, max_batch=1, watchdog=1000) as pool:
        await occupy(pool, backend)
        advance(1000)
        await until(lambda: not pool.health)
        with pytest.raises(DeviceError, match="cannot refit: a launch has not ended"):
            await pool.refit({"one": 5})
        pool.submit(rows(1)), pool.submit(rows(2))
        await backend.launched(3)
        healthy = backend.slots[1]
        assert backend.running[1:] == [healthy, backend.second_slots[healthy]]
        backend.finish_everything()
        await until(lambda: pool.health)


async def test_a_cancelled_refit_does_not_keep_the_pool_paused(open_stepped, backend):
    async with open_stepped(streams=2) as pool:
        await occupy(pool, backend)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pool.refit, {"one": 5})
            await draining(pool)
            tasks.cancel_scope.cancel()
        later = pool.submit(rows(1))
        await backend.launched(2)
        backend.finish_everything()
        assert_doubled(await later.result(), rows(1))


@pytest.mark.parametrize("inside_the_launch", [False, True])
async def test_closing_abandons_a_stuck_launch(
    open_stepped, backend, never_ending, inside_the_launch, monkeypatch
):
    if inside_the_launch:
        monkeypatch.setattr("tests.stepped.SteppedSlot.launch_is_quick", lambda *_: False)
        monkeypatch.setattr("tests.stepped.SteppedSlot.launch", lambda *_: never_ending.wait())

    async def use():
        async with open_stepped(max_batch=1, watchdog=0.02) as pool:
            found.extend([pool, pool.submit(rows(0)), pool.submit(rows(1))])

    found = []
    with pytest.raises(DeviceError, match=r"not ended after 0\.02 s.*abandoned.*restart"):
        await use()
    pool, stuck, queued = found
    with pytest.raises(DeviceError, match="not ended"):
        await stuck.result()
    with pytest.raises(PoolClosedError):
        await queued.result()
    assert (pool.health.state, backend.closed.is_set()) == ("broken", False)
    never_ending.set()
    await until(backend.closed.is_set)


async def test_the_bodys_error_survives_an_abandoned_close(open_stepped, backend, never_ending):
    async def use():
        async with open_stepped(watchdog=0.02) as pool:
            await occupy(pool, backend)
            raise KeyError("mine")

    with pytest.raises(KeyError, match="abandoned"):
        await use()


@ON_A_GPU
async def test_a_held_stream_is_abandoned_and_its_memory_stays_valid(open_pool):
    opening = open_pool(D, streams=2, max_batch=1, watchdog=0.2)
    pool = await opening.__aenter__()
    backend = backend_of(pool)
    slot = backend.slots[0]
    with latch(int(slot.stream)):
        pool.submit(rows(0))
        other = pool.submit(rows(1))
        with pytest.raises(DeviceError, match="abandoned"):
            await opening.__aexit__(None, None, None)
        assert_doubled(await other.result(), rows(1))
        with pytest.raises(RuntimeError, match="still using"):
            slot.outputs()
    await until(lambda: not any("asynctrt-open" in t.name for t in threading.enumerate()))
    assert backend.slots == []
