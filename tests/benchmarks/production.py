"""ResNet-50 under overload and under swaps, and what the metrics cost."""

import asyncio
import bisect
import itertools
import time
from collections import deque
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np

import asynctrt
from asynctrt.cli.benchmark.load import arrivals
from asynctrt.pool.pool import router_of
from asynctrt.runtime.loop import current_loop
from asynctrt.runtime.timer import make_timer
from tests import models
from tests.benchmarks import rounds, targets
from tests.benchmarks.assets import resnet_images, resnet_plan
from tests.benchmarks.integrity import memory_in_use, resident
from tests.benchmarks.rounds import CALLERS, heartbeat, interleave, scaled, throughput
from tests.stepped import counted_batch

MAX_QUEUE, OVERLOAD_SECONDS, SWAPS = 512, 1.0, 10
TICK, TIMEOUT = 500e-6, 0.05
MIB = 1 << 20


async def flood(pool, images, rate, latencies):
    """Answers a second under Poisson arrivals, sent every half millisecond."""
    planned, accepted = arrivals(rate, scaled(OVERLOAD_SECONDS)).tolist(), deque()
    sent, answers = 0, 0

    def send_those_due():
        nonlocal sent
        due = bisect.bisect(planned, time.perf_counter() - start, sent)
        for index in range(sent, due):
            try:  # noqa: SIM105 - `suppress` would double the cost of a refusal.
                accepted.append((pool.submit(images[index % len(images)]), planned[index]))
            except asynctrt.OverloadedError:
                pass
        if (sent := due) < len(planned):
            timer.set(TICK)

    with closing(make_timer(current_loop(), send_those_due)) as timer:
        start = time.perf_counter()
        send_those_due()
        while accepted or sent < len(planned):
            if not accepted:
                await asyncio.sleep(0)
                continue
            # `result` gives way to the loop each time, so a wave of them is awaited together.
            wave = [accepted.popleft() for _ in range(min(len(accepted), pool.max_batch))]
            await wave[-1][0].result()
            now = time.perf_counter() - start
            latencies += [now - arrival for _, arrival in wave]
            answers += len(wave)
    return answers / (time.perf_counter() - start)


async def overload(report, folder):
    report.heading(f"ResNet-50, arrivals at twice capacity, max_queue={MAX_QUEUE}")
    images, latencies, memory = resnet_images(folder, CALLERS), [], []
    async with asynctrt.open_pool(resnet_plan(folder), max_queue=MAX_QUEUE) as pool:
        capacity = partial(throughput, pool.infer, images)
        rate = 2 * max([await capacity() for _ in range(2)])

        async def flooded():
            latencies.append([])
            answered = await flood(pool, images, rate, latencies[-1])
            latencies[-1] = np.percentile(latencies[-1], 99)
            memory.append([*memory_in_use(), resident()])
            return answered

        found = await interleave(report, {"Capacity": capacity, "Flooded": flooded}, "a second")
    now = pool.statistics()
    report.figure("Arrivals a second; refused in all", f"{rate:,.0f}; {now.overloaded:,}")
    targets.share(report, "Answers against capacity", found["Flooded"], found["Capacity"])
    lost = now.requests - now.answered
    report.target("Accepted, and not answered", f"{lost}", "none", not lost)
    p99, drain = np.median(latencies[1:]), MAX_QUEUE / found["Capacity"][0]
    value = f"{p99 * 1e3:.1f} ms, {p99 / drain:.2f} drains"
    report.target("p99 of the accepted", value, "at most 2 drains", p99 <= 2 * drain)
    report.figure("Resident MiB after each round", [round(row[2] / MIB, 1) for row in memory])
    device, pinned, host = (np.array(memory[-1]) - memory[1]) / MIB
    value = f"{device:.1f}, {pinned:.1f}, {host:.1f} MiB"
    flat = device <= 0 and pinned <= 0 and host < 2
    report.target("Growth of device, pinned and resident memory", value, "0, 0, under 2", flat)


async def in_time(pool, images, rate):
    """Arrivals and answers a second, once the queue is as long as the timeout lets it be.

    Nobody awaits the requests: a task for each would fill the loop before the pool did.
    """
    settling, seconds = 2 * TIMEOUT + rounds.RAMP, scaled(OVERLOAD_SECONDS)
    planned, sent = arrivals(rate, settling + seconds + TIMEOUT).tolist(), 0

    def send_those_due():
        nonlocal sent
        due = min(bisect.bisect(planned, time.perf_counter() - start, sent), sent + CALLERS)
        for index in range(sent, due):
            pool.submit(images[index % len(images)], timeout=TIMEOUT)
        sent = due
        timer.set(TICK)

    async def counts_after(pause):
        await asyncio.sleep(pause)
        return np.array([time.perf_counter(), sent, pool.statistics().answered])

    with closing(make_timer(current_loop(), send_those_due)) as timer:
        start = time.perf_counter()
        send_those_due()
        before = await counts_after(settling)
        elapsed, arrived, answered = await counts_after(seconds) - before
    await asyncio.sleep(2 * TIMEOUT)
    return arrived / elapsed, answered / elapsed


