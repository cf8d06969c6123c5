"""Every request that has been accepted and has not ended: its place, its deadline, its end."""

import math
from time import monotonic

from asynctrt.errors import AsyncTRTError, RequestCancelledError
from asynctrt.memory.pins import Lease
from asynctrt.pool.job import Job, announce
from asynctrt.pool.loop import Waiter, wake_all
from asynctrt.pool.recovery import for_caller
from asynctrt.scheduling.heap import Heap
from asynctrt.scheduling.queue import BatchQueue, Part


class Ledger:
    def __init__(self) -> None:
        self.accepted = self.answered = self.failed = self.cancelled = self.timed_out = 0
        self.overloaded = self.invalid = 0  # These were never accepted.
        self.jobs: set[Job] = set()
        self.limited: set[Job] = set()  # Those that wait and count against max_queue.
        self.converting: set[Job] = set()  # Those that wait for a thread before they can queue.
        self.queue: BatchQueue[Job] = BatchQueue()
        self.emptied: list[Waiter] = []
        self._deadlines: Heap[Job] = Heap()

    def accept(self, job: Job, timeout: float | None) -> None:
        job.serial = self.accepted = self.accepted + 1
        job.arrived = monotonic()
        self.jobs.add(job)
        if job.pins:
            job.leases = [Lease(pin) for pin in job.pins]
        if timeout is not None:
            self._deadlines.push(job.arrived + timeout, job.serial, job)

    def admit(self, parts: list[Part[Job]]) -> list[Part[Job]]:
        """Those of the parts taken from the queue that are still wanted.

        A task learns that it was cancelled only at its next turn, but its wait shows it at once.
        """
        if self.limited:
            self.limited.difference_update([job for job, _, stop in parts if stop == job.rows])
        gone = [job for job, _, _ in parts if job.caller is not None and job.caller.done()]
        for job in gone:
            self.end(job, RequestCancelledError())
        return [part for part in parts if not part[0].ended] if gone else parts

    def end(self, job: Job, error: BaseException) -> bool:
        """Fail a job, unless it has ended. Rows of it that are in a slot run on, unseen."""
        if job.ended:
            return False
        self.jobs.remove(job)
        self._count(error)
        self.queue.discard(job)
        self.limited.discard(job)
        self.converting.discard(job)
        self._deadlines.withdraw(job.serial)
        job.fail(error)
        if self.emptied and not self.jobs:
            wake_all(self.emptied)
        return True

    def answer(self, jobs: list[Job]) -> list[float]:
        """End those that have not ended, with their outputs. Returns when they had arrived."""
        if self._deadlines.items:
            for job in jobs:
                self._deadlines.withdraw(job.serial)
        jobs = [job for job in jobs if not job.ended]
        self.answered += len(jobs)
        announce(jobs)
        self.jobs.difference_update(jobs)
        if self.emptied and not self.jobs:
            wake_all(self.emptied)
        return [job.arrived for job in jobs]

    def end_all(self, reason: AsyncTRTError) -> None:
        for job in list(self.jobs):
            self.end(job, for_caller(reason))
        self.jobs.clear()  # Some have their answers, if `answer` was interrupted.
        wake_all(self.emptied)

    def next_deadline(self) -> float:
        return self._deadlines.first()[0] if self._deadlines.items else math.inf

    def expire(self) -> None:
        while self._deadlines.items and self.next_deadline() <= monotonic():
            _, job = self._deadlines.first()
            self.end(job, TimeoutError("the request was not answered within its timeout"))

    def _count(self, error: BaseException) -> None:
        if isinstance(error, RequestCancelledError):
            self.cancelled += 1
        elif isinstance(error, TimeoutError):
            self.timed_out += 1
        else:
            self.failed += 1
