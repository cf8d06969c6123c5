"""Latency against throughput, as a picture."""

import importlib
import io
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from asynctrt.cache import write_atomically
from asynctrt.cli.benchmark.results import Results
from asynctrt.errors import InputError, pip_install

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")
_MARKERS = "os^Dv<>p"
_FAR = 3  # A ceiling this many times the best throughput would squash the curves.


def check_plot(path: Path) -> None:
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError:
        raise InputError(f"--plot needs matplotlib; {pip_install('plot')}") from None
    real, problem = path.resolve(), None
    if not real.parent.is_dir():
        problem = "its folder does not exist"
    elif real.exists() and not real.is_file():
        problem = "it is not a regular file"
    elif not os.access(real.parent, os.W_OK):
        problem = "its folder is read-only"
    if problem:
        raise InputError(f"cannot write {str(path)!r}: {problem}")


def write_plot(path: Path, results: Results, name: str) -> None:
    picture = io.BytesIO()
    draw(results, name).savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    try:
        write_atomically(path.resolve(), picture.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from error


def draw(results: Results, name: str) -> "Figure":
    """A colour for each batch size, and a marker for each number of streams."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes, bounds = figure.subplots(), results.bounds
    steady = [point for point in results.points if point.found.kept_up]
    batches = list(dict.fromkeys(point.setting.max_batch for point in steady))
    streams = list(dict.fromkeys(point.setting.streams for point in steady))
    for setting, group in itertools.groupby(steady, lambda point: point.setting):
        found = [point.found for point in group]
        axes.plot(
            [each.throughput for each in found],
            [each.p99 * 1e3 for each in found],
            color=f"C{batches.index(setting.max_batch)}",
            marker=_MARKERS[streams.index(setting.streams) % len(_MARKERS)],
            linewidth=1,
            label=str(setting),
        )
    most = max((point.found.throughput for point in steady), default=bounds.ceiling)
    if bounds.ceiling < _FAR * most:
        axes.axvline(bounds.ceiling, color="black", linestyle="--", linewidth=1, label="ceiling")
    else:
        axes.plot([], [], " ", label=f"ceiling, off the scale:\n{bounds.ceiling:,.0f} a second")
    axes.axhline(bounds.floor * 1e3, color="black", linestyle=":", linewidth=1, label="floor")
    if results.budget is not None:
        axes.axhline(results.budget * 1e3, color="C3", linestyle="-.", linewidth=1, label="budget")
    if best := results.recommended:
        place = best.found.throughput, best.found.p99 * 1e3
        axes.plot(*place, "ko", markersize=15, fillstyle="none", label="recommended")

    title = "".join(c if c.isprintable() else "?" for c in f"{name} on {bounds.device_name}")
    axes.set_title(title, parse_math=False, loc="left")
    axes.set(xlabel="Requests a second", ylabel="p99 latency, ms", yscale="log")
    axes.set_xlim(left=0)
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e4 * low else (1,)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False, fontsize="small", labelspacing=0.9)
    return figure
