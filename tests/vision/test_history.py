import gc
import random
import threading
import weakref

import anyio
import numpy as np
import pytest

from asynctrt import InputError, OverloadedError, Stream, Tensor
from asynctrt.vision import Frame, Projector, on_host
from tests.foreign import latch, off_the_loop
from tests.pool.checks import polled
from tests.vision.conftest import ON_A_GPU, ON_THE_CPU, ONE_LOOP
from tests.vision.pictures import SAME, echo, opencv_planes, places, plain, put, tilted

pytestmark = pytest.mark.anyio

PAIR = echo("2, 4, 5")


def pairs(pool, **options):
    return Projector(pool, history=2, channels="luma", **options)


def seen(outputs):
    planes = outputs["y"][0]
    assert (planes == planes[:, :1, :1]).all()
    return planes[:, 0, 0].tolist()


async def test_the_past_is_zeros_then_earlier_frames_until_a_reset(open_pool, target):
    async with open_pool(PAIR) as pool:
        for place in places(target):
            near, far = pairs(pool, mean=-100), pairs(pool, step=4)
            pixels = put(np.zeros((4, 5), np.uint8), place)
            for t in range(1, 8):
                off_the_loop(pixels.fill, t)
                frame = Frame.gray(pixels)
                assert seen(await near.infer(frame, SAME)) == [t + 99 if t > 1 else 0, t + 100]
                assert seen(await far.infer(frame, SAME)) == [max(t - 4, 0), t]
            before = near.project(plain(8), SAME)
            near.reset()
            assert seen(await near.infer(plain(9), SAME)) == [0, 109]
            assert seen(await pool.infer(before)) == [107, 108]
            assert seen(await near.infer(plain(10), SAME)) == [109, 110]


@ONE_LOOP
@pytest.mark.parametrize(
    ("shape", "channels", "size"), [("7, 5, 9", "rgb", (5, 7)), ("18, 7, 5", "yuv420", (10, 14))]
)
async def test_frames_are_stacked_as_their_own_matrices_warped_them(
    open_pool, shape, channels, size
):
    frames = np.random.default_rng(0).integers(16, 236, (6, 36, 32), np.uint8)
    matrices = [tilted((32 - t, 24), size) for t in range(6)]
    planes = [opencv_planes(*pair, size, channels) for pair in zip(frames, matrices, strict=True)]
    async with open_pool(echo(shape)) as pool:
        projector = Projector(pool, history=3, step=2, channels=channels)
        for t in range(6):
            found = (await projector.infer(Frame.nv12(frames[t]), matrices[t]))["y"][0]
            found = found if channels == "rgb" else found.transpose(1, 2, 0)
            expected = np.dstack([planes[n] * (n >= 0) for n in (t - 4, t - 2, t)])
            assert abs(found - expected).mean() < 1


@pytest.mark.parametrize("shuffled", [False, True])
async def test_the_order_is_that_of_the_calls(open_pool, target, shuffled):
    choose = random.Random(0)
    async with open_pool(PAIR, streams=3) as pool:
        cameras = [pairs(pool, step=step) for step in (1, 2, 3)]
        calls = [
            (camera.project(plain(t, choose.choice(places(target))), SAME), [max(t - step, 0), t])
            for t in range(1, 16)
            for step, camera in enumerate(cameras, 1)
        ]
        if shuffled:
            choose.shuffle(calls)
        requests = [pool.submit(p, priority=shuffled * choose.randrange(3)) for p, _ in calls]
        assert [seen(await r.result()) for r in requests] == [expected for _, expected in calls]


@ON_A_GPU
async def test_a_later_frame_waits_for_an_earlier_one_on_a_slower_stream(open_pool):
    async with open_pool(PAIR) as pool:
        projector, stream = pairs(pool), off_the_loop(Stream)
        await projector.infer(plain(1, "gpu"), SAME)
        late, third = put(np.zeros((4, 5), np.uint8), "gpu"), plain(3, "gpu")
        requests = []
        with latch(stream.handle):
            late.fill(2, stream=stream)
            for frame in Frame.gray(late), third:
                requests.append(pool.submit(projector.project(frame, SAME)))
                await polled(pool)
        assert [seen(await request.result()) for request in requests] == [[1, 2], [2, 3]]
        assert pool.statistics().batches == 3


