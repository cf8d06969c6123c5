"""Polling running batches: for their end, and for the moment their inputs have been read."""

import math
from collections.abc import Callable

from asynctrt.execution.batch import Batch
from asynctrt.runtime import clock
from asynctrt.scheduling.pacing import Pacer, Run
from asynctrt.scheduling.policy import POLICY


class CompletionPoller:
    def __init__(self, inputs_read: Callable[[Batch], None]) -> None:
        self._inputs_read = inputs_read
        self._running: dict[Batch, Run] = {}
        self._reading: dict[Batch, Run] = {}
        self._pacer = Pacer(POLICY)

    def __len__(self) -> int:
        return len(self._running)

    def add(self, batch: Batch) -> None:
        # A batch takes longer the more company it has on the GPU.
        kind, now = (batch.shapes, len(self._running)), clock.now()
        self._running[batch] = self._pacer.start(kind, now)
        if batch.reading:
            self._reading[batch] = self._pacer.start((*kind, "reading"), now)

    def poll(self, *, alone: bool, may_spin: bool) -> Batch | None:
        """The oldest batch that has ended, which is then forgotten."""
        for batch, run in list(self._reading.items()) if self._reading else ():
            now = clock.now()
            if batch.slot.has_read_inputs():
                self._pacer.finish(self._reading.pop(batch))
                self._inputs_read(batch)
            else:
                run.running_at = now
        for batch, run in self._running.items():
            if self._has_ended(batch, run, alone, may_spin and not self._reading):
                del self._running[batch]
                self._reading.pop(batch, None)
                self._pacer.finish(run)
                return batch
        return None

    def next_poll(self, *, alone: bool) -> tuple[float, float]:
        """When, and how long to sleep at a time until then."""
        when = nap = math.inf
        for run in self._running.values():
            if (own := self._pacer.next_poll(run, alone=alone)) < when:
                when, nap = own, POLICY.nap if alone and run.is_short else math.inf
        for run in self._reading.values():
            when = min(when, self._pacer.next_poll(run, alone=False))
        return when, nap

    def clear(self) -> None:
        self._running.clear()
        self._reading.clear()

    def _has_ended(self, batch: Batch, run: Run, alone: bool, may_spin: bool) -> bool:
        now = clock.now()
        give_way_at = now + POLICY.spin_slice
        while not batch.slot.done():
            run.running_at = now
            if not may_spin or now > give_way_at or self._pacer.next_poll(run, alone=alone) > now:
                return False
            now = clock.now()
        return True
