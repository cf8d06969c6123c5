"""Loads, and measuring them in interleaved rounds."""

import asyncio
import itertools
import statistics
import time
from contextlib import asynccontextmanager

import anyio
import numpy as np

ROUNDS, SECONDS, CALLERS, LANES = 5, 0.6, 256, 8
RAMP = 0.1  # Answers are counted after this long, once every caller has started.
BEAT = 5e-3
SCALE = 1.0


def hurry():
    """Measure in fewer and shorter rounds from now on."""
    global ROUNDS, RAMP, SCALE
    ROUNDS, RAMP, SCALE = 3, 0.05, 0.25


def scaled(seconds):
    return seconds * SCALE


async def latency(call):
    """One caller's median latency in microseconds."""
    times, end = [], time.perf_counter() + scaled(SECONDS / 2)
    while (start := time.perf_counter()) < end:
        if hasattr(result := call(), "__await__"):
            await result
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


class Tally:
    answers = 0
    running = True

    async def rate(self, work, seconds=None):
        """Answers a second, in the steady part of `work`, which ends when told to."""
        working = asyncio.ensure_future(work)
        rate = await self.steady_rate(seconds)
        await working
        return rate

    async def steady_rate(self, seconds=None):
        await anyio.sleep(RAMP)
        before, start = self.answers, time.perf_counter()
        await anyio.sleep(scaled(seconds or SECONDS))
        self.running = False
        return (self.answers - before) / (time.perf_counter() - start)


async def throughput(call, requests, seconds=None):
    """There is a caller for each request, which it sends again and again."""
    tally = Tally()

    async def caller(request):
        while tally.running:
            await call(request)
            tally.answers += 1

    return await tally.rate(asyncio.gather(*map(caller, requests)), seconds)


async def in_turn(call, requests, seconds=None, callers=CALLERS):
    """Each caller sends whichever request is next. This load runs on trio too."""
    tally, turns = Tally(), itertools.cycle(requests)

    async def caller():
        while tally.running:
            await call(next(turns))
            tally.answers += 1

    async with anyio.create_task_group() as group:
        for _ in range(callers):
            group.start_soon(caller)
        return await tally.steady_rate(seconds)


async def map_throughput(pool, make_items, seconds=None):
    tally = Tally()

    async def consume():
        async with pool.map(make_items()) as results:
            async for _ in results:
                tally.answers += 1
                if not tally.running:
                    break

    return await tally.rate(consume(), seconds)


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


async def beating(load, rounds_of_lags, after=0):
    """Run `load` beside a heartbeat, which can wait for the callers to start."""
    loaded = asyncio.ensure_future(load())
    await asyncio.sleep(after)
    async with heartbeat() as lags:
        rounds_of_lags.append(lags)
        return await loaded


async def directly(measure, *arguments):
    """A blocking measure, as `interleave` takes them."""
    return measure(*arguments)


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


def profile(report, pool, before):
    """Where the batches since `before` spent their time."""
    now = pool.statistics()
    batches = now.compute_time.count - before.compute_time.count
    phases = ("copy_in_time", "compute_time", "copy_out_time")
    times = [(getattr(now, p).total - getattr(before, p).total) / batches * 1e6 for p in phases]
    rows = (now.rows - before.rows) / batches
    value = f"{rows:.1f} rows; " + ", ".join(f"{time:,.0f}" for time in times) + " us"
    report.figure("  Its mean batch; copy in, compute, copy out", value)
