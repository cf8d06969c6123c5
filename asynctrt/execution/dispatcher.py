"""The dispatcher: it tells the scheduler what has happened, and has the executor do what it says.

Every method runs on the event loop and returns quickly. Slow work goes to a thread, and comes
back as a callback. No caller's `await` is on this path, so cancelling one cannot lose a slot.

It is no task, because one can be cancelled through anyio's shields. Callers wait on native futures,
which cost less than anyio's events.
"""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from asynctrt.admission.state import RequestState
from asynctrt.admission.table import RequestTable, Tally
from asynctrt.errors import (
    AsyncTRTError,
    DeviceError,
    OverloadedError,
    PoolClosedError,
    RequestCancelledError,
)
from asynctrt.execution.executor import Executor
from asynctrt.execution.metrics import Metrics
from asynctrt.execution.submitter import Submitter
from asynctrt.execution.tracer import Tracer
from asynctrt.model.loaded import LoadedModel
from asynctrt.policy import POLICY
from asynctrt.runtime import clock
from asynctrt.runtime.failures import for_caller, unchain
from asynctrt.runtime.gil import GilRelief
from asynctrt.runtime.loop import Callback, Loop
from asynctrt.runtime.threads import Then, Threads
from asynctrt.runtime.timer import Wakeups
from asynctrt.scheduling.scheduler import Scheduler
from asynctrt.scheduling.sequences import Turns
from asynctrt.scheduling.streams import Launch

logger = logging.getLogger(__name__)

_COLLECT, _START, _COPY = range(3)  # The stages of a tick.


