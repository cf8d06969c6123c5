"""What a pool shows of itself, from its stages as they are now. Any thread may read it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from asynctrt.cuda.device import Device
from asynctrt.planning.tuning import DEFAULT_MAX_BATCH, as_asked
from asynctrt.policy import POLICY
from asynctrt.pool.collation import Collator
from asynctrt.pool.runner import Runner
from asynctrt.pool.stage import OpenStage
from asynctrt.spec import Decision, InputSpec, MemoryPlan, Stage, TensorSpec

UNDECIDED = Decision(False, "that is decided at the first request")

_NO_MEMORY = MemoryPlan(
    weights=None, activations=None, buffers=0, contexts=0, pinned=0, streams=0, limit=None
)
_WINDOW = 12 * DEFAULT_MAX_BATCH  # As for four streams, each with two slots.


class Summary:
    def __init__(
        self, root: OpenStage, gpus: Sequence[Device], collator: Collator | None = None
    ) -> None:
        self._collator = collator
        self._root, self._stages, self.gpus = root, list(root.all()), gpus
        self._runners = root.runners()
        self._whole = root.engines[0].runner if root.engines else None
        self.only = None if collator else self._whole
        """The runner that has the whole model, if one does."""
        leading = [stage for stage in self._stages if stage.on_gpu] or self._stages
        runners = (engine.runner for stage in leading for engine in stage.engines)
        heaviest = max(runners, key=_weights, default=None)
        self.main = self._whole or heaviest
        """The one that speaks for the pool."""
        known = {n: spec for runner in self._runners[::-1] for n, spec in runner.inputs.items()}
        self._inputs = MappingProxyType(
            {
                t.name: known.get(t.name)
                or InputSpec(t.name, t.dtype, *[t.shape] * 4, t.axis_names)  # type: ignore[call-arg, arg-type]
                for t in root.contents.inputs
            }
        )
        self._outputs = MappingProxyType(
            {t.name: TensorSpec(t.name, t.dtype, t.shape) for t in root.contents.outputs}
        )

    @property
    def inputs(self) -> Mapping[str, InputSpec]:
        own = self._collator or self._whole
        return own.inputs if own else self._inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        outputs = self._whole.outputs if self._whole else self._outputs
        if self._collator is None:
            return outputs
        return MappingProxyType({n: s for n, s in outputs.items() if n not in self._collator.notes})

    @property
    def profiles(self) -> tuple[Mapping[str, InputSpec], ...]:
        if (only := self.only) is None:
            return (self.inputs,)
        return tuple(only.as_declared(profile.inputs) for profile in as_asked(only.profiles))

    @property
    def metadata(self) -> Mapping[str, Any]:
        own = self._whole.dispatcher.model.backend if self._whole else self._root.contents
        return {**own.metadata, **(self._collator.metadata if self._collator else {})}

    @property
    def takes_rows(self) -> bool:
        """Whether any number of items may be the rows of one request, first in each tensor."""
        return all(stage.engines for stage in self._stages) and all(
            runner.checker.batching
            and runner.profiles.findings.splitting.allows
            and not any(runner.profiles.findings.batch_axes.values())
            for runner in self._runners
        )

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(map(str, self.gpus)) or ("cpu",)

    @property
    def device_name(self) -> str:
        return self.main.dispatcher.model.backend.device_name if self.main else self.gpus[0].name

    @property
    def max_batch(self) -> int:
        return (
            self.main.profiles.max_rows
            if self.main
            else self._root.options.max_batch or DEFAULT_MAX_BATCH
        )

    @property
    def window(self) -> int:
        """A map's, in rows: a batch for each slot, and one waiting for each stream."""
        ahead = 2 * POLICY.collated_ahead if self._collator else 0
        each = (
            sum(len(slots) + 1 for _, slots in runner.dispatcher.model.streams)
            * runner.profiles.max_rows
            for runner in ([self._whole] if self._whole else self._runners)
        )
        return sum(each) + _WINDOW * (self.main is None) + ahead

    @property
    def memory(self) -> MemoryPlan:
        """Other engines count as the main one's reserve."""
        if self.main is None:
            return replace(_NO_MEMORY, limit=self._root.options.memory_limit)
        plan = self.main.dispatcher.model.backend.memory
        others = [
            runner for runner in self._runners if runner is not self.main and runner.checker.gpus
        ]
        if self._whole and not others:
            return plan
        reserve = plan.reserve + sum(own.dispatcher.model.backend.memory.total for own in others)
        return replace(plan, reserve=reserve, limit=self._root.options.memory_limit)

    @property
    def stages(self) -> tuple[Stage, ...]:
        first = (self._collator.stage,) if self._collator else ()
        return (*first, *map(self._described, self._stages))

    def _described(self, stage: OpenStage) -> Stage:
        runner = next((engine.runner for engine in stage.engines), None)
        return Stage(
            device=self.devices[0] if stage.on_gpu or (runner and runner.checker.gpus) else "cpu",
            runtime="TensorRT" if stage.on_gpu else "ONNX Runtime",
            operators=MappingProxyType(stage.contents.operators),
            batching=runner.checker.batching if runner else UNDECIDED,
            reason=stage.reason,
        )


def _weights(runner: Runner) -> int:
    return runner.dispatcher.model.backend.memory.weights or 0
