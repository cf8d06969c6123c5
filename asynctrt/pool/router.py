"""The way for a request that one engine cannot answer as it stands, and the pool's own state.

Most requests never come here: they go straight to the runner that is `direct`.
"""

import contextlib
import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import anyio
import numpy as np

from asynctrt.admission.checker import set_urgency
from asynctrt.admission.interface import Feed
from asynctrt.admission.layouts import Layout
from asynctrt.admission.produced import Produced
from asynctrt.admission.selection import Names, Selection, Selector
from asynctrt.admission.state import RequestState
from asynctrt.cuda.device import Device
from asynctrt.errors import AsyncTRTError, InputError, PoolClosedError, RequestCancelledError
from asynctrt.execution.dispatcher import overloaded, wrong_loop
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.planning.stages import StagePlan
from asynctrt.policy import POLICY
from asynctrt.pool.collation import Collator
from asynctrt.pool.raw_stage import RawStage
from asynctrt.pool.routed import Routed
from asynctrt.pool.runner import Shared
from asynctrt.pool.runners import Runners
from asynctrt.pool.stage import OpenStage
from asynctrt.pool.summary import Summary
from asynctrt.pool.way import Way
from asynctrt.runtime import clock
from asynctrt.runtime.failures import for_caller
from asynctrt.runtime.loop import Callback, Condition

_BYTES_IN_A_ROW = 2 << 20  # For a map's window, before any engine has said what a row is.


class Opening(NamedTuple):
    plan: StagePlan
    max_queue: int | None
    collate: Callable[[Summary], Collator] | None
    """For texts or photos. It is given the model once that has opened, and may block."""
    reopen: Callable[[Any], "Opening"]
    """The same for another model, with the options that the user gave. It blocks."""


