"""A Python model's waiting requests, and the batches that its config makes of them."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from asynctrt import RequestCancelledError
from asynctrt.server.calls import Call
from asynctrt.server.jobs import Outcome


class Pending:
    """This is a `Job`."""

    __slots__ = (
        *("_on_end", "arrived", "call", "key", "level", "number", "process"),
        *("queue", "rows", "slot", "started", "timer"),
    )

    def __init__(
        self,
        call: Call,
        rows: int,
        key: Hashable,
        queue: "Queue",
        slot: int,
        on_end: Callable[["Pending", Outcome], None],
    ) -> None:
        """Only requests with equal keys share a batch."""
        self.call, self.rows, self.queue, self.slot = call, rows, queue, slot
        self.level: float = call.priority or math.inf
        self.key = self.level, key
        self._on_end: Callable[[Pending, Outcome], None] | None = on_end
        self.arrived = self.started = time.monotonic()
        self.timer: asyncio.TimerHandle | None = None
        self.process: Any = None
        self.number = 0

    def cancel(self) -> None:
        self.fail(RequestCancelledError())

    def fail(self, error: Exception) -> None:
        self.queue.discard(self)
        if self.process is not None:
            self.process.cancel(self)
        self.end(error)

    def end(self, outcome: Outcome) -> None:
        """For one that no queue or process has any longer."""
        on_end, self._on_end, self.process = self._on_end, None, None
        if self.timer is not None:
            self.timer.cancel()
        if on_end is not None:
            on_end(self, outcome)


class Rules:
    def __init__(self, config: Any) -> None:
        steps = config.sequence_batching
        has_steps = config.HasField("sequence_batching")
        self.has_slots = has_steps and not steps.HasField("oldest")
        """Whether each sequence keeps its place in every batch."""
        own = (
            steps.direct
            if self.has_slots
            else steps.oldest
            if has_steps
            else config.dynamic_batching
        )
        merges = has_steps or config.HasField("dynamic_batching")
        self.most: int = config.max_batch_size if merges else 0
        self.preferred: list[int] = list(getattr(own, "preferred_batch_size", ()))
        self.delay: float = own.max_queue_delay_microseconds / 1e6
        self._ragged = {own.name for own in config.input if own.allow_ragged_batch}

    def key(self, call: Call) -> Hashable:
        if not self.most:
            return None
        return frozenset([(t.name, t.name in self._ragged or t.shape[1:]) for t in call.inputs])


class Queue:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._levels: dict[Any, OrderedDict[Pending, None]] = {}
        self._alike: dict[Any, OrderedDict[Pending, None]] = {}
        self.count = 0

    def all(self) -> list[Pending]:
        return [pending for level in self._levels.values() for pending in level]

    def add(self, pending: Pending, *, is_first: bool = False) -> None:
        for lanes, key in (self._levels, pending.level), (self._alike, pending.key):
            if (lane := lanes.get(key)) is None:
                lane = lanes[key] = OrderedDict()
            lane[pending] = None
            if is_first:
                lane.move_to_end(pending, last=False)
        self.count += 1

    def discard(self, pending: Pending) -> None:
        if pending in self._alike.get(pending.key, ()):
            self._remove([pending])

    def take(self, now: float, *, only_if_full: bool) -> list[Pending] | float:
        """A batch, or else the time until which the oldest request waits for company."""
        rules, leader = self._rules, next(iter(self._levels[min(self._levels)]))
        batch, rows, preferred, is_full = list[Pending](), 0, 0, False
        for pending in self._alike[leader.key]:
            if is_full := bool(batch) and rows + pending.rows > rules.most:
                break
            batch.append(pending)
            rows += pending.rows
            preferred = len(batch) if rows in rules.preferred else preferred
        is_due = now >= leader.arrived + rules.delay
        if preferred and not (is_due and rules.delay):
            del batch[preferred:]
            is_full = is_full or rows >= max(rules.preferred)
        elif not (is_full or rows >= rules.most or is_due):
            return leader.arrived + rules.delay
        if only_if_full and not (is_full or rows >= rules.most):
            return math.inf
        self._remove(batch)
        return batch

    def _remove(self, alike: list[Pending]) -> None:
        for lanes, key in (self._levels, alike[0].level), (self._alike, alike[0].key):
            lane = lanes[key]
            for pending in alike:
                del lane[pending]
            if not lane:
                del lanes[key]
        self.count -= len(alike)
