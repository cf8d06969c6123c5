"""Models so light that Python's work for each request sets the pace."""

import asyncio
import itertools
from collections import deque
from contextlib import ExitStack
from functools import partial

import numpy as np

import asynctrt
from asynctrt.cuda.device import get_device
from tests import models
from tests.benchmarks.assets import MINILM_INPUTS, minilm_feed
from tests.benchmarks.bare import Lane, in_executor, load_engine
from tests.benchmarks.rounds import CALLERS, Tally, interleave, profile, throughput

BUCKETS = asynctrt.Buckets([16, 32, 48, 64], dict.fromkeys(MINILM_INPUTS, 0))
CONTEXTS = 4


def stand_in(answer):
    """What no pool can avoid: a future for each request, and the `answer` to 32 at a turn."""
    loop, waiting = asyncio.get_running_loop(), deque()

    def resolve():
        futures, requests = zip(
            *[waiting.popleft() for _ in range(min(len(waiting), 32))], strict=True
        )
        for future, outputs in zip(futures, answer(requests), strict=True):
            future.set_result(outputs)
        if waiting:
            loop.call_soon(resolve)

    async def call(request):
        if not waiting:
            loop.call_soon(resolve)
        waiting.append((future := loop.create_future(), request))
        return await future

    return call


def copy_in_and_out(requests):
    return [{"y": row.copy()} for row in np.concatenate(requests)[:, None]]


def copy_states_out(states, feeds):
    """Each sentence's own tokens. Its inputs are not even gathered."""
    lengths = [feed["input_ids"].shape[1] for feed in feeds]
    rows = zip(next(states)[:, None], lengths, strict=False)
    return [{"y": row[:, :length].copy()} for row, length in rows]


async def four_floats(report, _):
    report.heading(f"A four-float model, {CALLERS} callers")
    plan, requests = models.engine(models.D), [models.rows(value) for value in range(CALLERS)]
    with get_device(0), ExitStack() as stack:
        engine = load_engine(stack, plan)
        lanes = [Lane(stack, engine, requests[0]) for _ in range(CONTEXTS)]
        async with asynctrt.open_pool(plan) as pool:
            calls = {
                "pool.infer": pool.infer,
                "Awaiting a future, and nothing else": stand_in(lambda requests: requests),
                "The same, with its copies in and out": stand_in(copy_in_and_out),
                "run_in_executor": in_executor(stack, lanes, Lane.plain),
                "run_in_executor, graphs": in_executor(stack, lanes, Lane.replay),
            }
            before = pool.statistics()
            measures = {n: partial(throughput, call, requests, 0.3) for n, call in calls.items()}
            found = await interleave(report, measures, "a second")
    ratio = found["pool.infer"][0] / found["run_in_executor"][0]
    report.target("Against run_in_executor", f"{ratio:.1f}", "20 times", ratio >= 20)
    profile(report, pool, before)


async def sentences(report, folder):
    report.heading(f"MiniLM, sentences of mixed length, {CALLERS} callers")
    ids = np.load(folder / "sentences.npy")
    lengths = np.count_nonzero(ids, axis=1)
    singly = [
        minilm_feed(row[None, :length].copy()) for row, length in zip(ids, lengths, strict=True)
    ]
    report.figure(
        "Sentences; their mean and most tokens",
        f"{len(ids)}; {lengths.mean():.0f}, {lengths.max()}",
    )
    batches = []
    for members in np.argsort(lengths).reshape(-1, 32):
        padded = ids[members, : min(n for n in BUCKETS.lengths if n >= lengths[members].max())]
        batches.append(
            minilm_feed(padded.copy()) | {"attention_mask": (padded > 0).astype(np.int64)}
        )

    async def rate(call, feeds, callers):
        tally, rows = Tally(), len(feeds[0]["input_ids"])

        async def caller(turns):
            while tally.running:
                await call(next(turns))
                tally.answers += rows

        turns = itertools.cycle(feeds)
        return await tally.rate(asyncio.gather(*(caller(turns) for _ in range(callers))))

    async with asynctrt.open_pool(folder / "minilm.onnx", buckets=BUCKETS) as pool:
        measures = {
            "Sorted and batched beforehand": partial(rate, pool.infer, batches, 16),
            "One sentence a request": partial(rate, pool.infer, singly, CALLERS),
        }
        states = itertools.cycle(np.ones((8, 32, max(BUCKETS.lengths), 384), np.float32))
        least = partial(rate, stand_in(partial(copy_states_out, states)), singly, CALLERS)
        bound = {"Awaiting a future, and copying the answer out": least}
        batched, single, _ = (await interleave(report, measures | bound, "a second")).values()
        share = single[0] / batched[0]
        report.target("Singly against batched", f"{share:.1%}", "80%", share >= 0.8)
        for measure in measures.values():
            before = pool.statistics()
            await measure()
            profile(report, pool, before)