class Router:
    """This is a `Way`."""

    def __init__(self, opening: Opening, shared: Shared, gpus: list[Device]) -> None:
        self.loop, self.metrics, self.tally = shared.loop, shared.metrics, shared.metrics.tally
        self.options, self.reopen = (
            replace(opening.plan.options, max_queue=opening.max_queue),
            opening.reopen,
        )
        self.runners = Runners(shared, gpus, self.refresh, self.stop)
        self.root = OpenStage(opening.plan, self.runners)
        self.raw: RawStage | None = None
        self.raws: list[RawStage] = []  # With those that have been swapped out, and are finishing.
        self.refusal: AsyncTRTError | None = None  # Why new requests are not taken.
        self.is_stopped = self.is_disowned = False
        self.routed: dict[RequestState, Routed] = {}
        self.moved = Condition()
        """Told whenever a routed request ends."""
        self._listeners: dict[Callable[[AsyncTRTError], None], None] = {}
        self.refresh()

    def refresh(self) -> None:
        root, raw, gpus = self.root, self.raw, self.runners.gpus
        direct = raw or (root.engines[0].runner if root.engines else self)
        self.direct: Way = direct if self.refusal is None else self
        self.summary = Summary(root, gpus, raw.collator if raw else None)
        self.selector = (
            raw.selector if raw else Selector(list(self.summary.outputs), on_gpu=bool(gpus))
        )
        for own in self.raws:
            own.lots.refresh()

    def serve(self, root: OpenStage, collator: Collator | None) -> None:
        self.root = root
        if collator is not None:
            self.raw = RawStage(
                collator,
                root,
                self.runners,
                self.options.max_queue,
                self.check_open,
                self.moved.notify,
            )
            self.raws.append(self.raw)
        self.refresh()

    @property
    def unfinished(self) -> int:
        """The requests that no runner's table has."""
        return len(self.routed) + sum(len(raw.open) for raw in self.raws)

    # Admission

    def check_loop(self) -> None:
        if self.is_disowned:
            self.check_open()
        if not self.loop.is_current():
            raise wrong_loop()

    def check_open(self) -> None:
        if self.refusal is not None:
            raise for_caller(self.refusal)
        if not self.loop.is_current():
            raise wrong_loop()

    def admit(self, inputs: Any) -> RequestState:
        self.check_open()
        feed = self.root.interface.feed(inputs)
        arrays = [value for value in feed.values() if isinstance(value, np.ndarray | Tensor)]
        size = sum(array.nbytes for array in arrays)
        rows = max(size // _BYTES_IN_A_ROW, *arrays[0].shape[:1], 1) if arrays else 1
        return RequestState([feed], Layout((), rows, rows, True, None))  # type: ignore[list-item]

    def choose(self, inputs: Any) -> tuple[Way, RequestState]:
        """`Pool.infer` spells this out, to spare a call."""
        try:
            return self.direct, self.direct.admit(inputs)
        except InputError as refusal:
            return self, self.reconsider(inputs, refusal)

    def reconsider(self, inputs: Any, refusal: InputError) -> RequestState:
        """For inputs that the direct way has refused. Raises that, unless another may take them."""
        if self.direct is not self and self.raw is None and self.root.may_take_more:
            with contextlib.suppress(InputError):
                if not self.root.refuses(_feed(request := self.admit(inputs))):
                    return request
        self.tally.invalid += 1
        try:
            raise refusal
        finally:
            del refusal  # Its traceback holds this frame.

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
            self.tally.invalid += 1
            raise

    def select(self, request: RequestState, selection: Selection) -> None:
        request.selection = selection

    def copy_at_once(self, request: RequestState, *, is_held: bool) -> bool:
        values = (feed := _feed(request)).values()
        if not all(type(value) is np.ndarray for value in values):
            return False
        if not is_held and sum(value.nbytes for value in values) <= POLICY.large_allocation:
            feed.update({name: value.copy() for name, value in feed.items()})
            return True
        return is_held

    async def copy(self, request: RequestState) -> None:
        for name, value in (feed := _feed(request)).items():
            if isinstance(value, Produced):
                own = await value.snapshot()
                feed[name] = wrap(own) if type(own) is Region else own
            else:
                clone = Tensor.copy if type(value) is Tensor else copy.deepcopy
                feed[name] = await anyio.to_thread.run_sync(clone, value)

    def kept_open(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    # Requests

    def submit(self, request: RequestState) -> None:
        if self.options.max_queue is not None and not request.in_bulk:
            self._check_room(self.options.max_queue)
        selection = request.selection or self.selector.select(list(self.summary.outputs), False)
        assert selection is not None
        routed = Routed(request, _feed(request), selection, self.root, self.runners, self._ended)
        request.phase, request.arrived, request.sources = "queued", clock.now(), ()
        self.routed[request] = routed
        self.tally.requests += 1
        try:
            routed.advance()
        except Exception as error:
            if request.in_bulk:
                return routed.cancel(for_caller(error))
            del self.routed[request]
            self.tally.requests -= 1
            self.tally.invalid += isinstance(error, InputError)
            raise
        return None

    def submit_and_wait(self, request: RequestState) -> Any:
        self.submit(request)
        if not request.ended:
            request.caller = self.loop.waiter()
        return request.caller

    def cancel(self, request: RequestState, why: str = "") -> bool:
        if self.is_disowned or (routed := self.routed.get(request)) is None:
            return False
        routed.cancel(RequestCancelledError(why))
        return True

    def _check_room(self, max_queue: int) -> None:
        """The stages' own queues have no limit, since a request must not be refused midway."""
        queued = self.queued()
        if queued >= max(max_queue, 1):
            raise overloaded(self.tally, queued, max_queue)

    def queued(self) -> int:
        if self.raws:
            return sum(raw.queued for raw in self.raws)
        return self.runners.waiting + sum(runner.dispatcher.queued for runner in self.runners.all)

    def in_flight(self) -> int:
        if self.raws:
            return sum(len(raw.open) - raw.queued for raw in self.raws)
        return sum(runner.dispatcher.in_flight for runner in self.runners.all)

    def _ended(self, routed: Routed, error: BaseException | None) -> None:
        request = routed.request
        del self.routed[request]
        if error is None:
            self.tally.answered += 1
            request.started = request.started if request.phase == "running" else request.arrived
            self.metrics.answered([request], clock.now())
        else:
            self.tally.count_failure(error)
        request.phase, request.error = "answered" if error is None else "failed", error
        request.tell()
        self.moved.notify()

    # Closing

    def on_stop(self, listener: Callable[[AsyncTRTError], None]) -> Callback:
        """Returns the function that withdraws the listener."""

        def withdraw() -> None:
            self._listeners.pop(listener, None)

        self._listeners[listener] = None
        return withdraw

    async def finish(self) -> None:
        """Refuse new requests, and wait until the accepted ones have ended or never will."""
        self._refuse(self.refusal or PoolClosedError("the pool is closed"))
        while any(raw.open for raw in self.raws) and not self._is_stuck():
            with anyio.move_on_after(POLICY.second_look):
                await self.moved.wait_until(self.loop, lambda: not self.unfinished)
        while True:
            for dispatcher in [runner.dispatcher for runner in self.runners.all]:
                await dispatcher.finish()
            if not self.routed or self._is_stuck():
                return
            count = len(self.routed)
            with anyio.move_on_after(POLICY.second_look):  # One may have moved on to a stuck stage.
                await self.moved.wait_until(self.loop, lambda: len(self.routed) < count)  # noqa: B023

    def _is_stuck(self) -> bool:
        return any(runner.dispatcher.scheduler.stuck for runner in self.runners.all)

    def stop(self, reason: AsyncTRTError) -> None:
        """Fail every request, and start nothing more."""
        if self.is_stopped:
            return
        self.is_stopped = True
        self._refuse(reason)
        self.options.progress.stop.set()
        for raw in self.raws:
            raw.stop(reason)
        self.runners.stop(reason)
        for routed in list(self.routed.values()):
            routed.cancel(for_caller(reason))
        self.root.drop_sources()
        self.moved.notify()
        while self._listeners:
            self._listeners.popitem()[0](reason)

    def disown(self, reason: AsyncTRTError) -> None:
        """Stop without touching the loop, a thread or the GPU, none of which may be there."""
        self.is_disowned = self.is_stopped = True
        for raw in self.raws:
            raw.disown()
        self.options.progress.stop.set()
        self._refuse(reason)

    def _refuse(self, reason: AsyncTRTError) -> None:
        self.refusal, self.direct = reason, self


def _feed(request: RequestState) -> Feed:
    """Until a request is submitted here, this is its one source."""
    return request.sources[0]  # type: ignore[return-value]
