"""ResNet-50's latency and throughput, beside other ways to run the same engine."""

import asyncio
import itertools
import time
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import numpy as np

import asynctrt
from asynctrt.cli.benchmark.load import poisson
from asynctrt.cuda.device import get_device
from tests.benchmarks import rounds, targets
from tests.benchmarks.bare import Lane, fastest, in_executor
from tests.benchmarks.limits import CEILING, COPYING, FLOOR, Limits
from tests.benchmarks.rounds import (
    CALLERS,
    beating,
    interleave,
    latency,
    map_throughput,
    profile,
    scaled,
    throughput,
)
from tests.benchmarks.workloads import MODELS

POOL, FEW, MANY = "pool.infer", "pool.infer, 16 callers", "pool.infer, 2,560 callers"
LISTED, GENERATED = "pool.map over a list", "pool.map over a generator"
POISSON = "p99 of Poisson arrivals at 70% of the ceiling"
BLOCKING = "Blocking loop, no graph"
EXECUTORS = {"run_in_executor, no graphs": Lane.plain, "run_in_executor, graphs": Lane.replay}


@asynccontextmanager
async def set_up(workload):
    """Builds and opens everything, and gives `measure(report)`."""
    images = workload.requests
    async with asynctrt.open_pool(workload.onnx, **workload.options) as pool:
        with get_device(0), ExitStack() as stack:
            limits = Limits(stack, workload, pool.max_batch, single_lanes=rounds.LANES)
            single = limits.single
            others = {n: in_executor(stack, single, launch) for n, launch in EXECUTORS.items()}
            others[BLOCKING] = partial(single[0].infer, single[0].plain)

            async def measure(report):
                times = await one_caller(report, pool, limits, others, images[0])
                rates = await many_callers(report, pool, limits, others, images, times[FLOOR][0])
                await arrivals(report, pool, limits.full, images, rates[CEILING][0])

            yield measure


async def run(report, folder):
    async with set_up(MODELS["resnet50"](folder)) as measure:
        await measure(report)
        with_pool = await idle_cores()
    without = await idle_cores()
    report.heading("Idle, for a second")
    report.figure("Cores with a pool open, and with none", f"{with_pool:.4f}, {without:.4f}")
    extra = with_pool - without
    report.target("The pool's share", f"{extra:.4f}", "none, within 0.001", extra < 1e-3)


async def one_caller(report, pool, limits, others, image):
    report.heading("ResNet-50, one caller: p50")
    calls = {
        FLOOR: limits.floor(),
        POOL: partial(pool.infer, image),
        **{name: partial(call, image) for name, call in others.items()},
    }
    before = pool.statistics()
    found = await interleave(report, {n: partial(latency, c) for n, c in calls.items()}, "us")
    targets.one_caller(report, found[POOL][0] / found[FLOOR][0], found[POOL][1])
    profile(report, pool, before)
    lags = []
    for _ in range(rounds.ROUNDS + 1):
        await beating(partial(latency, calls[POOL]), lags)
    targets.lag(report, "one caller", lags)
    return found


async def many_callers(report, pool, limits, others, images, floor):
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
        CEILING: limits.ceiling,
        COPYING: limits.copying,
        **{name: partial(beating, load, lags[name], rounds.RAMP) for name, load in loads.items()},
        **{name: partial(throughput, others[name], images, 0.3) for name in EXECUTORS},
    }
    found = await interleave(report, measures, "a second")
    for name, goal in ((POOL, targets.SHARES["resnet50"]), (LISTED, 0.98), (GENERATED, 0.95)):
        targets.share(report, f"{name} against the ceiling", found[name], found[CEILING], goal)
    targets.cores(report, found[POOL], found[COPYING])
    times = found[FEW][0] * floor / 1e6
    report.target("16 callers against the floor's rate", f"{times:.2f}", "8 times", times >= 8)
    targets.share(report, "2,560 callers against 256", found[MANY], found[POOL], 0.95)
    for name, load in loads.items():
        targets.lag(report, name, lags[name])
        before = pool.statistics()
        await load.func(*load.args[:2], 0.2)
        profile(report, pool, before)
    return found


async def arrivals(report, pool, lanes, images, most):
    report.heading("ResNet-50, Poisson arrivals")
    lane, lags, medians, seeds = fastest(lanes), [], [], itertools.count()

    async def p99():
        load = {"rate": 0.7 * most, "seconds": scaled(1), "patience": 1, "seed": next(seeds)}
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
    targets.lag(report, "Poisson arrivals", lags)
    profile(report, pool, before)


async def idle_cores():
    await asyncio.sleep(1.2)  # The thread that frees memory goes to sleep after a second.
    start = time.process_time()
    await asyncio.sleep(1)
    return time.process_time() - start
