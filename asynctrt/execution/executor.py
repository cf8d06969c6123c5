"""Taking each batch through its phases: gather, launch, poll for the end, scatter.

The work of a phase is done on the event loop if it is quick, and otherwise in a thread, from which
it comes back as a callback.
"""

import logging
from collections.abc import Callable, Sized
from contextlib import nullcontext, suppress
from functools import partial
from threading import Lock

from asynctrt.admission.state import RequestState
from asynctrt.admission.table import RequestTable
from asynctrt.cuda.captures import sparing_captures
from asynctrt.errors import DeviceError, InputError
from asynctrt.execution import input_checks, scatter
from asynctrt.execution.batch import MOVES, Batch, Phase
from asynctrt.execution.completion import CompletionPoller
from asynctrt.execution.copy_workers import CopyWorkers
from asynctrt.execution.device_copies import route_for
from asynctrt.execution.metrics import Metrics
from asynctrt.execution.recovery import answer, recover
from asynctrt.execution.sequences.batch import SequenceBatch
from asynctrt.execution.tracer import Tracer
from asynctrt.model.loaded import LoadedModel
from asynctrt.runtime import clock
from asynctrt.runtime.failures import attempt, clear_frames
from asynctrt.runtime.threads import Post, Threads
from asynctrt.scheduling.streams import Launch

logger = logging.getLogger(__name__)


