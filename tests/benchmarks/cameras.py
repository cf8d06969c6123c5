"""The warp against OpenCV, and 16 sources of 1080p NV12 into ResNet-50."""

import asyncio
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import cv2
import numpy as np
from skimage import data

import asynctrt
from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import call
from asynctrt.cuda.stream import Stream
from asynctrt.vision import Frame, Projector, letterbox_matrix, resize_matrix
from tests.benchmarks import assets
from tests.benchmarks.bare import Lane, ceiling, load_engine
from tests.benchmarks.rounds import LANES, SECONDS, interleave, throughput
from tests.vision.pictures import opencv_planes, opencv_warp, tilted, to_nv12, warped

SOURCES, IN_FLIGHT = 16, 16
FRAME, INPUT = (1920, 1080), (224, 224)
MATRIX = resize_matrix(FRAME, INPUT)
CEILING, UPLOADS = "Full batches, no upload: the ceiling", "Uploading whole frames: the limit"
ON_GPU, PINNED, OPENCV = "Frames on the GPU", "Frames in pinned memory", "OpenCV: convert, warp"


async def run(report, folder):
    await accuracy(report)
    await speed(report, assets.resnet_plan(folder))


def photos():
    return data.astronaut(), data.coffee(), data.chelsea()[:, :450].copy(), data.rocket()[:426]


async def accuracy(report):
    report.heading("The warp against OpenCV, in levels: the worst mean of 12 warps, and the worst")
    for channels, layout in itertools.product(("rgb", "bgr", "luma", "yuv420"), ("nchw", "nhwc")):
        errors = []
        for photo, make in itertools.product(photos(), (resize_matrix, letterbox_matrix, tilted)):
            nv12 = to_nv12(photo)
            frame = Frame.nv12(asynctrt.Tensor.from_numpy(nv12).to("cuda"))
            matrix = make(frame.size, (512, 256))
            expected = opencv_planes(nv12, matrix, (512, 256), channels)
            expected = expected.transpose(2, 0, 1) if layout == "nchw" else expected
            found = await warped("gpu", frame, matrix, expected.shape, channels=channels)
            errors.append(abs(found - expected))
        mean, worst = max(e.mean() for e in errors), max(e.max() for e in errors)
        report.target(f"{channels}, {layout}", f"{mean:.2f}, {worst:.2f}", "mean under 1", mean < 1)


def make_frames():
    """Each request in flight has a buffer of its own, so that no cache holds the frames."""
    pictures = [to_nv12(cv2.resize(photo, FRAME)) for photo in photos()]
    pinned = asynctrt.pinned_empty((SOURCES * IN_FLIGHT, *pictures[0].shape), np.uint8)
    for index, buffer in enumerate(pinned):
        buffer[...] = pictures[index % len(pictures)]
    return list(pinned), list(asynctrt.Tensor.from_numpy(pinned).to("cuda")), list(pinned.copy())


def convert_then_warp(nv12):
    return opencv_warp(cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12), MATRIX, INPUT)[None]


def shrink_then_convert(nv12):
    """Cheaper, but it leaves the input with chroma at half its size."""
    height = FRAME[1]
    luma = cv2.resize(nv12[:height], INPUT)
    chroma = cv2.resize(nv12[height:].reshape(height // 2, -1, 2), [side // 2 for side in INPUT])
    return cv2.cvtColorTwoPlane(luma, chroma, cv2.COLOR_YUV2RGB_NV12)[None]


async def projected(pool, buffers):
    projectors = [Projector(pool) for _ in range(SOURCES)]

    def infer(source):
        projector, buffer = source
        return projector.infer(Frame.nv12(buffer), MATRIX)

    return await throughput(infer, list(zip(itertools.cycle(projectors), buffers)))


async def through_opencv(pool, threads, prepare, buffers):
    loop = asyncio.get_running_loop()

    async def infer(buffer):
        await pool.infer(await loop.run_in_executor(threads, prepare, buffer))

    return await throughput(infer, buffers)


async def upload_rate(pinned, resident):
    """Frames a second that the bus carries, from two streams that are never idle."""
    copies = [(t.address, s.ctypes.data, s.nbytes) for t, s in zip(resident, pinned, strict=True)]
    with get_device(0), closing(Stream()) as first, closing(Stream()) as second:
        count, start = 0, time.perf_counter()
        for stream in itertools.cycle([first, second]):
            stream.synchronize()
            if time.perf_counter() - start > SECONDS / 2:
                break
            for _ in range(SOURCES):
                call("cuMemcpyHtoDAsync", *copies[count % len(copies)], stream.handle)
                count += 1
        first.synchronize()
        second.synchronize()
        return count / (time.perf_counter() - start)


async def speed(report, plan):
    cores = len(os.sched_getaffinity(0))
    pinned, resident, pageable = make_frames()
    cv2.setNumThreads(1)  # Each core has a thread, and a frame, of its own.
    with get_device(0), ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(cores))
        engine = load_engine(stack, plan)
        batch = np.concatenate([convert_then_warp(buffer) for buffer in pageable[:32]])
        lanes = [Lane(stack, engine, batch) for _ in range(LANES)]

        async def bare():
            return ceiling(lanes, SECONDS, Lane.replay_without_upload)

        async with asynctrt.open_pool(plan) as pool:
            report.heading(f"{SOURCES} sources of 1080p NV12 into ResNet-50, on {pool.device_name}")
            report.figure("OpenCV", f"{cv2.__version__}, {cores} threads")
            await check_answers(report, pool, pinned, resident, pageable)
            opencv = partial(through_opencv, pool, threads)
            measures = {
                CEILING: bare,
                UPLOADS: partial(upload_rate, pinned, resident),
                ON_GPU: partial(projected, pool, resident),
                PINNED: partial(projected, pool, pinned),
                "Frames in pageable memory": partial(projected, pool, pageable),
                OPENCV: partial(opencv, convert_then_warp, pageable),
                "OpenCV: shrink the planes, convert": partial(
                    opencv, shrink_then_convert, pageable
                ),
                "On the GPU, one in flight a source": partial(projected, pool, resident[:SOURCES]),
                "Pinned, one in flight a source": partial(projected, pool, pinned[:SOURCES]),
            }
            found = {n: v[0] for n, v in (await interleave(report, measures, "a second")).items()}
    ratio = found[ON_GPU] / found[OPENCV]
    report.target("On the GPU, against OpenCV", f"{ratio:.2f}", "at least 3", ratio >= 3)
    report.figure("On the GPU, against the ceiling", f"{found[ON_GPU] / found[CEILING]:.1%}")
    share = found[PINNED] / min(found[CEILING], found[UPLOADS])
    report.target("Pinned, against the lower limit", f"{share:.1%}", "at least 80%", share >= 0.8)


async def check_answers(report, pool, *places):
    """The frames that are timed give the model the picture that OpenCV does."""
    projector, wrong = Projector(pool), 0
    expected = await asyncio.gather(*(pool.infer(convert_then_warp(b)) for b in places[-1][:32]))
    for buffers in places:
        answers = await asyncio.gather(
            *(projector.infer(Frame.nv12(b), MATRIX) for b in buffers[:32])
        )
        for ours, theirs in zip(answers, expected, strict=True):
            wrong += np.corrcoef(ours["logits"], theirs["logits"])[0, 1] < 0.99
    report.target("Answers that differ from those through OpenCV", str(wrong), "none", not wrong)
