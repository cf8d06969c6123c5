"""Looking at running batches: for their end, and for the moment their inputs have been read."""

import math
from time import monotonic

from asynctrt.pool.batch import Batch
from asynctrt.scheduling.pacing import Pacer, Watch

# How long a step may keep looking at a batch that is about to end, before other tasks get a turn.
_SPIN_SLICE = 100e-6


class Watcher:
    def __init__(self) -> None:
        self.running: dict[Batch, Watch] = {}
        self._reading: dict[Batch, Watch] = {}
        self.is_short = False  # Whether the newest batch is best waited for in naps.
        self._pacer = Pacer()

    def add(self, batch: Batch) -> None:
        # A batch takes longer the more company it has on the GPU.
        kind, now = (batch.shapes, len(self.running)), monotonic()
        self.running[batch] = watch = self._pacer.watch(kind, now)
        self.is_short = watch.is_short
        if batch.in_place:
            self._reading[batch] = self._pacer.watch((*kind, "reading"), now)

    def ended(self, *, alone: bool, may_spin: bool) -> Batch | None:
        """The oldest batch that has ended. Those that are past their inputs release them."""
        if self._reading:
            self._release_inputs()
        for batch, watch in self.running.items():
            if _look(batch, watch, alone, may_spin and not self._reading):
                del self.running[batch]
                self._reading.pop(batch, None)
                self._pacer.finish(watch)
                return batch
        return None

    def next_look(self, *, alone: bool) -> float:
        when = math.inf
        for watch in self.running.values():
            when = min(when, watch.next_look(alone))
        for watch in self._reading.values():
            when = min(when, watch.next_look(False))
        return when

    def clear(self) -> None:
        self.running.clear()
        self._reading.clear()

    def _release_inputs(self) -> None:
        for batch, watch in list(self._reading.items()):
            now = monotonic()
            if batch.slot.has_read_inputs():
                self._pacer.finish(self._reading.pop(batch))
                batch.finish_reading()
            else:
                watch.running_at = now


def _look(batch: Batch, watch: Watch, alone: bool, may_spin: bool) -> bool:
    now = monotonic()
    give_way_at = now + _SPIN_SLICE
    while not batch.slot.done():
        watch.running_at = now
        if not may_spin or now > give_way_at or watch.next_look(alone) > now:
            return False
        now = monotonic()
    return True
