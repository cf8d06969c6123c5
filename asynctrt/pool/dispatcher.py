"""The dispatcher: it accepts requests, and decides when a batch starts and when it is looked at.

Every method runs on the event loop and returns quickly. Slow work goes to a thread, and comes
back as a callback. No caller's `await` is on this path, so cancelling one cannot lose a slot.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from threading import Lock, get_ident
from time import monotonic
from typing import Any

from anyio.lowlevel import checkpoint

from asynctrt.backends.protocol import Slot
from asynctrt.cuda.graph import sparing_captures
from asynctrt.errors import AsyncTRTError, DeviceError, OverloadedError, PoolClosedError
from asynctrt.pool.batch import Batch
from asynctrt.pool.fairness import Fairness
from asynctrt.pool.health import Health
from asynctrt.pool.job import Job, finish_reading
from asynctrt.pool.ledger import Ledger
from asynctrt.pool.loop import Loop, wait_until, wake_all
from asynctrt.pool.produced import Source
from asynctrt.pool.recovery import for_caller
from asynctrt.pool.relay import Relay
from asynctrt.pool.serving import Served
from asynctrt.pool.slots import Slots
from asynctrt.pool.stagers import Stagers
from asynctrt.pool.stepper import Stepper
from asynctrt.pool.threads import Then, Threads
from asynctrt.pool.tracing import Tracer
from asynctrt.pool.watching import Watcher
from asynctrt.scheduling.queue import Part

logger = logging.getLogger(__name__)

_BACKGROUND_THREADS = 3  # Two for converting inputs, even while a swap holds one.


class Dispatcher:
    def __init__(
        self,
        loop: Loop,
        served: Served,
        max_queue: int | None,
        watchdog: float,
        tracer: Tracer | None,
    ) -> None:
        self.loop = loop
        self.thread = get_ident()
        self.ledger = Ledger()
        self.slots = Slots(served, watchdog)
        self.workers = Threads(len(self.slots.free), "asynctrt-slot", patience=watchdog)
        self.background = Threads(_BACKGROUND_THREADS, "asynctrt-convert", patience=watchdog)
        self._max_queue = max_queue
        self._queue = self.ledger.queue
        self._watcher = Watcher()
        self._fairness = Fairness()
        self._watchdog = self.slots.watchdog
        self._sparing = sparing_captures() if served.backend.gpu else nullcontext()
        offload = partial(self._offload, self.workers)
        self.stagers = Stagers(served.backend.gpu, self._come_back, watchdog)
        self.relay = Relay(self.ledger, self.slots, self._watcher, offload, self.stagers, tracer)
        self._last_batch_was_single = False

        self.refusal: AsyncTRTError | None = None  # Why new requests are not taken.
        self.on_stop: list[Callable[[AsyncTRTError], None]] = []
        self.left_running: list[Batch] = []  # At the stop.
        self.rest_by = math.inf  # When those should have ended.
        self._waiting_for_slots = Lock()
        self.disowned = False
        self.feeding = 0  # The maps that will bring more requests at the next turn of the loop.
        self._stopped = False
        self._paused = False
        self._when_paused: tuple[Callable[[], None], bool] | None = None
        self._more_may_have_ended = False
        # A step collects one batch, starts one, and stages one share.
        legs = (self._collect, self._start_if_due, self._stage_and_plan)
        self._stepper = Stepper(loop, legs, self._guard)

    # Requests

    def check_thread(self) -> None:
        if self.disowned:
            self.check_open()
        if get_ident() != self.thread:
            raise AsyncTRTError(
                "a pool belongs to the event loop that opened it; from another thread, use "
                "asynctrt.BlockingPool(pool)"
            )

    def check_open(self) -> None:
        if self.refusal is not None:
            raise for_caller(self.refusal)
        if get_ident() != self.thread:
            self.check_thread()

    def submit(
        self,
        job: Job,
        timeout: float | None = None,
        convert: Callable[[Sequence[Source]], Sequence[Source]] | None = None,
        *,
        from_map: bool = False,
    ) -> None:
        """Accept a request, after `check_open`. `convert` is run in a thread before queueing."""
        ledger, limit = self.ledger, None if from_map else self._max_queue
        if limit is not None and len(ledger.limited) >= limit:
            self._make_room(limit)
        ledger.accept(job, timeout)
        may_be_alone = self._last_batch_was_single and convert is None and not from_map
        if may_be_alone and self._is_alone(job, timeout):
            return self._guard(self._start_alone, job)
        if limit is not None:
            ledger.limited.add(job)
        if convert is None:
            self._queue.add(job)
        else:
            job.readers += 1
            ledger.converting.add(job)
            self.in_background(partial(convert, job.sources), partial(self._converted, job))
        if not self._stepper.is_due and (self.slots.free or timeout is not None):
            self._stepper.soon()
        return None

    async def give_way(self) -> None:
        """Let other tasks run, and then submit more. A busy GPU may as well wait for those."""
        self.feeding += 1
        try:
            await checkpoint()
        finally:
            self.feeding -= 1
            self._stepper.soon()

    def health(self) -> Health:
        """Any thread may ask."""
        refusal = self.refusal
        if refusal is not None and not isinstance(refusal, PoolClosedError):
            return Health("broken", str(refusal))
        if self._watchdog.stuck:
            return Health("stuck", self._watchdog.complaint())
        if refusal is not None:
            return Health("closed" if self._stopped else "closing")
        failures = list(self.relay.recovering.values())
        return Health("recovering", failures[0]) if failures else Health("ok")

    def _is_alone(self, job: Job, timeout: float | None) -> bool:
        """Whether to launch now, and not at the next step, by when others might have arrived.

        That turn of the loop is a few percent of a lone caller's latency. If the last batch
        held one request and the pool has been idle since, there is likely nobody to wait for.
        """
        return (
            len(self.ledger.jobs) == 1
            and not self.slots.busy
            and job.rows <= job.room
            and not self._paused
            and job.place in (None, self.slots.free[-1].place)
            and (timeout is None or timeout > 0)
        )

    def _make_room(self, limit: int) -> None:
        # A burst arrives before the next step. It is no overload while slots stand idle.
        if self.slots.has_idle_stream() or self.ledger.next_deadline() <= monotonic():
            self._guard(self._fill_free_slots)
            self.check_open()
        waiting = self.ledger.limited
        if len(waiting) >= limit and (waiting or self._paused or not self.slots.has_idle_stream()):
            self.ledger.overloaded += 1
            raise OverloadedError(
                f"{len(waiting)} requests are waiting, and max_queue={limit}; try again later"
            )

    def _converted(self, job: Job, sources: Sequence[Source], error: Exception | None) -> None:
        if error is not None:
            self.ledger.end(job, for_caller(error))
        if not job.ended:
            job.sources = sources
            self.ledger.converting.remove(job)
            self._queue.add(job)
        finish_reading([job])

    # Changing the model

    def in_background(self, work: Callable[[], Any], then: Then) -> None:
        """Run `work` in a thread that closing waits for. An error from `then` breaks the pool."""
        if not self._stopped:
            self._offload(self.background, work, then)

    def pause(self, then: Callable[[], None], *, until_idle: bool) -> None:
        """Start no request until `resume`.

        Call `then` when those under way have had all their rows launched, or have ended; or
        when a launch is stuck, and so they never may.
        """
        self._paused, self._when_paused = True, (then, until_idle)
        self._stepper.soon()

    def resume(self) -> None:
        self._paused, self._when_paused = False, None
        self._stepper.soon()

    # Closing

    async def drain(self) -> None:
        """Refuse new requests, and wait until the accepted ones have ended or never will."""
        self.refusal = self.refusal or PoolClosedError("the pool is closed")
        ledger = self.ledger
        await wait_until(self.loop, ledger.emptied, lambda: not ledger.jobs or self._is_stalled())
        for batch in list(self._watchdog.stuck):
            for job in batch.jobs:
                ledger.end(job, DeviceError(self._watchdog.complaint()))

    def stop(self, reason: AsyncTRTError) -> None:
        """Fail every request, and start nothing more. Slots may still be running."""
        if self._stopped:
            return
        self._stopped = True
        self.refusal = reason
        self._stepper.close()
        self.relay.stop()
        self._watcher.clear()
        self.left_running, self.rest_by = self.slots.clear()
        self.ledger.end_all(reason)
        while self.on_stop:
            self.on_stop.pop()(reason)
        if any(batch.in_place for batch in self.left_running):
            self.background.start(self.wait_for_slots)

    def wait_for_slots(self) -> None:
        """After `stop`, in another thread. The GPU may still be reading failed requests' inputs."""
        with self._waiting_for_slots:
            self.workers.join()
            self.stagers.close()
            for batch in self.left_running:
                with suppress(DeviceError):
                    batch.slot.wait()
                if batch.in_place:
                    self.loop.call_from_thread(batch.finish_reading)

    def stop_waiting_at_exit(self) -> None:
        for threads in (self.workers, self.background, self.stagers.helpers):
            threads.patience = 0

    def disown(self, reason: AsyncTRTError) -> None:
        """Stop without touching the loop, a thread or the GPU, none of which may be there."""
        self.disowned = self._stopped = True
        self._stepper.halt()
        self.refusal = reason

    def _is_stalled(self) -> bool:
        slots = self.slots
        all_stuck = 0 < len(self._watchdog.stuck) == len(slots.busy)
        return all_stuck and not self.ledger.converting and self._next_slot() is None

    # Steps

    def _guard(self, action: Callable[..., None], *arguments: object) -> None:
        """Whatever escapes here leaves the slots in an unknown state, and breaks the pool."""
        try:
            action(*arguments)
        except BaseException as error:
            kind = DeviceError if isinstance(error, DeviceError) else AsyncTRTError
            broken = kind(f"the pool is broken: {error if kind is DeviceError else repr(error)}")
            broken.__cause__ = error
            if isinstance(error, Exception):
                logger.error("%s", broken, exc_info=None if kind is DeviceError else error)
            self.stop(broken)
            if not isinstance(error, Exception):
                raise

    def _collect(self) -> bool:
        ended = None
        if self._watcher.running:
            alone, may_spin = len(self.slots.busy) == 1, not self._queue.count
            with self._sparing:
                ended = self._watcher.ended(alone=alone, may_spin=may_spin)
        self._more_may_have_ended = ended is not None and bool(self._watcher.running)
        if ended is not None:
            self.relay.collect(ended)
        elif self._watchdog.next_deadline() <= monotonic():
            self._watchdog.look(monotonic())
        return bool(self.ledger.jobs or self.slots.busy or self._paused)

    def _start_if_due(self) -> bool:
        self.ledger.expire()
        if self._queue.count and self._held_until() <= monotonic():
            self._start_next()
        return True

    def _stage_and_plan(self) -> bool:
        slots = self.slots
        if self.stagers.batches:
            self.stagers.take_turn(gpu_has_room=len(self._watcher.running) < slots.streams)
        if self._when_paused and not self._queue.cut:
            then, until_idle = self._when_paused
            if not (until_idle and slots.busy) or self._watchdog.stuck:
                self._when_paused = None
                then()
        self._plan_next_step()
        return False

    def _next_slot(self, *, eager: bool = False) -> Slot | None:
        """In a pause, a request that was cut across batches is still run to its end."""
        return self.slots.next_for(self._queue, only_cut=self._paused, eager=eager)

    def _held_until(self) -> float:
        staging = bool(self.stagers.batches)
        return self.slots.held_until(self._queue.rows, feeding=self.feeding > 0, staging=staging)

    def _plan_next_step(self) -> None:
        if self._watchdog.stuck:
            wake_all(self.ledger.emptied)
        if self.workers.unfinished or self.stagers.helpers.unfinished or self.ledger.converting:
            self._fairness.look()
        else:
            self._fairness.reset()
        if self._stepper.is_due or self._more_may_have_ended:
            self._stepper.soon()
            return
        alone = len(self.slots.busy) == 1
        look = self._watcher.next_look(alone=alone)
        start = math.inf if self._next_slot() is None else self._held_until()
        if self.stagers.batches:
            start = min(start, self.stagers.next_turn())
        when = min(self.ledger.next_deadline(), self._watchdog.next_deadline(), look, start)
        napping = alone and when == look < math.inf and self._watcher.is_short
        self._stepper.by(min(when, self._fairness.due), napping=napping)

    def _fill_free_slots(self) -> None:
        self.ledger.expire()
        while self.slots.has_idle_stream() and self._start_next(whole=True):
            self._stepper.soon()

    def _start_next(self, *, whole: bool = False) -> bool:
        slot = self._next_slot(eager=whole)
        if slot is None:
            return False
        queue = self._queue
        if self._paused:
            parts = queue.take_cut(slot.place)
        else:
            enough = None if whole else partial(self.slots.portion, queue.rows)
            parts = queue.take(slot.place, enough)
        if parts := self.ledger.admit(parts):
            self._start(slot, parts)
        return True

    def _start_alone(self, job: Job) -> None:
        job.taken = job.rows
        self._start(self.slots.free[-1], [(job, 0, job.rows)])
        self._plan_next_step()

    def _start(self, slot: Slot, parts: list[Part[Job]]) -> None:
        batch = self.slots.occupy(slot, parts)
        self.relay.run(batch)
        # Whatever can wait is done after the launch, while the GPU works.
        self._last_batch_was_single = len(parts) == 1
        has_graph = batch.shapes in self.slots.served.backend.graph_shapes
        self.relay.meter.started(batch.size, batch.padded_size, has_graph, batch.started)

    def _offload(self, threads: Threads, work: Callable[[], Any], then: Then) -> None:
        def run() -> None:
            result, failure = None, None
            try:
                result = work()
            except Exception as error:
                failure = error
            self._come_back(then, result, failure)

        threads.start(run)

    def _come_back(self, then: Then, result: object, error: Exception | None) -> None:
        self.loop.call_from_thread(partial(self._guard, self._back, then, result, error))

    def _back(self, then: Then, result: object, error: Exception | None) -> None:
        self._fairness.reset()
        then(result, error)
        self._stepper.soon()
