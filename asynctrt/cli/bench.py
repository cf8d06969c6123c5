"""`asynctrt bench`."""

import asyncio
import logging
import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from asynctrt.cli import arguments, axis_flags, step_flags
from asynctrt.cli.benchmark.bar import still_bar
from asynctrt.cli.benchmark.bounds import measure_bounds
from asynctrt.cli.benchmark.plot import SUFFIXES, check_plot, write_plot
from asynctrt.cli.benchmark.results import Results
from asynctrt.cli.benchmark.sweep import Plan, Sweep
from asynctrt.cli.benchmark.target import Target, prepared
from asynctrt.cli.output import FAILED, explaining_failure, show
from asynctrt.cli.samples import read_inputs
from asynctrt.errors import InputError
from asynctrt.pool.options import in_bytes

logger = logging.getLogger(__name__)

# A fixed rate has fewer points to measure, and a queue takes time to grow.
_SECONDS, _SECONDS_AT_A_RATE = 0.4, 1.0
_MOST_ARRIVALS = 10**7
_MOST_COUNT = 100_000


def _list_option(example: str, text: str) -> Any:
    return typer.Option(metavar=example, help=text, show_default=False)


def command(
    model: arguments.Model,
    budget_ms: Annotated[
        float | None, typer.Option(help="The p99 latency that a recommended setting must meet.")
    ] = None,
    streams: Annotated[list[str] | None, _list_option("1,4,8", "Stream counts to try.")] = None,
    batches: Annotated[list[str] | None, _list_option("1,8,32", "Batch limits to try.")] = None,
    callers: Annotated[
        list[str] | None, _list_option("1,16,256", "Callers that each wait for their answer.")
    ] = None,
    rate: Annotated[
        list[str] | None,
        _list_option(
            "500,70%", "Instead, random arrivals: a second, or as a share of the ceiling."
        ),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="For each point. By default 0.4, or 1 with --rate.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw latency against throughput, as .png, .svg or .pdf.")
    ] = None,
    inputs: arguments.Inputs = None,
    memory_limit: arguments.MemoryLimit = None,
    min_shapes: arguments.MinShapes = None,
    opt_shapes: arguments.OptShapes = None,
    max_shapes: arguments.MaxShapes = None,
    max_batch: arguments.MaxBatch = None,
    axes: axis_flags.Axes = None,
    batch_axes: axis_flags.BatchAxes = None,
    buckets: axis_flags.Lengths = None,
    pad: axis_flags.Pad = None,
    pad_axes: axis_flags.PadAxes = None,
    inexact: axis_flags.Inexact = False,
    before: step_flags.Before = None,
    after: step_flags.After = None,
    precision: arguments.Precision = None,
    plugins: arguments.Plugins = None,
    allow_engine_code: arguments.AllowEngineCode = False,
    device: arguments.Device = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Measure latency and throughput over streams and batch sizes, and recommend a setting.

    With no usable GPU, ONNX is measured on the CPU.
    """
    profiles = arguments.profiles_from(min_shapes, opt_shapes, max_shapes)
    by_axis = axis_flags.axis_options(axes, batch_axes, buckets, pad, pad_axes, inexact)
    steps = step_flags.step_options(before, after)
    stream_counts, sizes = _counts("--streams", streams), _counts("--batches", batches)
    caller_counts, rates = _counts("--callers", callers), _rates(rate)
    if caller_counts and rates:
        raise typer.BadParameter("give --callers for a closed loop, or --rate, but not both")
    for flag, value in (("--budget-ms", budget_ms), ("--seconds", seconds)):
        if value is not None and not 0 < value < math.inf:
            raise typer.BadParameter(f"{flag} must be a number above 0")
    if plot is not None and plot.suffix.lower() not in SUFFIXES:
        raise typer.BadParameter(f"--plot must end in one of {', '.join(SUFFIXES)}")
    seconds = seconds or (_SECONDS_AT_A_RATE if rates else _SECONDS)
    rows = sizes[-1] if sizes and max_batch is None and not profiles else 1
    given = Target(
        model=model,
        device=device or "auto",
        max_batch=max_batch,
        profiles=profiles,
        **by_axis,
        **steps,
        precision=precision,
        plugins=plugins or [],
        allow_engine_code=allow_engine_code,
        memory_limit=in_bytes(memory_limit),
    )

    with explaining_failure(as_json, takes_cpu=True):
        if plot is not None:
            check_plot(plot)
        if inputs is not None:
            read_inputs(inputs)  # Before the build, which may take minutes.
        with prepared(given, rows) as target, still_bar() as report:
            report("Loading, and measuring the floor and the ceiling", 0)
            bounds, workload = measure_bounds(target, inputs, seconds, rows)
            if sizes and not workload.batching:
                logger.warning("--batches is ignored, because batching is %s", workload.batching)
            plan = Plan(
                streams=stream_counts,
                batches=sizes,
                callers=caller_counts,
                rates=_a_second(rates, bounds.ceiling, seconds),
                seconds=seconds,
                # An engine that was built wider for --batches no longer shows the default.
                default_batch=bounds.default_batch if target.max_batch == max_batch else None,
            )
            sweep = Sweep(target, workload, bounds, plan)
            asyncio.run(sweep.run(report))
        budget = budget_ms and budget_ms / 1e3
        results = Results(workload, bounds, sweep.points, sweep.skipped, sweep.default, budget)
        show(as_json, results.fields(), results.text())
    if plot is not None:
        with explaining_failure(as_json=False):  # The one JSON object is out already.
            write_plot(plot, results, model.name)
    if results.recommended is None:
        raise typer.Exit(FAILED)


def _items(given: list[str] | None) -> list[str]:
    return [item.strip() for text in given or [] for item in text.split(",")]


def _counts(flag: str, given: list[str] | None) -> list[int]:
    for item in (items := _items(given)):
        if not re.fullmatch(r"[1-9][0-9]{0,5}", item) or int(item) > _MOST_COUNT:
            raise typer.BadParameter(
                f"{flag} takes whole numbers from 1 to {_MOST_COUNT}, as in 1,2,4; not {item!r}"
            )
    return sorted(set(map(int, items)))


def _rates(given: list[str] | None) -> list[tuple[float, bool]]:
    """Each number, and whether it is a percentage of the ceiling."""
    rates = []
    for item in _items(given):
        found = re.fullmatch(r"([0-9]*\.?[0-9]+)(%?)", item)
        if not found or not float(found[1]):
            raise typer.BadParameter(
                f"--rate takes numbers above 0, as in 500,2000 or 70%; not {item!r}"
            )
        rates.append((float(found[1]), bool(found[2])))
    return rates


def _a_second(rates: list[tuple[float, bool]], ceiling: float, seconds: float) -> list[float]:
    found = sorted({rate * ceiling / 100 if is_share else rate for rate, is_share in rates})
    if found and found[-1] * seconds > _MOST_ARRIVALS:
        raise InputError(f"a point may have {_MOST_ARRIVALS:,} arrivals; lower --rate or --seconds")
    return found
