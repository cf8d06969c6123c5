"""`asynctrt inspect`."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import anyio

from asynctrt.backends.options import Options
from asynctrt.cli import arguments, axis_flags, step_flags
from asynctrt.cli.output import explaining_failure, in_flags, show
from asynctrt.errors import DeviceError, ModelError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source, identify
from asynctrt.graph.steps import with_steps
from asynctrt.planning import tables
from asynctrt.planning.ranges import MissingRange
from asynctrt.pool.open import open_pool
from asynctrt.pool.options import check_steps
from asynctrt.pool.pool import signature_of
from asynctrt.spec import InputSpec, TensorSpec

_ON_THE_CPU = "This is the model on the CPU. Graphs and a GPU's memory show with --device cuda."


def command(
    model: arguments.Model,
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
    max_sequences: axis_flags.MaxSequences = None,
    precision: arguments.Precision = None,
    plugins: arguments.Plugins = None,
    allow_engine_code: arguments.AllowEngineCode = False,
    device: arguments.Device = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Show a model's tensors, profiles and metadata, and how a pool would serve it.

    ONNX is opened on the CPU unless --device says otherwise. An engine needs a GPU.
    """
    profiles = arguments.profiles_from(min_shapes, opt_shapes, max_shapes)
    by_axis = axis_flags.axis_options(axes, batch_axes, buckets, pad, pad_axes, inexact)
    steps = step_flags.step_options(before, after)
    by_axis["state"] = axis_flags.state_option(state, mask, positions)
    with explaining_failure(as_json):
        source = identify(model)
        opening = partial(
            open_pool,
            model,
            device=device or ("cpu" if source.is_onnx else "cuda"),
            max_batch=max_batch,
            profiles=profiles,
            **by_axis,
            **steps,
            max_sequences=max_sequences,
            precision=precision,
            plugins=plugins or (),
            allow_engine_code=allow_engine_code,
            progress=bool(device) or not source.is_onnx,
        )
        try:
            fields, text = anyio.run(_opened, opening)
        except (ModelError, DeviceError) as error:
            chosen = device or profiles or max_batch or plugins or any(by_axis.values())
            if not source.is_onnx or (chosen and not isinstance(error, MissingRange)):
                raise
            source = with_steps(source, Options(steps=check_steps(**steps)))
            fields, text = _declared(source, in_flags(str(error)))
        show(as_json, fields, text)


async def _opened(opening: Any) -> tuple[dict[str, Any], str]:
    async with opening() as pool:
        memory = pool.memory
        fields = {
            "tensors": _tensors(pool.inputs.values(), pool.outputs.values()),
            "metadata": dict(pool.metadata),
            "profiles": [{name: _range(s) for name, s in p.items()} for p in pool.profiles],
            "device": pool.device,
            "device_name": pool.device_name,
            "max_batch": pool.max_batch,
            "batching": dataclasses.asdict(pool.batching),
            "batch_axes": {
                name: signature_of(pool)[name].batch for name in (*pool.inputs, *pool.outputs)
            },
            "buckets": dataclasses.asdict(pool.buckets),
            "graphs": dataclasses.asdict(pool.graphs),
            "memory": vars(memory) | {"per_slot": memory.per_slot, "total": memory.total},
            "not_opened": None,
        }
        _, _, text = str(pool).partition("\n")
        return fields, f"{text}\n{_ON_THE_CPU}" if pool.device == "cpu" else text


def _declared(source: Source, reason: str) -> tuple[dict[str, Any], str]:
    """What the file itself says, for a model that cannot be opened as it stands."""
    graph = onnx_file.outline(source, source.read())
    onnx_file.external_files(source, graph)
    tensors, metadata = onnx_file.declared_tensors(graph), onnx_file.metadata(graph)
    unknown: tuple[str, ...] = (
        "profiles",
        "device",
        "device_name",
        "max_batch",
        "batching",
        "graphs",
        "memory",
    )
    unknown += ("batch_axes", "buckets")
    fields = {"tensors": _tensors(*tensors), "metadata": metadata, **dict.fromkeys(unknown)}
    text = tables.sections(
        ("Tensors", tables.tensor_lines(*tensors)),
        ("Metadata", tables.metadata_lines(metadata)),
        ("Profiles, batching and memory are not known", reason.splitlines()),
    )
    return fields | {"not_opened": reason}, text


def _tensors(inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"index": i, "name": s.name, "direction": way, "dtype": str(s.dtype), "shape": s.shape}
        for i, (way, s) in enumerate(tables.directed(inputs, outputs))
    ]


def _range(spec: InputSpec) -> dict[str, Any]:
    kind = "shape" if spec.min_values is None else "values"
    return {"of": kind, **{end: getattr(spec, f"{end}_{kind}") for end in ("min", "opt", "max")}}
