"""From a folder of JPEGs to ResNet-50's top five, and many crops from each frame."""

import asyncio
import itertools
import os
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import cv2
import numpy as np
from PIL import Image

import asynctrt
from asynctrt.cuda.device import get_device
from asynctrt.memory import reclaim
from asynctrt.vision import Frame, Projector, crop_matrix, jpeg
from asynctrt.vision.encoded import Encoded
from examples import resnet50
from tests.benchmarks import rounds, targets
from tests.benchmarks.bare import Lane, ceiling, load_engine
from tests.benchmarks.cameras import FRAME, photos
from tests.benchmarks.rounds import LANES, SECONDS, Tally, directly, interleave
from tests.benchmarks.soak import MIB, holdings
from tests.vision.pictures import to_nv12

FILES, SIZE, CROPS, FRAMES_IN_FLIGHT = 1024, (500, 375), 50, 8
FEW, MANY = 10_000, 100_000
ENGINE = "The engine alone, with no upload"


def write_photos(folder):
    sources = [Image.fromarray(photo).resize(SIZE) for photo in photos()]
    paths = [Path(folder, f"{number}.jpg") for number in range(FILES)]
    for number, path in enumerate(paths):
        sources[number % len(sources)].rotate(number % 20 - 10).save(path, quality=90)
    return paths


def decoder_alone(files, batch):
    """The files are in memory already, and their headers have been read."""
    with (gpu := get_device(0)):
        decoder, count, start = jpeg.decoder_for(gpu), 0, time.perf_counter()
        while time.perf_counter() - start < rounds.scaled(SECONDS / 2):
            first = count % (len(files) - batch + 1)
            count += len(decoder.decode(files[first : first + batch]))
            reclaim.catch_up()
        for work in decoder.streams:
            work.synchronize()
    return count / (time.perf_counter() - start)


def check_alone(files):
    """libjpeg's search for damage, which every file has before a GPU decodes it."""
    fresh, start = [Encoded(file.data) for file in files], time.perf_counter()
    return sum(file.is_flawless() for file in fresh) / (time.perf_counter() - start)


def preparing(projector):
    def prepare(path):
        frame = Frame.encoded(path)
        return projector.project(frame, crop_matrix(resnet50.box_in(frame.size), projector.size))

    return prepare


async def from_files(pool, paths, prepare=None):
    tally = Tally()

    async def consume():
        async with pool.map(itertools.cycle(paths), prepare=prepare, with_items=True) as results:
            async for _ in results:
                tally.answers += 1
                if not tally.running:
                    break

    return await tally.rate(consume())


async def from_a_data_loader(pool, paths):
    """It has a process for each core. What they made ahead is used up before the count begins."""
    import torch
    from torchvision import datasets, transforms

    steps = [transforms.Resize(235), transforms.CenterCrop(224), transforms.Lambda(np.array)]
    photos = datasets.ImageFolder(paths[0].parents[1], transforms.Compose(steps))
    order = torch.utils.data.RandomSampler(photos, num_samples=10**9)
    loader = iter(
        torch.utils.data.DataLoader(photos, 32, sampler=order, num_workers=os.cpu_count())
    )

    async def batches():
        while True:
            yield (await anyio.to_thread.run_sync(next, loader))[0].numpy()

    times, skipped = [], 4 * os.cpu_count()
    async with pool.map(batches()) as results:
        while len(times) < 4 * skipped:
            await anext(results)
            times.append(time.perf_counter())
    return 32 * (len(times) - 1 - skipped) / (times[-1] - times[skipped])


