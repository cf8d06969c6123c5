"""Giving a source its steps, so that whatever reads it afterwards sees one model.

Only the outline is parsed. The large weights are copied as bytes, or stay in their files.
"""

import hashlib
from dataclasses import replace
from typing import Any

from asynctrt.backends.naming import matched
from asynctrt.backends.options import Options
from asynctrt.backends.steps import Chains, OnnxStep
from asynctrt.cache import cache_for_graph, entry_name
from asynctrt.errors import AsyncTRTError, ModelError
from asynctrt.graph import onnx_file
from asynctrt.graph.protobuf import with_weights_from, without_weights
from asynctrt.graph.source import Source

_RECIPE = 1  # Raise this when the same model and steps would be composed into another graph.
_PURPOSE = "adding steps to a model"


def with_steps(source: Source, options: Options) -> Source:
    if not options.steps or source.has_steps:
        return source
    if not source.is_onnx:
        raise ModelError(
            f"{source} is an engine, which is built already; before= and after= apply to ONNX, "
            "so give them to the build, and open the engine without them"
        )
    data = source.read()
    outline = onnx_file.parse(source, slim := without_weights(data))
    onnx_file.external_files(source, outline)
    inputs = [value.name for value in onnx_file.sent_inputs(outline)]
    outputs = [value.name for value in outline.graph.output]
    before = matched("before=", options.steps.before, inputs, "inputs")
    after = matched("after=", options.steps.after, outputs, "outputs")

    cache = cache_for_graph(options, outline)
    name = entry_name("steps", _RECIPE, _digest(slim), _keys(before), _keys(after))
    if cache and (entry := cache.read(name)):
        composed = entry[1]
    else:
        composed = _composed(source, outline, before, after)
        if cache:
            cache.write(name, {}, composed)
    return replace(source, held=with_weights_from(data, composed), has_steps=True)


def _composed(source: Source, outline: Any, before: Chains, after: Chains) -> bytes:
    onnx_file.require("onnx_ir", _PURPOSE)
    from asynctrt.graph.passes.composition import Parsed, Step, compose

    def parsed(chains: Chains) -> dict[str, list[Step]]:
        return {
            name: [Parsed(str(s), s.proto) if isinstance(s, OnnxStep) else s for s in chain]
            for name, chain in chains.items()
        }

    try:
        return onnx_file.serialize(compose(outline, parsed(before), parsed(after)), _PURPOSE)
    except (AsyncTRTError, MemoryError):
        raise
    except Exception as error:  # onnx-ir has no one class for a malformed graph.
        raise ModelError(
            f"cannot add the steps to {source}; are it and they valid ONNX? {error}"
        ) from error


def _keys(chains: Chains) -> dict[str, list[str]]:
    return {
        name: [
            _digest(onnx_file.serialize(s.proto, _PURPOSE)) if isinstance(s, OnnxStep) else repr(s)
            for s in chain
        ]
        for name, chain in chains.items()
    }


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
