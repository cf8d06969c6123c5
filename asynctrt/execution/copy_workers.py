"""Who gathers a batch: the event loop if that is quick, and otherwise threads."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from time import thread_time

from asynctrt.admission.conversion import copy_cost
from asynctrt.cuda.device import Device
from asynctrt.cuda.host_copies import HostCopier
from asynctrt.execution.batch import Batch
from asynctrt.execution.gather import Piece, as_bytes, copy, divided, gather, pieces
from asynctrt.runtime import clock
from asynctrt.runtime.failures import attempt
from asynctrt.runtime.threads import Post, Threads
from asynctrt.scheduling.policy import POLICY

_DEAREST_ELEMENT = 64  # In `copy_cost`: eight bytes, strided.


class CopyWorkers:
    def __init__(self, gpu: Device | None, post: Post, patience: float) -> None:
        self.threads = Threads(POLICY.copy_workers, "asynctrt-copy", patience)
        self._copier = HostCopier(gpu) if gpu else None
        self._post = post
        self._spent = self._spent_at = 0.0  # Recent CPU time in copying, which fades.

    def gather(self, batch: Batch, then: Callable[[Exception | None], None]) -> None:
        """`then` is called on the loop, once nothing reads the batch's host inputs."""
        is_tiny = sum(map(math.prod, batch.shapes)) * _DEAREST_ELEMENT <= POLICY.small_copy
        cost, needs_thread = 0 if is_tiny else copy_cost(chain.from_iterable(batch.sources)), False
        if batch.computed:
            cost *= POLICY.conversion_cost
            needs_thread = any(r.produced and not r.in_place for r in batch.computed)
        if not needs_thread and cost <= POLICY.small_copy:
            return then(attempt(gather, batch)[1])
        if not needs_thread and cost <= POLICY.large_copy and self._load() < POLICY.copy_load:
            began = thread_time()
            _, error = attempt(gather, batch)
            self._spend(thread_time() - began)
            return then(error)
        work, error = attempt(pieces, batch)
        if error is not None or not work:
            return then(error)
        count = min(max(math.ceil(cost / POLICY.copy_piece), 1), POLICY.copy_workers)
        lists = divided(work, count)
        outcomes: list[Exception | None] = []

        def copied(spent: float | None, error: Exception | None) -> None:
            self._spend(spent or 0)
            outcomes.append(error)
            if len(outcomes) == len(lists):
                then(next((error for error in outcomes if error is not None), None))

        work = None
        for some in lists:
            self.threads.offload(partial(self._copy, batch, some), copied, self._post)
        return None

    def close(self) -> None:
        """Blocks until no thread writes to a slot."""
        self.threads.join()
        if self._copier:
            self._copier.close()

    def _copy(self, batch: Batch, work: list[Piece]) -> float:
        """Each time a thread takes the GIL it stalls a busy loop, so one call copies all it can."""
        began, copier = thread_time(), self._copier
        try:
            if batch.phase == "gathering":
                copies = as_bytes(work) if copier and copier.is_usable() else None
                if not (copier and copies and copier.copy(copies)):
                    copy(batch, work)
        finally:
            work.clear()  # Once told, a caller may close the mmap that its input lies in.
        return thread_time() - began

    def _load(self) -> float:
        """The share of a core that copying has lately taken."""
        self._spend(0)
        return self._spent / POLICY.copy_load_window

    def _spend(self, seconds: float) -> None:
        now = clock.now()
        fading = math.exp((self._spent_at - now) / POLICY.copy_load_window)
        self._spent, self._spent_at = self._spent * fading + seconds, now
