"""Finding the first tensor at which an engine parts from ONNX Runtime."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from asynctrt.backends.options import Options, ShapeRange
from asynctrt.backends.protocol import Backend, run_blocking
from asynctrt.backends.steps import Steps
from asynctrt.cli.comparison import error
from asynctrt.cli.samples import Sample
from asynctrt.errors import AsyncTRTError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import identify
from asynctrt.graph.steps import with_steps
from asynctrt.model.devices import load_backend
from asynctrt.spec import Array

_AT_A_TIME = 48  # Each round builds an engine with this many more outputs.


def first_wrong_tensor(
    path: Path, backend: Backend, sample: Sample, options: Options, tolerance: float
) -> tuple[str | None, str]:
    """Its name, and a sentence that says so or says why there is none."""
    try:
        onnx_file.require("onnx_ir", "finding the first wrong tensor")
        from asynctrt.graph.passes import inner_outputs

        source = with_steps(identify(path), options)
        options = replace(options, steps=Steps())
        model = onnx_file.with_weights(source, source.read())
        suspects, found = inner_outputs.computed_floats(model), None
        while suspects:
            step = -(-len(suspects) // _AT_A_TIME)
            names = list(suspects)
            chosen = names[::-1][::step][::-1]
            data = onnx_file.serialize(inner_outputs.with_outputs(model, chosen), "finding it")
            ours = _run(data, backend, sample, options)
            theirs = _run(data, backend, sample, replace(options, device="cpu"))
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


def _run(data: bytes, backend: Backend, sample: Sample, options: Options) -> dict[str, Array]:
    profiles = backend.profiles
    names: Sequence[str] = [spec.name for spec in (*profiles.data, *profiles.valued)]
    exactly = {n: ShapeRange(s, s, s) for n, s in zip(names, sample.shapes, strict=True)}
    findings = replace(profiles.findings, padding=None, declared={})
    fixed = replace(options, profiles=(exactly,), axes={}, max_batch=None, findings=findings)
    with closing(load_backend(data, replace(fixed, streams=1, graphs=False, cache=None))) as opened:
        given = dict(zip(names, sample.arrays, strict=False))
        arrays = [given[spec.name] for spec in opened.profiles.data]
        outputs = run_blocking(opened.slots[0], arrays, sample.values)
        return dict(zip((spec.name for spec in opened.outputs), outputs, strict=True))