async def test_a_frame_that_is_cancelled_before_its_warp_is_left_out(open_pool, target):
    async with open_pool(PAIR) as pool:
        for place in places(target):
            projector = pairs(pool)
            frames = [plain(t, place) for t in (1, 2, 3, 4, 5)]
            requests = [pool.submit(projector.project(frame, SAME)) for frame in frames[:3]]
            requests[1].cancel()
            assert seen(await requests[2].result()) == [1, 3]
            with pytest.raises(TimeoutError):
                await projector.infer(frames[3], SAME, timeout=0)
            with pytest.raises(InputError):
                await projector.infer(frames[3], SAME * 0)
            with pytest.raises(InputError):
                await projector.infer(frames[3], SAME, outputs=["z"])
            assert seen(await projector.infer(frames[4], SAME)) == [3, 5]


async def test_a_frame_that_is_cancelled_after_its_warp_stays(open_pool):
    async with open_pool(PAIR) as pool:
        projector, pixels = pairs(pool), np.full((4, 5), 1, np.uint8)
        request = pool.submit(projector.project(Frame.gray(pixels), SAME))
        await request.consumed()
        request.cancel()
        pixels[...] = 2
        assert seen(await projector.infer(Frame.gray(pixels), SAME)) == [1, 2]


@ON_THE_CPU
async def test_a_frame_that_is_taken_back_during_its_warp_is_left_out(open_pool, monkeypatch):
    reading, overwritten = threading.Event(), threading.Event()

    def slowly(*arguments, warp=on_host._image):
        reading.set()
        overwritten.wait()
        return warp(*arguments)

    async with open_pool(PAIR) as pool:
        projector, pixels = pairs(pool), np.full((4, 5), 2, np.uint8)
        await projector.infer(plain(1), SAME)
        monkeypatch.setattr(on_host, "_image", slowly)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(projector.infer, Frame.gray(pixels), SAME)
            await anyio.to_thread.run_sync(reading.wait)
            tasks.cancel_scope.cancel()
        pixels[...] = 3
        overwritten.set()
        while pool.statistics().in_flight:
            await anyio.lowlevel.checkpoint()
        assert seen(await projector.infer(Frame.gray(pixels), SAME)) == [1, 3]


@ONE_LOOP
@pytest.mark.parametrize("retried", [False, True])
async def test_a_refused_frame_counts_only_if_it_is_sent_again(open_pool, retried):
    async with open_pool(PAIR, streams=1, max_batch=1, max_queue=0) as pool:
        projector = pairs(pool)
        first = pool.submit(projector.project(plain(1), SAME))
        second = projector.project(plain(2), SAME)
        with pytest.raises(OverloadedError):
            pool.submit(second)
        await first.result()
        if retried:
            assert seen(await pool.infer(second)) == [1, 2]
        assert seen(await projector.infer(plain(3), SAME)) == [1 + retried, 3]


async def test_a_frame_counts_once_however_it_is_used(open_pool):
    async with open_pool(PAIR) as pool:
        projector, pixels = pairs(pool), np.full((4, 5), 2, np.uint8)
        projector.project(plain(1), SAME)
        second = projector.project(Frame.gray(pixels), SAME)
        assert seen({"y": await second.numpy()}) == [1, 2]
        pixels[...] = 99
        assert seen(await pool.infer(second)) == seen(await pool.infer(second)) == [1, 2]
        async with pool.map(projector.project(plain(t), SAME) for t in (3, 4)) as results:
            assert [seen(outputs) async for outputs in results] == [[2, 3], [3, 4]]


@ONE_LOOP
async def test_the_history_holds_no_frame_and_only_the_images_that_it_needs(open_pool):
    async with open_pool(PAIR) as pool:
        projector, frames, images = pairs(pool, step=3), [], []
        for t in range(10):
            pixels = np.full((4, 5), t, np.uint8)
            projection = projector.project(Frame.gray(Tensor.from_numpy(pixels)), SAME)
            await pool.infer(projection)
            image = projection._warp.place[1].image
            frames.append(weakref.ref(pixels))
            images.append(weakref.ref(getattr(image, "block", image)))
        del pixels, projection, image
    gc.collect()
    assert [frame() for frame in frames] == [None] * 10
    assert [image() is not None for image in images] == [False] * 7 + [True] * 3
