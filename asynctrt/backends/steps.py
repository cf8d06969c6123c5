"""The checked `before=` and `after=`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from asynctrt.errors import ModelError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import identify
from asynctrt.steps import BuiltIn


class OnnxStep:
    """Its file is read once, so that a model that is swapped in later gets the same step."""

    def __init__(self, content: Path | bytes) -> None:
        self._content = content

    def __str__(self) -> str:
        return repr(str(self._content)) if isinstance(self._content, Path) else "given as ONNX"

    @cached_property
    def proto(self) -> Any:
        try:
            source = identify(self._content, hold=True)
            if not source.is_onnx:
                raise ModelError("it is an engine; pass the ONNX that it was built from")
            return onnx_file.with_weights(source, source.read())
        except ModelError as error:
            problem = str(error).replace(f"the model {self}", "it").replace("the model", "it")
            raise ModelError(f"the step {self} cannot be used: {problem}") from None


Chains: TypeAlias = Mapping[str, Sequence[BuiltIn | OnnxStep]]


@dataclass(frozen=True)
class Steps:
    """By a tensor's name or a pattern, in the order in which they run."""

    before: Chains = field(default_factory=dict)
    after: Chains = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(self.before.values()) or any(self.after.values())
