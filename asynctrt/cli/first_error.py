"""Finding the first tensor at which an engine parts from ONNX Runtime."""

from contextlib import closing
from dataclasses import replace

from asynctrt.backends.protocol import Backend, run_blocking
from asynctrt.cli.comparison import error
from asynctrt.cli.samples import Sample
from asynctrt.errors import AsyncTRTError
from asynctrt.findings import Tuning
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.graph.steps import with_steps
from asynctrt.model.devices import load_backend
from asynctrt.options import Options
from asynctrt.planning.plan import Plan
from asynctrt.planning.ranges import classified
from asynctrt.spec import Array, ShapeRange

_AT_A_TIME = 48  # Each round builds an engine with this many more outputs.


def first_wrong_tensor(
    source: Source, backend: Backend, sample: Sample, options: Options, tolerance: float
) -> tuple[str | None, str]:
    """The tensor's name, and a sentence that says so or says why there is none."""
    try:
        onnx_file.require("onnx_ir", "finding the first wrong tensor")
        from asynctrt.graph.passes import inner_outputs

        model = with_steps(source, options.before, options.after).parsed(with_external=True)
        suspects, found = inner_outputs.computed_floats(model), None
        while suspects:
            step = -(-len(suspects) // _AT_A_TIME)
            names = list(suspects)
            chosen = names[::-1][::step][::-1]
            opened = Source(
                onnx_file.serialize(inner_outputs.with_outputs(model, chosen), "finding it")
            )
            plan = _for_one_launch(opened, backend, sample, options)
            ours, theirs = (_run(plan, d, backend, sample) for d in (backend.device, "cpu"))
            errors = {name: error(ours[name], theirs[name]) for name in chosen}
            first = next((name for name in chosen if errors[name] > tolerance), None)
            if first is None:
                break
            found = first, f"{first!r}, from {suspects[first]}, is off by {errors[first]:.2g}"
            stop = names.index(first)
            suspects = {name: suspects[name] for name in names[max(stop - step + 1, 0) : stop]}
    except AsyncTRTError as problem:
        return None, f"the first wrong tensor could not be looked for: {problem}"
    if found is None:
        return None, "no tensor is wrong once it is made an output, so suspect fused kernels"
    return found[0], f"the first tensor that goes wrong, {found[1]}"


def _for_one_launch(source: Source, backend: Backend, sample: Sample, options: Options) -> Plan:
    """The backend's plan, fixed at the sample's shapes."""
    specs = (*backend.profiles.data, *backend.profiles.valued)
    exactly = {t.name: ShapeRange(s, s, s) for t, s in zip(specs, sample.shapes, strict=True)}
    fixed = replace(options, shapes=exactly, profiles=None, axes={}, max_batch=None, cache=None)
    findings = replace(backend.profiles.findings, padding=None, declared={}, tuning=Tuning())
    inputs = classified(source.tensors(findings)[0], fixed)
    return Plan(source, replace(fixed, streams=1, graphs=False), findings, inputs)


def _run(plan: Plan, device: str, backend: Backend, sample: Sample) -> dict[str, Array]:
    given = {spec.name: a for spec, a in zip(backend.profiles.data, sample.arrays, strict=True)}
    with closing(load_backend(plan, device)) as opened:
        arrays = [given[spec.name] for spec in opened.profiles.data]
        outputs = run_blocking(opened.slots[0], arrays, sample.values)
        return dict(zip((spec.name for spec in opened.outputs), outputs, strict=True))
