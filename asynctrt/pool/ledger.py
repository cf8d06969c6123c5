"""Every request that has been accepted and has not ended: its place, its deadline, its end."""

import math
from time import monotonic

from asynctrt.errors import AsyncTRTError
from asynctrt.pool.checking import Checked
from asynctrt.pool.job import Job
from asynctrt.pool.loop import Waiter, wake_all
from asynctrt.pool.recovery import for_caller
from asynctrt.pool.selection import Selection
from asynctrt.scheduling.heap import Heap
from asynctrt.scheduling.queue import BatchQueue, Part


class Ledger:
    def __init__(self) -> None:
        self.accepted = 0
        self.jobs: set[Job] = set()
        self.limited: set[Job] = set()  # Those that wait and count against max_queue.
        self.converting: set[Job] = set()  # Those that wait for a thread before they can queue.
        self.queue: BatchQueue[Job] = BatchQueue()
        self.emptied: list[Waiter] = []
        self._deadlines: Heap[Job] = Heap()

    def accept(
        self, checked: Checked, selection: Selection | None, priority: float, timeout: float | None
    ) -> Job:
        self.accepted += 1
        job = Job(self.accepted, checked, selection, priority)
        self.jobs.add(job)
        if timeout is not None:
            self._deadlines.push(monotonic() + timeout, job.serial, job)
        return job

    def take(self, *, only_cut: bool) -> list[Part[Job]]:
        parts = self.queue.take_cut() if only_cut else self.queue.take()
        if self.limited:
            self.limited.difference_update(job for job, _, stop in parts if stop == job.rows)
        return parts

    def end(self, job: Job, error: BaseException | None) -> bool:
        """End a job, unless it has ended. Rows of it that are in a slot run on, unseen."""
        if job.ended:
            return False
        self.jobs.remove(job)
        if error is not None:
            self.queue.discard(job)
            self.limited.discard(job)
            self.converting.discard(job)
        if self._deadlines.items:
            self._deadlines.withdraw(job.serial)
        job.end(error)
        if self.emptied and not self.jobs:
            wake_all(self.emptied)
        return True

    def end_all(self, reason: AsyncTRTError) -> None:
        for job in list(self.jobs):
            self.end(job, for_caller(reason))

    def next_deadline(self) -> float:
        return self._deadlines.first()[0] if self._deadlines.items else math.inf

    def expire(self) -> None:
        while self.next_deadline() <= monotonic():
            _, job = self._deadlines.first()
            self.end(job, TimeoutError("the request was not answered within its timeout"))
