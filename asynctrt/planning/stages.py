"""A stage as it is planned: a part of the graph, where it runs, and the options for it."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.graph.steps import with_steps
from asynctrt.options import Options
from asynctrt.planning.axis_names import terms
from asynctrt.policy import POLICY
from asynctrt.spec import Array, DeclaredTensor

T = TypeVar("T")


class Cut(NamedTuple):
    """A stage, as the cache keeps it."""

    outline: bytes
    """For `Source.with_outline`."""
    on_gpu: bool
    reason: str
    when: tuple[str, bool] | None = None
    """An input, and the value that it has in the requests that pass through this stage."""


class Contents(NamedTuple):
    """What a graph says of itself. An engine file says nothing."""

    inputs: Sequence[DeclaredTensor] = ()
    outputs: Sequence[DeclaredTensor] = ()
    names: Sequence[str] = ()
    """The inputs', with those that have defaults."""
    operators: Mapping[str, int] = {}
    metadata: Mapping[str, Any] = {}

    @classmethod
    def of(cls, source: Source) -> "Contents":
        if not source.is_onnx:
            return cls()
        graph = source.outline.graph
        operators = Counter(node.op_type for node in graph.node if node.op_type != "Constant")
        names = [value.name for value in graph.input]
        return cls(*source.tensors(), names, dict(operators.most_common()), source.metadata)


@dataclass(frozen=True)
class StagePlan:
    source: Source
    options: Options
    reason: str
    when: tuple[str, bool] | None = None
    constants: Mapping[str, Array] = field(default_factory=dict)
    """Outputs that need no run. They have no rows, and would keep the others from batching."""
    depth: int = 0
    """How many splits have led to it."""

    @property
    def on_gpu(self) -> bool:
        return self.options.device != ("cpu",)

    def with_steps(self) -> "StagePlan":
        """Blocks."""
        return self.of(with_steps(self.source, self.options.before, self.options.after))

    def of(self, source: Source) -> "StagePlan":
        """For a source that has its steps in it."""
        return replace(self, source=source, options=replace(self.options, before={}, after={}))

    def divided(self, cuts: Sequence[Cut]) -> list["StagePlan"]:
        """The source has its steps in it."""
        options, plans = self.options, list[StagePlan]()
        sources = [self.source.with_outline(cut.outline) for cut in cuts]
        sizes = [len(source.data) for source, cut in zip(sources, cuts, strict=True) if cut.on_gpu]
        spare = (options.memory_limit or 0) - sum(sizes)
        for source, cut in zip(sources, cuts, strict=True):
            source, constants = _without_constants(source) if cut.when else (source, {})
            own = _options_for(source, options)
            if not cut.on_gpu:
                own = on_onnx_runtime(own)
            elif options.memory_limit:
                own = replace(own, memory_limit=max(len(source.data) + spare // len(sizes), 1))
            if not cut.when:  # The user's word on the model's rows says nothing of a stage's.
                is_first = cut.on_gpu and not any(plan.on_gpu for plan in plans)
                own = replace(
                    own,
                    batching=False if options.batching is False else None,
                    max_batch=options.max_batch if is_first else None,
                )
            plans.append(StagePlan(source, own, cut.reason, cut.when, constants, self.depth + 1))
        return plans


def on_onnx_runtime(options: Options) -> Options:
    """For what falls back from a GPU. With a `memory_limit` it keeps off that GPU, where ONNX
    Runtime would allocate what no plan foresees."""
    gpu = None if options.memory_limit else int(options.device[0].partition(":")[2] or 0)
    streams = max(min((os.cpu_count() or 1) // 2, POLICY.fallback_streams), 2)
    return replace(
        options,
        device=("cpu",),
        streams=streams,
        memory_limit=None,
        max_queue=None,
        takes_any_size=True,
        beside_gpu=gpu,
    )


def among(given: Mapping[str, T], names: Sequence[str]) -> dict[str, T]:
    """The entries whose keys, which may be patterns, match any of the names."""
    return {
        key: value
        for key, value in given.items()
        if any(name == key or fnmatchcase(name, key) for name in names)
    }


def axis_names(source: Source) -> list[str]:
    axes = [name for tensor in source.tensors()[0] for name in tensor.axis_names]
    return list(filter(None, [*axes, *(term for axis in axes for term in terms(axis))]))


def _options_for(source: Source, options: Options) -> Options:
    inputs, outputs = ([tensor.name for tensor in own] for own in source.tensors())
    profiles = tuple(filter(None, (among(own, inputs) for own in options.profiles or ())))
    buckets = options.buckets
    if buckets:
        pad = among(buckets.pad or {}, inputs)
        trim = buckets.trim and among(buckets.trim, outputs)
        buckets = replace(buckets, pad=pad, trim=trim or None) if pad else None
    return replace(
        options,
        shapes=among(options.shapes or {}, inputs) or None,
        profiles=profiles or None,
        axes=among(options.axes, axis_names(source)),
        batch_axes=among(options.batch_axes, inputs + outputs),
        buckets=buckets,
        max_queue=None,
    )


def _without_constants(source: Source) -> tuple[Source, dict[str, Array]]:
    onnx = onnx_file.require("onnx", "reading ONNX")
    outline = onnx.ModelProto()
    outline.CopyFrom(source.outline)
    literals = {}
    for node in outline.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            literals[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in literals:
            literals[node.output[0]] = literals[node.input[0]]
    outputs = list(outline.graph.output)
    found = {
        v.name: onnx.numpy_helper.to_array(literals[v.name]) for v in outputs if v.name in literals
    }
    if len(found) in (0, len(outputs)):
        return source, {}
    outline.graph.ClearField("output")
    outline.graph.output.extend(value for value in outputs if value.name not in found)
    return source.with_outline(outline.SerializeToString()), found
