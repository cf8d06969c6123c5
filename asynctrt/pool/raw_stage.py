"""The stage that takes texts or photos, before a model's own stages.

Requests wait here until a thread is free. It collates a *lot* of their items into a few groups,
each of which goes on as one request of many rows. So little Python runs for each item.
"""

import contextlib
import math
from collections import deque
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias

from asynctrt.admission.checker import set_urgency
from asynctrt.admission.layouts import Layout
from asynctrt.admission.selection import Names, Selection, Selector
from asynctrt.admission.state import RequestState
from asynctrt.admission.table import TIMED_OUT
from asynctrt.errors import AsyncTRTError, InputError, RequestCancelledError
from asynctrt.execution.dispatcher import overloaded
from asynctrt.policy import POLICY
from asynctrt.pool.collation import Collated, Collator
from asynctrt.pool.lots import Lot, Lots
from asynctrt.pool.runners import Runners
from asynctrt.pool.stage import OpenStage
from asynctrt.runtime import clock
from asynctrt.runtime.failures import attempt, for_caller
from asynctrt.runtime.loop import Callback
from asynctrt.runtime.threads import Threads
from asynctrt.runtime.timer import Wakeups
from asynctrt.scheduling.deadlines import Deadlines

Lanes: TypeAlias = dict[float, deque[RequestState]]
"""By priority. A request that has ended is passed over when its turn comes."""

_PATIENCE_AT_EXIT = 1.0
_ONE_ITEM = Layout((), 1, 1, False, None)


