"""When to poll a running batch again.

Polling without pause costs a core, and a thread that blocks on the event adds hundreds of
microseconds. So the loop sleeps until just before the end that earlier batches of the same kind
lead it to expect, polls closely around that time, and backs off once the batch is late.

A CUDA host callback is no way out, since Python in one can deadlock.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from asynctrt.policy import Policy

MOST_KINDS = 512
_SAMPLES = 5


@dataclass(slots=True)
class Run:
    """One running batch, its expected `end`, and the last time that it was seen unfinished."""

    kind: Hashable
    started: float
    end: float
    running_at: float
    is_short: bool


class Pacer:
    """Learns how long each kind of batch runs."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._durations: dict[Hashable, deque[float]] = {}
        self._finished: list[Run] = []

    def start(self, kind: Hashable, now: float) -> Run:
        while self._finished:
            self._learn(self._finished.pop())
        samples = sorted(self._durations.get(kind, (0.0,)))
        expected = samples[len(samples) // 2]
        return Run(kind, now, now + expected, now, expected < self._policy.nap_below)

    def next_poll(self, run: Run, *, alone: bool) -> float:
        """For a batch that runs `alone`, its caller's latency is all that matters."""
        policy, now, end = self._policy, run.running_at, run.end
        wake_at = end - (
            policy.wake_early_from_nap if alone and run.is_short else policy.wake_early
        )
        if now < wake_at:
            return min(wake_at, now + policy.longest_sleep)
        sleep = min((now - run.started) * policy.backoff, policy.longest_sleep)
        if now < end + policy.watch_past or (alone and now < end + sleep):
            return now if alone else now + policy.close_interval
        return now + max(sleep, 2 * policy.close_interval)

    def finish(self, run: Run) -> None:
        """Callers are waiting now, so the learning is left until the next batch is running."""
        self._finished.append(run)

    def _learn(self, run: Run) -> None:
        # The time at which the end was noticed includes any oversleeping, so an estimate
        # built on it could only grow. The last sight of the batch running has no such bias.
        # After an oversleep there is no useful sight, and halving finds the new duration.
        duration = max(run.running_at - run.started, (run.end - run.started) / 2)
        samples = self._durations.pop(run.kind, None) or deque(maxlen=_SAMPLES)
        samples.append(duration)
        self._durations[run.kind] = samples
        if len(self._durations) > MOST_KINDS:
            del self._durations[next(iter(self._durations))]
