"""ResNet-50's latency and throughput, beside other ways to run the same engine."""

import asyncio
import itertools
import queue
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial

import numpy as np

import asynctrt
from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cuda.device import get_device
from tests import models
from tests.benchmarks.bare import Lane, ceiling, staging_rate

ROUNDS, SECONDS, CALLERS, LANES = 5, 0.6, 256, 8
FLOOR, CEILING = "Blocking graph replay: the floor", "Full batches on 8 streams: the ceiling"
POOL = "pool.infer"
BEAT = 5e-3


async def latency(call):
    """One caller's median latency in microseconds."""
    times, end = [], time.perf_counter() + SECONDS / 2
    while (start := time.perf_counter()) < end:
        if hasattr(result := call(), "__await__"):
            await result
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


async def throughput(call, images):
    count, start = 0, time.perf_counter()

    async def caller(image):
        nonlocal count
        while time.perf_counter() - start < SECONDS:
            await call(image)
            count += 1

    await asyncio.gather(*map(caller, images))
    return count / (time.perf_counter() - start)


async def map_throughput(pool, images):
    count, start = 0, time.perf_counter()
    items = itertools.takewhile(
        lambda _: time.perf_counter() - start < SECONDS, itertools.cycle(images)
    )
    async with pool.map(items) as results:
        async for _ in results:
            count += 1
    return count / (time.perf_counter() - start)


@asynccontextmanager
async def heartbeat():
    """Gives the list of how late, in seconds, each 5 ms sleep inside the block has ended."""
    lags = []

    async def beat():
        while True:
            due = time.perf_counter() + BEAT
            await asyncio.sleep(BEAT)
            lags.append(time.perf_counter() - due)

    task = asyncio.create_task(beat())
    try:
        yield lags
    finally:
        task.cancel()


async def interleave(report, measures, unit):
    """Each measure's median over the rounds, and the cores it used, after a round to warm up."""
    rounds = {name: [] for name in measures}
    for _ in range(ROUNDS + 1):
        for name, measure in measures.items():
            wall, cpu = time.perf_counter(), time.process_time()
            value = await measure()
            rounds[name].append((value, (time.process_time() - cpu) / (time.perf_counter() - wall)))
    medians = {}
    for name, (_, *counted) in rounds.items():
        value, cores = medians[name] = np.median(counted, axis=0)
        low, high = min(counted)[0], max(counted)[0]
        report.figure(name, f"{value:,.0f} {unit} ({low:,.0f} to {high:,.0f}), {cores:.2f} cores")
    return medians


def in_executor(stack, lanes, launch):
    threads = stack.enter_context(ThreadPoolExecutor(len(lanes)))
    free = queue.SimpleQueue()
    for lane in lanes:
        free.put(lane)

    def infer(image):
        lane = free.get()
        try:
            with get_device(0):
                return lane.infer(partial(launch, lane), image)
        finally:
            free.put(lane)

    return lambda image: asyncio.get_running_loop().run_in_executor(threads, infer, image)


@contextmanager
def polygraphy_runner(library, plan):
    import polygraphy.config

    polygraphy.config.USE_TENSORRT_RTX = library.is_rtx
    from polygraphy.backend.trt import TrtRunner

    runtime = library.trt.Runtime(library.logger)
    with TrtRunner(runtime.deserialize_cuda_engine(plan)) as runner:
        yield lambda image: runner.infer({"image": image})


async def run(report, folder):
    library, device = load_library(), get_device(0)
    photos = np.load(folder / "resnet50.npz")["images"]
    images = [np.roll(photos[None, index % 2], index, axis=2) for index in range(CALLERS)]
    with device, ExitStack() as stack:
        plan = models.engine(folder / "resnet50.onnx")
        engine = stack.enter_context(closing(Engine(library)))
        engine.load(plan, "ResNet-50")
        single = [Lane(stack, engine, images[0]) for _ in range(LANES)]
        full = [Lane(stack, engine, np.concatenate(images[:32])) for _ in range(LANES)]
        others = {
            "run_in_executor, no graphs": in_executor(stack, single, Lane.plain),
            "run_in_executor, graphs": in_executor(stack, single, Lane.replay),
            "Blocking loop, no graph": partial(single[0].infer, single[0].plain),
            "Polygraphy TrtRunner": stack.enter_context(polygraphy_runner(library, plan)),
        }
        async with asynctrt.open_pool(plan) as pool:
            await one_caller(report, pool, single, others, images[0])
            await many_callers(report, pool, full, others, images)
            with_pool = await idle_cores()
        without = await idle_cores()
    report.heading("Idle, for two seconds")
    report.figure("Cores with a pool open, and with none", f"{with_pool:.4f}, {without:.4f}")
    extra = with_pool - without
    report.target("The pool's share", f"{extra:.4f}", "none, within 0.001", extra < 1e-3)


async def one_caller(report, pool, lanes, others, image):
    report.heading("ResNet-50, one caller: p50")
    lane = min(lanes, key=lambda lane: min(lane.gpu_seconds() for _ in range(20)))
    calls = {
        FLOOR: partial(lane.blocking, lane.replay),
        "The same, copies outside the graph": partial(lane.blocking, lane.replay_between_copies),
        POOL: partial(pool.infer, image),
        **{name: partial(call, image) for name, call in others.items()},
    }
    found = await interleave(report, {n: partial(latency, c) for n, c in calls.items()}, "us")
    ratio, cores = found[POOL][0] / found[FLOOR][0], found[POOL][1]
    report.target("pool.infer against the floor", f"{ratio:.3f}", "at most 1.15", ratio <= 1.15)
    report.target("Its cores", f"{cores:.2f}", "at most 0.5", cores <= 0.5)


async def many_callers(report, pool, lanes, others, images):
    report.heading(f"ResNet-50, {CALLERS} callers")

    async def bare():
        return ceiling(lanes, SECONDS)

    async def staging():
        return staging_rate(lanes[: pool.streams], images, SECONDS / 3)

    measures = {
        CEILING: bare,
        "Copying the requests into pinned memory, alone": staging,
        POOL: partial(throughput, pool.infer, images),
        "pool.map": partial(map_throughput, pool, images),
        **{n: partial(throughput, c, images) for n, c in others.items() if "executor" in n},
    }
    found = await interleave(report, measures, "a second")
    share = found[POOL][0] / found[CEILING][0]
    report.target("pool.infer against the ceiling", f"{share:.1%}", "at least 85%", share >= 0.85)
    report.figure("pool.map against the ceiling", f"{found['pool.map'][0] / found[CEILING][0]:.1%}")


async def idle_cores():
    await asyncio.sleep(0.2)
    start = time.process_time()
    await asyncio.sleep(2)
    return (time.process_time() - start) / 2
