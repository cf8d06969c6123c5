import asyncio
import itertools

import anyio
import numpy as np
import pytest

from asynctrt import InputError, PoolClosedError, RequestCancelledError
from asynctrt.memory.blocks import Block
from tests.models import ADD, D, double, model, rows
from tests.pool.checks import Falsy, assert_doubled, backend_of, until
from tests.pool.conftest import ON_A_GPU
from tests.reachable import held

pytestmark = pytest.mark.anyio


async def asynchronously(items):
    for item in items:
        await anyio.lowlevel.checkpoint()
        yield item


@pytest.fixture(params=[iter, asynchronously])
def source(request):
    return request.param


async def test_a_source_may_refill_one_array(open_pool, source):
    def refill():
        x = rows(0)
        for value in range(200):
            x[:] = rows(value)
            yield x

    async with open_pool(D) as pool, pool.map(source(refill())) as results:
        answers = [outputs async for outputs in results]
    assert len(answers) == 200
    for value, outputs in enumerate(answers):
        assert_doubled(outputs, rows(value))


@pytest.mark.parametrize("batching", [True, False])
async def test_wide_items_are_copied_once_and_mix_with_other_requests(open_pool, target, batching):
    """They fill several chunks of pinned memory, and some are cut across batches."""
    width, counts = 1 << 14, [1] * 150 + [3, 2, 3] * 10

    def refill():
        x, strided = np.empty((3, width), np.float32), np.empty((3, 2 * width), np.float32)[:, ::2]
        for value, count in enumerate(counts):
            x[:count], strided[:count] = rows(value, count, width), value
            yield {"a": x[:count], "b": strided[:count]}

    shapes = dict.fromkeys("ab", ((1, width), (8, width)))
    other = dict.fromkeys("ab", rows(1, 1, width))
    async with open_pool(ADD, shapes=shapes, streams=2, batching=batching) as pool:
        async with pool.map(refill()) as results:
            for value, count in enumerate(counts):
                assert ((await anext(results))["y"] == rows(value, count, width) + value).all()
                if value % 50 == 49:
                    assert ((await pool.infer(other))["y"] == 2 * other["a"]).all()
        if target != "cpu":
            (staging, _) = backend_of(pool).slots[0].stage(((8, width), (8, width)))
            staging[:] = -1
            async with pool.map(iter([other] * 8)) as results:
                assert all([(outputs["y"] == 2 * other["a"]).all() async for outputs in results])
            assert (staging == -1).all()
            del staging


async def test_a_lists_items_may_make_their_arrays_in_one_buffer(open_pool):
    shared = rows(0)

    class Lazy:
        def __init__(self, value):
            self.value = value

        def __array__(self, dtype=None, copy=None):
            shared[:] = rows(self.value)
            return shared

    items = [Lazy(0), Lazy(1), {"x": Lazy(2)}, {"x": Lazy(3)}, Lazy(4)]
    async with open_pool(D) as pool, pool.map(items) as results:
        for value in range(5):
            assert_doubled(await anext(results), rows(value))


@ON_A_GPU
async def test_a_wide_item_with_an_empty_input(open_pool):
    signature = "(float[1, p, 8192] past, float[1, 1, 8192] x) => (float[1, q, 8192] y)"
    joining = model(signature, "y = Concat<axis = 1>(past, x)")
    item = {"past": np.empty((1, 0, 8192), np.float32), "x": rows(1, 1, 8192)[None]}
    shapes = {"past": ((1, 0, 8192), (1, 2, 8192))}
    async with open_pool(joining, shapes=shapes) as pool, pool.map(iter([item])) as results:
        np.testing.assert_array_equal((await anext(results))["y"], item["x"])


@pytest.mark.parametrize("target", ["tensorrt"], indirect=True)
async def test_maps_share_a_bounded_amount_of_pinned_memory(open_pool, monkeypatch):
    monkeypatch.setattr("asynctrt.pool.snapshots._MOST_CHUNKS", 2)
    width, most = 1 << 17, 0

    async def run(pool, value):
        nonlocal most
        async with pool.map(rows(value, 1, width) for _ in range(8)) as results:
            async for outputs in results:
                most = max(most, sum(block.size == 8 << 20 for block in held(pool, Block)))
                assert_doubled(outputs, rows(value, 1, width))

    async with (
        open_pool(double(f"n, {width}"), streams=1) as pool,
        anyio.create_task_group() as tasks,
    ):
        for value in range(12):
            tasks.start_soon(run, pool, value)
    assert most == 2


