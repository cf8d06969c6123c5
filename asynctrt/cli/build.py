"""`asynctrt build`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from asynctrt.backends.tensorrt.library import load_library
from asynctrt.builder import build
from asynctrt.cli import arguments, axis_flags, step_flags
from asynctrt.cli.output import explaining_failure, show
from asynctrt.spec import format_size


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX model.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The engine to write.")],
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
    state: axis_flags.Links = None,
    mask: axis_flags.Mask = None,
    positions: axis_flags.Positions = None,
    precision: arguments.Precision = None,
    refittable: Annotated[bool, typer.Option("--refittable", help="Allow pool.refit.")] = False,
    workspace: arguments.Workspace = None,
    plugins: arguments.Plugins = None,
    device: arguments.Device = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Build an engine from ONNX. With TensorRT-RTX this needs no GPU."""
    profiles = arguments.profiles_from(min_shapes, opt_shapes, max_shapes)
    by_axis = axis_flags.axis_options(axes, batch_axes, buckets, pad, pad_axes, inexact)
    steps = step_flags.step_options(before, after)
    by_axis["state"] = axis_flags.state_option(state, mask, positions)
    with explaining_failure(as_json):
        start = time.perf_counter()
        plan = build(
            model,
            output,
            device=device or "auto",
            max_batch=max_batch,
            profiles=profiles,
            **by_axis,
            **steps,
            precision=precision,
            refittable=refittable,
            workspace=arguments.workspace_from(workspace),
            plugins=plugins or (),
        )
        seconds, library = time.perf_counter() - start, str(load_library())
        fields = {
            "engine": str(output),
            "bytes": len(plan),
            "seconds": seconds,
            "tensorrt": library,
        }
        text = f"Wrote {output}: {format_size(len(plan))}, built by {library} in {seconds:.1f} s"
        show(as_json, fields, text)
