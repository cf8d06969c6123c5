"""`open_video` gives each frame upright and in its own colours."""

import contextlib
import dataclasses
import socket
from weakref import WeakSet

import anyio
import numpy as np
import pytest
from anyio.to_thread import run_sync

from asynctrt import InputError, vision
from asynctrt.policy import POLICY
from asynctrt.vision import projection
from tests import models
from tests.pool.checks import until
from tests.vision.conftest import GPU, ON_THE_CPU, ONE_LOOP
from tests.vision.rtsp import Camera

av = pytest.importorskip("av")
pytestmark = pytest.mark.anyio

SEEN = models.model("(float[n, 8, 8, 3] x) => (float[n, 8, 8, 3] y)", "y = Identity(x)")
REAL = pytest.mark.parametrize("target", ["cpu", GPU], indirect=True)
COUNT, SIZE = 30, (320, 192)


def scene(number):
    corners = np.uint8([[(220, 30, 30), (30, 200, 40)], [(40, 40, 220), (5 * number + 50,) * 3]])
    return corners.repeat(SIZE[1] // 2, 0).repeat(SIZE[0] // 2, 1)


def write(path, codec="libx264", pixels="yuv420p", standard=1, full=False, turn=0, **options):
    with av.open(path, "w") as file:
        quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = file.add_stream(codec, 25, {"crf": "10", **quiet, **options})
        own = stream.codec_context
        (own.width, own.height), own.pix_fmt = SIZE, pixels
        own.colorspace, own.color_range = standard, 1 + full
        if turn:
            stream.set_display_rotation(turn)
        for number in range(COUNT):
            frame = av.VideoFrame.from_ndarray(scene(number), "rgb24")
            frame = frame.reformat(format=pixels, dst_colorspace=standard, dst_color_range=1 + full)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


async def corners(projector, frame):
    found = await projector.infer(frame, vision.resize_matrix(frame.size, projector.size))
    return found["y"][0, 1::5, 1::5]


@ONE_LOOP
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"standard": 5, "full": True, "turn": 90},
        {"turn": -90},
        {"codec": "libx265", "turn": 180},
        {"codec": "libx265", "pixels": "yuv420p10le"},
        {"pixels": "yuv444p"},
    ],
    ids=str,
)
async def test_every_frame_has_its_time_and_stays_valid(open_pool, target, tmp_path, settings):
    path, turn = (
        await run_sync(lambda: write(tmp_path / "a:b.mp4", **settings)),
        settings.get("turn", 0),
    )
    async with vision.open_video(path, device="cuda" if target == "gpu" else "cpu") as video:
        frames = [frame async for frame in video]
    assert [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / 25)
    assert {frame.size for frame in frames} == {SIZE[::-1] if turn % 180 else SIZE}
    assert (frames[0].device != "cpu") == (target == "gpu" and "pixels" not in settings)
    async with open_pool(SEEN) as pool:
        for number in (0, 13, COUNT - 1):
            wanted = np.rot90(scene(number)[:: SIZE[1] - 1, :: SIZE[0] - 1], turn // 90)
            found = await corners(vision.Projector(pool), frames[number])
            np.testing.assert_allclose(found, wanted, atol=3)


@ONE_LOOP
@pytest.mark.parametrize("room", [0, 5, COUNT])
async def test_a_map_warps_frames_ahead_only_past_its_room(
    open_pool, target, tmp_path, monkeypatch, room
):
    path, staged, stage = await run_sync(write, tmp_path / "a.mp4"), [], vision.Projection._stage
    async with vision.open_video(path, device="cuda" if target == "gpu" else "cpu") as video:
        frames = [frame async for frame in video]
    policy = dataclasses.replace(POLICY, whole_frames=room * frames[0]._buffer.size)
    monkeypatch.setattr(projection, "POLICY", policy)
    monkeypatch.setattr(projection, "_waiting_whole", WeakSet())
    monkeypatch.setattr(vision.Projection, "_stage", lambda own: staged.append(1) or stage(own))
    async with open_pool(SEEN) as pool:
        projector, matrix = vision.Projector(pool), vision.resize_matrix(SIZE, (8, 8))
        async with pool.map(projector.project(frame, matrix) for frame in frames) as results:
            found = [own["y"][0, 1::5, 1::5] async for own in results]
    wanted = [scene(number)[:: SIZE[1] - 1, :: SIZE[0] - 1] for number in range(COUNT)]
    np.testing.assert_allclose(found, wanted, atol=3)
    assert len(staged) == COUNT - room


@REAL
async def test_a_file_that_will_not_do_is_named(target, tmp_path):
    data = (await run_sync(lambda: write(tmp_path / "whole.mkv"))).read_bytes()
    whole = await run_sync(lambda: write(tmp_path / "whole.mp4").read_bytes())
    holed = whole[:1200] + bytes(400) + whole[1600:]
    for name, content in (
        ("empty", b""),
        ("words", b"hello" * 99),
        ("cut", data[:99]),
        ("hole", holed),
    ):
        (tmp_path / name).write_bytes(content)
    for name in ("empty", "words", "cut", "hole", "missing"):
        with pytest.raises(InputError, match=name):  # noqa: PT012
            async with vision.open_video(
                tmp_path / name, device=target.replace("gpu", "cuda")
            ) as video:
                async for _ in video:
                    pass


@ON_THE_CPU
async def test_leaving_early_and_playing_live(target, tmp_path):
    path = await run_sync(write, tmp_path / "a.mp4")
    async with vision.open_video(path, device="cpu") as video:
        await anyio.sleep(0.05)
        assert ((await anext(video)).time, video.dropped) == (0, 0)
    async with vision.open_video(path, device="cpu", live=True) as video:
        await until(lambda: video.dropped > 2)
        assert (await anext(video)).time >= 3 / 25


@ONE_LOOP
@REAL
async def test_a_camera_drops_old_frames_and_is_reconnected(open_pool, tmp_path, caplog):
    def packets():
        with av.open(write(tmp_path / "a.h264", tune="zerolatency", g="5")) as file:
            return list(filter(None, map(bytes, file.demux())))

    with Camera(await run_sync(packets)) as camera:
        async with (
            open_pool(SEEN) as pool,
            vision.open_video(camera.url, device=pool.device) as video,
        ):
            for reconnects in (0, 1):
                await until(lambda: video.reconnects == reconnects)  # noqa: B023
                before = video.dropped
                await until(lambda: video.dropped > before + 2)  # noqa: B023
                frame = await anext(video)
                assert frame.device == pool.device
                found = await corners(vision.Projector(pool), frame)
                np.testing.assert_allclose(found[0, 0], scene(0)[0, 0], atol=3)
                camera.hanging_up.set()
    assert "reconnecting" in caplog.text
    assert "secret" not in caplog.text


@ONE_LOOP
async def test_a_camera_that_is_not_there_is_an_error_without_its_password():
    with contextlib.closing(socket.socket()) as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"'rtsp://127\.0\.0\.1:\d+/a': Connection refused"):
            async with vision.open_video(
                f"rtsp://me:secret@127.0.0.1:{unheard.getsockname()[1]}/a"
            ):
                pass
