"""A Python model in service: which instance gets which requests, and when."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from asynctrt import Health, OverloadedError, State
from asynctrt.server.calls import Answer, Call, Tensor
from asynctrt.server.jobs import Done, Endings, Job, Outcome
from asynctrt.server.models.config import datatype_of
from asynctrt.server.models.hosted import Hosted
from asynctrt.server.python.process import Process
from asynctrt.server.python.queue import Pending, Queue, Rules
from asynctrt.server.refusals import LostAnswer, Refusal


@dataclass
class _Sequence:
    process: Process
    slot: int
    state: dict[str, Tensor]


class PythonModel(Hosted):
    def __init__(self, name: str, config: Any, count: int, max_queue: int) -> None:
        steps = config.sequence_batching
        self._places = steps.oldest.max_candidate_sequences or max(config.max_batch_size, 1)
        super().__init__(
            name, config, count, count * self._places * config.HasField("sequence_batching")
        )
        self.state = (
            State({own.output_name: own.input_name for own in steps.state}) if steps.state else None
        )
        for own in steps.state:
            kind = datatype_of(own.data_type)
            self.inputs[own.input_name] = self._spec(own.input_name, kind, own.dims)
            self.outputs.setdefault(own.output_name, self._spec(own.output_name, kind, own.dims))
        self._rules, self._max_queue = Rules(config), max_queue
        self._shared, self._processes = Queue(self._rules), list[Process]()
        self._loop = asyncio.get_running_loop()
        self._due: asyncio.Handle | None = None
        self._due_at, self._was_alone = math.inf, False
        self._changed, self._endings = asyncio.Event(), Endings()

    def __repr__(self) -> str:
        return f"<Python model: {self.streams} instances, max_batch={self.max_batch}>"

    @property
    def queued(self) -> int:
        if self.memory.sequences:
            return sum(own.own.count for own in self._processes)
        return self._shared.count

    # Instances

    def add(self, process: Process) -> None:
        process.serve(self._rules, self._ran)
        self._processes.append(process)
        self.health = Health("ok")
        self._notify()
        self._dispatch_by(0)

    def remove(self, process: Process, why: str) -> None:
        self._processes.remove(process)
        begun, later = process.unanswered()
        for pending in reversed(later):
            pending.process = None
            pending.queue.add(pending, is_first=True)
        for pending in (*begun, *process.own.all()):
            pending.fail(Refusal(503, f"instance {process.name!r} {why}; it is being replaced"))
        self._dispatch_by(0)

    def could_not_start(self, why: str) -> None:
        if not self._processes:
            self.health = Health("closed", f"no instance starts: {why}")
            for pending in self._shared.all():
                pending.fail(Refusal(503, self.health.reason))
            self._notify()

    # Sequences

    @asynccontextmanager
    async def sequence(self, *, initial: Mapping[str, Any] | None) -> AsyncIterator[_Sequence]:
        while not (free := [own for own in self._processes if len(own.slots) < self._places]):
            self._check_health()
            await self._changed.wait()
        process = min(free, key=lambda own: len(own.slots))
        process.slots.add(slot := next(n for n in range(self._places) if n not in process.slots))
        specs = [self.inputs[name] for name in self.state.links.values()] if self.state else []
        first = {own.name: _zeros(tuple(map(abs, own.shape)), own.dtype) for own in specs}
        try:
            state = {
                name: Tensor.of(name, own) for name, own in {**first, **(initial or {})}.items()
            }
            yield _Sequence(process, slot, state)
        finally:
            process.slots.remove(slot)
            self._notify()

    def _step(self, call: Call, rows: int, sequence: _Sequence, done: Done) -> Job:
        """A step that may have reached the model cannot be taken back, so its sequence ends."""
        if not sequence.process.is_up:
            raise LostAnswer(Refusal(400, f"instance {sequence.process.name!r} has been replaced"))
        if rows > 1:
            raise Refusal(400, f"a sequence's request has one row, not {rows}")
        links, wanted = self.state.links if self.state else {}, call.outputs
        call.inputs = [own for own in call.inputs if own.name not in sequence.state]
        call.inputs += sequence.state.values()
        call.outputs = wanted | dict.fromkeys(links, 0)

        def ended(outcome: Outcome) -> None:
            if isinstance(outcome, Answer):
                for tensor in outcome.outputs:
                    if name := links.get(tensor.name):
                        sequence.state[name] = replace(tensor, name=name)
                outcome.outputs = [own for own in outcome.outputs if own.name in wanted]
            elif isinstance(outcome, TimeoutError) or not sequence.process.is_up:
                outcome = LostAnswer(outcome)
            done(outcome)

        return self._enter(call, rows, sequence.process.own, sequence.slot, ended)

    def _in_slots(self, batch: list[Pending]) -> list[Call | Pending]:
        """A slot with no step gets a request of zeros, whose controls are all false."""
        by_slot, like = {own.slot: own for own in batch}, batch[0].call
        idle = {
            own.name: [*c.int32_false_true, *c.fp32_false_true, *c.bool_false_true][:1]
            for own in self.config.sequence_batching.control_input
            for c in own.control
        }
        inputs = []
        for tensor in like.inputs if max(by_slot) >= len(batch) else ():
            array = _zeros(tensor.shape, self.inputs[tensor.name].dtype)
            if value := idle.get(tensor.name):
                array.fill(*value)
            inputs.append(Tensor.of(tensor.name, array))
        filler = Call(like.model, like.version, inputs, {})
        return [by_slot.get(slot, filler) for slot in range(max(by_slot) + 1)]

    # Requests

    def _admit(self) -> None:
        self._check_health()
        if self.queued >= self._max_queue:
            self._metrics.tally.overloaded += 1
            raise OverloadedError(f"{self._max_queue:,} requests are waiting already (--max-queue)")

    def _check_health(self) -> None:
        if not (self._processes or self.health):
            raise Refusal(503, self.health.reason)

    def _begin(self, call: Call, rows: int, sequence: Any, done: Done) -> Job:
        if sequence is not None:
            return self._step(call, rows, sequence, done)
        return self._enter(call, rows, self._shared, 0, done)

    def _enter(self, call: Call, rows: int, queue: Queue, slot: int, done: Done) -> Job:
        key, left = self._rules.key(call), call.time_left()
        queue.add(pending := Pending(call, rows, key, queue, slot, partial(self._left, done)))
        if left is not None:
            pending.timer = self._loop.call_later(left, pending.fail, TimeoutError())
        if self._was_alone and self._open == 1 and self._due is None:
            self._dispatch()
        else:
            self._dispatch_by(0)
        self._was_alone = self._open == 1
        return pending

    def _left(self, done: Done, pending: Pending, outcome: Outcome) -> None:
        if type(outcome) is Answer:
            self._answered(pending.arrived, pending.started)
        self._endings.add(done, outcome)

    def _dispatch_by(self, when: float) -> None:
        """Not at once, so that the requests that have arrived together share a batch."""
        if when < self._due_at:
            if self._due is not None:
                self._due.cancel()
            self._due_at, loop = when, self._loop
            left = when - time.monotonic()
            self._due = (
                loop.call_later(left, self._dispatch) if when else loop.call_soon(self._dispatch)
            )

    def _dispatch(self) -> None:
        self._due, self._due_at, now = None, math.inf, time.monotonic()
        ready = sorted(
            (own for own in self._processes if own.is_up), key=lambda own: len(own.batches)
        )
        while ready := [own for own in ready if own.has_room and self._feed(own, now)]:
            pass

    def _feed(self, process: Process, now: float) -> bool:
        if not (queue := process.own if self.memory.sequences else self._shared).count:
            return False
        if not isinstance(batch := queue.take(now, only_if_full=bool(process.batches)), list):
            self._dispatch_by(batch)
            return False
        for pending in batch:
            pending.started = now
        process.start(batch, self._in_slots(batch) if self._rules.has_slots else list(batch))
        self._metrics.launched(sum(own.rows for own in batch), now)
        return True

    def _ran(self, seconds: float) -> None:
        self._metrics.ran([0, 0, seconds, seconds])
        if self.queued:
            self._dispatch_by(0)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()


def _zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return np.full(shape, b"" if dtype.hasobject else 0, dtype)