class Dispatcher:
    def __init__(
        self,
        loop: Loop,
        model: LoadedModel,
        max_queue: int | None,
        watchdog: float,
        tracer: Tracer | None,
        metrics: Metrics,
    ) -> None:
        self.loop = loop
        self.watchdog = watchdog
        self.complaint = f"a launch has not ended after {watchdog:g} s"
        self.refusal: AsyncTRTError | None = None  # Why new requests are not taken.
        self.is_stopped = self.is_disowned = False
        self.on_too_many_shapes: Callback = lambda: None
        self._max_queue = max_queue
        self.tally = metrics.tally
        self.scheduler: Scheduler[RequestState, LoadedModel]
        self.scheduler = Scheduler(model, POLICY, max_queue, watchdog)
        self._table = RequestTable(self.scheduler, self.tally)
        self.executor = Executor(model, self._table, metrics, tracer, self._post, watchdog)
        # One thread for a refit or a swap, and one to wait for the slots after a stop.
        self._background = Threads(2, "asynctrt-change", watchdog)
        self._state_copies = Threads(POLICY.state_copiers, "asynctrt-state", watchdog)
        self._gil = GilRelief(POLICY.gil_interval, POLICY.gil_pause)
        self._listeners: dict[Callable[[AsyncTRTError], None], None] = {}
        self._on_drained: Callable[[], None] | None = None
        self._on_stuck: Callable[[], None] | None = None
        self._next_stage = _COLLECT
        self.ticks = Wakeups(loop, partial(self._guard, self._tick))
        self.submitter = Submitter(
            loop,
            self._table,
            self.scheduler,
            self.ticks,
            self.check_open,
            None if max_queue is None else self._make_room,
            partial(self._guard, self._start_at_once),
        )

    @property
    def model(self) -> LoadedModel:
        return self.scheduler.model

    # Requests

    def check_loop(self) -> None:
        if self.is_disowned:
            self.check_open()
        if not self.loop.is_current():
            raise wrong_loop()

    def check_open(self) -> None:
        if self.refusal is not None:
            raise for_caller(self.refusal)
        if not self.loop.is_current():
            self.check_loop()

    def cancel(self, request: RequestState, why: str = "") -> bool:
        """Returns False if it had already ended."""
        if self.is_disowned or not self._table.fail(request, RequestCancelledError(why)):
            return False
        if self._on_drained or self.refusal:  # The request may be what those were waiting for.
            self.ticks.soon()
        return True

    def _make_room(self) -> None:
        """A burst arrives before the next tick. It is no overload while streams stand idle."""
        scheduler = self.scheduler
        self._guard(self._expire, clock.now())
        while (
            scheduler.is_full()
            and scheduler.has_idle_stream()
            and self._guard(self._start, clock.now())
        ):
            self.ticks.soon()
        self.check_open()
        if not scheduler.has_room():
            raise overloaded(self.tally, scheduler.limited, self._max_queue)

    def hold(self, is_held: bool) -> None:
        """Start no batch, while a later stage has too much to do."""
        if is_held != self.scheduler.is_held and not self.is_stopped:
            self.scheduler.hold_back(is_held)
            self.ticks.soon()

    # Sequences

    def advance(self, turns: Turns) -> bool:
        """As the scheduler's."""
        self._table.report_arrivals()
        has_moved = self.scheduler.advance(turns)
        if has_moved and turns.current is not None:
            self.ticks.soon()
        return has_moved

    def change_held(self, step: RequestState, change: Callable[[RequestState], None]) -> None:
        self._table.change(step, change)

    def copy_state(self, work: Callable[[], Any], then: Then) -> None:
        """As `in_background`, where a swap cannot hold it up."""
        if not self.is_stopped:
            self._state_copies.offload(work, then, self._post)

    # Ticks

    def _tick(self, waited: float) -> None:
        """Answer one batch, start one, and copy one share. A long tick gives way between these."""
        scheduler, executor = self.scheduler, self.executor
        stage, self._next_stage, now = self._next_stage, _COLLECT, clock.now()
        give_way_at = now + max(POLICY.tick_time, waited * POLICY.tick_share)
        may_collect = stage == _COLLECT and executor.polled
        if may_collect and executor.collect(may_spin=not scheduler.waiting):
            if executor.polled:  # Another may have ended too.
                self.ticks.soon()
            elif scheduler.expects_single_caller and self._on_drained is None:
                return None
            if (now := clock.now()) > give_way_at:
                return self._give_way(_START)
        elif stage == _COLLECT:
            for launch in scheduler.overdue(now):
                shapes, _ = launch.model.launch_for(launch.key, launch.size)
                logger.error("%s; its inputs have the shapes %s", self.complaint, shapes)
        if stage != _COPY and self._start(now) and executor.shares and clock.now() > give_way_at:
            return self._give_way(_COPY)
        if executor.shares:
            executor.copy_a_share()
        return self._plan()

    def _give_way(self, stage: int) -> None:
        self._next_stage = stage
        self.ticks.soon()

    def _expire(self, now: float) -> None:
        if expired := self.scheduler.expired(now):
            self._table.time_out(expired)

    def _start(self, now: float) -> bool:
        self._expire(now)
        launch = self.scheduler.schedule(now, is_gathering=bool(self.executor.shares))
        if launch is not None:
            self.executor.start(launch)
        return launch is not None

    def _start_at_once(self, launch: Launch[RequestState, LoadedModel]) -> None:
        self.executor.start(launch)
        self._plan()

    def _plan(self) -> None:
        if self._on_drained is not None or self.refusal is not None:
            self._tell_waiters()
        gil = self._gil
        in_threads = self.executor.has_work_in_threads() or self._state_copies.unfinished
        when = gil.pause_if_starved() if in_threads else gil.reset()
        if self.ticks.is_due:
            return
        if self.executor.shares or (when := min(when, self.scheduler.next_time())) <= clock.now():
            self.ticks.soon()
        else:
            poll, nap = self.executor.next_poll()
            self.ticks.by(min(when, poll), nap)

    def _tell_waiters(self) -> None:
        if self.scheduler.stuck:
            self._table.emptied.notify()
        then = self._on_stuck if self.scheduler.stuck else None
        if self.scheduler.is_drained:
            then = self._on_drained
        if then is not None:
            self._on_drained = self._on_stuck = None
            then()

    def _guard(self, action: Callable[..., Any], *arguments: object) -> Any:
        """Whatever escapes here leaves the slots in an unknown state, and breaks the pool."""
        handled = sys.exc_info()[1]
        try:
            if self._table.arrivals:
                self._table.report_arrivals()
            return action(*arguments)
        except BaseException as error:
            unchain(error, handled)
            kind = DeviceError if isinstance(error, DeviceError) else AsyncTRTError
            broken = kind(f"the pool is broken: {error if kind is DeviceError else repr(error)}")
            broken.__cause__ = error
            if isinstance(error, Exception):
                logger.error("%s", broken, exc_info=None if kind is DeviceError else error)
            self.stop(broken)
            if not isinstance(error, Exception):
                raise
        return None

    def _post(self, callback: Callback) -> None:
        """How a thread comes back."""

        def on_the_loop() -> None:
            if not self.is_disowned:
                self._gil.reset()
                self._guard(callback)
                if self.model.backend.has_too_many_shapes and self.refusal is None:
                    self._guard(self.on_too_many_shapes)
                if not self.ticks.is_due:
                    self._guard(self._plan)

        self.loop.call_from_thread(on_the_loop)

    # Changing the model

    def in_background(self, work: Callable[[], Any], then: Then) -> None:
        """Run `work` in a thread that closing waits for. An error from `then` breaks the pool."""
        if not self.is_stopped:
            self._background.offload(work, then, self._post)

    def pause(self, at_rest: Callback, stuck: Callback) -> None:
        """Begin no request until `resume`. One of the two is called, once those under way end."""
        self.scheduler.drain(None)
        self._on_drained, self._on_stuck = at_rest, stuck
        self.ticks.soon()

    def switch(self, model: LoadedModel, drained: Callback) -> None:
        """Begin requests on this model. Call `resume` once the old one has `drained`."""
        self.scheduler.drain(model)
        self._on_drained = drained
        self.tally.swaps += 1
        self.ticks.soon()

    @property
    def is_draining(self) -> bool:
        """After a `pause` or a `switch`, until the batches that were under way have ended."""
        return self._on_drained is not None

    def resume(self) -> None:
        self.scheduler.end_drain()
        self._on_drained = self._on_stuck = None
        self.ticks.soon()

    def requeue(self, change: Callable[[RequestState], None]) -> None:
        self._table.requeue(change)

    # Reporting. Each value is read in one step, so any thread may ask.

    @property
    def queued(self) -> int:
        return self.scheduler.waiting + len(self._table.arrivals) + len(self.scheduler.held)

    def health(self) -> tuple[Any, str]:
        """A state, and its reason."""
        refusal = self.refusal
        if refusal is not None and not isinstance(refusal, PoolClosedError):
            return "broken", str(refusal)
        if not self.is_stopped and self.scheduler.stuck:
            return "stuck", self.complaint
        if refusal is not None:
            return "closed" if self.is_stopped else "closing", ""
        failures = self.executor.failures()
        return ("recovering", failures[0]) if failures else ("ok", "")

    @property
    def in_flight(self) -> int:
        running = [] if self.is_stopped else self.scheduler.running
        return len({part[0] for launch in running for part in launch.parts})

    # Closing

    def on_stop(self, listener: Callable[[AsyncTRTError], None]) -> Callback:
        """Returns the function that withdraws the listener."""

        def withdraw() -> None:
            self._listeners.pop(listener, None)

        self._listeners[listener] = None
        return withdraw

    async def finish(self) -> None:
        """Refuse new requests, and wait until the accepted ones have ended or never will."""
        self.refuse(self.refusal or PoolClosedError("the pool is closed"))
        scheduler, table = self.scheduler, self._table
        table.report_arrivals()
        await table.emptied.wait_until(self.loop, lambda: not table or scheduler.is_stalled)
        for launch in scheduler.stuck:
            for request, _, _ in launch.parts:
                table.fail(request, DeviceError(self.complaint))

    def stop(self, reason: AsyncTRTError) -> None:
        """Fail every request, and start nothing more. Slots may still be running."""
        if self.is_stopped:
            return
        self.is_stopped = True
        self.refuse(reason)
        self.on_too_many_shapes = lambda: None
        self.ticks.close()
        is_reading = self.executor.abandon()
        self._table.fail_all(reason)
        while self._listeners:
            self._listeners.popitem()[0](reason)
        if is_reading:
            self._background.start(self.executor.wait_for_slots)

    def time_to_rest(self) -> float:
        """After `stop`: how long until all that still runs should have ended."""
        return self.scheduler.due() - clock.now()

    def wait_for_slots(self) -> None:
        """After `stop`. Blocks."""
        self.executor.wait_for_slots()

    def wait_for_changes(self) -> None:
        """After `stop`. Blocks."""
        self._background.join()
        self._state_copies.join()

    def give_up(self, reason: AsyncTRTError) -> None:
        """Something has not ended in time, and the process is not to wait for it at exit."""
        self.refuse(reason)
        self._background.patience = self._state_copies.patience = 0
        self.executor.stop_waiting_at_exit()

    def disown(self, reason: AsyncTRTError) -> None:
        """Stop without touching the loop, a thread or the GPU, none of which may be there."""
        self.is_disowned = self.is_stopped = True
        self.refuse(reason)
        self.ticks.halt()

    def refuse(self, reason: AsyncTRTError) -> None:
        self.refusal, self.submitter.is_open = reason, False


def overloaded(tally: Tally, waiting: int, max_queue: int | None) -> OverloadedError:
    tally.overloaded += 1
    return OverloadedError(
        f"{waiting} requests are waiting, and max_queue={max_queue}; try again later"
    )


def wrong_loop() -> AsyncTRTError:
    return AsyncTRTError(
        "a pool belongs to the event loop that opened it; from another thread, use "
        "asynctrt.BlockingPool(pool), and on another loop, open a pool there"
    )
