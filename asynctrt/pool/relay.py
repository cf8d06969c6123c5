"""One batch's way through a slot.

    run -> _staged -> _launched -> (the watcher sees it end) -> collect -> _split -> _finish
                a failed launch or split -> _recover -> _finish

Each leg runs on the event loop if it is quick, and otherwise in a thread, from which it comes
back as a callback.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from time import monotonic
from typing import Any, TypeAlias

from asynctrt.errors import InputError
from asynctrt.pool.batch import Batch
from asynctrt.pool.job import finish_reading
from asynctrt.pool.ledger import Ledger
from asynctrt.pool.meter import Meter
from asynctrt.pool.recovery import clear_frames, for_caller, recover
from asynctrt.pool.slots import Slots
from asynctrt.pool.splitting import splits_quickly
from asynctrt.pool.stagers import Stagers
from asynctrt.pool.threads import Then
from asynctrt.pool.tracing import Tracer
from asynctrt.pool.watching import Watcher

logger = logging.getLogger(__name__)

Offload: TypeAlias = Callable[[Callable[[], Any], Then], None]


class Relay:
    def __init__(
        self,
        ledger: Ledger,
        slots: Slots,
        watcher: Watcher,
        offload: Offload,
        stagers: Stagers,
        tracer: Tracer | None,
    ) -> None:
        self.meter = Meter()
        self.recovering: dict[Batch, str] = {}  # With what went wrong.
        self._ledger = ledger
        self._slots = slots
        self._watcher = watcher
        self._offload = offload
        self._stagers = stagers
        self._tracer = tracer
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self.recovering.clear()
        self._stagers.abandon()
        if self._tracer:
            self._tracer.end_all()

    def run(self, batch: Batch) -> None:
        if self._tracer:
            self._tracer.begin(batch, "copy in", batch.size)
        for job in batch.jobs:
            job.readers += 1
        way = batch.staging_way()
        if way != "in shares":
            return self._perform(batch.stage, self._staged, batch, quick=way == "at once")
        try:
            shares = batch.stage_in_shares()
        except Exception as error:
            return self._staged(batch, None, error)
        return self._stagers.add(shares, partial(self._staged, batch))

    def collect(self, batch: Batch) -> None:
        batch.ended = monotonic()
        if self._tracer:
            self._tracer.begin(batch, "copy out", batch.size)
        outputs = batch.slot.outputs()
        quick = splits_quickly(outputs, len(batch.jobs))
        self._perform(partial(batch.split, outputs), self._split, batch, quick)

    def _perform(
        self,
        work: Callable[[], None],
        then: Callable[[Batch, None, Exception | None], None],
        batch: Batch,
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

    def _staged(self, batch: Batch, _: None, error: Exception | None) -> None:
        try:
            if self._stopped:
                return
            if error is not None:
                self._finish(batch, [error] * len(batch.parts))
            elif batch.jobs[0].ended and all(job.ended for job in batch.jobs):
                self._finish(batch)
            else:
                batch.staged = monotonic()
                if self._tracer:
                    self._tracer.begin(batch, "compute", batch.size)
                self._perform(batch.launch, self._launched, batch, batch.launch_is_quick())
        finally:
            finish_reading([job for job in batch.jobs if not job.in_place])

    def _launched(self, batch: Batch, _: None, error: Exception | None) -> None:
        if self._stopped:
            return
        if error is not None:
            self._recover(batch, error)
        else:
            self._watcher.add(batch)

    def _split(self, batch: Batch, _: None, error: Exception | None) -> None:
        if self._stopped:
            return
        if error is not None:
            self._recover(batch, error)
        else:
            self.meter.ran((batch.started, batch.staged, batch.ended, monotonic()))
            self._finish(batch)

    def _recover(self, batch: Batch, error: Exception) -> None:
        clear_frames(error)
        self.recovering[batch] = reason = f"a batch failed: {error}"
        logger.log(logging.INFO if isinstance(error, InputError) else logging.WARNING, "%s", reason)
        self._offload(partial(recover, batch, error), partial(self._recovered, batch))

    def _recovered(
        self, batch: Batch, errors: list[Exception | None], lost: Exception | None
    ) -> None:
        if lost is not None:
            raise lost
        if not self._stopped:
            del self.recovering[batch]
            self._finish(batch, errors)

    def _finish(self, batch: Batch, errors: Sequence[Exception | None] | None = None) -> None:
        batch.finish_reading()
        ledger, now, entire = self._ledger, monotonic(), batch.jobs
        if errors or not batch.entire:
            entire = []
            for (job, start, stop), error in zip(batch.parts, errors or repeat(None), strict=False):
                job.unanswered -= stop - start
                if error is not None:
                    ledger.end(job, for_caller(error))
                elif stop - start == job.rows:
                    entire.append(job)
                elif not job.unanswered:
                    self.meter.answered(job.started, now, ledger.answer([job]))
        self.meter.answered(batch.started, now, ledger.answer(entire))
        if self._tracer:
            self._tracer.end(batch)
        self._slots.release(batch)
