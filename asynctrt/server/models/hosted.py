"""A model that is no pool: Python code, or an ensemble. Its tensors are those of its config."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from asynctrt import (
    Decision,
    Health,
    InputSpec,
    MemoryPlan,
    ModelError,
    RequestCancelledError,
    Statistics,
    Timing,
)
from asynctrt.execution.metrics import Metrics
from asynctrt.server.calls import DTYPES, Answer, Call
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

    async def run(self, call: Call, sequence: Any) -> Answer:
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
            answer = await self._run(call, rows, sequence)
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError)
            tally.count_failure(RequestCancelledError() if is_cancelled else error)
            raise
        finally:
            self._open -= 1
        tally.answered += 1
        return answer

    def statistics(self) -> Statistics:
        timings = {name: Timing(**own) for name, own in self._metrics.timings().items()}
        now = {"queued": self.queued, "in_flight": max(self._open - self.queued, 0)}
        fields: dict[str, Any] = {**self._metrics.counts(), **timings, **now}
        return Statistics(**fields)

    def sequence(self, *, initial: Any) -> AbstractAsyncContextManager[Any]:
        raise Refusal(400, f"model {self.name!r} has no sequences")

    @abstractmethod
    async def _run(self, call: Call, rows: int, sequence: Any) -> Answer: ...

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
        names = {tensor.name for tensor in call.inputs}
        if not self._needed <= names:
            raise Refusal(400, f"model {self.name!r} needs input {min(self._needed - names)!r}")
        if unknown := names.difference(self.inputs):
            problem = f"model {self.name!r} has no input {min(unknown)!r}"
            raise Refusal(400, f"{problem}; its inputs are {list(self.inputs)}")
        if not self.config.max_batch_size:
            return 1
        given = [own for own in call.inputs if own.name in self._needed] or call.inputs[:1]
        if len(rows := {own.shape[0] for own in given}) > 1 or 0 in rows:
            raise Refusal(400, f"the inputs need one number of rows, above 0; not {sorted(rows)}")
        return rows.pop() if rows else 1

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
        shape = (*[-1] * bool(self.config.max_batch_size), *dims)
        return InputSpec(name, DTYPES[datatype], shape, shape, shape, shape)


def _control_type(control: Any) -> str:
    if control.kind == Control.CONTROL_SEQUENCE_CORRID:
        return datatype_of(control.data_type)
    return "INT32" if control.int32_false_true else "FP32" if control.fp32_false_true else "BOOL"
