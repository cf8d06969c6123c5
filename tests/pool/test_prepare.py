"""`map` with `prepare`, and with its items."""

import asyncio
import contextvars
import itertools
import threading
from functools import partial

import anyio
import numpy as np
import pytest

import asynctrt
from asynctrt import InputError, PoolClosedError, RequestCancelledError
from asynctrt.pool.worker_count import Pace
from asynctrt.vision import Frame, Projector
from tests.models import D, rows
from tests.pool.checks import Falsy, assert_doubled, turns, until
from tests.vision.pictures import SAME, echo

pytestmark = pytest.mark.anyio

open_pool = partial(asynctrt.open_pool, D, device="cpu", max_batch=4)


async def later(value):
    await anyio.lowlevel.checkpoint()
    return load(value)


def load(value):
    if value % 7 == 3:
        raise Falsy(value)
    return np.zeros((1, 9)) if value % 7 == 5 else rows(value, 1 + value % 6)


async def numbers(count):
    for value in range(count):
        yield value


@pytest.mark.parametrize(
    "prepare", [load, later, lambda value: later(value)], ids=["", "async", "lambda"]
)
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("source", [range, numbers])
async def test_each_item_gets_its_own_answer_or_error(prepare, ordered, source):
    options = {
        "prepare": prepare,
        "ordered": ordered,
        "with_items": True,
        "return_exceptions": True,
    }
    async with open_pool() as pool, pool.map(source(200), **options) as results:
        found = [pair async for pair in results]
    values = [value for value, _ in found]
    assert (values if ordered else sorted(values)) == list(range(200))
    for value, outputs in found:
        if value % 7 in (3, 5):
            assert type(outputs) is (Falsy if value % 7 == 3 else InputError)
            assert outputs.__notes__ == [f"in item {value} of map()"]
        else:
            assert_doubled(outputs, load(value))


async def test_an_error_comes_after_the_results_before_it():
    def source():
        yield from range(3)
        raise KeyError("the source")

    async def collect(items):
        async with pool.map(items, prepare=load) as results:
            async for outputs in results:
                found.append(outputs)

    async with open_pool() as pool:
        for items, error in ((range(100), Falsy), (source(), KeyError)):
            found = []
            with pytest.raises(error):
                await collect(items)
            assert len(found) == 3


async def test_workers_run_side_by_side_and_no_more_of_them():
    meeting, names = threading.Barrier(3, timeout=30), set()
    who = contextvars.ContextVar("who")
    who.set(5)

    def prepare(value):
        names.add(threading.current_thread().name)
        meeting.wait()
        return rows(who.get())

    async with open_pool() as pool, pool.map(range(30), prepare=prepare, workers=3) as results:
        async for outputs in results:
            assert_doubled(outputs, rows(5))
    assert len(names) == 3
    await until(lambda: not names & {thread.name for thread in threading.enumerate()})


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_slow_item_holds_up_only_the_order_and_reading_ahead_is_bounded(ordered):
    release, begun = anyio.Event(), []

    async def prepare(value):
        begun.append(value)
        if not value:
            await release.wait()
        return rows(value)

    async with (
        open_pool() as pool,
        pool.map(itertools.count(), prepare=prepare, workers=2, ordered=ordered) as results,
    ):
        await until(lambda: pool.statistics().answered == 64 + 16 - 1)
        await turns()
        assert len(begun) == 64 + 16
        if not ordered:
            assert (await anext(results))[0] != 0
        release.set()
        if ordered:
            assert_doubled(await anext(results), rows(0))


async def test_large_frames_take_more_of_the_window(tune):
    tune(map_bytes=16_000, prepared_ahead=2)
    begun = []

    async def prepare(value):
        begun.append(value)
        return projector.project(Frame.gray(np.zeros((100, 100), np.uint8)), SAME)

    async with asynctrt.open_pool(echo("3, 4, 5"), device="cpu", max_batch=4) as pool:
        projector = Projector(pool)
        async with pool.map(itertools.count(), prepare=prepare, workers=1):
            await until(lambda: pool.statistics().answered >= 2)
            await until(lambda: pool.statistics().answered == len(begun))
            await turns()
    assert len(begun) <= 4


async def test_leaving_cancels_the_tasks_and_starts_no_further_call():
    running, ended, gate, called = set(), set(), threading.Event(), []

    async def forever(value):
        running.add(value)
        try:
            await anyio.sleep_forever()
        finally:
            ended.add(value)

    def blocked(value):
        called.append(threading.current_thread())
        gate.wait()

    async with open_pool() as pool:
        async with pool.map(itertools.count(), prepare=forever, workers=5):
            await until(lambda: len(running) == 5)
        assert ended == running == set(range(5))
        async with pool.map(itertools.count(), prepare=blocked, workers=2):
            await until(lambda: len(called) == 2)
        gate.set()
        await until(lambda: not any(thread.is_alive() for thread in called))
        assert (len(called), pool.statistics().requests) == (2, 0)


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_pool_that_closes_ends_the_items_that_are_being_prepared(ordered):
    async def consume(task_status):
        async with pool.map(
            range(3), prepare=lambda _: anyio.sleep_forever(), ordered=ordered
        ) as results:
            await turns()
            task_status.started()
            with pytest.raises(PoolClosedError):
                await anext(results)

    async with anyio.create_task_group() as tasks, open_pool() as pool:
        await tasks.start(consume)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_prepare_that_meets_a_cancelled_future_is_that_items_error():
    async def prepare(value):
        future = asyncio.Future()
        future.cancel() if value == 1 else future.set_result(rows(value))
        return await future

    async with (
        open_pool() as pool,
        pool.map(range(3), prepare=prepare, return_exceptions=True) as results,
    ):
        assert [type(result) async for result in results] == [dict, RequestCancelledError, dict]


async def test_items_come_back_without_prepare_too():
    items = [rows(value) for value in range(5)]
    async with open_pool() as pool, pool.map(iter(items), with_items=True) as results:
        found = [item async for item, _ in results]
        assert all(a is b for a, b in zip(found, items, strict=True))
        for bad in (
            {"prepare": 3},
            {"workers": 2},
            {"prepare": load, "workers": 0},
            {"with_items": 1},
        ):
            with pytest.raises(InputError, match=list(bad)[-1]):
                pool.map(items, **bad)


@pytest.mark.parametrize("period", [3, 1000], ids=["changing over", "staying alone"])
async def test_one_thread_alone_gives_the_same_answers(monkeypatch, period):
    visits = itertools.count()

    def count(pace, items, now):
        pace.is_alone = next(visits) % period != period - 1

    def prepare(value):
        return rows(value, 1)

    monkeypatch.setattr(Pace, "count", count)
    async with open_pool() as pool, pool.map(range(1001), prepare=prepare) as results:
        found = [outputs async for outputs in results]
    assert len(found) == 1001
    for value, outputs in enumerate(found):
        assert_doubled(outputs, rows(value, 1))
    assert next(visits) > 3


async def test_a_call_that_waits_does_not_hold_up_those_behind_it(monkeypatch, tune):
    def begin_alone(pace, now, begin=Pace.__init__):
        begin(pace, now - 1)
        pace.count(1, now)  # Many threads made one item a second.
        assert pace.is_alone

    tune(fewest_prepared_alone=0.5)
    monkeypatch.setattr(Pace, "__init__", begin_alone)
    meeting = threading.Barrier(2, timeout=10)

    def prepare(value):
        if value in (200, 201):
            meeting.wait()
        return rows(value, 1)

    async with open_pool() as pool, pool.map(range(300), prepare=prepare) as results:
        assert len([outputs async for outputs in results]) == 300
