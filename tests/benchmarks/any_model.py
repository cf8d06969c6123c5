"""Models that are given only their ranges: padding, other batch axes, and new shapes."""

import asyncio
import statistics
import threading
import time
from contextlib import AsyncExitStack, closing
from functools import partial

import numpy as np
import pytest

import asynctrt
from asynctrt import Buckets
from asynctrt.cli.benchmark.bounds import CEILING_STREAMS, ceiling
from asynctrt.cli.samples import Sample
from asynctrt.graph.models import read
from asynctrt.model.devices import load_backend
from asynctrt.options import Options
from asynctrt.planning.candidates import plans
from tests import models
from tests.benchmarks.assets import MINILM_INPUTS, minilm_feed, sentences
from tests.benchmarks.exports import page
from tests.benchmarks.integrity import resident
from tests.benchmarks.rounds import CALLERS, Tally, in_turn, interleave, profile, throughput

LENGTHS = {"sequence_length": (1, 512)}
BY_HAND = ([16, 32, 48, 64], [32, 64], [24, 40, 64])
SIDES = range(448, 833, 32)
MIB = 1 << 20


async def padding(report, folder):
    report.heading(f"MiniLM, sentences of mixed length, {CALLERS} callers")
    options = {f"axes={LENGTHS}": {"axes": LENGTHS}}
    for lengths in BY_HAND:
        options[f"Buckets({lengths})"] = {
            "buckets": Buckets(lengths, dict.fromkeys(MINILM_INPUTS, 0))
        }
    async with AsyncExitStack() as stack:
        measures, feeds = {}, sentences(folder)
        for name, given in options.items():
            pool = await stack.enter_async_context(
                asynctrt.open_pool(folder / "minilm.onnx", **given)
            )
            measures[name] = partial(in_turn, pool.infer, feeds, 0.4)
        own, *by_hand = (
            rate for rate, _ in (await interleave(report, measures, "a second")).values()
        )
    share = own / max(by_hand)
    report.target("Its own buckets against the best", f"{share:.1%}", "95%", share >= 0.95)


async def recurrent(report, _):
    report.heading(f"One step of an LSTM of width 128, {CALLERS} callers")
    model, feeds = (
        models.recurrent_step(width=128),
        [models.step_inputs(n, 128) for n in range(CALLERS)],
    )
    async with (
        asynctrt.open_pool(model) as pool,
        asynctrt.open_pool(model, batching=False, graphs=False) as singly,
    ):
        measures = {"With no options": pool, "One plain launch each": singly}
        measures = {name: partial(throughput, p.infer, feeds, 0.4) for name, p in measures.items()}
        merged, alone = (
            rate for rate, _ in (await interleave(report, measures, "a second")).values()
        )
        mean = pool.statistics().rows / pool.statistics().batches
    report.target("Mean batch", f"{mean:.1f}", "28", mean >= 28)
    report.target(
        "Against one launch each", f"{merged / alone:.1f}", "20 times", merged >= 20 * alone
    )


async def pages(report, folder):
    report.heading(f"The PP-OCRv6 detector in fp16, pages of 448 to 832 a side, {CALLERS} callers")
    path, random = folder / "detector.onnx", np.random.default_rng(0)
    given = [page(*random.choice(SIDES, 2), number) for number in range(128)]
    axes = dict.fromkeys(["DynamicDimension.1", "DynamicDimension.2"], (SIDES[0], SIDES[-1]))
    start = time.perf_counter()
    async with asynctrt.open_pool(
        path, axes=axes, buckets=Buckets(exact=False), precision="fp16"
    ) as pool:
        report.figure("Opened in", f"{time.perf_counter() - start:.0f} s; {pool.buckets}")
        await in_turn(pool.infer, given, 2)
        before, rates, memory = pool.statistics(), [], []
        for _ in range(5):
            rates.append(await in_turn(pool.infer, given, 1.5))
            memory.append(resident())
        profile(report, pool, before)
    best = await asyncio.to_thread(_ceiling, path, np.concatenate([page(640, 640)] * 32))
    rate, growth = statistics.median(rates), (memory[-1] - memory[0]) / MIB
    report.figure("Pages a second; the ceiling at 640 by 640", f"{rate:,.0f}; {best:,.0f}")
    report.target("Of the ceiling", f"{rate / best:.0%}", "40%", rate >= 0.4 * best)
    report.figure("Resident memory after each round, MiB", [size // MIB for size in memory])
    report.target("Its growth", f"{growth:.0f} MiB", "less than one shape's 490", growth < 490)


def _ceiling(path, batch):
    options = Options.of(
        shapes={"x": (batch.shape,) * 2}, precision="fp16", streams=CEILING_STREAMS
    )
    with closing(load_backend(next(plans(read(path), options)), "cuda")) as backend:
        sample = Sample([batch], (), backend.profiles.signature)
        return len(batch) * ceiling(backend.slots, sample, 0.6, threading.Event())


async def new_shapes(report, folder):
    report.heading(f"MiniLM on exact shapes: {CALLERS} callers of four lengths, beside new lengths")
    known = [minilm_feed(np.full((1, 16 * (1 + n % 4)), 1000)) for n in range(CALLERS)]
    fresh = (minilm_feed(np.full((1, length), 1000)) for length in range(65, 512))
    async with asynctrt.open_pool(folder / "minilm.onnx", axes=LENGTHS, buckets=False) as pool:

        async def p99(strangers):
            times, tally = [], Tally()

            async def timed(feed):
                start = time.perf_counter()
                await pool.infer(feed)
                times.append(time.perf_counter() - start)

            async def stranger():
                while tally.running:
                    await pool.infer(next(fresh))

            others = asyncio.gather(*(stranger() for _ in range(strangers)))
            await throughput(timed, known, 1)
            tally.running = False
            await others
            return np.percentile(times, 99) * 1e6

        await throughput(pool.infer, known, 4)
        before = pool.statistics()
        measures = {"p99 alone": partial(p99, 0), "p99 beside 8 callers of new": partial(p99, 8)}
        usual, disturbed = (p for p, _ in (await interleave(report, measures, "us")).values())
        after = pool.statistics()
    replays = (after.graph_batches - before.graph_batches) / (after.batches - before.batches)
    report.figure(
        "New shapes; batches with a graph", f"{next(fresh)['input_ids'].size - 65}; {replays:.0%}"
    )
    report.target(
        "Disturbed against usual", f"{disturbed / usual:.2f}", "2", disturbed <= 2 * usual
    )


async def shape_memory(report, _):
    report.heading("800 new shapes for two convolutions, with ASYNCTRT_SHAPE_MEMORY_LIMIT=256MiB")
    options = {
        "shapes": {"x": ((1, 8, 4, 4), (1, 8, 16, 816))},
        "batching": False,
        "buckets": False,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASYNCTRT_SHAPE_MEMORY_LIMIT", "256MiB")
        async with asynctrt.open_pool(models.exact_convolutions(), **options) as pool:
            before, growth = resident(), []
            for width in range(4, 804):
                await pool.infer(np.ones((1, 8, 12, width), np.float32))
                growth.append((resident() - before) // MIB)
    report.figure("Resident growth after each 100, MiB", growth[99::100])
    report.target("Its peak", f"{max(growth)} MiB", "within the limit", max(growth) <= 256)
