"""Finding the first tensor at which an engine parts from ONNX Runtime."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from asynctrt.backends.protocol import run_blocking
from asynctrt.checking.expected import largest_error
from asynctrt.errors import AsyncTRTError
from asynctrt.findings import Tuning
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.model.devices import load_backend
from asynctrt.planning.plan import Plan
from asynctrt.spec import Array, Shapes

_PLAINLY_WRONG = 0.1
_AT_A_TIME = 48  # Each round builds an engine with this many more outputs.


def first_wrong_tensor(
    plan: Plan,
    device: str,
    inputs: Mapping[str, Array],
    values: Shapes,
    tolerance: float = _PLAINLY_WRONG,
) -> tuple[str | None, str]:
    """The tensor's name, and a sentence that says so or says why there is none."""
    try:
        onnx_file.require("onnx_ir", "finding the first wrong tensor")
        from asynctrt.graph.passes import inner_outputs

        model = plan.source.parsed(with_external=True)
        suspects, found = inner_outputs.computed_floats(model), None
        while suspects:
            step = -(-len(suspects) // _AT_A_TIME)
            names = list(suspects)
            chosen = names[::-1][::step][::-1]
            opened = Source(
                onnx_file.serialize(inner_outputs.with_outputs(model, chosen), "finding it")
            )
            ours, theirs = (_run(_plain(plan, opened), d, inputs, values) for d in (device, "cpu"))
            errors = {name: largest_error(ours[name], theirs[name]) for name in chosen}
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


def _plain(plan: Plan, source: Source) -> Plan:
    """The ranges stay, since many faults come only with free shapes."""
    options = replace(
        plan.options, streams=1, graphs=False, cache=None, check=False, memory_limit=None
    )
    findings = replace(plan.findings, tuning=Tuning(plan.findings.tuning.rows))
    return replace(plan, source=source, options=options, findings=findings)


def _run(plan: Plan, device: str, inputs: Mapping[str, Array], values: Shapes) -> dict[str, Array]:
    with closing(load_backend(plan, device)) as opened:
        arrays = [inputs[spec.name] for spec in opened.profiles.data]
        outputs = run_blocking(opened.slots[0], arrays, values)
        return dict(zip((spec.name for spec in opened.outputs), outputs, strict=True))
