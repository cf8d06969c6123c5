"""Sixteen 1080p H.264 files through ResNet-50, beside the decoders alone."""

import asyncio
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np

import asynctrt
from asynctrt import vision
from tests.benchmarks import rounds, targets
from tests.benchmarks.cameras import FRAME, photos

FILES, GROUP, GROUPS, RATE = 16, 60, 12, 30


def write_video(path):
    """One group of pictures at 5 Mbit/s, repeated."""
    import av

    scene = cv2.resize(photos()[0], np.add(FRAME, 4 * GROUP))
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", RATE, {"preset": "veryfast"}, bit_rate=5_000_000)
        stream.codec_context.width, stream.codec_context.height = FRAME
        views = (scene[4 * n :, 2 * n :][: FRAME[1], : FRAME[0]] for n in range(GROUP))
        frames = (av.VideoFrame.from_ndarray(view.copy(), "rgb24") for view in views)
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        for start in range(0, GROUP * GROUPS, GROUP):
            for packet in packets:
                own = av.Packet(bytes(packet))
                own.pts, own.dts = packet.pts + start, packet.dts + start
                own.stream, own.time_base, own.is_keyframe = (
                    stream,
                    packet.time_base,
                    packet.is_keyframe,
                )
                file.mux(own)
    return path


def by_nvidia(path):
    import PyNvVideoCodec as library

    packets = library.CreateDemuxer(str(path))
    decoder = library.CreateDecoder(codec=packets.GetNvCodecId(), usedevicememory=True)
    return sum(len(decoder.Decode(packet)) for packet in packets)


def by_opencv(path):
    capture = cv2.VideoCapture(str(path))
    return sum(capture.read()[0] for _ in range(GROUP))


async def in_threads(decode, path):
    start = time.perf_counter()
    with ThreadPoolExecutor(FILES) as threads:
        return sum(threads.map(decode, [path] * FILES)) / (time.perf_counter() - start)


async def watched(pool, path, *, maps=False):
    """With no pool, the frames are only decoded. Opening the files is counted."""

    async def watch():
        count, projector = 0, pool and vision.Projector(pool)
        async with vision.open_video(path, device="cuda") as video:
            matrix = vision.resize_matrix(FRAME, (224, 224))
            if maps:
                async with pool.map(projector.project(f, matrix) async for f in video) as results:
                    return len([None async for _ in results])
            async for frame in video:
                assert frame.device != "cpu"
                if projector:
                    await projector.infer(frame, matrix)
                count += 1
        return count

    start = time.perf_counter()
    return sum(await asyncio.gather(*(watch() for _ in range(FILES)))) / (
        time.perf_counter() - start
    )


async def measure(report, pool, path):
    report.heading(f"{FILES} files of 1080p H.264")
    measures = {
        "open_video, into ResNet-50": partial(watched, pool, path),
        "The same through a map": partial(watched, pool, path, maps=True),
        "OpenCV's decoder alone": partial(in_threads, by_opencv, path),
        "open_video alone": partial(watched, None, path),
    }
    if find_spec("PyNvVideoCodec"):
        measures["PyNvVideoCodec alone"] = partial(in_threads, by_nvidia, path)
    ours, _, opencv, *decoders = (await rounds.interleave(report, measures, "a second")).values()
    best = max(decoders, key=lambda own: own[0])
    targets.share(report, "Against the GPU's decoder alone", ours, best, 0.9)
    report.target("Its cores", f"{ours[1]:.2f}", "at most 2", ours[1] <= 2)
    report.target(
        "Against OpenCV", f"{ours[0] / opencv[0]:.1f}", "2 times", ours[0] >= 2 * opencv[0]
    )


async def run(report, folder):
    with tempfile.TemporaryDirectory() as own:
        async with asynctrt.open_pool(folder / "resnet50.onnx") as pool:
            await measure(report, pool, write_video(Path(own, "a.mp4")))
