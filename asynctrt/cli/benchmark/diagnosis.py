"""The limit of a sweep: the point that shows it, the verdict in words, and what to try."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from asynctrt.cli.benchmark.bounds import Bounds
from asynctrt.cli.benchmark.limit import Evidence, Verdict, decide
from asynctrt.cli.benchmark.sweep import Point, Setting
from asynctrt.cli.benchmark.workload import Workload
from asynctrt.spec import format_size

_WORTH_SAVING = 0.2  # Of a request's bytes.
_MANY_INPUTS = 4
_SUMMARIES: dict[Verdict, str] = {
    "gpu": "The limit is the GPU.",
    "cpu": "The limit is the CPU, running the model.",
    "bus": "The limit is the bus: the ceiling is about what it can carry.",
    "host_copies": "The limit is host copies, of the inputs into a batch and the outputs from it.",
    "loop": "The limit is the loop: Python's work for each request fills its core.",
    "callers": "No limit was reached: there were too few callers to fill the batches.",
    "arrivals": "No limit was reached: the pool kept up with the arrivals.",
    "unclear": "No one limit shows: the device, the copies and the loop all had time to spare.",
}


@dataclass(frozen=True)
class Diagnosis:
    point: Point
    evidence: Evidence
    verdict: Verdict
    summary: str
    remedies: list[str]


def diagnose(points: Sequence[Point], bounds: Bounds, workload: Workload) -> Diagnosis | None:
    """At the point that served the most; with rates, among those at the highest."""
    if not points:
        return None
    point = max(points, key=lambda p: (p.found.offered or 0, p.found.kept_up, p.found.throughput))
    found, traffic = point.found, bounds.traffic
    most_callers = max(each.callers or 0 for each in points)
    evidence = Evidence(
        served=found.throughput,
        ceiling=bounds.ceiling,
        bus=bounds.bus.requests if bounds.bus else None,
        copy_time=(traffic.up + traffic.down - traffic.handed_over) / bounds.copy_speed,
        streams_copying=point.streams_copying,
        loop_busy=found.loop_busy,
        cores=found.cores,
        latency_in_floors=found.p50 / bounds.floor,
        has_few_callers=0 < most_callers < point.setting.room,
        kept_up_with_arrivals=found.offered is not None and found.kept_up,
    )
    verdict = decide(evidence)
    tries = list(_remedies(verdict, evidence, point.setting, bounds, workload))
    return Diagnosis(point, evidence, verdict, _SUMMARIES[verdict], tries)


def _remedies(
    verdict: Verdict, seen: Evidence, setting: Setting, bounds: Bounds, workload: Workload
) -> Iterator[str]:
    if verdict == "callers":
        yield f"Give --callers {2 * setting.room}, or leave it out."
    elif verdict == "arrivals":
        yield "Give --rate 100%, or leave it out."
    elif verdict in ("bus", "host_copies"):
        yield from _fewer_bytes(bounds, workload, is_bus=verdict == "bus")
    else:
        if not workload.batching:
            yield f"Let requests share a launch. Batching is {workload.batching}."
        elif (setting.max_batch or 1) < bounds.batch and not seen.is_at_the_ceiling:
            yield f"Try max_batch={bounds.batch}, which the ceiling has."
        if verdict == "loop":
            yield from _less_python(workload)
        elif verdict == "cpu":
            yield "Run it on a GPU. `asynctrt doctor` says what that needs."
        elif setting.streams < bounds.streams and not seen.is_at_the_ceiling:
            yield f"Try more streams: the ceiling has {bounds.streams}."
    if verdict == "gpu":
        if not workload.is_fp16:
            yield 'If the model is float32, build it with precision="fp16", and verify it.'
        yield 'Add GPUs, with device=["cuda:0", "cuda:1"] or a process for each.'
    elif verdict == "unclear":
        yield "Raise --seconds, and keep other work off the machine."


def _less_python(workload: Workload) -> Iterator[str]:
    if workload.batching:
        yield "Send several rows in one request, or give the items to pool.map."
    if (count := len(workload.shapes)) >= _MANY_INPUTS:
        yield f"Join the {count} inputs into fewer in the model: each is checked and copied apart."
    yield "Run on uvloop. These figures are asyncio's."
    yield "Run several processes, each with a pool."


def _fewer_bytes(bounds: Bounds, workload: Workload, *, is_bus: bool) -> Iterator[str]:
    traffic, on_gpu = bounds.traffic, bounds.bus is not None
    much = _WORTH_SAVING * (traffic.up + traffic.down)
    up, down = format_size(round(traffic.up)), format_size(round(traffic.down))
    if traffic.up >= much:
        if images := ", ".join(map(repr, workload.float_images)):
            yield f"Send {images} as uint8, a quarter of the bytes, with --before NAME=pixels."
        if on_gpu and not is_bus:
            yield f"Write the inputs ({up}) into pinned_empty arrays, which need no host copy."
        if on_gpu:
            yield "Pass inputs that are on the GPU already, if they are made there."
        elif not images:
            yield f"Give the model's inputs ({up}) a smaller dtype or shape."
    if traffic.down >= much:
        if len(traffic.outputs) > 1:
            name, size = max(traffic.outputs.items(), key=lambda output: output[1])
            yield f"Name only what you need in outputs=: {name!r} is {format_size(round(size))}."
        if on_gpu:
            yield f"Keep the outputs ({down}) on the GPU with on_device=, if they are used there."
        yield f"Reduce the outputs ({down}) in the model, as with a threshold or a top-k."
    if is_bus:
        yield 'Add GPUs, with device=["cuda:0", "cuda:1"], if each has a link of its own.'
    else:
        yield "Try more streams or several processes, so that more cores copy at once."
