"""ResNet-50's latency and throughput, beside other ways to run the same engine."""

import asyncio
import itertools
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

import asynctrt
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cli.measuring.load import poisson
from asynctrt.cuda.device import get_device
from tests.benchmarks import rounds
from tests.benchmarks.assets import resnet_images, resnet_plan
from tests.benchmarks.bare import (
    Lane,
    ceiling,
    in_executor,
    load_engine,
    staging_rate,
    staging_rate_of_threads,
)
from tests.benchmarks.plot import draw
from tests.benchmarks.rounds import (
    CALLERS,
    LANES,
    heartbeat,
    interleave,
    latency,
    map_throughput,
    profile,
    throughput,
)

FLOOR, CEILING = "Blocking graph replay: the floor", "Full batches on 8 streams: the ceiling"
POOL, FEW, MANY = "pool.infer", "pool.infer, 16 callers", "pool.infer, 2,560 callers"
LISTED, GENERATED = "pool.map over a list", "pool.map over a generator"
POISSON = "p99 of Poisson arrivals at 70% of the ceiling"
BLOCKING, POLYGRAPHY = "Blocking loop, no graph", "Polygraphy TrtRunner"
EXECUTORS = {"run_in_executor, no graphs": Lane.plain, "run_in_executor, graphs": Lane.replay}


@contextmanager
def polygraphy_runner(library, plan):
    import polygraphy.config

    polygraphy.config.USE_TENSORRT_RTX = library.is_rtx
    from polygraphy.backend.trt import TrtRunner

    runtime = library.trt.Runtime(library.logger)
    with TrtRunner(runtime.deserialize_cuda_engine(plan)) as runner:
        yield lambda image: runner.infer({"image": image})


async def run(report, folder):
    plan, images = resnet_plan(folder), resnet_images(folder, CALLERS)
    with get_device(0), ExitStack() as stack:
        engine = load_engine(stack, plan)
        single = [Lane(stack, engine, images[0]) for _ in range(LANES)]
        full = [Lane(stack, engine, np.concatenate(images[:32])) for _ in range(LANES)]
        others = {name: in_executor(stack, single, launch) for name, launch in EXECUTORS.items()}
        others[BLOCKING] = partial(single[0].infer, single[0].plain)
        others[POLYGRAPHY] = stack.enter_context(polygraphy_runner(load_library(), plan))
        async with asynctrt.open_pool(plan) as pool:
            times = await one_caller(report, pool, single, others, images[0])
            rates = await many_callers(report, pool, full, others, images, times[FLOOR][0])
            await arrivals(report, pool, full, images, rates[CEILING][0])
            with_pool = await idle_cores()
        without = await idle_cores()
    report.heading("Idle, for a second")
    report.figure("Cores with a pool open, and with none", f"{with_pool:.4f}, {without:.4f}")
    extra = with_pool - without
    report.target("The pool's share", f"{extra:.4f}", "none, within 0.001", extra < 1e-3)

    rates |= {name: (1e6 / times[name][0], times[name][1]) for name in (BLOCKING, POLYGRAPHY)}
    bars = {name: (times[name][0], rates[name][0]) for name in (POOL, *others)}
    draw(folder / "speed.svg", pool.device_name, bars, times[FLOOR][0], rates[CEILING][0])


async def one_caller(report, pool, lanes, others, image):
    report.heading("ResNet-50, one caller: p50")
    lane = fastest(lanes)
    calls = {
        FLOOR: partial(lane.blocking, lane.replay),
        POOL: partial(pool.infer, image),
        **{name: partial(call, image) for name, call in others.items()},
    }
    before = pool.statistics()
    found = await interleave(report, {n: partial(latency, c) for n, c in calls.items()}, "us")
    ratio, cores = found[POOL][0] / found[FLOOR][0], found[POOL][1]
    report.target("pool.infer against the floor", f"{ratio:.3f}", "at most 1.05", ratio <= 1.05)
    report.target("Its cores", f"{cores:.2f}", "at most 0.3", cores <= 0.3)
    profile(report, pool, before)
    lags = []
    for _ in range(rounds.ROUNDS + 1):
        await beating(partial(latency, calls[POOL]), lags)
    report_lag(report, "one caller", lags)
    return found


