"""How often ResNet-50's small batches differ from a run made alone, bare and in a pool."""

import asyncio
import itertools
import random
import time
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import numpy as np
import onnx

import asynctrt
from asynctrt.cuda.device import get_device
from tests.benchmarks.assets import resnet_images
from tests.benchmarks.bare import Lane, joined, load_engine
from tests.benchmarks.limits import one_profile
from tests.benchmarks.rounds import scaled
from tests.benchmarks.workloads import MODELS

SIZES, STREAMS, SECONDS = (4, 1), 4, 4.0
CALLERS, ROUNDING, ANSWERS = (2, 4, 16), 5e-3, 500_000


@asynccontextmanager
async def set_up(workload):
    """Builds the engines and the lanes, and gives `measure(report)`."""
    plans = {
        "One profile": one_profile(workload),
        "Default": asynctrt.build(workload.onnx, progress=False, **workload.options),
    }
    cases, turns = {}, itertools.cycle(workload.requests)
    with get_device(0), ExitStack() as stack:
        asynctrt.synchronize()  # A free in the background could break a lane's capture.
        for name, plan in plans.items():
            engine = load_engine(stack, plan)
            for rows in SIZES:
                feeds = [joined(engine, itertools.islice(turns, rows)) for _ in range(STREAMS)]
                lanes = [Lane(stack, engine, feed) for feed in feeds]
                own = engine.inputs[0].profiles[lanes[0].profile]
                cases[f"{name}: a batch of {rows}, built for {own.min[0]} to {own.max[0]}"] = lanes
        yield partial(measure, cases, plans, workload.requests)


async def run(report, folder):
    async with set_up(MODELS["resnet50"](folder)) as measure:
        await measure(report)


async def one_row(report, folder):
    """As trtexec and Ultralytics build by default. Each pool's own first answers are expected."""
    report.heading("ResNet-50 built for one row: 32 callers over two pools")
    model, requests, found = onnx.load(folder / "resnet50.onnx"), resnet_images(folder, 16), []
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    plan = asynctrt.build(model.SerializeToString(), max_batch=1, progress=False)

    async def caller(pool, request, expected):
        while len(found) < scaled(ANSWERS):
            (answer,) = (await pool.infer(request)).values()
            found.append(difference(answer, expected))

    async with (
        asynctrt.open_pool(plan, check=False) as first,
        asynctrt.open_pool(plan, check=False) as second,
    ):
        cases = [
            (pool, request, *(await pool.infer(request)).values())
            for pool, request in itertools.product((first, second), requests)
        ]
        reference, start = np.load(folder / "resnet50.npz")["logits"], time.perf_counter()
        await asyncio.gather(*itertools.starmap(caller, cases))
        report.figure("Answers a second", f"{len(found) / (time.perf_counter() - start):,.0f}")
    error = max(difference(cases[n][2], logits) for n, logits in enumerate(reference))
    report.target("Alone, against ONNX Runtime", f"{error:.1e}", str(ROUNDING), error <= ROUNDING)
    report.target("Answers that differ at all", describe(found), "none", max(found) == 0)


async def measure(cases, plans, requests, report):
    report.heading(f"ResNet-50 on {STREAMS} bare lanes: runs that differ from one made alone")
    for name, lanes in cases.items():
        expected = {lane: alone(lane) for lane in lanes}
        report.figure(name, describe(errors(expected, scaled(SECONDS))))
        control = errors({lanes[0]: expected[lanes[0]]}, scaled(SECONDS / 10))
        report.figure("  On one lane", describe(control))
    report.heading(f"In a pool: answers that differ by more than {ROUNDING} from one made alone")
    for name, plan in plans.items():
        async with asynctrt.open_pool(plan, check=False) as pool:
            for count in CALLERS:
                found = await pool_errors(pool, requests[:count], scaled(SECONDS))
                report.figure(f"{name}: {count} callers", describe(found, ROUNDING))


async def pool_errors(pool, requests, seconds):
    """The callers pause at random, so that lone launches and overlapped ones take turns."""

    async def answer(request):
        return next(iter((await pool.infer(request)).values())).astype(np.float32)

    async def caller(request, expected):
        while time.perf_counter() < end:
            found.append(difference(await answer(request), expected))
            resume = time.perf_counter() + pauses.expovariate(1 / 300e-6)
            while time.perf_counter() < resume:
                await asyncio.sleep(0)

    answers = [await answer(request) for request in requests]
    found, pauses, end = [], random.Random(0), time.perf_counter() + seconds
    await asyncio.gather(*map(caller, requests, answers))
    return found


def alone(lane):
    """Each lane has its own, since contexts may have different kernels."""
    lane.blocking(lane.replay)
    return lane.outputs[0].copy()


def errors(expected, seconds):
    found, busy, end = [], list(expected), time.perf_counter() + seconds
    for lane in busy:
        lane.replay()
    while busy:
        lane = busy.pop(0)
        lane.stream.synchronize()
        answer = lane.outputs[0].copy()
        if time.perf_counter() < end:
            lane.replay()
            busy.append(lane)
        found.append(difference(answer, expected[lane]))
    return found


def difference(answer, expected):
    return np.abs(answer - expected).max() / np.abs(expected).max()


def describe(found, allowed=0):
    wrong = sum(not error <= allowed for error in found)
    return f"{wrong:,} of {len(found):,}; worst error {np.max(found):.1e}"
