"""Load generators for any async callable, under asyncio. All times are in seconds.

They share a core with what they measure, so a request costs them little more than two clock reads.
"""

import asyncio
import itertools
import math
from array import array
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from time import perf_counter, process_time, thread_time
from typing import TypeVar

import numpy as np

from asynctrt.runtime.loop import current_loop
from asynctrt.runtime.timer import make_timer
from asynctrt.spec import Array

T = TypeVar("T")

MOST_WAITING = 20_000
_SHORTFALL = 0.02


@dataclass(frozen=True)
class Measurement:
    latencies: Array
    """One for each request. It is infinite for a request that was given up."""
    throughput: float
    """Answers a second."""
    cores: float
    """The whole process's use of the CPU, the generator included."""
    offered: float | None = None
    """Arrivals a second. A closed loop has no such rate."""
    loop_busy: float = 0
    """The part of `cores` that is the loop's own thread."""

    @property
    def p50(self) -> float:
        return self.percentile(50)

    @property
    def p99(self) -> float:
        return self.percentile(99)

    @property
    def unanswered(self) -> int:
        return int(np.isinf(self.latencies).sum())

    @property
    def kept_up(self) -> bool:
        """Whether the queue did not grow by more than chance would make it."""
        if self.offered is None:
            return True
        allowed = _SHORTFALL + len(self.latencies) ** -0.5
        return not self.unanswered and self.throughput >= self.offered * (1 - allowed)

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.latencies, percent, method="inverted_cdf"))


async def closed_loop(
    call: Callable[[T], Awaitable[object]], requests: Sequence[T], *, callers: int, seconds: float
) -> Measurement:
    """Each caller sends a request as soon as its last is answered, and sends at least one."""
    latencies, turns = array("d"), itertools.cycle(requests)

    async def caller() -> None:
        sent = perf_counter()
        while True:
            await call(next(turns))
            now = perf_counter()
            latencies.append(now - sent)
            if now >= end:
                return
            sent = now

    tasks = [asyncio.create_task(caller()) for _ in range(callers)]
    start, used, busy = perf_counter(), process_time(), thread_time()
    end = start + seconds
    try:
        await asyncio.gather(*tasks)
        busy, used, elapsed = thread_time() - busy, process_time() - used, perf_counter() - start
    finally:
        await _cancel(tasks)
    throughput = len(latencies) / elapsed
    return Measurement(np.array(latencies), throughput, used / elapsed, loop_busy=busy / elapsed)


async def poisson(
    call: Callable[[T], Awaitable[object]],
    requests: Sequence[T],
    *,
    rate: float,
    seconds: float,
    patience: float = 10,
    seed: int = 0,
) -> Measurement:
    """Requests arrive at random, answered or not. Latency counts from the planned arrival.

    Those still waiting `patience` after the last arrival are given up, and so is any that
    arrives to find `MOST_WAITING` before it.
    """
    planned = array("d", arrivals(rate, seconds, seed).tobytes())
    ended = array("d", [math.inf]) * len(planned)
    loop = asyncio.get_running_loop()
    finished = loop.create_future()
    # A caller that has its answer is kept for a later arrival, since a new task costs more.
    callers: list[asyncio.Task[None]] = []
    idle: list[asyncio.Future[int]] = []
    sent = 0

    async def caller(index: int) -> None:
        try:
            while True:
                await call(requests[index % len(requests)])
                ended[index] = perf_counter() - start
                idle.append(turn := loop.create_future())
                if sent == len(planned) and len(idle) == len(callers) and not finished.done():
                    finished.set_result(None)
                index = await turn
        except Exception as error:
            if not finished.done():
                finished.set_exception(error)

    def send_those_due() -> None:
        nonlocal sent
        now = perf_counter() - start
        while sent < len(planned) and planned[sent] <= now:
            if idle:
                idle.pop().set_result(sent)
            elif len(callers) < MOST_WAITING:
                callers.append(loop.create_task(caller(sent)))
            sent += 1
        if sent < len(planned):
            timer.set(start + planned[sent] - perf_counter())

    # The loop's own timers are late by up to a millisecond, which would count as latency.
    with closing(make_timer(current_loop(), send_those_due)) as timer:
        start, used, busy = perf_counter(), process_time(), thread_time()
        try:
            send_those_due()
            await asyncio.wait([finished], timeout=planned[-1] + patience)
            busy, used = thread_time() - busy, process_time() - used
            elapsed = perf_counter() - start
        finally:
            sent = len(planned)
            finished.cancel()
            await _cancel(callers)
    if not finished.cancelled():
        finished.result()
    found = from_arrivals(np.array(planned), np.array(ended), rate, used / elapsed)
    return replace(found, loop_busy=busy / elapsed)


def arrivals(rate: float, seconds: float, seed: int = 0) -> Array:
    """A Poisson process given its count, so that a short run offers exactly this rate too."""
    count = max(round(rate * seconds), 1)
    return np.sort(np.random.default_rng(seed).uniform(0, count / rate, count))


def from_arrivals(planned: Array, ended: Array, rate: float, cores: float) -> Measurement:
    latencies, answers = ended - planned, ended[np.isfinite(ended)]
    # The last answer comes a latency after the last arrival even when nothing queues.
    elapsed = answers.max() - latencies.min() if answers.size else 0
    throughput = answers.size / max(elapsed, len(planned) / rate)
    return Measurement(latencies, float(throughput), cores, rate)


async def _cancel(tasks: Collection[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
