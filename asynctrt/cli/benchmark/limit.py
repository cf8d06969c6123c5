"""What holds a model's throughput down, decided from the figures of one point."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Verdict: TypeAlias = Literal[
    "gpu", "cpu", "bus", "host_copies", "loop", "callers", "arrivals", "unclear"
]

_AT_THE_CEILING = 0.85
_NEAR_THE_CEILING = 0.6
_AT_THE_BUS = 0.8
_FULL_LOOP = 0.8
_FULL_LOOP_ON_THE_CPU = 0.6  # There, each launch takes the GIL from it.
_MUCH_COPYING = 0.4
# A latency of this many floors is spent waiting for the loop, and not for the device.
_QUEUED = 20
# Padding, and faults in fresh memory, make a real copy up to this much slower than a plain one.
_SLOWEST_COPY = 3
# The pool can copy faster than the plain copy that is timed, and the loop always has other work.
_MOST_COPYING = 0.9


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Rates are in requests a second, and shares are of the time that passed."""

    served: float
    ceiling: float
    bus: float | None
    """None on the CPU."""
    copy_time: float
    """The seconds in which one core copies a request's bytes, in and out."""
    streams_copying: float
    """The share that the mean stream spent on gathering and scattering."""
    loop_busy: float
    cores: float
    """The whole process's, the loop included."""
    latency_in_floors: float
    has_few_callers: bool = False
    """Too few to fill a batch on each stream."""
    kept_up_with_arrivals: bool = False

    @property
    def is_at_the_ceiling(self) -> bool:
        return self.served >= _AT_THE_CEILING * self.ceiling

    @property
    def loop_copying(self) -> float:
        """The copying that the other threads' CPU time cannot account for."""
        elsewhere = max(self.cores - self.loop_busy, 0)
        return min(max(self.served * self.copy_time - elsewhere, 0), _MOST_COPYING * self.loop_busy)

    @property
    def loop_share(self) -> float:
        return self.loop_busy - self.loop_copying

    @property
    def copy_share(self) -> float:
        """Of the loop or of the streams, whichever copying takes more of.

        The pool's timings also hold Python's work for each array, which is the loop's. So they
        count only as far as the bytes explain them.
        """
        explained = _SLOWEST_COPY * self.served * self.copy_time
        return max(self.loop_copying, min(self.streams_copying, explained, 1))

    @property
    def host_copies(self) -> float:
        return self._at_full(self.copy_share)

    @property
    def loop(self) -> float:
        return self._at_full(self.loop_share)

    def _at_full(self, share: float) -> float:
        return self.served / share if share else float("inf")


def decide(seen: Evidence) -> Verdict:
    if seen.is_at_the_ceiling:
        return _device(seen)
    if seen.kept_up_with_arrivals:
        return "arrivals"
    on_cpu = seen.bus is None
    loop_is_full = seen.loop_busy >= _FULL_LOOP or (
        on_cpu and seen.loop_busy >= _FULL_LOOP_ON_THE_CPU and seen.loop < seen.ceiling
    )
    # Polling for a few small batches fills the loop too, but then nothing waits for it.
    if seen.has_few_callers and not (loop_is_full and seen.latency_in_floors >= _QUEUED):
        return "callers"
    if loop_is_full:
        return "loop" if seen.loop <= seen.host_copies else "host_copies"
    if seen.copy_share >= _MUCH_COPYING and seen.host_copies < seen.ceiling:
        return "host_copies"
    # On the CPU the pool takes cores from the model, so the ceiling may be far off.
    is_near = on_cpu or seen.served >= _NEAR_THE_CEILING * seen.ceiling
    if is_near and seen.ceiling <= min(seen.loop, seen.host_copies):
        return _device(seen)
    return "unclear"


def _device(seen: Evidence) -> Verdict:
    if seen.bus is None:
        return "cpu"
    return "bus" if seen.ceiling >= _AT_THE_BUS * seen.bus else "gpu"
