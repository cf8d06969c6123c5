"""The steps of `before=` and `after=`, and the one graph that they make with a model.

Only the outline is edited. The large weights are copied as bytes, or stay in their files.
"""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from asynctrt.errors import ModelError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.spec import matched
from asynctrt.steps import BuiltIn, Photo

_PURPOSE = "adding steps to a model"


class OnnxStep:
    """A step's file is read once, so that a model that is swapped in later gets the same step."""

    def __init__(self, content: Path | bytes) -> None:
        self._content = content

    def __repr__(self) -> str:
        return repr(str(self._content)) if isinstance(self._content, Path) else "given as ONNX"

    @cached_property
    def proto(self) -> Any:
        try:
            if not (source := Source(self._content)).is_onnx:
                raise ModelError("it is an engine; pass the ONNX that it was built from")
            return source.parsed(with_external=True)
        except ModelError as error:
            problem = str(error).replace(f"the model {self}", "it").replace("the model", "it")
            raise ModelError(f"the step {self} cannot be used: {problem}") from None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(onnx_file.serialize(self.proto, _PURPOSE)).hexdigest()


Chains: TypeAlias = Mapping[str, Sequence[BuiltIn | OnnxStep]]
"""By a tensor's name or a pattern, the steps in the order in which they run."""


def with_steps(source: Source, before: Chains, after: Chains) -> Source:
    return source.with_outline(outline_with_steps(source, before, after))


def outline_with_steps(source: Source, before: Chains, after: Chains) -> bytes:
    """For `Source.with_outline`. With no steps, it is empty."""
    if not any([*before.values(), *after.values()]):
        return b""
    if any(isinstance(step, Photo) for chain in before.values() for step in chain):
        raise ModelError("photo is no part of an engine; give it to open_pool or serve, and first")
    if not source.is_onnx:
        raise ModelError(
            f"{source} is an engine, which is built already; before= and after= apply to ONNX, "
            "so give them to the build, and open the engine without them"
        )
    outline = copy.deepcopy(source.outline)
    before = matched("before=", before, [v.name for v in onnx_file.sent_inputs(outline)], "inputs")
    after = matched("after=", after, [value.name for value in outline.graph.output], "outputs")
    problem = f"cannot add the steps to {source}; are it and they valid ONNX?"
    with onnx_file.using_onnx_ir(_PURPOSE, problem):
        from asynctrt.graph.passes.composition import compose

        return onnx_file.serialize(compose(outline, before, after), _PURPOSE)
