"""What each of the pool's rules is worth: a load's figure without it, over the figure with it."""

import asyncio
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
from anyio.from_thread import BlockingPortal

import asynctrt
from asynctrt.admission.state import IS_COMPILED
from asynctrt.backends.tensorrt.graphs import Graphs
from asynctrt.backends.tensorrt.slot import GpuSlot
from asynctrt.cli.benchmark.load import poisson
from asynctrt.cuda.host_copies import HostCopier
from asynctrt.policy import POLICY
from asynctrt.scheduling.scheduler import Scheduler
from tests import models
from tests.benchmarks import rounds
from tests.benchmarks.rounds import CALLERS, Tally, heartbeat, interleave, latency, map_throughput
from tests.benchmarks.workloads import MODELS, TITLES

SECONDS = 0.15
CAPACITIES = {}


def tuned(**numbers):
    return partial(patch.dict, vars(POLICY), numbers)


def first_slots_only(scheduler, service):
    return (stream for stream in service.streams if not stream.launches)


def never_at_once(scheduler, ticket, now):
    scheduler.add(ticket)


def never_fed(scheduler, now, is_gathering, schedule=Scheduler.schedule):
    scheduler._latest_item = None
    return schedule(scheduler, now, is_gathering=is_gathering)


def never_gathering(scheduler, now, is_gathering, schedule=Scheduler.schedule):
    return schedule(scheduler, now)


def all_rows(slot, run, rows, *rest, enqueue=GpuSlot._enqueue):
    enqueue(slot, run, None, *rest)


def usual_graph(graphs, shapes, is_alone):
    return graphs.main.get(shapes)


RULES = {
    "second slot": partial(patch.object, Scheduler, "_streams_with_a_free_slot", first_slots_only),
    "spread": partial(patch.object, Scheduler, "_enough", lambda _, m, leader, w: leader.room),
    "saturation": partial(patch.object, Scheduler, "_is_crowded", lambda *_: False),
    "lone launch": partial(patch.object, Scheduler, "add_alone", never_at_once),
    "rows in use": partial(patch.object, GpuSlot, "_enqueue", all_rows),
    "pacing": tuned(wake_early=-1e-3, wake_early_from_nap=-1e-3, longest_sleep=1e-3),
    "naps": tuned(nap_below=0),
    "tick limit": tuned(tick_time=math.inf),
    "shares": tuned(share=8 << 20, most_shares=1),
    "copy workers": tuned(most_shares=math.inf, copy_load=math.inf),
    "hold for a job": partial(patch.object, Scheduler, "schedule", never_fed),
    "hold while gathering": partial(patch.object, Scheduler, "schedule", never_gathering),
    "copies on the loop": tuned(copy_load=-1),
    "driver's copies": partial(patch.object, HostCopier, "is_usable", lambda _: False),
    "pause": tuned(gil_interval=math.inf),
    "late requests last": tuned(late_factor=0),
    "less padding": tuned(least_filled=0),
    "one-row profile": partial(patch.object, Graphs, "choose", usual_graph),
    "arena": tuned(large_output=math.inf),
    "streaming copies": tuned(smallest_streamed=math.inf),
}
# These need a pool of their own, opened without them.
RULES_AT_OPEN = {
    "batch size": tuned(most_rows=32, most_batch_bytes=1 << 40),
    "full profile": tuned(fewest_fixed_rows=math.inf),
    "packing": tuned(small_tensor=0),
    "eight workers": tuned(copy_workers=4),
}
MANY, ALONE, LAG = "256 callers", "one caller's latency", "heartbeat's p99 lag"
# For each model and load, the rules that could bear on it.
TRIED = {
    "resnet50": {
        MANY: [
            *("second slot", "saturation", "less padding", "full profile"),
            *("copy workers", "copies on the loop", "streaming copies"),
        ],
        "100 callers": ["saturation", "tick limit", "less padding"],
        "p99 at 70% of its capacity": ["hold while gathering", "less padding"],
        "16 callers": ["spread"],
        ALONE: ["one-row profile", "lone launch", "pacing", "naps"],
        LAG: ["tick limit", "shares"],
        "map over a generator": ["hold for a job", "streaming copies"],
        "overload with timeouts": ["late requests last"],
    },
    "mobilenet": {
        MANY: ["second slot", "copy workers", "eight workers", "streaming copies"]
        + ["driver's copies"] * (not IS_COMPILED),
        "12 callers": ["spread", "rows in use"],
        ALONE: ["one-row profile"],
        "beside a busy task": ["pause"],
    },
    "detector": {MANY: ["batch size", "arena", "eight workers", "streaming copies"]},
    "minilm": {
        MANY: ["second slot", "tick limit", "arena", "packing"],
        ALONE: ["lone launch", "pacing", "naps"],
        LAG: ["tick limit"],
    },
    "ranker": {MANY: ["batch size", "packing"], ALONE: ["packing"]},
    "floats": {MANY: ["batch size", "tick limit"], ALONE: ["lone launch", "pacing", "naps"]},
}


