"""`asynctrt verify`."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from asynctrt.backends.protocol import Backend
from asynctrt.checking.reference import Reference
from asynctrt.cli import flags
from asynctrt.cli.checks import Checks, runnable
from asynctrt.cli.comparison import Tally
from asynctrt.cli.output import FAILED, explaining_failure, show
from asynctrt.cli.samples import file_samples, random_samples
from asynctrt.errors import ModelError, WrongAnswerError
from asynctrt.graph.models import read
from asynctrt.graph.source import Source
from asynctrt.model.first_error import first_wrong_tensor
from asynctrt.model.loader import Loader
from asynctrt.options import Options
from asynctrt.planning import tables
from asynctrt.planning.candidates import plans
from asynctrt.planning.plan import Plan
from asynctrt.spec import Decision, ShapeRange


@flags.with_pool_flags(
    without=["streams", "max_queue", "state", "max_sequences", "fallback", "pooling"]
)
def command(
    model: flags.Model,
    pool: flags.PoolFlags,
    inputs: flags.Inputs = None,
    onnx: Annotated[Path | None, typer.Option(help="The ONNX model behind an engine.")] = None,
    tolerance: Annotated[
        float,
        typer.Option(min=0, max=1, help="The error allowed, as a share of the largest value."),
    ] = 1e-2,
    streams: Annotated[int, typer.Option(min=1, help="Streams to overlap.")] = 4,
    runs: Annotated[int, typer.Option(min=1, help="Overlapped runs, within ten seconds.")] = 10_000,
    as_json: flags.AsJson = False,
) -> None:
    """Check a model's answers: against ONNX Runtime, batched, on many streams, and by graph.

    It needs a GPU, unless --device cpu asks for the checks that apply there.

    It examines the plan that a pool would serve, or with --no-check the first plan. Integers must
    match exactly. If an ONNX model does not match ONNX Runtime, it names the first inner tensor
    that goes wrong. In the JSON that is `first_wrong_tensor`, and `not_run` lists the random
    samples that the model refused.
    """
    if math.isnan(tolerance):
        raise typer.BadParameter("--tolerance must be a number")
    with explaining_failure(as_json, takes_cpu=True):
        options = Options.of(**{"device": "cuda"} | pool, streams=streams, progress=True)
        source = read(model)
        reference = read(onnx) if onnx and onnx != model else source if source.is_onnx else None
        name, tallies, not_run, (tensor, note) = options.progress.run(
            lambda: _verify(source, reference, inputs, options, tolerance, runs)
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
    source: Source,
    onnx: Source | None,
    inputs: Path | None,
    options: Options,
    tolerance: float,
    runs: int,
) -> tuple[str, list[Tally], list[str], tuple[str | None, str]]:
    """The device, the checks, the samples that could not run, and the first wrong tensor."""
    begin = options.progress.begin
    with ExitStack() as stack:
        has_steps_built_in = onnx is not None and not source.is_onnx  # The reference has not.
        own = replace(options, before={}, after={}) if has_steps_built_in else options
        loader = Loader(own)
        stack.callback(loader.unload)
        try:
            model = loader.load(source)
        except WrongAnswerError:  # No pool would serve it, and the checks are to show why.
            model = loader.load(source, replace(own, check=False))
        plan, not_run = model.plan, list[str]()
        assert plan is not None
        backend, batching, buckets = model.backend, model.batching, model.buckets
        if model.rows.kind == "faulty":  # The fault is the engine's, so the checks are to show it.
            batching = Decision(True, "the graph keeps rows independent")
        if inputs is None:
            samples, not_run = runnable(backend, random_samples(backend.profiles, buckets.bucketer))
        else:
            samples = file_samples(inputs, backend, batching, buckets)
        reference = None
        if onnx is not None and (backend.gpu is not None or onnx is not source):
            reference = Reference(plan if onnx is source else _plan_behind(onnx, backend, options))
            stack.callback(reference.close)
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
        if checks.first_failure is not None and onnx is source:
            begin("Looking for the first wrong tensor")
            sample, names = checks.first_failure, (spec.name for spec in backend.profiles.data)
            named = dict(zip(names, sample.arrays, strict=True))
            first = first_wrong_tensor(plan, backend.device, named, sample.values, tolerance)
        elif checks.first_failure is not None:
            first = None, "verify the ONNX model itself to find the first tensor that goes wrong"
        return backend.device_name, [against_reference, batches, streams, graphs], not_run, first


def _plan_behind(onnx: Source, backend: Backend, options: Options) -> Plan:
    """The model as it is in the file, with its steps, on the CPU, over the same ranges."""
    names = [spec.name for spec in (*backend.profiles.data, *backend.profiles.valued)]
    profiles = tuple(
        dict(zip(names, map(ShapeRange, p.low, p.opt, p.high), strict=True))
        for p in backend.profiles
    )
    on_cpu = Options.of(streams=1, buckets=False, cache=False)
    on_cpu = replace(on_cpu, profiles=profiles, before=options.before, after=options.after)
    reference = next(plans(onnx, replace(on_cpu, progress=options.progress)))
    ours, theirs = ({s.name: s.dtype.name for s in b.profiles.inputs} for b in (backend, reference))
    for name in reference.profiles.findings.defaults.keys() - ours.keys():
        del theirs[name]  # The engine has it as a constant.
    if ours != theirs:
        raise ModelError(f"the engine's inputs are {ours}, but the ONNX model's are {theirs}")
    return reference
