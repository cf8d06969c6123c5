"""Moving each open request through its phases, and telling the scheduler and the caller.

Most methods take a batch's requests at once, since a call for each costs as much as the work.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import Any, TypeAlias

from asynctrt.admission.state import MOVES, RequestState
from asynctrt.errors import AsyncTRTError, InputError, RequestCancelledError
from asynctrt.memory.pins import Lease
from asynctrt.runtime import clock
from asynctrt.runtime.failures import for_caller
from asynctrt.runtime.loop import Condition
from asynctrt.scheduling.scheduler import Scheduler
from asynctrt.scheduling.sequences import Turns
from asynctrt.scheduling.streams import Launch
from asynctrt.spec import Shapes

Errors: TypeAlias = Mapping[RequestState, Exception]

TIMED_OUT = "the request was not answered within its timeout"


class Tally:
    """What has become of a pool's requests. All its tables share one."""

    def __init__(self) -> None:
        self.requests = self.answered = self.failed = self.cancelled = self.timed_out = 0
        self.overloaded = self.invalid = self.swaps = self.truncated = 0

    def count_failure(self, error: BaseException) -> None:
        if isinstance(error, RequestCancelledError):
            self.cancelled += 1
        elif isinstance(error, TimeoutError):
            self.timed_out += 1
        else:
            self.failed += 1

    def counts(self) -> dict[str, int]:
        ends = ("answered", "failed", "cancelled", "timed_out")
        others = ("requests", "overloaded", "invalid", "swaps", "truncated")
        return {name: getattr(self, name) for name in (*ends, *others)}


