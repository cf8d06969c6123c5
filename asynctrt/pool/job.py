"""The pool's record of one checked request. It is touched only on the event loop."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from asynctrt.memory.pins import Lease, Pin
from asynctrt.pool.arena import Spot
from asynctrt.pool.layouts import Layout
from asynctrt.pool.loop import Waiter, wake_all
from asynctrt.pool.produced import Source
from asynctrt.pool.selection import Selection
from asynctrt.scheduling.queue import Ticket
from asynctrt.spec import Shapes


class Job(Ticket):
    """Two facts about a job become true once each, in either order: `ended` and `consumed`."""

    __slots__ = (
        "arrived",
        "caller",
        "cut",
        "ended",
        "error",
        "foreign",
        "in_place",
        "layout",
        "leases",
        "on_end",
        "outputs",
        "pins",
        "produced",
        "readers",
        "selection",
        "serial",
        "sources",
        "spots",
        "started",
        "unanswered",
        "waiters",
        "whole",
    )
    key: Shapes
    serial: int
    arrived: float

    def __init__(self, sources: Sequence[Source], layout: Layout) -> None:
        # This is on every request's path, so it spares itself the call to Ticket's own.
        self.key, self.rows, self.room, self.whole, self.cut = self.layout = layout
        self.sources = sources  # The data inputs, in the model's order.
        self.unanswered = self.rows
        self.taken = self.priority = 0
        self.readers = 0  # Copies of the inputs that are under way.
        self.place = None
        self.foreign = False  # Whether some sources have yet to be converted.
        self.in_place = False  # Whether a GPU reads some where they lie.
        self.produced = False
        self.pins: Sequence[Pin] = ()
        self.spots: Sequence[Spot] = ()  # Where each source lies, if they are in arenas.
        self.started = 0.0  # Set only for a job that is cut across batches.
        self.leases: Sequence[Lease] = ()
        self.selection: Selection | None = None
        self.outputs: dict[str, Any] = {}
        self.error: BaseException | None = None
        self.ended = False
        self.caller: Waiter | None = None  # The wait inside `infer`. Cancelling it cancels the job.
        self.waiters: list[Waiter] | None = None  # A `Request`'s waits, for either fact.
        self.on_end: Callable[[], None] | None = None

    @property
    def consumed(self) -> bool:
        return not self.readers and (self.ended or self.taken == self.rows)

    def fail(self, error: BaseException) -> None:
        self.error, self.outputs, self.ended = error, {}, True
        self.readers += 1
        finish_reading([self])
        announce([self])

    def answer(self) -> dict[str, Any]:
        if self.error is not None:
            raise self.error.with_traceback(None)
        return self.outputs


# These take a batch's jobs at once, because a call for each would cost as much as the work.


def finish_reading(jobs: Iterable[Job]) -> None:
    """One copy of each job's inputs has ended."""
    for job in jobs:
        job.readers -= 1
        if not job.readers and (job.taken == job.rows or job.ended):
            job.sources = job.spots = ()
            if job.leases:
                for lease in job.leases:
                    lease.end()
                job.leases = job.pins = ()
            if job.waiters:
                wake_all(job.waiters)


def announce(jobs: Iterable[Job]) -> None:
    """End with their outputs those that have not failed, and tell whoever waits."""
    for job in jobs:
        if not job.ended:
            if job.cut is not None:
                job.outputs = job.cut.trim(job.outputs)
            if job.selection is not None:
                job.outputs = job.selection.present(job.outputs)
            job.ended = True
        if (caller := job.caller) is not None and not caller.done():
            caller.set_result(None)
        if job.waiters:
            wake_all(job.waiters)
        if job.on_end is not None:
            on_end, job.on_end = job.on_end, None
            on_end()
