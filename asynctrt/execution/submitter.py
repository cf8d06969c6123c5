"""How a request comes in. It is apart from the dispatcher so that it can be compiled."""

from collections.abc import Callable
from math import inf
from typing import Any

from asynctrt.admission.fast_path import FastPath
from asynctrt.admission.state import RequestState
from asynctrt.admission.table import RequestTable
from asynctrt.runtime.loop import Callback, Loop
from asynctrt.runtime.timer import Wakeups
from asynctrt.scheduling.scheduler import Scheduler
from asynctrt.scheduling.sequences import Turns
from asynctrt.scheduling.streams import Launch


class Submitter:
    def __init__(
        self,
        loop: Loop,
        table: RequestTable,
        scheduler: Scheduler[RequestState, Any],
        ticks: Wakeups,
        check_open: Callback,
        make_room: Callback | None,
        start_at_once: Callable[[Launch[RequestState, Any]], None],
    ) -> None:
        """`make_room` is for a queue with a limit."""
        self.is_open = True
        self._running, self._own = loop.running, loop.running()
        self._waiter = loop.waiter
        self._table, self._scheduler, self._ticks = table, scheduler, ticks
        self._check_open, self._make_room = check_open, make_room
        self._start_at_once = start_at_once

    def check(self, requests: FastPath, inputs: Any) -> RequestState:
        if not self.is_open or self._running() is not self._own:
            self._check_open()
        return requests.check(inputs)

    def submit(self, request: RequestState) -> None:
        """The pool must just have been found open."""
        if self._make_room is not None and not request.in_bulk:
            self._find_room(self._make_room)
        # An earlier arrival has asked for a tick already, if one could start anything.
        is_first = not self._table.arrivals
        if (launch := self._table.accept(request)) is not None:
            self._start_at_once(launch)
        elif (is_first and self._scheduler.has_free_slot()) or (
            request.deadline is not inf and request.deadline < inf
        ):
            self._ticks.soon()

    def submit_and_wait(self, request: RequestState) -> Any:
        """Returns what to await, or None if its launch has failed at once."""
        self.submit(request)
        if request.error is None:
            request.caller = self._waiter()
        return request.caller

    def hold_and_wait(self, turns: Turns, request: RequestState) -> Any:
        """For a step that is behind another."""
        if self._make_room is not None:
            self._find_room(self._make_room)
        self._table.hold(turns, request)
        if request.deadline < inf:
            self._ticks.soon()
        request.caller = self._waiter()
        return request.caller

    def _find_room(self, make_room: Callback) -> None:
        if self._scheduler.is_full(len(self._table.arrivals)):
            self._table.report_arrivals()
            if self._scheduler.is_full():  # A map's items do not count.
                make_room()