async def timeouts(report, folder):
    report.heading(f"ResNet-50, arrivals at twice capacity, timeout={TIMEOUT}")
    images, offered = resnet_images(folder, CALLERS), []
    async with asynctrt.open_pool(resnet_plan(folder)) as pool:
        capacity = partial(throughput, pool.infer, images)
        rate = 2 * max([await capacity() for _ in range(2)])

        async def flooded():
            arrived, answered = await in_time(pool, images, rate)
            offered.append(arrived)
            return answered

        measures = {"Capacity": capacity, "Answered in time": flooded}
        most, served = (await interleave(report, measures, "a second")).values()
    sent = np.median(offered[1:])
    value = f"{sent:,.0f} of {rate:,.0f}"
    report.target("Arrivals a second that were sent", value, "95%", sent >= 0.95 * rate)
    targets.share(report, "Answers against capacity", served, most, 0.95)


async def swaps(report, folder):
    count = max(1, round(scaled(SWAPS)))
    report.heading(f"ResNet-50, {count} swaps under {CALLERS} callers")
    images, plan = resnet_images(folder, 2), resnet_plan(folder)
    slowest, wrong, durations, swapping = [0.0], 0, [], True

    async def caller(index):
        nonlocal wrong
        while swapping:
            start = time.perf_counter()
            logits = (await pool.infer(images[index]))["logits"]
            slowest[-1] = max(slowest[-1], time.perf_counter() - start)
            wrong += logits.argmax() != (285, 967)[index]

    async with asynctrt.open_pool(plan) as pool:
        callers = asyncio.gather(*(caller(index % 2) for index in range(CALLERS)))
        await asyncio.sleep(0.5)
        before, start = pool.statistics().answered, time.perf_counter()
        async with heartbeat() as lags:
            for _ in range(count):
                slowest.append(0.0)
                durations.append(-time.perf_counter())
                await pool.swap(plan)
                durations[-1] += time.perf_counter()
        rate = (pool.statistics().answered - before) / (time.perf_counter() - start)
        swapping = False
        await callers
    now = pool.statistics()
    lost = now.requests - now.answered
    value = f"{lost} lost, {wrong} wrong of {now.requests:,}"
    report.target("Requests", value, "none", not lost and not wrong and now.swaps == count)
    report.figure(
        "A swap's median time; answers a second", f"{np.median(durations):.1f} s; {rate:,.0f}"
    )
    calm, worst, usual = (1e3 * s for s in (slowest[0], max(slowest[1:]), np.median(slowest[1:])))
    value = f"{calm:.0f} ms; {worst:.0f} ms; {usual:.0f} ms"
    report.figure("Worst latency: before; in any swap; in the median", value)
    stall = max(lags) * 1e3
    report.target("Longest stall of the loop", f"{stall:.1f} ms", "at most 10 ms", stall <= 10)


async def metrics(report, folder):
    """A loop that is full of requests pays for any time that it spends on anything else.

    So the cost is that time, which is far too little to show as a difference between two rates.
    """
    from prometheus_client import CollectorRegistry, generate_latest

    from asynctrt.prometheus import PoolCollector

    report.heading("Metrics, scraped once a second: their share of the loop's time")
    cases = {
        "ResNet-50": (resnet_plan(folder), resnet_images(folder, CALLERS)),
        "A four-float model": (models.D, [models.rows(value) for value in range(CALLERS)]),
    }
    for name, (model, inputs) in cases.items():
        async with asynctrt.open_pool(model) as pool:
            rate = max([await throughput(pool.infer, inputs) for _ in range(2)])
            registry = CollectorRegistry()
            registry.register(PoolCollector({name: pool}))
            scrape = min(_seconds(partial(generate_latest, registry)) for _ in range(5))
            share = scrape + rate * _cost_of_a_request(pool, rate)
        report.target(name, f"{share:.2%}", "under 2%", share < 0.02)


def _cost_of_a_request(pool, rate, batches=2000):
    """The clock readings and records of full batches, sorting included."""
    metrics, clock = router_of(pool).metrics, time.perf_counter
    rows = [SimpleNamespace(started=0.0) for _ in range(pool.max_batch)]
    batch, starts = counted_batch(len(rows), 0), itertools.count(clock(), len(rows) / rate)

    def record():
        for _ in range(batches):
            for request in rows:
                request.arrived = clock()
            batch.entered["gathering"] = next(starts)
            metrics.started(batch)
            metrics.ran([clock(), clock(), clock(), clock()])
            metrics.answered(rows, clock())

    return min(_seconds(record) for _ in range(3)) / (batches * len(rows))


def _seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