async def test_unordered_results_carry_their_index(open_pool):
    items = [rows(i, 1 + i % 11) for i in range(50)]
    async with open_pool(D) as pool, pool.map(items, ordered=False) as results:
        answers = [pair async for pair in results]
    assert sorted(index for index, _ in answers) == list(range(50))
    for index, outputs in answers:
        assert_doubled(outputs, items[index])


async def test_a_large_item_is_copied_before_the_next_is_pulled(open_stepped, backend):
    def refill():
        x = np.empty((1, 1 << 20), np.float32)
        for value in range(6):
            x[:] = value
            yield x

    backend.finish_everything()
    async with open_stepped() as pool, pool.map(refill()) as results:
        found = [np.unique(outputs["y"]).tolist() async for outputs in results]
    assert found == [[2 * value + 1] for value in range(6)]


@pytest.mark.parametrize(("ordered", "order"), [(True, [0, 1]), (False, [1, 0])])
async def test_order_when_a_later_item_finishes_first(open_stepped, backend, ordered, order):
    items = [rows(0, 4), rows(1, 4)]
    async with open_stepped(streams=2) as pool, pool.map(items, ordered=ordered) as results:
        await backend.launched(2)
        backend.finish(1)
        await until(lambda: pool.statistics().in_flight == 1)
        backend.finish(0)
        for index in order:
            result = await anext(results)
            assert_doubled(result if ordered else result[1], items[index])


@pytest.mark.parametrize("ordered", [True, False])
async def test_an_endless_source_is_read_within_a_window(open_stepped, backend, source, ordered):
    pulled = 0

    def endless():
        nonlocal pulled
        for pulled in itertools.count(1):
            yield rows(pulled)

    backend.finish_everything()
    async with open_stepped() as pool, pool.map(source(endless()), ordered=ordered) as results:
        for taken in range(1, 100):
            await anext(results)
            assert pulled <= taken + 8
        await until(lambda: pulled >= taken + 8 and not pool.statistics().in_flight)
        await anyio.wait_all_tasks_blocked()
        assert pulled == taken + 8


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_breaking_off_cancels_the_rest_and_closes_the_source(
    open_stepped, backend, asynchronous
):
    closed = []

    def endless():
        try:
            yield from map(rows, itertools.count())
        finally:
            closed.append(True)

    async def endless_async():
        try:
            for value in itertools.count():
                yield rows(value)
        finally:
            await anyio.lowlevel.checkpoint()
            closed.append(True)

    items = endless_async() if asynchronous else endless()
    async with open_stepped() as pool:
        async with pool.map(items) as results:
            await backend.launched(1)
            backend.finish()
            await anext(results)
        assert closed == [True]
        assert pool.statistics().queued == 0
        assert [outputs async for outputs in results] == []
        backend.finish_everything()
        assert_doubled(await pool.infer(rows(7)), rows(7))


async def test_a_stalled_source_holds_up_neither_results_nor_leaving(open_stepped, backend):
    async def stalls():
        yield rows(1)
        await anyio.sleep_forever()

    backend.finish_everything()
    async with open_stepped() as pool, pool.map(stalls()) as results:
        assert_doubled(await anext(results), rows(1))


async def test_one_map_can_feed_another_and_be_left_early(open_stepped, backend):
    async def first_stage(pool):
        async with pool.map(itertools.repeat(rows(1))) as results:
            async for outputs in results:
                yield outputs["y"]

    backend.finish_everything()
    async with open_stepped() as pool:
        async with pool.map(first_stage(pool)) as results:
            for _ in range(20):
                assert_doubled(await anext(results), 2 * rows(1) + 1)
        assert pool.statistics().queued == 0


async def test_a_bad_item_raises_in_its_place(open_stepped, backend):
    backend.finish_everything()
    async with open_stepped() as pool, pool.map([rows(0), "bad", rows(2)]) as results:
        assert_doubled(await anext(results), rows(0))
        with pytest.raises(InputError) as raised:
            await anext(results)
        assert raised.value.__notes__ == ["in item 1 of map()"]
        assert [outputs async for outputs in results] == []


async def test_return_exceptions_keeps_going(open_stepped, backend):
    backend.finish_everything()
    items = [rows(0), "bad", rows(2)]
    async with open_stepped() as pool, pool.map(items, return_exceptions=True) as results:
        first, bad, last = [result async for result in results]
    assert_doubled(first, rows(0))
    assert isinstance(bad, InputError)
    assert_doubled(last, rows(2))


