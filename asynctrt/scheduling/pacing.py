"""When to look at a running batch again. Times are in seconds.

Looking without pause costs a core, and a thread that blocks on the event adds hundreds of
microseconds. So the dispatcher sleeps until just before the end that earlier batches of the
same kind lead it to expect. If that batch is the only one running, its caller's latency is
all that matters, and the dispatcher then looks without pause for a short while. Otherwise,
or once the batch is late, it looks at intervals that grow with the time already spent.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

WAKE_EARLY = 120e-6
SPIN_PAST = 100e-6
# Waking from deep sleep costs about 100 us, which is worth a few naps only to a short run.
NAP_BELOW = 3e-3
WAKE_EARLY_FROM_NAP = 50e-6
GLANCE = 25e-6  # The interval near the end of a short run that has company.
SHORTEST_SLEEP = 50e-6
LONGEST_SLEEP = 2e-3
SLEEP_FRACTION = 1 / 16
SAMPLES = 5
MOST_KINDS = 512


@dataclass(slots=True)
class Watch:
    """One running batch. `running_at` is the last time that it was seen unfinished."""

    kind: Hashable
    started: float
    expected: float
    running_at: float

    @property
    def is_short(self) -> bool:
        return self.expected < NAP_BELOW

    def next_look(self, alone: bool) -> float:
        now, is_short = self.running_at, self.is_short
        end = self.started + self.expected
        wake_at = end - (WAKE_EARLY_FROM_NAP if alone and is_short else WAKE_EARLY)
        if now < wake_at:
            return min(wake_at, now + LONGEST_SLEEP)
        if alone and now < end + max(SPIN_PAST, min(self.expected * SLEEP_FRACTION, LONGEST_SLEEP)):
            return now
        if is_short and now < end + SPIN_PAST:
            return now + GLANCE
        sleep = (now - self.started) * SLEEP_FRACTION
        return now + min(max(sleep, SHORTEST_SLEEP), LONGEST_SLEEP)


class Pacer:
    """Learns how long each kind of batch runs."""

    def __init__(self) -> None:
        self._durations: dict[Hashable, deque[float]] = {}
        self._finished: list[Watch] = []

    def watch(self, kind: Hashable, now: float) -> Watch:
        while self._finished:
            self._learn(self._finished.pop())
        samples = sorted(self._durations.get(kind, (0.0,)))
        return Watch(kind, now, samples[len(samples) // 2], now)

    def finish(self, watch: Watch) -> None:
        """Callers are waiting now, so the learning is left until the next batch is running."""
        self._finished.append(watch)

    def _learn(self, watch: Watch) -> None:
        # The time at which the end was noticed includes any oversleeping, so an estimate
        # built on it could only grow. The last sight of the batch running has no such bias.
        # After an oversleep there is no useful sight, and halving finds the new duration.
        duration = max(watch.running_at - watch.started, watch.expected / 2)
        samples = self._durations.pop(watch.kind, None) or deque(maxlen=SAMPLES)
        samples.append(duration)
        self._durations[watch.kind] = samples
        if len(self._durations) > MOST_KINDS:
            del self._durations[next(iter(self._durations))]