async def callers(count, pool, requests, seconds=SECONDS):
    tally, turns = Tally(), itertools.cycle(requests)

    async def caller():
        while tally.running:
            await pool.infer(next(turns))
            tally.answers += 1

    return await tally.rate(asyncio.gather(*(caller() for _ in range(count))), seconds)


async def lag(pool, requests):
    async with heartbeat() as lags:
        await callers(CALLERS, pool, requests, 2 * SECONDS)
    return np.percentile(lags, 99) * 1e6


async def beside_a_busy_task(pool, requests):
    async def compute():
        give_up = time.perf_counter() + 1
        while (turn := time.perf_counter()) < give_up:
            while time.perf_counter() < turn + 200e-6:
                pass
            await asyncio.sleep(0)

    task = asyncio.create_task(compute())
    try:
        return await callers(32, pool, requests)
    finally:
        task.cancel()


async def capacity(pool, requests):
    if pool not in CAPACITIES:
        CAPACITIES[pool] = await callers(CALLERS, pool, requests)
    return CAPACITIES[pool]


async def p99_of_arrivals(share, pool, requests):
    rate = share * await capacity(pool, requests)
    return (await poisson(pool.infer, requests, rate=rate, seconds=2 * SECONDS)).p99 * 1e6


async def answers_in_time(pool, requests):
    """Answers a second, when a quarter too many arrive, and each waits for 30 ms at most."""
    answers, rate = [], 1.25 * await capacity(pool, requests)

    async def call(request):
        try:
            await pool.infer(request, timeout=0.03)
        except TimeoutError:
            return
        answers.append(None)

    await poisson(call, requests, rate=rate, seconds=2 * SECONDS, patience=1)
    return len(answers) / (2 * SECONDS)


LOADS = {
    **{f"{count} callers": partial(callers, count) for count in (12, 16, 100, 256)},
    ALONE: lambda pool, requests: latency(partial(pool.infer, requests[0])),
    LAG: lag,
    "map over a generator": lambda pool, requests: map_throughput(
        pool, partial(itertools.cycle, requests), SECONDS
    ),
    "p99 at 70% of its capacity": partial(p99_of_arrivals, 0.7),
    "beside a busy task": beside_a_busy_task,
    "overload with timeouts": answers_in_time,
}


async def portals(report, _):
    report.heading("Threads that call a four-float model")
    x = models.rows(1)

    async def rate(call, threads):
        def calls():
            return sum(1 for _ in iter(lambda: time.perf_counter() < end and call(x), False))

        end = time.perf_counter() + 2 * SECONDS
        with ThreadPoolExecutor(threads) as executor:
            counts = [asyncio.wrap_future(executor.submit(calls)) for _ in range(threads)]
            return sum(await asyncio.gather(*counts)) / (2 * SECONDS)

    async with asynctrt.open_pool(models.D) as pool, BlockingPortal() as portal:
        ways = {
            "BlockingPool": asynctrt.BlockingPool(pool).infer,
            "anyio's portal": partial(portal.call, pool.infer),
        }
        measures = {
            f"{name}, {threads} at a time": partial(rate, call, threads)
            for threads in (1, 32)
            for name, call in ways.items()
        }
        await interleave(report, measures, "a second")


@asynccontextmanager
async def set_up(name, workload):
    """Opens the pools, and gives `measure(report)`."""
    async with AsyncExitStack() as stack:
        pools, rules = {}, set(itertools.chain(*TRIED[name].values()))
        for rule in ("", *sorted(rules & RULES_AT_OPEN.keys())):
            with RULES_AT_OPEN.get(rule, nullcontext)():
                opening = asynctrt.open_pool(workload.onnx, **workload.options)
                pools[rule] = await stack.enter_async_context(opening)
        yield partial(measure, name, pools, workload.requests)


async def measure(name, pools, requests, report):
    report.heading(f"{TITLES[name]}, each rule off against all on: rates, and times in us")
    for load, rules in TRIED[name].items():
        found = {rule: [] for rule in ("", *rules)}
        for pool in pools.values():
            await LOADS[load](pool, requests)
        for _, rule in itertools.product(range(rounds.ROUNDS), found):
            wall, cpu = time.perf_counter(), time.process_time()
            with RULES.get(rule, nullcontext)():
                value = await LOADS[load](pools.get(rule, pools[""]), requests)
            found[rule].append((value, (time.process_time() - cpu) / (time.perf_counter() - wall)))
        usual = np.median(found[""], axis=0)[0]
        for rule, results in found.items():
            values, cores = np.transpose(results)
            low, middle, high = np.percentile(values, [0, 50, 100]) / usual
            value = f"{middle:.2f}" if rule else f"{usual:,.0f}"
            report.figure(
                f"  without [{rule}]" if rule else load,
                f"{value} ({low:.2f} to {high:.2f}), {np.median(cores):.2f} cores",
            )


async def run(report, folder):
    for name in TRIED:
        async with set_up(name, MODELS[name](folder)) as measure:
            await measure(report)
