"""A model that is no pool: Python code, or an ensemble. Its tensors are those of its config."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from asynctrt import (
    Decision,
    Health,
    InputSpec,
    MemoryPlan,
    ModelError,
    Statistics,
    Timing,
)
from asynctrt.execution.metrics import Metrics
from asynctrt.server.calls import DTYPES, Call
from asynctrt.server.jobs import Done, Job, Outcome
from asynctrt.server.models.config import FILE_NAME, datatype_of
from asynctrt.server.refusals import Refusal
from asynctrt.server.schema import Control


class Hosted(ABC):
    """It is `Described`, and takes whole calls."""

    devices: tuple[str, ...] = ("cpu",)
    health = Health("ok")

    def __init__(self, name: str, config: Any, streams: int, sequences: int = 0) -> None:
        self.name, self.config, self.streams = name, config, streams
        self.metadata: Mapping[str, Any] = {}
        self._has_rows = bool(config.max_batch_size)
        self.max_batch: int = max(config.max_batch_size, 1)
        self.batching = Decision(config.HasField("dynamic_batching"), "its config says so")
        self.is_decoupled: bool = config.model_transaction_policy.decoupled
        self.memory = MemoryPlan(
            **dict.fromkeys(("weights", "activations", "buffers", "contexts", "pinned"), 0),
            streams=streams,
            limit=None,
            sequences=sequences,
        )
        steps = config.sequence_batching
        self.inputs = self._specs(config.input) | {
            own.name: self._spec(own.name, _control_type(own.control[0]), [1])
            for own in steps.control_input
            if own.control
        }
        self.outputs = self._specs(config.output)
        self._needed = {own.name for own in config.input if not own.optional}
        self._metrics, self._open = Metrics(), 0

    @property
    def queued(self) -> int:
        return 0

    def begin(self, call: Call, sequence: Any, done: Done) -> Job:
        tally = self._metrics.tally
        try:
            rows = self._rows_of(call)
        except Refusal:
            tally.invalid += 1
            raise
        self._admit()
        tally.requests += 1
        self._open += 1
        try:
            return self._begin(call, rows, sequence, partial(self._ended, done))
        except Exception as error:
            self._ended(lambda _: None, error)
            raise

    def statistics(self) -> Statistics:
        timings = {name: Timing(**own) for name, own in self._metrics.timings().items()}
        now = {"queued": self.queued, "in_flight": max(self._open - self.queued, 0)}
        fields: dict[str, Any] = {**self._metrics.counts(), **timings, **now}
        return Statistics(**fields)

    def sequence(self, *, initial: Any) -> AbstractAsyncContextManager[Any]:
        raise Refusal(400, f"model {self.name!r} has no sequences")

    @abstractmethod
    def _begin(self, call: Call, rows: int, sequence: Any, done: Done) -> Job: ...

    def _ended(self, done: Done, outcome: Outcome) -> None:
        self._open -= 1
        if isinstance(outcome, Exception):
            self._metrics.tally.count_failure(outcome)
        else:
            self._metrics.tally.answered += 1
        done(outcome)

    def _admit(self) -> None:  # noqa: B027 - An ensemble has no queue of its own.
        pass

    def _answered(self, arrived: float, started: float) -> None:
        self._metrics.timed(time.monotonic(), [arrived], [started])

    def _rows_of(self, call: Call) -> int:
        if self.is_decoupled and not call.more:
            raise Refusal(
                501,
                f"model {self.name!r} has a decoupled transaction policy; use a gRPC stream",
            )
        rows, needed, has_rows = 0, 0, self._has_rows
        for tensor in call.inputs:
            if tensor.name not in self.inputs:
                problem = f"model {self.name!r} has no input {tensor.name!r}"
                raise Refusal(400, f"{problem}; its inputs are {list(self.inputs)}")
            needed += tensor.name in self._needed
            own = tensor.shape[0] if has_rows else 1
            if own != (rows := rows or own) or not own:
                raise Refusal(
                    400, f"input {tensor.name!r} has {own} rows; each needs {rows or 'some'}"
                )
        if needed < len(self._needed):
            missing = min(self._needed.difference(own.name for own in call.inputs))
            raise Refusal(400, f"model {self.name!r} needs input {missing!r}")
        return rows or 1

    def _specs(self, tensors: Iterable[Any]) -> dict[str, InputSpec]:
        return {
            own.name: self._spec(
                own.name,
                datatype_of(own.data_type),
                own.reshape.shape if own.HasField("reshape") else own.dims,
            )
            for own in tensors
        }

    def _spec(self, name: str, datatype: str, dims: Iterable[int]) -> InputSpec:
        if datatype not in DTYPES:
            raise ModelError(f"{FILE_NAME}: {name!r} needs a data_type")
        shape = (*[-1] * self._has_rows, *dims)
        return InputSpec(name, DTYPES[datatype], shape, shape, shape, shape)


def _control_type(control: Any) -> str:
    if control.kind == Control.CONTROL_SEQUENCE_CORRID:
        return datatype_of(control.data_type)
    return "INT32" if control.int32_false_true else "FP32" if control.fp32_false_true else "BOOL"