class RawStage:
    """This is a `Way`."""

    def __init__(
        self,
        collator: Collator,
        root: OpenStage,
        runners: Runners,
        max_queue: int | None,
        check_open: Callback,
        on_idle: Callback,
    ) -> None:
        self.collator, self._max_queue = collator, max_queue
        self._loop, self._metrics = runners.loop, runners.shared.metrics
        self._tally, self._check_open, self._on_idle = self._metrics.tally, check_open, on_idle
        self._running, self._own = self._loop.running, self._loop.running()
        self._ticks = Wakeups(self._loop, self._tick)
        self.lots = Lots(root, runners, collator.notes, self, self._ticks.soon)
        names = list(self.lots.outputs)
        self.selector = Selector(names, on_gpu=bool(runners.gpus), on_request=list(collator.notes))
        self.open: set[RequestState] = set()
        self.queued = self._limited = self._waiting_items = 0
        # A slow item has a thread of its own, so that it holds up only its like.
        self._lanes: tuple[Lanes, Lanes] = {}, {}
        self._threads = [
            Threads(count, "asynctrt-collate", _PATIENCE_AT_EXIT) for count in (collator.threads, 1)
        ]
        self._free = [collator.threads, 1]
        self._alone: deque[Lot] = deque()  # Each was a part of a lot that failed.
        self._begun, self._is_fed = 0, False
        self._deadlines: Deadlines[RequestState] = Deadlines(POLICY.deadline_grain)

    # Admission

    def admit(self, inputs: Any) -> RequestState:
        """Only an open pool sends requests here."""
        if self._running() is not self._own:
            self._check_open()
        items, is_slow = self.collator.take(inputs)
        if len(items) == 1 and not is_slow:
            return RequestState(items, _ONE_ITEM)
        return RequestState(items, Layout((), len(items), 1, is_slow, None))

    def check_options(
        self,
        request: RequestState,
        timeout: float | None,
        priority: float,
        outputs: Names | None,
        on_device: bool | Names,
    ) -> None:
        try:
            set_urgency(request, timeout, priority)
            request.selection = self.selector.select(outputs, on_device)
        except InputError:
            self._tally.invalid += 1
            raise

    def select(self, request: RequestState, selection: Selection) -> None:
        request.selection = selection

    def copy_at_once(self, request: RequestState, *, is_held: bool) -> bool:
        return True

    async def copy(self, request: RequestState) -> None:
        return

    def kept_open(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def submit(self, request: RequestState) -> None:
        if not request.in_bulk:
            limit = self._max_queue
            if limit is not None and self._limited >= limit:
                self._make_room(limit)
            self._limited += 1
        self._is_fed = request.in_bulk
        self._tally.requests += 1 if request.row_errors is None else request.rows
        self.queued += 1
        self.open.add(request)
        request.phase, request.arrived, request.room = "queued", clock.now(), request.rows
        lanes = self._lanes[request.whole]
        if request.priority not in lanes:
            lanes[request.priority] = deque()
        lanes[request.priority].append(request)
        self._waiting_items += request.rows
        if request.deadline < math.inf:
            self._deadlines.add((request,))
        if not self._ticks.is_due:
            self._ticks.soon()

    def submit_and_wait(self, request: RequestState) -> Any:
        self.submit(request)
        request.caller = self._loop.waiter()
        return request.caller

    def cancel(self, request: RequestState, why: str = "") -> bool:
        return self.fail(request, RequestCancelledError(why))

    def _make_room(self, limit: int) -> None:
        """A burst arrives before the next tick. It is no overload while a thread stands idle."""
        self._is_fed = False
        self._tick(0)
        if self._limited >= limit and (self._limited or self.lots.rows):
            raise overloaded(self._tally, self._limited, limit)

    # Lots

    def _tick(self, _: float) -> None:
        for request in self._deadlines.take_due(clock.now()):
            self.fail(request, TimeoutError(TIMED_OUT))
        is_fed, self._is_fed = self._is_fed, False
        while self._alone and self._free[0]:
            self._begin(self._alone.popleft(), 0)
        if is_fed and self.lots.rows and self._waiting_items < self.collator.lot:
            self._ticks.soon()  # The job is bringing more.
            return
        for kind, lanes in enumerate(self._lanes):
            while lanes and self._free[kind] and self.lots.has_room:
                share = math.ceil(self._waiting_items / self._free[kind])
                most = min(max(share, self.collator.least), self.collator.lot)
                self._begin(self._take(lanes, most if self.lots.merge and not kind else 1), kind)
        self._ticks.by(self._deadlines.next_time(), math.inf)

    def _take(self, lanes: Lanes, most: int) -> Lot:
        """Of one priority. A request that does not fit goes to the back, unless it is a chunk."""
        self._begun += 1
        if self._begun % POLICY.oldest_every:
            priority = max(lanes)
        else:
            priority = min(lanes, key=lambda own: lanes[own][0].arrived)
        lane, parts, count, now = lanes[priority], [], 0, clock.now()
        while lane and count < most:
            if (request := lane.popleft()).error is not None:
                continue
            if not (start := request.taken):
                request.phase, request.started = "running", now
                self.queued -= 1
                self._limited -= not request.in_bulk
            if (stop := request.rows) - start > most - count:
                stop = start + most - count
                (lane.appendleft if request.row_errors is not None else lane.append)(request)
            if stop:
                parts.append((request, start, stop))
                request.taken, count = stop, count + stop - start
            else:
                self.lots.answer_empty(request)
        if not lane:
            del lanes[priority]
        self._waiting_items -= count
        return Lot(parts, count)

    def _begin(self, lot: Lot, kind: int) -> None:
        items: list[Any] = []
        for request, start, stop in lot.parts:
            items += request.sources[start:stop]
        if not items:
            return
        is_quick = not self.lots.rows and self.collator.is_quick(items)
        work, then = partial(self.collator.collate, items), partial(self._collated, lot, kind)
        self._free[kind] -= 1
        self.lots.rows += lot.count
        if is_quick:
            then(*attempt(work))
        else:
            self._threads[kind].offload(work, then, self._loop.call_from_thread)

    def _collated(
        self, lot: Lot, kind: int, found: Collated | None, error: Exception | None
    ) -> None:
        self._free[kind] += 1
        if found is not None and self.open:
            self._tally.truncated += found.truncated
            self.lots.run(lot, found)
        else:
            lot.failure = error
            self.lots.end(lot)
        if any(self._lanes) or self._alone:
            self._ticks.soon()

    # Ends

    def again(self, lots: list[Lot]) -> None:
        self._alone += lots
        self._ticks.soon()

    def answer(self, requests: list[RequestState]) -> None:
        tally = self._tally
        for request in requests:
            if request.row_errors is not None:
                tally.answered += request.rows - len(request.row_errors) - 1
                tally.failed += len(request.row_errors)
            request.phase, request.sources = "answered", ()
            request.tell()
        tally.answered += len(requests)
        self._metrics.answered(requests, clock.now())
        self._forget(requests)

    def fail(self, request: RequestState, error: BaseException) -> bool:
        if request not in self.open:
            return False
        if request.phase == "queued":
            self.queued -= 1
            self._limited -= not request.in_bulk
        self._waiting_items -= request.rows - request.taken
        request.phase, request.error, request.outputs, request.sources = "failed", error, {}, ()
        for _ in range(1 if request.row_errors is None else request.rows):
            self._tally.count_failure(error)
        request.tell()
        self.lots.withdraw(request)
        self._forget([request])
        return True

    def _forget(self, requests: list[RequestState]) -> None:
        self.open.difference_update(requests)
        if self._deadlines.tickets:
            self._deadlines.withdraw(requests)
        if not self.open:
            self._on_idle()

    def stop(self, reason: AsyncTRTError) -> None:
        """A thread cannot be stopped, so it ends its lot unseen."""
        self._ticks.close()
        for request in list(self.open):
            self.fail(request, for_caller(reason))
        for waiting in (*self._lanes, self._alone):
            waiting.clear()
        for threads in self._threads:
            threads.close()

    def disown(self) -> None:
        self._ticks.halt()
        self.open = set()