async def test_the_sources_error_comes_after_the_earlier_results(open_stepped, backend, source):
    def fails():
        yield rows(1)
        raise OSError("disk")

    backend.finish_everything()
    async with open_stepped() as pool, pool.map(source(fails()), return_exceptions=True) as results:
        assert_doubled(await anext(results), rows(1))
        with pytest.raises(OSError, match="disk"):
            await anext(results)


async def test_the_bodys_error_is_not_wrapped(open_stepped):
    with pytest.raises(KeyError):
        async with open_stepped() as pool, pool.map(itertools.repeat(rows(1))):
            raise KeyError


async def test_cancelling_the_consumer_cancels_its_items(open_stepped, backend):
    async with open_stepped() as pool:
        with anyio.CancelScope() as scope:
            async with pool.map(itertools.repeat(rows(1))) as results:
                await backend.launched(1)
                scope.cancel()
                await anext(results)
        assert scope.cancelled_caught
        assert pool.statistics().queued == 0


async def test_a_closed_pool_ends_an_endless_map(open_stepped, backend):
    async def consume(pool, task_status):
        async with pool.map(itertools.repeat(rows(1)), return_exceptions=True) as results:
            task_status.started()
            with pytest.raises(PoolClosedError):
                _ = [result async for result in results]

    backend.finish_everything()
    async with anyio.create_task_group() as tasks, open_stepped() as pool:
        await tasks.start(consume, pool)


async def test_map_is_not_refused_by_max_queue(open_stepped, backend):
    backend.finish_everything()
    async with open_stepped(max_queue=1) as pool, pool.map(map(rows, range(50))) as results:
        assert len([outputs async for outputs in results]) == 50


async def test_nothing_to_map(open_stepped):
    async with open_stepped() as pool:
        async with pool.map([]) as results:
            assert [outputs async for outputs in results] == []
        for items in ({"x": rows(1)}, 3):
            with pytest.raises(InputError, match="iterable of requests"):
                pool.map(items)


async def test_a_source_that_is_cancelled_is_an_error_and_loses_no_item(
    open_stepped, backend, anyio_backend_name
):
    if anyio_backend_name == "trio":
        pytest.skip("trio has no futures")

    async def cut_short():
        for value in range(3):
            yield rows(value)
        (future := asyncio.Future()).cancel()
        await future

    backend.finish_everything()
    async with open_stepped() as pool, pool.map(cut_short()) as results:
        for value in range(3):
            assert_doubled(await anext(results), rows(value))
        with pytest.raises(RequestCancelledError, match="cancelled after 3 items"):
            await anext(results)


async def test_a_generator_around_a_map_may_be_closed_by_another_task(
    open_stepped, backend, source
):
    async def stream(pool):
        async with pool.map(source(itertools.repeat(rows(1)))) as results:
            async for outputs in results:
                yield outputs

    backend.finish_everything()
    async with open_stepped() as pool:
        response = stream(pool)
        for step in (response.__anext__, response.aclose):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lambda step=step: awaited(step()))
        assert pool.statistics().queued == 0
        assert_doubled(await pool.infer(rows(2)), rows(2))


async def awaited(awaitable):
    await awaitable


async def test_a_map_that_is_being_fed_holds_up_no_caller(open_stepped, backend, tune):
    tune(map_time_slice=-1)

    def slowly():
        for value in itertools.count(1):
            if value == 2:
                urgent.append(pool.submit(rows(99, width=3), priority=9))
            yield rows(value, width=3 + value)

    urgent = []
    async with open_stepped(streams=3, max_batch=64, grace=0) as pool:
        pool.submit(rows(0))
        await backend.launched(1)
        async with pool.map(slowly()):
            await until(lambda: urgent and [99] in backend.batches)
            assert pool.statistics().requests < 10


async def test_a_map_that_waits_for_its_source_ends_when_the_pool_closes(open_stepped, backend):
    async def stalls():
        yield rows(1)
        await anyio.sleep_forever()

    async def consume(pool, task_status):
        async with pool.map(stalls()) as results:
            assert_doubled(await anext(results), rows(1))
            task_status.started()
            with pytest.raises(PoolClosedError):
                await anext(results)

    backend.finish_everything()
    async with anyio.create_task_group() as tasks, open_stepped() as pool:
        await tasks.start(consume, pool)


async def test_a_sources_error_may_be_falsy(open_stepped, backend):
    def fails():
        yield rows(1)
        raise Falsy

    backend.finish_everything()
    async with open_stepped() as pool, pool.map(fails()) as results:
        assert_doubled(await anext(results), rows(1))
        with pytest.raises(Falsy):
            await anext(results)
