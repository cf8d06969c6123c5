"""Refits, swaps, and forgetting compiled shapes. They take turns, in the order of the calls.

Like a batch, a change is carried by callbacks, so that no caller's `await` can leave the pool
paused.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from asynctrt.admission.checker import Checker
from asynctrt.admission.state import RequestState
from asynctrt.errors import AsyncTRTError, DeviceError, ModelError, RefusedError
from asynctrt.execution.dispatcher import Dispatcher
from asynctrt.execution.sequences.reservations import Sequences
from asynctrt.findings import Verdict
from asynctrt.graph.models import Model, read
from asynctrt.graph.source import Source
from asynctrt.model.compatibility import (
    check_replacement,
    has_other_state,
    merges_by_its_graph,
    rows_to_keep,
)
from asynctrt.model.growth import decide_growth
from asynctrt.model.independence import find_dependence
from asynctrt.model.loaded import LoadedModel
from asynctrt.model.loader import Loader
from asynctrt.model.padding import Padded, find_change, stopped
from asynctrt.model.weights import Weights, read_weights
from asynctrt.options import Options
from asynctrt.planning.profiles import Profiles
from asynctrt.runtime.failures import for_caller
from asynctrt.runtime.loop import Callback, Condition
from asynctrt.runtime.progress import Progress
from asynctrt.spec import Decision

logger = logging.getLogger(__name__)


_Terms: TypeAlias = tuple[Profiles, Decision, Padded]
Switched: TypeAlias = Callable[[LoadedModel], None]


class _Change:
    """If it has `ended` for its caller before it is applied, it is dropped."""

    def __init__(self, begin: Callable[["_Change"], None]) -> None:
        self.begin: Callable[[_Change], None] | None = begin
        self.ended = False
        self.error: AsyncTRTError | None = None
        self.changed = Condition()
        self.undo: Callback | None = None  # What is to be done if its caller leaves now.

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self.ended, self.begin = True, None
            self.error = None if error is None else for_caller(error)
            self.changed.notify()
            if undo := self.undo:
                self.undo = None
                undo()


class Changes:
    def __init__(
        self,
        dispatcher: Dispatcher,
        checker: Checker,
        loader: Loader,
        sequences: Sequences | None,
        on_other_state: Callable[[LoadedModel], None],
    ) -> None:
        self._sequences, self._on_other_state = sequences, on_other_state
        self._dispatcher, self._checker, self._loader = dispatcher, checker, loader
        self._original = dispatcher.model  # The pool keeps its interface.
        self._queue: deque[_Change] = deque()
        # What the model in service is held to, until a refit shows otherwise.
        self._terms = checker.profiles, checker.batching, checker.buckets
        self._forgetting: _Change | None = None
        dispatcher.on_stop(self._fail_all)
        dispatcher.on_too_many_shapes = self._forget_soon

    async def refit(self, weights: Weights) -> None:
        """They have been borrowed."""
        await self._run(_Change(partial(self._prepare, weights)))

    async def swap(self, model: Model | Source, options: Options, switched: Switched) -> None:
        """`switched` is told as the new model begins to serve, even if the caller then leaves."""
        await self._run(_Change(partial(self._load, model, options, switched)))

    def _add(self, change: _Change) -> None:
        self._queue.append(change)
        if len(self._queue) == 1:
            self._next()

    async def _run(self, change: _Change) -> None:
        self._add(change)
        try:
            await change.changed.wait_until(self._dispatcher.loop, lambda: change.ended)
        finally:
            change.end()
        if change.error is not None:
            raise change.error

    def _next(self) -> None:
        while self._queue and self._queue[0].ended:
            self._queue.popleft()
        if self._queue and (begin := self._queue[0].begin):
            begin(self._queue[0])

    def _finish(self, change: _Change, error: Exception | None = None) -> None:
        change.undo = None
        change.end(error)
        self._next()

    def _fail_all(self, reason: AsyncTRTError) -> None:
        turns, self._queue = self._queue, deque()
        for change in turns:
            change.end(reason)

    def _serve(self, terms: _Terms) -> None:
        checker, state = self._checker, self._dispatcher.model.state
        is_new = terms != (checker.profiles, checker.batching, checker.buckets)
        if self._sequences and state and (is_new or state is not self._sequences.checker.state):
            self._sequences.checker.state, is_new = state, True
            self._sequences.checker.serve(*terms)
        if is_new:
            checker.serve(*terms)
            self._dispatcher.requeue(self._lay_out_again)

    def _lay_out_again(self, request: RequestState) -> None:
        if request.sequence is None or self._sequences is None:
            self._checker.lay_out_again(request)
        else:
            self._sequences.checker.lay_out_again(request)
            request.sequence.fit(request)

    def _forget_soon(self) -> None:
        def forget() -> _Terms:
            if (backend := self._dispatcher.model.backend).has_too_many_shapes:
                logger.info("the kernels for new shapes have reached their limit, and are freed")
                backend.forget_shapes()
            return self._checker.profiles, self._checker.batching, self._checker.buckets

        def begin(change: _Change) -> None:
            self._pause(change, forget, None)

        if self._forgetting is None or self._forgetting.ended:
            self._forgetting = _Change(begin)
            self._add(self._forgetting)

    # A refit is prepared while the pool runs, and applied once it has come to rest.

    def _prepare(self, weights: Weights, change: _Change) -> None:
        backend = self._dispatcher.model.backend
        self._dispatcher.in_background(
            lambda: partial(self._refit, backend.prepare_refit(read_weights(weights))),
            partial(self._pause, change),
        )

    def _pause(self, change: _Change, apply: Callable[[], _Terms], error: Exception | None) -> None:
        if error is not None or change.ended:
            return self._finish(change, error)

        def undo() -> None:
            self._dispatcher.resume()
            self._next()

        def at_rest() -> None:
            change.undo = None
            self._dispatcher.in_background(apply, partial(self._applied, change))

        change.undo = undo
        stuck = DeviceError(f"cannot refit: {self._dispatcher.complaint}")
        return self._dispatcher.pause(at_rest, partial(change.end, stuck))

    def _refit(self, apply: Callback) -> _Terms:
        """New weights can undo what the samples showed at open, so they are run again."""
        apply()
        backend, (profiles, batching, buckets) = self._dispatcher.model.backend, self._terms
        state = self._dispatcher.model.state
        is_checked = batching and self._loader.options.batching is not True
        if is_checked and (dependence := find_dependence(backend, state.plan if state else None)):
            logger.warning("batching is off, because after the refit %s", dependence)
            batching = Decision(False, f"after a refit, {dependence}")
        padded = buckets.bucketer
        if padded and padded.plan.exact and (change := find_change(backend, padded)):
            buckets = stopped(padded.plan, Verdict("refuted", f"after a refit, {change}"))
        if state and buckets.pads_state:
            buckets = decide_growth(backend, state)
        return profiles, batching, buckets

    def _applied(self, change: _Change, terms: _Terms, error: Exception | None) -> None:
        if error is not None:
            raise error  # The weights may be a mixture, so this breaks the pool.
        self._dispatcher.resume()
        self._serve(terms)
        self._finish(change)

    # A swap loads beside the old model, which then finishes what it has begun, and is freed.

    def _load(
        self, model: Model | Source, given: Options, switched: Switched, change: _Change
    ) -> None:
        progress, loader = Progress(), self._loader
        change.undo = progress.stop.set

        def load() -> LoadedModel:
            options = replace(given, progress=progress)
            if self._sequences:
                options = replace(
                    options, max_sequences=self._sequences.checker.state.pages.sequences
                )
            if not (
                source := read(model, options.exporting)
            ).is_onnx:  # An engine is built already.
                profiles = options.profiles if len(options.ranges) == 1 else None
                options = replace(options, profiles=profiles, precision=None, workspace=None)
                options = replace(options, before={}, after={})
            new = loader.load(source, options, rows_to_keep(self._original.profiles.widest))
            try:
                check_replacement(self._original, new, source)
            except BaseException:
                loader.unload(new.backend)
                raise
            return new

        self._dispatcher.in_background(load, partial(self._switch, change, switched))

    def _switch(
        self, change: _Change, switched: Switched, new: LoadedModel, error: Exception | None
    ) -> None:
        if error is not None:
            if not (
                change.ended or (isinstance(error, RefusedError) and self._loader.options.fallback)
            ):
                logger.warning("the old model serves on, because the swap failed: %s", str(error))
            return self._finish(change, error)
        if change.ended:
            return self._free(change, new)
        old = self._dispatcher.model
        if has_other_state(old, new):
            if problem := self._keeps_the_state(old, new):
                return self._free(change, new, problem)
            self._original = new
            self._on_other_state(new)

        def drained() -> None:
            self._dispatcher.resume()
            self._free(change, old)

        logger.info("the new model is serving")
        self._dispatcher.switch(new, drained)
        first = self._original
        is_asked = first.profiles.padding is not None and first.profiles.padding.asked
        buckets = first.buckets if is_asked and not first.buckets.decision else new.buckets
        is_its_own = merges_by_its_graph(first) or first.profiles.findings.tuning.rows
        rows_as = new if is_its_own or first.profiles.defaults() else first
        self._terms = rows_as.profiles, rows_as.batching, buckets
        self._serve(self._terms)
        return switched(new)

    def _keeps_the_state(self, old: LoadedModel, new: LoadedModel) -> ModelError | None:
        """Why state of other shapes or types cannot be swapped in just now."""
        sequences, queued = self._sequences, self._dispatcher.queued
        count = len(sequences.open) + len(sequences.places.waiting) if sequences else 0
        if not (count or queued):
            return None
        was, now = (model.state.plan.tensors if model.state else [] for model in (old, new))
        a, b = next(pair for pair in zip(was, now, strict=True) if pair[0] != pair[1])
        users = f"sequences are open ({count})" if count else f"requests are waiting ({queued})"
        return ModelError(
            f"the model cannot be swapped in while {users}: its state {b.name!r} is {b.dtype} of "
            f"shape {b.shape}, not {a.dtype} of shape {a.shape}"
        )

    def _free(self, change: _Change, model: LoadedModel, refusal: Exception | None = None) -> None:
        def freed(_: None, error: Exception | None) -> None:
            if error is not None:
                logger.warning("a model that was swapped out was not wholly freed: %s", str(error))
            self._finish(change, refusal)

        self._dispatcher.in_background(partial(self._loader.unload, model.backend), freed)