class RequestTable:
    def __init__(self, scheduler: Scheduler[RequestState, Any], tally: Tally) -> None:
        self.emptied = Condition()
        self._scheduler = scheduler
        self._open: set[RequestState] = set()
        self.arrivals: list[RequestState] = []  # The scheduler has not yet heard of these.
        self._rows_so_far: dict[RequestState, int] = {}
        self._tally = tally

    def __len__(self) -> int:
        return len(self._open)

    def accept(self, request: RequestState) -> Launch[RequestState, Any] | None:
        """Returns its launch, if it is to start at once. Otherwise it joins the arrivals."""
        self._add(request)
        if self._scheduler.expects_single_caller:
            return self._scheduler.add_alone(request, request.arrived)
        self.arrivals.append(request)
        return None

    def hold(self, turns: Turns, request: RequestState) -> None:
        """Accept a step that must wait for its turn."""
        self._add(request)
        self._scheduler.hold(turns, request)

    def report_arrivals(self) -> None:
        """This must come before any question to the scheduler about what waits."""
        arrivals, start = self.arrivals, 0
        self.arrivals = []
        while start < len(arrivals):
            stop = start + 1
            while stop < len(arrivals) and _are_alike(arrivals[start], arrivals[stop]):
                stop += 1
            self._scheduler.add_all(arrivals[start:stop], _by_key(arrivals[start:stop]))
            start = stop

    def begin(self, launch: Launch[RequestState, Any]) -> list[RequestState]:
        """Returns the launch's requests, each of which must later be given to `release`."""
        requests, cancelled = [], []
        for request, _, _ in launch.parts:
            # A task learns that it was cancelled only at its next turn, but its wait shows it now.
            if request.caller is not None and request.caller.done():
                cancelled.append(request)
                continue
            requests.append(request)
            request.readers += 1
            if "running" in MOVES[request.phase]:
                request.phase, request.started = "running", launch.started
        if cancelled:
            for request in cancelled:
                self.fail(request, RequestCancelledError())
            launch.keep_only([part for part in launch.parts if not part[0].ended])
        return requests

    def release(self, requests: Iterable[RequestState]) -> None:
        """A batch no longer reads these requests' inputs."""
        for request in requests:
            request.readers -= 1
            if not request.readers and (request.taken == request.rows or request.ended):
                request.sources = request.spots = ()
                if request.pins:
                    for lease in request.leases:
                        lease.end()
                    request.leases = request.pins = ()
                if request.changed is not None:
                    request.changed.notify()

    def finish(self, launch: Launch[RequestState, Any], errors: Errors) -> list[RequestState]:
        """The launch's slot is free. Returns the callers' own requests that are now answered."""
        for request, error in errors.items():
            self.fail(request, for_caller(error))
        answered, own = [], []
        for request, start, stop in launch.parts:
            if stop - start < request.rows and not self._has_all_rows(request, stop - start):
                continue
            if "answered" in MOVES[request.phase]:
                if request.selection is not None:
                    request.outputs = request.selection.present(request.outputs, request.padding)
                request.phase = "answered"
                answered.append(request)
                if not request.is_part:
                    own.append(request)
        self._tally.answered += len(own)
        self._tell(answered)
        self._scheduler.answered(answered)
        self._scheduler.finished(launch, clock.now())
        for turns in launch.lines:
            if turns.on_move is not None:
                turns.on_move()
        return own

    def fail(self, request: RequestState, error: BaseException) -> bool:
        """Returns False if it had already ended. Rows of it that are in a slot run on, unseen."""
        return bool(self._fail([request], [error]))

    def time_out(self, requests: Sequence[RequestState]) -> None:
        self._fail(requests, [TimeoutError(TIMED_OUT) for _ in requests])

    def fail_all(self, reason: AsyncTRTError) -> None:
        for request in list(self._open):
            if not self.fail(request, for_caller(reason)):
                self._tell([request])  # `finish` was interrupted, as by Ctrl-C.

    def requeue(self, change: Callable[[RequestState], None]) -> None:
        """Change each waiting request that has not begun, keeping their order."""
        self.report_arrivals()
        for request in [r for r in self._scheduler.waiting_tickets() if not r.taken]:
            self._scheduler.remove([request])
            if self.change(request, change):
                self._scheduler.add(request)
        for request in list(self._scheduler.held):
            self.change(request, change)

    def change(self, request: RequestState, change: Callable[[RequestState], None]) -> bool:
        """For one that is in no queue. It fails, if it no longer fits."""
        try:
            change(request)
        except InputError as error:
            self.fail(request, for_caller(error))
        return not request.ended

    def _add(self, request: RequestState) -> None:
        request.phase, request.arrived = "queued", clock.now()
        self._tally.requests += not request.is_part
        self._open.add(request)
        if request.pins:
            request.leases = [Lease(pin) for pin in request.pins]

    def _fail(self, requests: Sequence[RequestState], errors: list[BaseException]) -> int:
        failed = []
        for request, error in zip(requests, errors, strict=True):
            if "failed" in MOVES[request.phase]:
                request.phase, request.error, request.outputs = "failed", error, {}
                if not request.is_part:
                    self._tally.count_failure(error)
                self._rows_so_far.pop(request, None)
                request.readers += 1
                failed.append(request)
        if failed:
            self.report_arrivals()
            self._scheduler.remove(failed)
            self.release(failed)
            self._tell(failed)
        return len(failed)

    def _has_all_rows(self, request: RequestState, more: int) -> bool:
        """For one that is cut across batches."""
        rows = self._rows_so_far.pop(request, 0) + more
        if rows < request.rows and not request.ended:
            self._rows_so_far[request] = rows
        return rows == request.rows

    def _tell(self, ended: list[RequestState]) -> None:
        for request in ended:
            request.tell()
        self._open.difference_update(ended)
        if not self._open:
            self.emptied.notify()


def _by_key(requests: list[RequestState]) -> list[list[RequestState]]:
    groups: dict[Shapes, list[RequestState]] = {}
    key, group = None, requests
    for request in requests:
        if request.key is not key:
            key, group = request.key, groups.setdefault(request.key, [])
        group.append(request)
    return list(groups.values())


def _are_alike(a: RequestState, b: RequestState) -> bool:
    return (
        a.priority is b.priority
        and a.place is b.place
        and a.in_bulk == b.in_bulk
        and (a.deadline is b.deadline or (a.deadline < inf) == (b.deadline < inf))
    )
