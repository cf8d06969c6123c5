"""`asynctrt verify`."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from asynctrt.backends.options import Options, ShapeRange
from asynctrt.backends.protocol import Backend
from asynctrt.backends.steps import Steps
from asynctrt.cli import arguments, axis_flags, step_flags
from asynctrt.cli.checks import Checks, runnable
from asynctrt.cli.comparison import Tally
from asynctrt.cli.first_error import first_wrong_tensor
from asynctrt.cli.output import FAILED, explaining_failure, show
from asynctrt.cli.samples import file_samples, random_samples
from asynctrt.errors import ModelError
from asynctrt.graph.source import identify
from asynctrt.graph.weight_files import held
from asynctrt.model.devices import load_backend
from asynctrt.model.independence import decide_batching
from asynctrt.model.padding import decide_buckets
from asynctrt.planning import tables
from asynctrt.planning.engine_name import as_changed_or_not
from asynctrt.pool.options import check_options


def command(
    model: arguments.Model,
    inputs: arguments.Inputs = None,
    onnx: Annotated[Path | None, typer.Option(help="The ONNX model behind an engine.")] = None,
    tolerance: Annotated[
        float,
        typer.Option(min=0, max=1, help="The error allowed, as a share of the largest value."),
    ] = 1e-2,
    streams: Annotated[int, typer.Option(min=1, help="Streams to overlap.")] = 4,
    runs: Annotated[int, typer.Option(min=1, help="Overlapped runs, within ten seconds.")] = 10_000,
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
    """Check a model's answers: against ONNX Runtime, batched, on many streams, and by graph.

    It needs a GPU, unless --device cpu asks for the checks that apply there.
    """
    profiles = arguments.profiles_from(min_shapes, opt_shapes, max_shapes)
    by_axis = axis_flags.axis_options(axes, batch_axes, buckets, pad, pad_axes, inexact)
    steps = step_flags.step_options(before, after)
    if math.isnan(tolerance):
        raise typer.BadParameter("--tolerance must be a number")
    with explaining_failure(as_json, takes_cpu=True):
        options = check_options(
            device=device or "cuda",
            streams=streams,
            max_batch=max_batch,
            shapes=None,
            profiles=profiles,
            **by_axis,
            **steps,
            precision=precision,
            refittable=False,
            workspace=None,
            plugins=plugins or (),
            allow_engine_code=allow_engine_code,
            cache=True,
        )
        reference = onnx or (model if identify(model).is_onnx else None)
        name, tallies, not_run, (tensor, note) = options.progress.run(
            lambda: _verify(model, reference, inputs, options, tolerance, runs), shown=True
        )
        passed = not any(tally.failures for tally in tallies)
        fields = {"passed": passed, "device_name": name, "checks": [t.fields() for t in tallies]}
        fields |= {"not_run": not_run, "first_wrong_tensor": tensor}
        rows = tables.table(
            (t.status.upper() if t.failures else t.status, t.name, t.detail()) for t in tallies
        )
        notes = [f"note: {line}" for line in (note, *not_run) if line]
        show(as_json, fields, "\n".join([name, *rows, *notes]))
    if not passed:
        raise typer.Exit(FAILED)


def _verify(
    model: Path,
    onnx: Path | None,
    inputs: Path | None,
    options: Options,
    tolerance: float,
    runs: int,
) -> tuple[str, list[Tally], list[str], tuple[str | None, str]]:
    """The device, the checks, the samples that could not run, and the first wrong tensor."""
    begin = options.progress.begin
    with ExitStack() as stack:
        source, own = held(identify(model)), options
        if onnx is not None and not source.is_onnx:  # It has its steps, and the reference not yet.
            own = replace(options, steps=Steps())
        backend = as_changed_or_not(source, own, load_backend)
        stack.callback(backend.close)
        batching, buckets, not_run = (
            decide_batching(backend, None),
            decide_buckets(backend),
            list[str](),
        )
        if backend.profiles.findings.proven and "a row of output" in batching.reason:
            batching = decide_batching(backend, True)  # The fault is the engine's, so show it.
        if inputs is None:
            samples, not_run = runnable(backend, random_samples(backend.profiles, buckets.bucketer))
        else:
            samples = file_samples(inputs, backend, batching, buckets)
        reference = None
        if onnx is not None and (backend.gpu is not None or onnx != model):
            reference = stack.enter_context(closing(_open_reference(onnx, backend, options)))
        checks = Checks(backend, batching, samples, tolerance)
        begin("Comparing with ONNX Runtime")
        against_reference = checks.against_reference(reference)
        begin("Comparing many streams with one")
        streams = checks.many_streams_against_one(runs, options.progress.stop)
        begin("Comparing graphs with plain launches")
        graphs = checks.graph_against_plain()
        begin("Comparing batches with single rows")
        batches = checks.batched_against_single()
        first: tuple[str | None, str] = None, ""
        if checks.first_failure is not None and onnx == model:
            begin("Looking for the first wrong tensor")
            first = first_wrong_tensor(model, backend, checks.first_failure, options, tolerance)
        elif checks.first_failure is not None:
            first = None, "verify the ONNX model itself to find the first tensor that goes wrong"
        return backend.device_name, [against_reference, batches, streams, graphs], not_run, first


def _open_reference(onnx: Path, backend: Backend, options: Options) -> Backend:
    """The model as it is in the file, with its steps, on the CPU, over the same ranges."""
    names = [spec.name for spec in (*backend.profiles.data, *backend.profiles.valued)]
    profiles = tuple(
        dict(zip(names, map(ShapeRange, p.low, p.opt, p.high), strict=True))
        for p in backend.profiles
    )
    on_cpu = Options(
        device="cpu", streams=1, profiles=profiles, buckets=False, progress=options.progress
    )
    reference = load_backend(onnx, replace(on_cpu, steps=options.steps))
    ours, theirs = ({s.name: s.dtype.name for s in b.profiles.inputs} for b in (backend, reference))
    for name in reference.profiles.findings.defaults.keys() - ours.keys():
        del theirs[name]  # The engine has it as a constant.
    if ours != theirs:
        raise ModelError(f"the engine's inputs are {ours}, but the ONNX model's are {theirs}")
    return reference