class Executor:
    def __init__(
        self,
        model: LoadedModel,
        table: RequestTable,
        metrics: Metrics,
        tracer: Tracer | None,
        post: Post,
        patience: float,
    ) -> None:
        self._table, self._metrics, self._tracer, self._post = table, metrics, tracer, post
        self._launches: dict[Batch, Launch[RequestState, LoadedModel]] = {}
        self._poller = CompletionPoller(self._release)
        gpu, slots = model.backend.gpu, sum(len(slots) for _, slots in model.streams)
        self._sparing = sparing_captures() if gpu else nullcontext()
        self.copy_workers = CopyWorkers(gpu, self._gathered, post, patience)
        self._threads = Threads(2 * slots, "asynctrt-slot", patience)  # A swap doubles the slots.
        self._waiting_for_slots = Lock()
        self.polled: Sized = self._poller.running  # The batches to `collect`, as they end.
        self.shares: Sized = self.copy_workers.on_the_loop  # What `copy_a_share` has yet to do.

    def start(self, launch: Launch[RequestState, LoadedModel]) -> None:
        if not (requests := self._table.begin(launch)):
            self._table.finish(launch, {})
            return
        kind = Batch if requests[0].sequence is None else SequenceBatch
        batch = kind(launch.model, launch.slot, launch.parts, launch.rows, launch.size)
        batch.entered["gathering"] = launch.started
        self._launches[batch], batch.reading = launch, requests
        if self._tracer:
            self._tracer.moved(batch)
        if batch.spots:  # The slot needs only their shapes.
            self._gathered(batch, attempt(batch.stage)[1])
        elif batch.is_adopted():
            self._gathered(batch, None)
        else:
            self.copy_workers.gather(batch)
        self._metrics.started(batch)  # After the launch, while the GPU works.

    def collect(self, *, may_spin: bool) -> bool:
        """Answer the oldest batch that has ended. Returns whether there was one."""
        with self._sparing:
            batch = self._poller.poll(alone=len(self._launches) == 1, may_spin=may_spin)
        if batch is None:
            return False
        self._move(batch, "scattering")
        outputs = batch.outputs()
        quick, work = scatter.is_quick(batch, outputs), partial(scatter.scatter, batch, outputs)
        if batch.is_read_in_place:
            unpadded = input_checks.wrongly_padded(batch)
            quick = quick and not unpadded and input_checks.is_quick(batch)
            work = partial(answer, batch, outputs, unpadded)
        self._perform(batch, work, self._scattered, quick=quick)
        return True

    def copy_a_share(self) -> None:
        self.copy_workers.copy_a_share()

    def next_poll(self) -> tuple[float, float]:
        """When to `collect`, and how long to sleep at a time until then."""
        return self._poller.next_poll(alone=len(self._launches) == 1)

    def phases(self) -> list[Phase]:
        """Those of the batches under way."""
        return [batch.phase for batch in self._launches]

    def has_work_in_threads(self) -> bool:
        return bool(self._threads.unfinished or self.copy_workers.threads.unfinished)

    def failures(self) -> list[str]:
        """What went wrong with the batches that are recovering. Any thread may ask."""
        return [batch.failure for batch in list(self._launches) if batch.phase == "recovering"]

    def abandon(self) -> bool:
        """Take no batch further. Returns whether some still need their requests' inputs."""
        self._poller.clear()
        for batch in self._launches:
            self._move(batch, "abandoned")
        while self.shares:  # These are only counted off.
            self.copy_workers.copy_a_share()
        return any(batch.reading for batch in self._launches)

    def wait_for_slots(self) -> None:
        """After `abandon`, in another thread. The GPU may still be reading inputs."""
        with self._waiting_for_slots:
            self._threads.join()
            self.copy_workers.close()
            for batch in sorted(self._launches, key=lambda batch: self._launches[batch].is_stuck):
                with suppress(DeviceError):
                    batch.slot.wait()
                self._post(partial(self._release, batch))
            self._launches = {}

    def stop_waiting_at_exit(self) -> None:
        self._threads.patience = self.copy_workers.threads.patience = 0

    def _gathered(self, batch: Batch, error: Exception | None) -> None:
        # Only what a GPU reads in place is needed from here on.
        gathered, batch.reading = batch.reading, batch.in_place
        if not batch.in_place:
            batch.sources = batch.sources if batch.spots else []
        elif len(batch.in_place) < len(gathered):
            gathered = [request for request in gathered if not request.in_place]
            batch.keep_sources_in_place()
        else:
            gathered = ()
        try:
            if batch.phase == "abandoned":
                return None
            if error is not None:
                batch.errors = dict.fromkeys(batch.requests, error)
            for request in batch.requests:
                if request.error is None and request not in batch.errors:
                    break
            else:
                return self._finish(batch)
            self._move(batch, "launching")
            is_checked = batch.tensors.index_limits and not batch.is_read_in_place
            if is_checked and input_checks.may_have_bad_indices(batch):
                work = partial(input_checks.refuse_bad_indices, batch)
                return self._perform(batch, work, self._launch, quick=input_checks.is_quick(batch))
            return self._launch(batch)
        finally:
            self._table.release(gathered)

    def _launch(self, batch: Batch) -> None:
        route = route_for(batch)
        quick = batch.launch_is_quick(route)
        is_alone = quick and len(self._launches) == 1
        work = partial(batch.launch, route, is_alone)
        self._perform(batch, work, self._launched, quick=quick)

    def _launched(self, batch: Batch) -> None:
        self._move(batch, "running")
        self._poller.add(batch)

    def _scattered(self, batch: Batch) -> None:
        times = batch.entered
        self._metrics.ran(
            [times["gathering"], times["launching"], times["scattering"], clock.now()]
        )
        self._finish(batch)

    def _finish(self, batch: Batch) -> None:
        self._release(batch)
        self._move(batch, "done")
        if self._launches[batch].is_stuck:
            logger.warning("a launch that seemed stuck has moved on")
        now = batch.entered["done"]
        self._metrics.answered(self._table.finish(self._launches.pop(batch), batch.errors), now)

    def _release(self, batch: Batch) -> None:
        if batch.reading:
            reading, batch.reading, batch.sources = batch.reading, (), []
            self._table.release(reading)

    def _perform(
        self, batch: Batch, work: Callable[[], None], then: Callable[[Batch], None], *, quick: bool
    ) -> None:
        if not quick:
            self._threads.offload(work, partial(self._performed, batch, then), self._post)
        elif (error := attempt(work)[1]) is None:
            then(batch)
        else:
            self._performed(batch, then, None, error)

    def _performed(
        self, batch: Batch, then: Callable[[Batch], None], _: None, error: Exception | None
    ) -> None:
        if batch.phase == "recovering" and error is not None:
            raise error  # The slot could not be brought to rest.
        if batch.phase == "abandoned":
            return None
        if error is None:
            return then(batch)
        clear_frames(error)
        batch.failure = f"a batch failed: {error}"
        level = logging.INFO if isinstance(error, InputError) else logging.WARNING
        logger.log(level, "%s", batch.failure)
        self._move(batch, "recovering")
        return self._perform(batch, partial(recover, batch, error), self._finish, quick=False)

    def _move(self, batch: Batch, phase: Phase) -> None:
        if phase not in MOVES[batch.phase]:
            raise RuntimeError(f"a batch that is {batch.phase} cannot become {phase}")
        batch.phase, batch.entered[phase] = phase, clock.now()
        if self._tracer:
            self._tracer.moved(batch)
