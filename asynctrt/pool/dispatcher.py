"""The dispatcher: it owns the slots, and carries each batch from the queue to its callers.

    _start -> _staged -> _launched -> (looked at in _step) -> _collect -> _finish
                  a failed launch or split -> _recover -> _finish

Every method runs on the event loop and returns quickly. Slow work goes to a thread, and comes
back as a callback. No caller's `await` is on this path, so cancelling one cannot lose a slot.
"""

import logging
import math
import threading
from bisect import insort
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from asynctrt.backends.protocol import Backend
from asynctrt.errors import AsyncTRTError, DeviceError, OverloadedError, PoolClosedError
from asynctrt.pool.alarm import make_alarm
from asynctrt.pool.batch import LARGE_ALLOCATION, Batch
from asynctrt.pool.checking import Checked
from asynctrt.pool.job import Job
from asynctrt.pool.ledger import Ledger
from asynctrt.pool.loop import Loop, wait_until
from asynctrt.pool.produced import Source
from asynctrt.pool.recovery import for_caller, recover
from asynctrt.pool.selection import Selection
from asynctrt.pool.statistics import Statistics
from asynctrt.pool.watching import Watcher
from asynctrt.scheduling.padding import Padding
from asynctrt.scheduling.queue import Part

logger = logging.getLogger(__name__)

_CONVERSION_THREADS = 2


