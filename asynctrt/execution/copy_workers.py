"""Who gathers a batch: the event loop, a share at each turn, or threads if that is too much."""

import math
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from time import thread_time
from typing import TypeAlias

from asynctrt.admission.conversion import STRIDED_COST, copy_cost
from asynctrt.admission.state import IS_COMPILED
from asynctrt.cuda.device import Device
from asynctrt.cuda.host_copies import HostCopier
from asynctrt.execution.batch import Batch
from asynctrt.execution.gather import Piece, as_bytes, copy, in_shares, pieces
from asynctrt.execution.rows import join_all
from asynctrt.policy import POLICY
from asynctrt.runtime import clock
from asynctrt.runtime.failures import attempt
from asynctrt.runtime.threads import Post, Then, Threads

Gathered: TypeAlias = Callable[[Batch, Exception | None], None]


class CopyLoad:
    """Recent CPU time in copying, which fades."""

    def __init__(self) -> None:
        self._spent = self._spent_at = 0.0

    def add(self, seconds: float) -> None:
        now = clock.now()
        fading = math.exp((self._spent_at - now) / POLICY.copy_load_window)
        self._spent, self._spent_at = self._spent * fading + seconds, now

    def share(self) -> float:
        """Of one core."""
        self.add(0)
        return self._spent / POLICY.copy_load_window


class CopyWorkers:
    def __init__(self, gpu: Device | None, gathered: Gathered, post: Post, patience: float) -> None:
        """`gathered` is called on the loop, once nothing reads a batch's host inputs."""
        most = min(POLICY.copy_workers, max((os.cpu_count() or 1) // 2, 2))
        self.threads = Threads(most, "asynctrt-copy", patience)
        self.on_the_loop: deque[tuple[Batch, list[Piece], Then]] = deque()
        self._copier = HostCopier(gpu) if gpu and not IS_COMPILED else None
        self._gathered, self._post = gathered, post
        self._load = CopyLoad()

    def gather(self, batch: Batch) -> None:
        is_tiny = (
            not batch.computed
            and batch.tensors.input_size(batch.shapes) * STRIDED_COST <= POLICY.share
        )
        cost, needs_thread = 0 if is_tiny else copy_cost(chain.from_iterable(batch.sources)), False
        if batch.computed:
            cost *= POLICY.conversion_cost
            needs_thread = any(r.produced and not r.in_place for r in batch.computed)
        if cost <= POLICY.share and not needs_thread:
            return self._gathered(batch, attempt(_gather_at_once, batch)[1])
        work, error = attempt(pieces, batch)
        if error is not None:
            return self._gathered(batch, error)
        count = math.ceil(cost / POLICY.share)
        is_too_much = len(self.on_the_loop) + count > POLICY.most_shares
        if needs_thread or is_too_much or self._load.share() > POLICY.copy_load:
            shares = in_shares(work, min(math.ceil(cost / POLICY.worker_share), self.threads.most))
            copied = self._counter(batch, len(shares))
            for share in shares:
                self.threads.offload(partial(_copy, batch, share, self._copier), copied, self._post)
        else:
            shares = in_shares(work, count)
            copied = self._counter(batch, len(shares))
            self.on_the_loop += [(batch, share, copied) for share in shares]
        return None

    def copy_a_share(self) -> None:
        batch, share, copied = self.on_the_loop.popleft()
        copied(*attempt(_copy, batch, share, None))

    def close(self) -> None:
        """Blocks until no thread writes to a slot."""
        self.threads.join()
        if self._copier:
            self._copier.close()

    def _counter(self, batch: Batch, shares: int) -> Then:
        errors: list[Exception | None] = []

        def copied(spent: float | None, error: Exception | None) -> None:
            self._load.add(spent or 0)
            errors.append(error)
            if len(errors) == shares:
                self._gathered(batch, next((error for error in errors if error is not None), None))

        return copied


def _gather_at_once(batch: Batch) -> None:
    is_plain = not (batch.in_place or batch.computed or batch.padding or batch.rows is None)
    is_small = batch.tensors.input_size(batch.shapes) < POLICY.smallest_streamed
    buffers = batch.stage()
    if not (is_plain and is_small and join_all(buffers, batch.tensors.batch_axes, batch.sources)):
        copy(batch, pieces(batch, buffers))


def _copy(batch: Batch, share: list[Piece], copier: HostCopier | None) -> float:
    """Returns its CPU time. A thread stalls a busy loop whenever it takes the GIL back, which
    numpy does after each array. So unless the code is compiled, the driver makes the copies."""
    began = thread_time()
    try:
        if batch.phase == "gathering":
            copies = as_bytes(share) if copier and copier.is_usable() else None
            if not (copier and copies and copier.copy(copies)):
                copy(batch, share)
    finally:
        share.clear()  # Once told, a caller may close the mmap that its input lies in.
    return thread_time() - began
