"""All that will be built and served for one model, as a frozen value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from asynctrt.cache import digest_of
from asynctrt.findings import Findings, Tuning
from asynctrt.graph.rewriter import Rewriter
from asynctrt.graph.source import Source, file_digest
from asynctrt.options import Options
from asynctrt.planning.choices import Choice, choices
from asynctrt.planning.engine_name import findings_of_engine
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.ranges import resolve_profiles
from asynctrt.planning.tables import table
from asynctrt.planning.tuning import FULL_PROFILE, ONE_ROW_PROFILE, with_rows
from asynctrt.spec import DeclaredTensor, InputSpec, Shapes, TensorSpec

_RECIPE = 5  # Raise this when the same plan would be built into another engine.


@dataclass(frozen=True)
class Plan:
    """An engine file shows nothing until a GPU has loaded it, so its plan waits for `of_engine`."""

    source: Source
    """With the steps of `before=` and `after=` in it."""
    options: Options
    findings: Findings
    inputs: Sequence[DeclaredTensor]
    """As they are after the rewrites."""
    compiles_largest_first: bool = False
    """Otherwise the opt shapes come first. TensorRT-RTX reuses what it compiles for those."""

    def __str__(self) -> str:
        return "\n".join(table(self.choices))

    @property
    def choices(self) -> list[Choice]:
        return choices(self.profiles, self.options, is_onnx=self.source.is_onnx)

    @cached_property
    def profiles(self) -> Profiles:
        """Those that any launch may use."""
        resolved = self._resolved
        if self.one_row is None:
            return resolved
        numbered = {n: own.inputs for n, own in resolved.numbered.items() if n != ONE_ROW_PROFILE}
        if self.source.is_onnx and self.findings.tuning.full_profile:
            rows = resolved.max_rows
            numbered[FULL_PROFILE] = with_rows(numbered[0], resolved.signature, rows, rows)
        return Profiles(numbered, self.findings)

    @property
    def one_row(self) -> Shapes | None:
        """The shapes of the profile that is only for a row that runs alone, if there is one."""
        if not self.findings.tuning.one_row_profile:
            return None
        if self.source.is_onnx:
            return self._resolved.widest.tuned(1)
        profile = self._resolved.numbered.get(ONE_ROW_PROFILE)
        return profile.opt if profile else None

    @property
    def built_profiles(self) -> list[Sequence[InputSpec]]:
        """The first keeps the whole range, for any other program that runs the engine."""
        built: list[Sequence[InputSpec]] = [profile.inputs for profile in self.profiles]
        if self.one_row:
            built.insert(ONE_ROW_PROFILE, with_rows(built[0], self.profiles.signature, 1))
        return built

    @property
    def metadata(self) -> dict[str, Any]:
        """What stands before an engine wins over what the engine remembers."""
        own, found = self.source.metadata, self.findings.metadata
        return {**own, **found} if self.source.is_onnx else {**found, **own}

    @property
    def is_plainest(self) -> bool:
        """Whether nothing in it is there only to make batches faster."""
        is_changed = self.findings.edits.freed or self.findings.tuning != Tuning()
        return not (self.source.is_onnx and is_changed)

    @property
    def is_checked(self) -> bool:
        """Whether its engine is to be compared, and there is a graph or a sketch to do that by."""
        return self.options.check and (self.source.is_onnx or bool(self.findings.sketches))

    @cached_property
    def digest(self) -> str:
        """Plans with the same digest give the same engine."""
        return digest_of(
            _RECIPE,
            self.source.digest,
            self.findings.edits,
            [list(map(vars, specs)) for specs in self.built_profiles],
            self.options.having("engine"),
            list(map(file_digest, self.options.plugins)),
        )

    def rewriter(self, *, for_gpu: bool) -> Rewriter:
        return Rewriter(self.findings, self.options.precision, for_gpu=for_gpu)

    def as_declared(self, inputs: Sequence[DeclaredTensor]) -> "Plan":
        """TensorRT has the last word on the inputs' order and types, and on shape tensors."""
        own = {tensor.name: tensor for tensor in self.inputs}
        told = [
            replace(own.get(t.name, t), dtype=t.dtype, is_shape_tensor=t.is_shape_tensor)
            for t in inputs
        ]
        return self if told == self.inputs else replace(self, inputs=told)

    def of_engine(
        self, name: str, inputs: Sequence[DeclaredTensor], outputs: Sequence[TensorSpec]
    ) -> "Plan":
        findings = findings_of_engine(name, inputs, outputs, self.options)
        return replace(self, findings=findings, inputs=inputs)

    @cached_property
    def _resolved(self) -> Profiles:
        return resolve_profiles(self.inputs, self.options, self.findings)
