"""Which slots are free and which are busy, and which of them the next batch gets."""

import math
from bisect import insort
from collections.abc import Callable, Hashable
from time import monotonic

from asynctrt.backends.protocol import Slot
from asynctrt.pool.batch import Batch
from asynctrt.pool.job import Job
from asynctrt.pool.serving import Served
from asynctrt.pool.watchdog import Watchdog
from asynctrt.scheduling.portions import (
    FEEDING_HOLD,
    LONGEST_HOLD,
    most_abreast,
    portion,
    should_hold,
)
from asynctrt.scheduling.queue import BatchQueue, Part


class Slots:
    def __init__(self, served: Served, watchdog: float) -> None:
        self.watchdog = Watchdog(watchdog)
        self.busy: dict[Batch, None] = {}  # The oldest first.
        self._last_start = -math.inf
        self._running_rows = 0
        self._on_drained: Callable[[], None] | None = None
        self.switch(served)

    def switch(self, served: Served, on_drained: Callable[[], None] | None = None) -> None:
        """Use this model's slots from now on. Call `on_drained` when no other's is busy."""
        self.served = served
        # The first free slot is taken, from the end of this list. TensorRT-RTX gives its
        # specialised kernels only to the first slot, which is 8% faster at batch 1.
        twins = served.backend.twins
        self.free = [*served.backend.slots, *twins.values()][::-1]
        self._rank = {slot: rank for rank, slot in enumerate(self.free)}
        self._twins = {**twins, **{twin: slot for slot, twin in twins.items()}}
        self.streams = len(served.backend.slots)  # On all the devices.
        self.full = served.backend.profiles.max_rows
        self._names = [spec.name for spec in served.backend.outputs]
        self._on_drained = on_drained
        self._note_drained()

    def next_for(self, queue: BatchQueue[Job], *, only_cut: bool, eager: bool) -> Slot | None:
        """A free slot that the queue has work for.

        It is the first on an idle stream, unless the GPU is crowded and the caller is not `eager`.
        Failing that, a full batch may go behind the oldest that is running. Streams that share a
        GPU tend to end together, and would all wait for the host.
        """
        if not (queue.count and self.free):
            return None
        if eager or only_cut or not self._is_crowded(queue.rows):
            for slot in reversed(self.free):
                if self._is_idle(slot) and queue.offers(slot.place, only_cut=only_cut):
                    return slot
        if queue.rows >= self.full:
            for batch in self.busy:
                twin = self._twins.get(batch.slot)
                if batch in self.watchdog.stuck:
                    continue
                if twin in self.free and queue.offers(twin.place, only_cut=only_cut):
                    return twin
        return None

    def has_idle_stream(self) -> bool:
        return any(map(self._is_idle, self.free))

    def held_until(self, waiting: int, *, feeding: bool, staging: bool) -> float:
        """Until when these rows should wait for more, although a stream may be idle."""
        if waiting >= self.full:
            return 0
        if feeding:
            return math.inf if self.busy else self._last_start + FEEDING_HOLD
        shares_waves = self.served.backend.ways > 1
        if staging or (shares_waves and should_hold(waiting, self._running_rows, len(self.busy))):
            return self._last_start + LONGEST_HOLD
        return 0

    def portion(self, waiting: int, key: Hashable) -> float:
        """The rows that are enough for the next batch."""
        served = self.served
        sizes = served.padding.sizes.get(key, ())
        return portion(waiting, self._running_rows, sizes, served.backend.ways)

    def occupy(self, slot: Slot, parts: list[Part[Job]]) -> Batch:
        batch = Batch(parts, slot, self.served.padding, self._names)
        self.free.remove(slot)
        self.busy[batch] = None
        self._last_start = batch.started
        self.watchdog.watch(batch, batch.started)
        self._running_rows += batch.size
        return batch

    def release(self, batch: Batch) -> None:
        del self.busy[batch]
        self._running_rows -= batch.size
        self.watchdog.forget(batch)
        if (twin := self._twins.get(batch.slot)) is not None:
            for behind in self.busy:
                if behind.slot is twin:  # Its own run begins only now.
                    self.watchdog.forget(behind)
                    self.watchdog.watch(behind, monotonic())
        if batch.slot in self._rank:
            insort(self.free, batch.slot, key=self._rank.__getitem__)
        else:
            self._note_drained()

    def clear(self) -> tuple[list[Batch], float]:
        """Start nothing more. Returns what may be running, and by when it should have ended."""
        running = sorted(self.busy, key=self.watchdog.stuck.__contains__)
        deadline, in_use = self.watchdog.clear(), {batch.slot for batch in running}
        if deadline and any(self._twins.get(slot) in in_use for slot in in_use):
            deadline += self.watchdog.limit
        self.busy, self.free, self._rank, self._twins = {}, [], {}, {}
        self._on_drained = None
        return running, deadline

    def _is_crowded(self, waiting: int) -> bool:
        heavy = self.served.backend.heavy
        if heavy is None or self.watchdog.stuck:
            return False
        most = most_abreast(waiting + self._running_rows, self.full)
        if most > len(self.busy):
            return False
        running = {batch.slot for batch in self.busy if batch.shapes == heavy}
        behind = sum(self._twins.get(slot) in running for slot in running) // 2
        return len(running) - behind >= most

    def _is_idle(self, slot: Slot) -> bool:
        return slot not in self._twins or self._twins[slot] in self.free

    def _note_drained(self) -> None:
        if self._on_drained and all(batch.slot in self._rank for batch in self.busy):
            on_drained, self._on_drained = self._on_drained, None
            on_drained()
