"""`asynctrt inspect`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import anyio

from asynctrt.cli import flags
from asynctrt.cli.output import explaining_failure, in_flags, show
from asynctrt.errors import DeviceError, ModelError
from asynctrt.graph.models import Model, read
from asynctrt.graph.source import Source
from asynctrt.graph.steps import with_steps
from asynctrt.opener import open_pool
from asynctrt.options import Options
from asynctrt.planning import tables
from asynctrt.planning.candidates import plans
from asynctrt.planning.choices import Choice, choices
from asynctrt.planning.ranges import MissingRange
from asynctrt.pool.pool import router_of, signature_of
from asynctrt.signature import Signature
from asynctrt.spec import InputSpec, TensorSpec

_ON_THE_CPU = "This is the model on the CPU. Graphs and a GPU's memory show with --device cuda."
_FIELDS = (
    *("tensors", "metadata", "profiles", "plan", "device", "device_name", "max_batch", "batching"),
    *("batch_axes", "buckets", "graphs", "memory", "stages", "not_opened"),
)

Report = tuple[dict[str, Any], str]


@flags.with_pool_flags(without=["max_queue", "pooling"])
def command(model: flags.Model, pool: flags.PoolFlags, as_json: flags.AsJson = False) -> None:
    """Show a model's tensors, its plan with the reason for each choice, and how it is served.

    The plan for ONNX needs no device. The rest is as on the CPU, unless --device says otherwise.
    An engine needs a GPU.

    Only a GPU shows the stages. In the JSON, `plan` lists each `name`, `choice` and `reason`, and
    `not_opened` says why the CPU could not open the model.
    """
    with explaining_failure(as_json):
        source = read(model)
        given = {"device": "cpu" if source.is_onnx else "cuda"} | pool
        given["progress"] = "device" in pool or not source.is_onnx
        options = Options.of(**given)
        try:
            fields, text = anyio.run(_opened, source, given, options)
        except (ModelError, DeviceError) as error:
            if not source.is_onnx or ("device" in pool and not isinstance(error, MissingRange)):
                raise
            fields, text = _unopened(source, options, error)
        show(as_json, dict.fromkeys(_FIELDS) | fields, text)


async def _opened(source: Source, given: Mapping[str, Any], options: Options) -> Report:
    """The plan is the one that the pool has taken."""
    async with open_pool(cast(Model, source), **given) as pool:
        only, memory = router_of(pool).summary.only, pool.memory
        profiles = only and only.dispatcher.model.profiles
        chosen = choices(profiles, options, is_onnx=source.is_onnx) if profiles else []
        specs = pool.inputs.values(), pool.outputs.values()
        fields = _described(*specs, pool.metadata) | _planned(
            chosen, pool.profiles, signature_of(pool), [*pool.inputs, *pool.outputs]
        )
        fields["stages"] = [
            vars(stage) | {"operators": dict(stage.operators), "batching": vars(stage.batching)}
            for stage in pool.stages
        ]
        fields |= {name: getattr(pool, name) for name in ("device", "device_name", "max_batch")}
        for name in ("batching", "buckets", "graphs"):
            fields[name] = dataclasses.asdict(getattr(pool, name))
        fields["memory"] = vars(memory) | {"per_slot": memory.per_slot, "total": memory.total}
        text = [str(pool).partition("\n")[2], tables.sections(("Plan", tables.table(chosen)))]
        return fields, "\n".join(text + [_ON_THE_CPU] * (pool.device == "cpu"))


def _unopened(source: Source, options: Options, error: Exception) -> Report:
    """The plan alone; or if that needs a range, what the file itself says."""
    reason, planned, sections = in_flags(str(error)), {}, []
    if isinstance(error, MissingRange):
        inputs, outputs = with_steps(source, options.before, options.after).tensors()
        title = "Profiles, batching and memory are not known"
    else:
        plan = next(plans(source, options))
        (inputs, outputs), profiles = plan.source.tensors(plan.findings), plan.profiles
        ranges = [{spec.name: spec for spec in profile.inputs} for profile in profiles]
        names = [tensor.name for tensor in (*inputs, *outputs)]
        planned = _planned(plan.choices, ranges, profiles.signature, names)
        planned["max_batch"] = profiles.max_rows
        sections = [("Profiles", tables.profile_lines(ranges)), ("Plan", str(plan).splitlines())]
        title = "It was not opened on the CPU"
    text = tables.sections(
        ("Tensors", tables.tensor_lines(inputs, outputs)),
        ("Metadata", tables.metadata_lines(source.metadata)),
        *sections,
        (title, reason.splitlines()),
    )
    return _described(inputs, outputs, source.metadata) | planned | {"not_opened": reason}, text


def _planned(
    chosen: Sequence[Choice],
    profiles: Iterable[Mapping[str, InputSpec]],
    signature: Signature,
    names: Iterable[str],
) -> dict[str, Any]:
    return {
        "plan": [choice._asdict() for choice in chosen],
        "profiles": [{name: _range(spec) for name, spec in own.items()} for own in profiles],
        "batch_axes": {name: signature[name].batch for name in names},
    }


def _described(
    inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    tensors = [
        {"index": i, "name": s.name, "direction": way, "dtype": str(s.dtype), "shape": s.shape}
        for i, (way, s) in enumerate(tables.directed(inputs, outputs))
    ]
    return {"tensors": tensors, "metadata": dict(metadata)}


def _range(spec: InputSpec) -> dict[str, Any]:
    kind = "shape" if spec.min_values is None else "values"
    return {"of": kind, **{end: getattr(spec, f"{end}_{kind}") for end in ("min", "opt", "max")}}