async def many_callers(report, pool, lanes, others, images, floor):
    report.heading(f"ResNet-50, {CALLERS} callers unless a row says otherwise")
    listed, lags = images * 400, defaultdict(list)
    loads = {
        POOL: partial(throughput, pool.infer, images, 1),
        FEW: partial(throughput, pool.infer, images[:16]),
        "pool.infer, 100 callers": partial(throughput, pool.infer, images[:100], 0.3),
        MANY: partial(throughput, pool.infer, images * 10, 1),
        LISTED: partial(map_throughput, pool, lambda: listed, 1),
        GENERATED: partial(map_throughput, pool, partial(itertools.cycle, images)),
    }
    measures = {
        CEILING: partial(bare, ceiling, lanes, rounds.SECONDS),
        "Copying the requests into pinned memory, alone": partial(
            bare, staging_rate, lanes, images, rounds.SECONDS / 4
        ),
        **{name: partial(beating, load, lags[name]) for name, load in loads.items()},
        **{name: partial(throughput, others[name], images, 0.3) for name in EXECUTORS},
    }
    found = await interleave(report, measures, "a second")
    for name in (POOL, LISTED, GENERATED):
        share = found[name][0] / found[CEILING][0]
        report.target(f"{name} against the ceiling", f"{share:.1%}", "98%", share >= 0.98)
    cores, times = found[POOL][1], found[FEW][0] * floor / 1e6
    report.target("pool.infer's cores", f"{cores:.2f}", "at most 1", cores <= 1)
    report.target("16 callers against the floor's rate", f"{times:.2f}", "8 times", times >= 8)
    share = found[MANY][0] / found[POOL][0]
    report.target("2,560 callers against 256", f"{share:.1%}", "95%", share >= 0.95)
    for name, load in loads.items():
        report_lag(report, name, lags[name])
        before = pool.statistics()
        await load.func(*load.args[:2], 0.2)
        profile(report, pool, before)
    return found


async def arrivals(report, pool, lanes, images, most):
    report.heading("ResNet-50, Poisson arrivals")
    lane, lags, medians, seeds = fastest(lanes), [], [], itertools.count()

    async def p99():
        load = {"rate": 0.7 * most, "seconds": 1, "patience": 1, "seed": next(seeds)}
        found = await poisson(pool.infer, images, **load)
        medians.append(found.p50)
        return found.p99 * 1e6

    full, before = "A full batch, blocking", pool.statistics()
    measures = {
        full: partial(latency, partial(lane.blocking, lane.replay)),
        POISSON: partial(beating, p99, lags),
    }
    found = await interleave(report, measures, "us")
    report.figure("Their p50", f"{np.median(medians[1:]) * 1e6:,.0f} us")
    ratio = found[POISSON][0] / found[full][0]
    report.target("p99 against a full batch", f"{ratio:.2f}", "at most 3 times", ratio <= 3)
    report_lag(report, "Poisson arrivals", lags)
    profile(report, pool, before)


async def wide_inputs(report, folder):
    report.heading(f"ResNet-50, fp32 inputs of 602 kB, {CALLERS} callers")
    plan, images = resnet_plan(folder, np.float32), resnet_images(folder, CALLERS, np.float32)
    with get_device(0), ExitStack() as stack:
        engine, lags = load_engine(stack, plan), []
        lanes = [Lane(stack, engine, np.concatenate(images[:32])) for _ in range(LANES)]
        async with asynctrt.open_pool(plan) as pool:
            measures = {
                CEILING: partial(bare, ceiling, lanes, rounds.SECONDS),
                "Copying the requests alone, in 8 threads": partial(
                    bare, staging_rate_of_threads, lanes, images, rounds.SECONDS / 3
                ),
                POOL: partial(beating, partial(throughput, pool.infer, images), lags),
            }
            before = pool.statistics()
            found = await interleave(report, measures, "a second")
    share = found[POOL][0] / found[CEILING][0]
    report.target("fp32 inputs against their ceiling", f"{share:.1%}", "90%", share >= 0.9)
    report_lag(report, "fp32 inputs", lags)
    profile(report, pool, before)


def fastest(lanes):
    return min(lanes, key=lambda lane: min(lane.gpu_seconds() for _ in range(10)))


async def bare(measure, *arguments):
    return measure(*arguments)


async def beating(load, rounds_of_lags):
    async with heartbeat() as lags:
        rounds_of_lags.append(lags)
        return await load()


def report_lag(report, name, rounds_of_lags):
    lag = np.percentile(np.concatenate(rounds_of_lags[1:]), 99) * 1e3
    report.target(f"Heartbeat's p99 lag: {name}", f"{lag:.2f} ms", "under 2 ms", lag < 2)


async def idle_cores():
    await asyncio.sleep(1.2)  # The thread that frees memory goes to sleep after a second.
    start = time.process_time()
    await asyncio.sleep(1)
    return time.process_time() - start
