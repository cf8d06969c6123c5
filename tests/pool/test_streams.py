"""A second batch queued on a stream, and how many rows a batch takes."""

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import DeviceError, OverloadedError
from asynctrt.memory import reclaim
from tests import models
from tests.foreign import latch, on_gpu
from tests.models import rows
from tests.pool.checks import (
    assert_all_doubled,
    assert_doubled,
    backend_of,
    first_stream,
    polled,
    until,
)
from tests.pool.conftest import ON_A_GPU

pytestmark = pytest.mark.anyio

ASYNCIO = pytest.mark.parametrize("anyio_backend", ["asyncio"])
WIDTH = 1 << 16
WIDE = models.double(f"n, {WIDTH}")


async def test_only_a_full_batch_goes_behind_a_running_one(open_stepped, backend):
    backend.has_second_slots = True
    async with open_stepped(streams=2, max_batch=2) as pool:
        for value in range(7):
            pool.submit(rows(value))
        await backend.launched(3)
        await anyio.wait_all_tasks_blocked()
        first, second = backend.slots
        assert backend.running == [first, second, backend.second_slots[first]]
        backend.finish(0)
        await until(lambda: pool.statistics().answered == 2)
        assert pool.statistics().queued == 1
        backend.finish(0)
        await backend.launched(4)
        assert backend.running[-1] is second
        backend.finish_everything()


async def test_an_idle_second_slot_is_no_room_in_the_queue(open_stepped, backend):
    backend.has_second_slots = True
    async with open_stepped(max_queue=0) as pool:
        pool.submit(rows(0))
        with pytest.raises(OverloadedError):
            pool.submit(rows(1))
        backend.finish_everything()


async def test_a_burst_fills_whole_batches_before_any_is_refused(open_stepped, backend):
    backend.spread, backend.graph_shapes = 2, [((size, 4),) for size in (1, 2, 4, 8)]
    async with open_stepped(streams=2, max_batch=8, max_queue=8) as pool:
        for value in range(24):
            pool.submit(rows(value))
        assert [len(batch) for batch in backend.batches] == [8, 8]
        backend.finish_everything()


async def test_a_few_rows_are_spread_over_the_streams(open_stepped, backend):
    backend.spread, backend.graph_shapes = 2, [((size, 4),) for size in (1, 2, 4, 8)]
    async with open_stepped(streams=2, max_batch=8) as pool:
        for count, launches in ((8, 2), (16, 4)):
            requests = [pool.submit(rows(value)) for value in range(count)]
            await backend.launched(launches)
            backend.finish(), backend.finish()
            await requests[-1].result()
    assert [len(batch) for batch in backend.batches] == [4, 4, 8, 8]


@pytest.mark.parametrize(
    ("saturating", "requests", "abreast"),
    [(((2, 4),), 4, 2), (((2, 4),), 6, 2), (((2, 4),), 8, 3), (((2, 9),), 6, 3), (None, 8, 4)],
)
async def test_one_saturating_batch_is_kept_behind_the_others(
    open_stepped, backend, saturating, requests, abreast
):
    backend.has_second_slots, backend.saturating = True, saturating
    async with open_stepped(streams=4, max_batch=2) as pool:
        for value in range(requests):
            pool.submit(rows(value))
        await backend.launched(requests // 2)
        behind = [backend.second_slots[backend.slots[0]]][: requests // 2 - abreast]
        assert backend.running == [*backend.slots[:abreast], *behind]
        backend.finish_everything()


async def test_no_request_is_refused_to_keep_a_batch_back(open_stepped, backend):
    backend.has_second_slots, backend.saturating = True, ((4, 4),)
    backend.graph_shapes = [backend.saturating]
    async with open_stepped(streams=5, max_queue=3) as pool:
        for value in range(18):
            pool.submit(rows(value))
        assert backend.running == backend.slots
        backend.finish_everything()


@ON_A_GPU
async def test_two_batches_on_one_held_stream_keep_their_own_answers(open_pool):
    given = [rows(value, 1, WIDTH) for value in range(20)]
    tensor = on_gpu(given[9])
    async with open_pool(WIDE, streams=1) as pool:
        assert len(backend_of(pool).second_slots) == 1
        await pool.infer(tensor)
        await assert_all_doubled(pool, given[:3])  # So that the next is not taken to be alone.
        with latch(first_stream(pool)):
            requests = [pool.submit(tensor if x is given[9] else x) for x in given]
            await polled(pool)
            assert pool.statistics().in_flight == 16
        for request, x in zip(requests, given, strict=True):
            assert_doubled(await request.result(), x)


@ASYNCIO
@ON_A_GPU
@pytest.mark.parametrize("stalled", [False, True])
async def test_a_streams_slots_take_turns_when_launched_from_threads(
    open_pool, stalled, monkeypatch
):
    """Other widths have no graph, and during a stall nothing is launched from the loop."""
    shapes = {"x": ((1, 1), (8, WIDTH))}
    async with open_pool(models.double("n, w"), shapes=shapes, streams=1) as pool:
        monkeypatch.setattr(reclaim, "stalls", {"stall"} if stalled else set())
        widths = [WIDTH, WIDTH, 100, WIDTH - 1, 7]
        await assert_all_doubled(pool, [rows(n, 1 + n % 9, widths[n % 5]) for n in range(60)])


@ASYNCIO
async def test_a_failed_launch_spares_the_batch_before_it(simulated):
    x = rows(1, 8, WIDTH)
    async with asynctrt.open_pool(WIDE, device="cuda", streams=1, max_batch=8) as pool:
        simulated.held = True
        first = pool.submit(x)
        await polled(pool)
        simulated.faults["cuGraphLaunch"] = simulated.CUresult.CUDA_ERROR_INVALID_VALUE
        with pytest.raises(DeviceError, match="cuGraphLaunch"):
            await pool.infer(np.zeros_like(x))
        simulated.faults, simulated.held = {}, False
        assert_doubled(await first.result(), x)
        await assert_all_doubled(pool, [x, x + 1, x + 2])
