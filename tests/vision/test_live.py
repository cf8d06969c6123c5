import anyio
import pytest

from asynctrt import AsyncTRTError
from asynctrt.vision import LiveSource, Projector
from tests.vision.pictures import SAME, echo, plain

pytestmark = pytest.mark.anyio


async def test_the_newest_wins_and_the_dropped_come_back():
    source = LiveSource()
    assert [source.put(item) for item in "abc"] == [None, "a", "b"]
    assert await anext(source) == "c"
    assert source.put("d") is None
    source.close()
    assert [item async for item in source] == ["d"]
    assert (source.received, source.dropped) == (4, 2)
    with pytest.raises(AsyncTRTError, match="closed"):
        source.put("e")


async def test_a_cancelled_wait_loses_nothing():
    source = LiveSource()
    source.put("a")
    with anyio.CancelScope() as scope:
        scope.cancel()
        await anext(source)
    assert await anext(source) == "a"


async def test_a_thread_wakes_the_loop_and_every_item_is_accounted_for():
    source, dropped = LiveSource(), []

    def capture():
        dropped.extend(source.put(number) for number in range(1, 20_001))
        source.close()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, capture)
        taken = [number async for number in source]
    assert taken == sorted(taken)
    assert taken[-1] == 20_000
    assert sorted([*taken, *filter(None, dropped)]) == list(range(1, 20_001))
    assert source.dropped == 20_000 - len(taken)


async def test_a_flood_starves_no_camera_and_stays_out_of_the_history(open_pool):
    served = []

    async def watch(pool, camera, rate):
        source, projector = LiveSource(), Projector(pool, history=2, channels="luma")
        previous = 0
        source.put((1, plain(1)))
        async for number, frame in source:
            outputs = await projector.infer(frame, SAME)
            assert outputs["y"][0, :, 0, 0].tolist() == [previous, number]
            previous = number
            served.append(camera)
            for later in range(number + 1, number + 1 + rate):
                source.put((later, plain(later)))
            if served.count(camera) == 5:
                break
        assert source.dropped == 5 * (rate - 1)

    async with (
        open_pool(echo("2, 4, 5"), streams=1, max_batch=1) as pool,
        anyio.create_task_group() as tasks,
    ):
        for camera, rate in enumerate([40, 1, 1]):
            tasks.start_soon(watch, pool, camera, rate)
    assert all(set(served[turn : turn + 3]) == {0, 1, 2} for turn in range(0, 15, 3))
