"""Eight kinds of model with default settings, each beside its own limits."""

import importlib.util
import traceback
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import asynctrt
from asynctrt.cuda.device import get_device
from asynctrt.spec import format_size
from tests.benchmarks import light, rounds, targets
from tests.benchmarks.bare import joined
from tests.benchmarks.limits import CEILING, COPYING, FLOOR, ROWS, Limits
from tests.benchmarks.plot import draw
from tests.benchmarks.rounds import CALLERS, beating, in_turn, interleave, latency, profile
from tests.benchmarks.workloads import MODELS, TITLES

POOL, ALONE = "pool.infer", "pool.infer, one caller's p50"
LOOP, SORTED = "Bare futures: the loop's limit", "Sorted and batched beforehand"
WORDS = {CEILING: "the ceiling", LOOP: "the loop's limit", SORTED: "sorted batches"}
LIMITS = {"minilm": SORTED, "recurrent": LOOP, "ranker": LOOP, "floats": LOOP}
ON_EVERY_LOOP = ("ranker", "floats")


class Summary(NamedTuple):
    """What the picture shows of one model."""

    title: str
    device: str
    rate: float
    limit: str
    share: float
    goal: float | None
    p50: float
    floor: float


@asynccontextmanager
async def set_up(name, workload):
    """Builds and opens everything, and gives `measure(report)`, which returns a `Summary`."""
    async with asynctrt.open_pool(workload.onnx, **workload.options) as pool:
        with get_device(0), ExitStack() as stack:
            limits = Limits(stack, workload, pool.max_batch)
            loops = {
                loop: stack.enter_context(light.on_another_loop(loop, workload))
                for loop in light.OTHER_LOOPS
                if name in ON_EVERY_LOOP and importlib.util.find_spec(loop)
            }
            yield partial(measure, name, workload, pool, limits, loops)


async def run(report, folder, names=MODELS):
    summaries = []
    for name in names:
        try:
            async with set_up(name, MODELS[name](folder)) as measure:
                summaries.append(await measure(report))
        except Exception:  # The other models are still worth having.
            traceback.print_exc()
            report.missed.append(name)
    if summaries:
        draw(folder / "speed.svg", summaries)


async def measure(name, workload, pool, limits, loops, report):
    report.heading(f"{TITLES[name]}, {CALLERS} callers unless a row says otherwise")
    settings(report, name, pool, limits)
    rate, limit, share = await many_callers(report, name, workload, pool, limits)
    p50, floor = await one_caller(report, name, workload.at_quantile(0.5)[0], pool, limits)
    if name in ON_EVERY_LOOP:
        await other_loops(report, loops)
    goal = targets.SHARES.get(name)
    return Summary(TITLES[name], pool.device_name, rate, WORDS[limit], share, goal, p50, floor)


def settings(report, name, pool, limits):
    if not pool.batching:
        report.target("Batching", str(pool.batching), "on", False)
    value = f"{pool.max_batch}; {pool.streams}; {len(pool.profiles)}; {limits.full[0].rows}"
    report.figure("max_batch; streams; profiles; the ceiling's rows", value)
    pinned = pool.memory.pinned * pool.streams
    if name == "detector":
        report.target("Pinned memory", format_size(pinned), "at most 1 GiB", pinned <= 1 << 30)
    else:
        report.figure("Pinned memory", format_size(pinned))


async def many_callers(report, name, workload, pool, limits):
    limit, requests, lags = LIMITS.get(name, CEILING), workload.requests, []
    load = partial(in_turn, pool.infer, requests)
    measures = {CEILING: limits.ceiling, POOL: partial(beating, load, lags, rounds.RAMP)}
    if limit == CEILING:
        measures[COPYING] = limits.copying
    elif limit == LOOP:
        measures[LOOP] = partial(light.loop_limit, requests)
    else:
        measures[SORTED] = partial(sorted_rate, pool, sorted_batches(workload, limits.engine))
    found = await interleave(report, measures, "a second")
    if limit != CEILING:
        targets.share(report, "Against the ceiling", found[POOL], found[CEILING])
    goal = targets.SHARES.get(name)
    share = targets.share(report, f"Against {WORDS[limit]}", found[POOL], found[limit], goal)
    if name == "resnet50":
        targets.cores(report, found[POOL], found[COPYING])
    targets.lag(report, TITLES[name], lags)
    before = pool.statistics()
    await load(rounds.SECONDS / 2)
    profile(report, pool, before)
    return float(found[POOL][0]), limit, share


async def one_caller(report, name, request, pool, limits):
    calls, before = {FLOOR: limits.floor(), ALONE: partial(pool.infer, request)}, pool.statistics()
    found = await interleave(report, {n: partial(latency, c) for n, c in calls.items()}, "us")
    (floor, _), (p50, cores) = found.values()
    if name == "resnet50":
        targets.one_caller(report, p50 / floor, cores)
    else:
        report.figure("One caller against the floor", f"{p50 / floor:.2f}")
    profile(report, pool, before)
    return float(p50), float(floor)


async def other_loops(report, loops):
    for loop in light.OTHER_LOOPS:
        if loop not in loops:
            report.figure(f"pool.infer on {loop}", f"skipped: {loop} is not installed")
            continue
        names = f"pool.infer on {loop}", f"The limit of {loop}"
        found = await interleave(report, dict(zip(names, loops[loop], strict=True)), "a second")
        targets.share(report, f"Against the limit of {loop}", *found.values())


def sorted_batches(workload, engine):
    requests, batches = sorted(workload.requests, key=workload.length), []
    for end in range(ROWS, len(requests) + 1, ROWS):
        members, length = requests[end - ROWS : end], workload.length(requests[end - 1])
        batches.append(joined(engine, [workload.padded(member, length) for member in members]))
    return batches


async def sorted_rate(pool, batches):
    return ROWS * await in_turn(pool.infer, batches, callers=16)
