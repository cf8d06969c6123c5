"""Polling running batches: for their end, and for the moment their inputs have been read."""

import math
from collections.abc import Callable

from asynctrt.execution.batch import Batch
from asynctrt.policy import POLICY
from asynctrt.runtime import clock
from asynctrt.scheduling.pacer import Pacer, Run


class CompletionPoller:
    def __init__(self, inputs_read: Callable[[Batch], None]) -> None:
        self._inputs_read = inputs_read
        self.running: dict[Batch, Run] = {}
        self._reading: dict[Batch, Run] = {}
        self._pacer = Pacer(POLICY)

    def add(self, batch: Batch) -> None:
        # A batch takes longer the more company it has on the GPU.
        kind, now = (batch.launch_shapes, len(self.running)), clock.now()
        self.running[batch] = self._pacer.start(kind, now)
        if batch.reading and not batch.awaits_masks:
            self._reading[batch] = self._pacer.start((*kind, "reading"), now)

    def poll(self, *, alone: bool, may_spin: bool) -> Batch | None:
        """The oldest batch that has ended, which is then forgotten."""
        if self._reading:
            self._poll_reading()
        now = clock.now()
        for batch, run in self.running.items():
            if not batch.slot.done():
                run.running_at = now
                if not (alone and may_spin and not self._reading and self._spin(batch, run)):
                    continue
            del self.running[batch]
            self._reading.pop(batch, None)
            self._pacer.finish(run)
            return batch
        return None

    def next_poll(self, *, alone: bool) -> tuple[float, float]:
        """When, and how long to sleep at a time until then."""
        when = nap = math.inf
        for run in self.running.values():
            if (own := self._pacer.next_poll(run, alone=alone)) < when:
                when, nap = own, POLICY.nap if alone and run.is_short else math.inf
        for run in self._reading.values():
            when = min(when, self._pacer.next_poll(run, alone=False))
        return when, nap

    def clear(self) -> None:
        self.running.clear()
        self._reading.clear()

    def _poll_reading(self) -> None:
        for batch, run in list(self._reading.items()):
            now = clock.now()
            if batch.slot.has_read_inputs():
                self._pacer.finish(self._reading.pop(batch))
                self._inputs_read(batch)
            else:
                run.running_at = now

    def _spin(self, batch: Batch, run: Run) -> bool:
        """Poll without pause while the end is near. Returns whether it came."""
        give_way_at = run.running_at + POLICY.spin_slice
        while self._pacer.next_poll(run, alone=True) <= run.running_at <= give_way_at:
            now = clock.now()
            if batch.slot.done():
                return True
            run.running_at = now
        return False