class Dispatcher:
    def __init__(
        self, loop: Loop, backend: Backend, padding: Padding, max_queue: int | None
    ) -> None:
        self.loop = loop
        self._thread = threading.get_ident()
        self._padding = padding
        self._max_queue = max_queue
        self._output_names = [spec.name for spec in backend.outputs]
        self._graph_shapes = frozenset(backend.graph_shapes)

        self.ledger = Ledger()
        self._queue = self.ledger.queue
        # The first free slot is taken, from the end of this list. TensorRT-RTX gives its
        # specialised kernels only to the first slot, which is 8% faster at batch 1.
        self._free = list(reversed(backend.slots))
        self._place = {slot: place for place, slot in enumerate(self._free)}.__getitem__
        self._busy: set[Batch] = set()
        self._watcher = Watcher()
        self._last_batch_was_single = False
        self._batches = self._graph_batches = 0

        self.refusal: AsyncTRTError | None = None  # Why new requests are not taken.
        self.on_stop: list[Callable[[AsyncTRTError], None]] = []
        self._stopped = False
        self._paused = False
        self._at_rest: Callable[[], None] | None = None
        self._step_is_due = False
        self._guarded_step = partial(self._guard, self._step)
        self._alarm_time = math.inf
        self._alarm = make_alarm(loop, self._ring)
        self._workers = ThreadPoolExecutor(len(self._free), "asynctrt-slot")
        self._converters = ThreadPoolExecutor(_CONVERSION_THREADS, "asynctrt-convert")

    # Requests

    def check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise AsyncTRTError(
                "a pool belongs to the event loop that opened it; from another thread, use "
                "asyncio.run_coroutine_threadsafe or anyio.from_thread"
            )

    def check_open(self) -> None:
        if self.refusal is not None:
            raise for_caller(self.refusal)
        self.check_thread()

    def submit(
        self,
        checked: Checked,
        selection: Selection | None,
        *,
        priority: float = 0,
        timeout: float | None = None,
        limited: bool = True,
        convert: Callable[[Sequence[Source]], Sequence[Source]] | None = None,
    ) -> Job:
        """Accept a request, after `check_open`. `convert` is run in a thread before queueing."""
        limit = self._max_queue if limited else None
        if limit is not None:
            self._make_room(limit)
        ledger = self.ledger
        job = ledger.accept(checked, selection, priority, timeout)
        if convert is None and self._is_alone(job, timeout):
            job.taken = job.rows
            self._guard(self._start, [(job, 0, job.rows)])
            return job
        if limit is not None:
            ledger.limited.add(job)
        if convert is None:
            self._queue.add(job)
        else:
            job.readers += 1
            ledger.converting.add(job)
            work = partial(convert, job.arrays)
            self.in_background(work, partial(self._converted, job))
        if self._free or timeout is not None:
            self._step_soon()
        return job

    def statistics(self) -> Statistics:
        return Statistics(
            requests=self.ledger.accepted,
            batches=self._batches,
            graph_batches=self._graph_batches,
            queued=len(self._queue) + len(self.ledger.converting),
            in_flight=len({job for batch in self._busy for job, _, _ in batch.parts}),
        )

    def _is_alone(self, job: Job, timeout: float | None) -> bool:
        """Whether to launch now, and not at the next step, by when others might have arrived.

        That turn of the loop is a few percent of a lone caller's latency. If the last batch
        held one request and the pool has been idle since, there is likely nobody to wait for.
        """
        return (
            self._last_batch_was_single
            and len(self.ledger.jobs) == 1
            and not self._busy
            and job.rows <= job.room
            and not self._paused
            and (timeout is None or timeout > 0)
        )

    def _make_room(self, limit: int) -> None:
        waiting = self.ledger.limited
        if len(waiting) < limit:
            return
        # A burst arrives before the next step. It is no overload while slots stand idle.
        self._guard(self._fill_free_slots)
        self.check_open()
        if len(waiting) >= limit and (waiting or self._paused or not self._free):
            raise OverloadedError(
                f"{len(waiting)} requests are waiting, and max_queue={limit}; try again later"
            )

    def _converted(self, job: Job, arrays: Sequence[Source], error: Exception | None) -> None:
        if error is not None:
            self.ledger.end(job, for_caller(error))
        if not job.ended:
            job.arrays = arrays
            self.ledger.converting.remove(job)
            self._queue.add(job)
            self._step_soon()
        job.finish_reading()

    # Work that needs the slots to be idle

    def in_background(
        self, work: Callable[[], Any], then: Callable[[Any, Exception | None], None]
    ) -> None:
        """Run `work` in a thread that closing waits for. An error from `then` breaks the pool."""
        self._offload(work, then, self._converters)

    def pause(self, at_rest: Callable[[], None]) -> None:
        """Start no request until `resume`. Call `at_rest` when those under way have ended."""
        self._paused, self._at_rest = True, at_rest
        self._step_soon()

    def resume(self) -> None:
        self._paused = False
        self._step_soon()

    # Closing

    async def drain(self) -> None:
        """Refuse new requests, and wait until the accepted ones have ended."""
        self.refusal = self.refusal or PoolClosedError("the pool is closed")
        await wait_until(self.loop, self.ledger.emptied, lambda: not self.ledger.jobs)

    def stop(self, reason: AsyncTRTError) -> None:
        """Fail every request, and start nothing more. Slots may still be running."""
        if self._stopped:
            return
        self._stopped = True
        self.refusal = reason
        self._alarm.close()
        if reading := [batch for batch in self._busy if batch.in_place]:
            self._converters.submit(self._wait_out, reading)
        self._busy.clear()
        self._watcher.clear()
        self._free.clear()
        self.ledger.end_all(reason)
        while self.on_stop:
            self.on_stop.pop()(reason)

    def join(self) -> None:
        """After `stop`, in another thread: block until no thread touches a slot or an input."""
        self._workers.shutdown()
        self._converters.shutdown()

    def _wait_out(self, batches: list[Batch]) -> None:
        """In a thread. The requests have failed, but the GPU may still be reading their inputs."""
        self._workers.shutdown()
        for batch in batches:
            with suppress(DeviceError):
                batch.slot.wait()
            self.loop.call_from_thread(batch.finish_reading)

    # Steps

    def _guard(self, action: Callable[..., None], *arguments: object) -> None:
        """Whatever escapes here leaves the slots in an unknown state, and breaks the pool."""
        try:
            action(*arguments)
        except BaseException as error:
            kind = DeviceError if isinstance(error, DeviceError) else AsyncTRTError
            broken = kind(f"the pool is broken: {error if kind is DeviceError else repr(error)}")
            broken.__cause__ = error
            logger.error("%s", broken, exc_info=None if kind is DeviceError else error)
            self.stop(broken)
            if not isinstance(error, Exception):
                raise

    def _step_soon(self) -> None:
        if not self._step_is_due:
            self._step_is_due = True
            self.loop.call_soon(self._guarded_step)

    def _ring(self) -> None:
        self._alarm_time = math.inf
        if not self._step_is_due:
            self._guarded_step()

    def _step(self) -> None:
        self._step_is_due = False
        if self._stopped:
            return
        for batch in self._watcher.ended(alone=len(self._busy) == 1, may_spin=not self._queue):
            self._collect(batch)
        if not (self.ledger.jobs or self._watcher.running or self._paused):
            return
        self.ledger.expire()
        if self._can_start():
            # One batch a step, so that other tasks run between the copies.
            self._start(self.ledger.take(only_cut=self._paused))
        elif self._at_rest and not self._busy:
            at_rest, self._at_rest = self._at_rest, None
            at_rest()
        self._plan_next_step()

    def _can_start(self) -> bool:
        """In a pause, a request that was cut across batches is still run to its end."""
        return bool(self._free and (self._queue.cut if self._paused else self._queue))

    def _plan_next_step(self) -> None:
        look = self._watcher.next_look(alone=len(self._busy) == 1)
        when = min(self.ledger.next_deadline(), look)
        delay = when - monotonic()
        if delay <= 0 or self._can_start():
            self._step_soon()
        elif when < self._alarm_time:
            self._alarm_time = when
            self._alarm.set(delay)

    def _fill_free_slots(self) -> None:
        self.ledger.expire()
        while self._can_start():
            self._start(self.ledger.take(only_cut=self._paused))
            self._step_soon()

    def _offload(
        self,
        work: Callable[[], Any],
        then: Callable[[Any, Exception | None], None],
        threads: ThreadPoolExecutor | None = None,
    ) -> None:
        def run() -> None:
            result, failure = None, None
            try:
                result = work()
            except Exception as error:
                failure = error
            self.loop.call_from_thread(partial(self._guard, then, result, failure))

        (threads or self._workers).submit(run)

    def _perform(
        self,
        work: Callable[[], None],
        then: Callable[[Batch, None, Exception | None], None],
        batch: Batch,
        *,
        quick: bool,
    ) -> None:
        """Do `work` here if it is quick, or else in a thread. Pass `then` its error, if any."""
        if not quick:
            return self._offload(work, partial(then, batch))
        try:
            work()
        except Exception as error:
            return then(batch, None, error)
        return then(batch, None, None)

    # A batch's way through a slot

    def _start(self, parts: list[Part[Job]]) -> None:
        batch = Batch(parts, self._free.pop(), self._padding, self._output_names)
        self._busy.add(batch)
        for job, _, _ in parts:
            job.readers += 1
        self._perform(batch.stage, self._staged, batch, quick=batch.stages_quickly())
        # Whatever can wait is done after the launch, while the GPU works.
        self._last_batch_was_single = len(parts) == 1
        self._batches += 1
        self._graph_batches += batch.shapes in self._graph_shapes

    def _staged(self, batch: Batch, _: None, error: Exception | None) -> None:
        try:
            if self._stopped:
                return
            if error is not None:
                self._finish(batch, [error] * len(batch.parts))
            else:
                quick = batch.launch_is_quick()
                self._perform(batch.launch, partial(self._launched, quick), batch, quick=quick)
        finally:
            for job, _start, _stop in batch.parts:
                if not job.in_place:
                    job.finish_reading()

    def _launched(self, quick: bool, batch: Batch, _: None, error: Exception | None) -> None:
        if self._stopped:
            return
        if error is not None:
            self._recover(batch, error)
        else:
            self._watcher.add(batch)
            if quick:
                self._plan_next_step()
            else:  # A slow launch may have outlasted the run, and on the CPU it is the run.
                self._step_soon()

    def _collect(self, batch: Batch) -> None:
        outputs = batch.slot.outputs()
        quick = sum([output.nbytes for output in outputs]) <= LARGE_ALLOCATION
        self._perform(partial(batch.split, outputs), self._split, batch, quick=quick)

    def _split(self, batch: Batch, _: None, error: Exception | None) -> None:
        if self._stopped:
            return
        if error is not None:
            self._recover(batch, error)
        else:
            self._finish(batch, [None] * len(batch.parts))

    def _recover(self, batch: Batch, error: Exception) -> None:
        self._offload(partial(recover, batch, error), partial(self._recovered, batch))

    def _recovered(
        self, batch: Batch, errors: list[Exception | None], lost: Exception | None
    ) -> None:
        if lost is not None:
            raise lost
        if not self._stopped:
            self._finish(batch, errors)

    def _finish(self, batch: Batch, errors: Sequence[Exception | None]) -> None:
        if batch.in_place:
            batch.finish_reading()
        self._busy.remove(batch)
        insort(self._free, batch.slot, key=self._place)
        for (job, start, stop), error in zip(batch.parts, errors, strict=True):
            job.unanswered -= stop - start
            if error is not None:
                self.ledger.end(job, for_caller(error))
            elif not job.unanswered:
                self.ledger.end(job, None)
        if self._queue or self._paused:
            self._step_soon()
