"""`asynctrt bench`."""

import asyncio
import logging
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from asynctrt.cli import flags
from asynctrt.cli.benchmark.bar import still_bar
from asynctrt.cli.benchmark.bounds import measure_bounds
from asynctrt.cli.benchmark.plot import SUFFIXES, check_plot, write_plot
from asynctrt.cli.benchmark.results import Results
from asynctrt.cli.benchmark.sweep import Grid, Sweep
from asynctrt.cli.benchmark.target import prepared
from asynctrt.cli.flag_syntax import Texts, flag
from asynctrt.cli.output import FAILED, explaining_failure, show
from asynctrt.cli.samples import read_inputs
from asynctrt.errors import InputError

logger = logging.getLogger(__name__)

# A fixed rate has fewer points to measure, and a queue takes time to grow.
_SECONDS, _SECONDS_AT_A_RATE = 0.4, 1.0
_MOST_ARRIVALS = 10**7
_MOST_COUNT = 100_000


@flags.with_pool_flags(without=["streams", "max_queue", "state", "max_sequences", "pooling"])
def command(
    model: flags.Model,
    pool: flags.PoolFlags,
    budget_ms: Annotated[
        float | None, typer.Option(help="The p99 latency that a recommended setting must meet.")
    ] = None,
    streams: Annotated[Texts, flag("1,4,8", "Stream counts to try.")] = None,
    batches: Annotated[Texts, flag("1,8,32", "Batch limits to try.")] = None,
    callers: Annotated[Texts, flag("1,16,256", "Callers that each wait for their answer.")] = None,
    rate: Annotated[
        Texts,
        flag("500,70%", "Instead, random arrivals: a second, or as a share of the ceiling."),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="For each point. By default 0.4, or 1 with --rate.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw latency against throughput, as .png, .svg or .pdf.")
    ] = None,
    inputs: flags.Inputs = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure latency and throughput over streams and batch sizes, and recommend a setting.

    With no usable GPU, ONNX is measured on the CPU.

    Each setting is a pool of its own, so ONNX is built once for each batch size, and cached.

    The JSON has `floor_ms`, `ceiling`, the measured `points`, the `recommended` one and the
    `limit`; the last two may be null. Each point has its settings, `throughput`, `p50_ms`,
    `p99_ms`, `memory` in bytes, and `cores`, which includes the load generator. The limit's
    `verdict` is gpu or cpu for the model's computation, bus or host_copies for moving data, loop
    for Python's work, callers or arrivals for too light a load, or unclear.
    """
    stream_counts, sizes = _counts("--streams", streams), _counts("--batches", batches)
    caller_counts, rates = _counts("--callers", callers), _rates(rate)
    if caller_counts and rates:
        raise typer.BadParameter("give --callers for a closed loop, or --rate, but not both")
    for name, value in (("--budget-ms", budget_ms), ("--seconds", seconds)):
        if value is not None and not 0 < value < math.inf:
            raise typer.BadParameter(f"{name} must be a number above 0")
    if plot is not None and plot.suffix.lower() not in SUFFIXES:
        raise typer.BadParameter(f"--plot must end in one of {', '.join(SUFFIXES)}")
    seconds = seconds or (_SECONDS_AT_A_RATE if rates else _SECONDS)
    rows = sizes[-1] if sizes and not pool.keys() & {"max_batch", "profiles"} else 1
    with explaining_failure(as_json, takes_cpu=True):
        if plot is not None:
            check_plot(plot)
        if inputs is not None:
            read_inputs(inputs)  # Before the build, which may take minutes.
        with prepared(model, pool) as target, still_bar() as report:
            report("Loading, and measuring the floor and the ceiling", 0)
            bounds, workload = measure_bounds(target, inputs, seconds, rows)
            if sizes and not workload.batching:
                logger.warning("--batches is ignored, because batching is %s", workload.batching)
            grid = Grid(
                streams=stream_counts,
                batches=sizes,
                callers=caller_counts,
                rates=_a_second(rates, bounds.ceiling, seconds),
                seconds=seconds,
            )
            sweep = Sweep(target, workload, bounds, grid)
            asyncio.run(sweep.run(report))
        budget = budget_ms and budget_ms / 1e3
        results = Results(workload, bounds, sweep.points, sweep.skipped, sweep.default, budget)
        show(as_json, results.fields(), results.text())
    if plot is not None:
        with explaining_failure(as_json=False):  # The one JSON object is out already.
            write_plot(plot, results, model.name)
    if results.recommended is None:
        raise typer.Exit(FAILED)


def _items(given: Texts) -> list[str]:
    return [item.strip() for text in given or [] for item in text.split(",")]


def _counts(flag: str, given: Texts) -> list[int]:
    for item in (items := _items(given)):
        if not re.fullmatch(r"[1-9][0-9]{0,5}", item) or int(item) > _MOST_COUNT:
            raise typer.BadParameter(
                f"{flag} takes whole numbers from 1 to {_MOST_COUNT}, as in 1,2,4; not {item!r}"
            )
    return sorted(set(map(int, items)))


def _rates(given: Texts) -> list[tuple[float, bool]]:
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
