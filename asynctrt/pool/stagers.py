"""Who copies large batches into their slots: the loop, a share at each turn, and helping threads.

All take from the oldest batch first, so batches reach the GPU one by one. A share is never handed
to a thread, which may wait long for the GIL beside a busy loop, but is left for it to take. Each
time a helper takes the GIL it stalls the loop, so it takes many shares and copies them in one call.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic, thread_time

from asynctrt.cuda.device import Device
from asynctrt.cuda.host_copies import HostCopier
from asynctrt.pool import staging
from asynctrt.pool.staging import Share
from asynctrt.pool.threads import Then, Threads
from asynctrt.scheduling.workload import Workload

MOST_HELPERS = 4
SHARES_AT_A_TIME = 16  # For a helper.
LONG_BACKLOG = 5  # In shares.
MOST_OF_THE_LOOP = 0.55  # The rest of a request's work needs the rest of its core.
PATIENCE = 2e-3  # How long the loop then leaves a batch to the helpers, in seconds.


@dataclass(slots=True, eq=False)
class _Staging:
    shares: deque[Share]  # Those that nobody has taken.
    unfinished: int
    is_large: bool
    left_until: float  # When the loop begins on it. Zero, unless that is left to the helpers.
    then: Then
    error: Exception | None = None


class Stagers:
    def __init__(
        self,
        gpu: Device | None,
        come_back: Callable[[Then, object, Exception | None], None],
        patience: float,
    ) -> None:
        self.helpers = Threads(MOST_HELPERS, "asynctrt-stage", patience)
        self.batches: list[_Staging] = []
        self._copier = HostCopier(gpu) if gpu else None
        self._come_back = come_back
        self._workload = Workload()
        self._coming: deque[None] = deque()  # Counts, with no lock, the helpers yet to begin.

    def add(self, shares: Sequence[Share], then: Then) -> None:
        """`then` is called on the loop when every share has ended, with the error of any."""
        is_large = len(shares) * staging.SHARE > staging.LARGE_STAGING
        now = monotonic()
        left_until = now + PATIENCE if self._workload.cores(now) > MOST_OF_THE_LOOP else 0
        self.batches.append(_Staging(deque(shares), len(shares), is_large, left_until, then))
        self._call_helpers(gpu_has_room=False)

    def next_turn(self) -> float:
        return next((batch.left_until for batch in self.batches if batch.shares), math.inf)

    def take_turn(self, *, gpu_has_room: bool) -> None:
        """Do one share if that is due."""
        self._call_helpers(gpu_has_room=gpu_has_room)
        if self.next_turn() <= monotonic() and (taken := self._take(1)):
            batch, shares = taken
            try:
                outcome = _copy(shares, None)
            except BaseException:
                self._end(batch, 1, 0, InterruptedError())
                raise
            self._end(batch, 1, *outcome)

    def abandon(self) -> None:
        """Skip the shares that have not begun. No batch may be launched after this."""
        while taken := self._take(SHARES_AT_A_TIME):
            self._end(taken[0], len(taken[1]), 0, None)

    def close(self) -> None:
        """After `abandon`. Blocks until no helper writes to a slot."""
        self.helpers.join()
        if self._copier:
            self._copier.close()

    def _call_helpers(self, *, gpu_has_room: bool) -> None:
        """They cost more CPU than the loop does, so they are called only at need."""
        waiting = sum([len(batch.shares) for batch in self.batches])
        is_behind = gpu_has_room and waiting > LONG_BACKLOG
        if is_behind or any(batch.is_large or batch.left_until for batch in self.batches):
            wanted = math.ceil(waiting / SHARES_AT_A_TIME) - len(self._coming)
            for _ in range(min(wanted, MOST_HELPERS - self.helpers.unfinished)):
                self._coming.append(None)
                self.helpers.start(self._help)

    def _help(self) -> None:
        self._coming.pop()
        while taken := self._take(SHARES_AT_A_TIME):
            batch, shares = taken
            count, outcome = len(shares), _copy(shares, self._copier)
            shares.clear()  # Once told, a caller may close the mmap that its input lies in.
            self._come_back(partial(self._end, batch, count), *outcome)

    def _take(self, most: int) -> tuple[_Staging, list[Share]] | None:
        """Any thread may call this."""
        for batch in self.batches[:]:
            shares: list[Share] = []
            with suppress(IndexError):
                while len(shares) < most:
                    shares.append(batch.shares.popleft())
            if shares:
                return batch, shares
        return None

    def _end(self, batch: _Staging, shares: int, spent: float, error: Exception | None) -> None:
        self._workload.add(spent)
        batch.unfinished -= shares
        batch.error = batch.error or error
        if not batch.unfinished:
            self.batches.remove(batch)
            batch.then(None, batch.error)


def _copy(shares: Sequence[Share], copier: HostCopier | None) -> tuple[float, Exception | None]:
    """Returns the CPU time that it took, and its error if any."""
    start = thread_time()
    try:
        copies = staging.as_copies(shares) if copier and copier.is_usable() else None
        if not (copier and copies and copier.copy(copies)):
            for targets, sources in shares:
                staging.gather(targets, sources, None)
    except Exception as error:
        return 0, error
    return thread_time() - start, None