async def most_held(pool, paths, count):
    """Device, pinned and resident memory, at their greatest in a map over this many files."""
    most = number = 0
    async with pool.map(itertools.islice(itertools.cycle(paths), count)) as results:
        async for _ in results:
            if (number := number + 1) % (count // 5) == count // 10:
                most = np.maximum(most, holdings()[:3])
    return most / MIB


async def crops(pool, frames, make):
    tally, projector, random = Tally(), Projector(pool), np.random.default_rng(0)

    async def camera(pixels):
        while tally.running:
            corners = random.uniform(0, np.subtract(FRAME, 300), (CROPS, 2))
            boxes = np.hstack([corners, corners + random.uniform(30, 300, (CROPS, 2))])
            await projector.infer(make(pixels), crop_matrix(boxes, projector.size))
            tally.answers += CROPS

    return await tally.rate(asyncio.gather(*map(camera, frames)))


@asynccontextmanager
async def set_up(model, **steps):
    async def measure(report):
        report.heading(
            f"A folder of {SIZE[0]}x{SIZE[1]} JPEGs to ResNet-50's top five, antialiased"
        )
        measures = {
            f"The decoder alone, {n} at a time": partial(directly, decoder_alone, files, n)
            for n in (32, 128)
        }
        prepare = preparing(Projector(pool, antialias=True))
        measures |= {
            ENGINE: alone,
            "The check for damage alone, on one thread": partial(directly, check_alone, files),
            "Ready tensors": partial(rounds.in_turn, pool.infer, list(images[:, None])),
            "map, with prepare": partial(from_files, pool, paths, prepare),
            "map, with steps.photo": partial(from_files, of_files, paths),
        }
        *_, engine, _, ready, _, found = (await interleave(report, measures, "a second")).values()
        targets.share(report, "Against ready tensors", found, ready, 0.75)
        report.target("Its cores", f"{found[1]:.2f}", "at most 4", found[1] <= 4)

        few, many = [await most_held(of_files, paths, count) for count in (FEW, MANY)]
        report.figure(
            f"Device, pinned, resident: {FEW:,} files", ", ".join(f"{n:,.0f}" for n in few) + " MiB"
        )
        value = ", ".join(f"{n:,.0f}" for n in many) + " MiB"
        report.target(f"The same for {MANY:,}", value, "within 2%", (many <= few * 1.02).all())

        report.heading(f"{CROPS} crops from each 1080p frame in pageable memory, into ResNet-50")
        rgb = [cv2.resize(photos()[n % 4], FRAME) for n in range(FRAMES_IN_FLIGHT)]
        measures = {
            "NV12": partial(crops, pool, list(map(to_nv12, rgb)), Frame.nv12),
            "RGB": partial(crops, pool, rgb, Frame.rgb),
        }
        before = pool.statistics()
        for name, own in (await interleave(report, measures, "crops a second")).items():
            targets.share(report, f"{name} against the ceiling", own, engine, 0.9)
        rounds.profile(report, pool, before)

        report.heading("torchvision's DataLoader on every core, into the same pool")
        try:
            loaded = await from_a_data_loader(pool, paths)
        except ImportError as error:
            report.figure("Not measured", str(error))
        else:
            value = f"{found[0] / loaded:.1f} times {loaded:,.0f}"
            report.target("The map against it", value, "4 times", found[0] >= 4 * loaded)

    plan = asynctrt.build(model, profiles=[{}], progress=False, **steps)
    photo = {"image": asynctrt.steps.photo(fit="crop", share=resnet50.CROP_FRACTION)}
    async with (
        asynctrt.open_pool(model, **steps) as pool,
        asynctrt.open_pool(model, before=photo, **steps) as of_files,
    ):
        with tempfile.TemporaryDirectory() as folder, get_device(0), ExitStack() as stack:
            (inner := Path(folder, "photos")).mkdir()
            paths = write_photos(inner)
            files, engine = list(map(Encoded, paths)), load_engine(stack, plan)
            asynctrt.synchronize()  # A free in the background could break a lane's capture.
            images = np.random.default_rng(0).integers(0, 256, (32, 224, 224, 3), np.uint8)
            lanes = [Lane(stack, engine, images) for _ in range(LANES)]
            alone = partial(directly, ceiling, lanes, SECONDS / 2, Lane.replay_without_upload)
            yield measure


async def run(report, folder):
    async with set_up(
        folder / "resnet50.onnx", after={"logits": asynctrt.steps.top_k(5)}
    ) as measure:
        await measure(report)
