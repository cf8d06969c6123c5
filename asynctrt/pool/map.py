"""`Pool.map`: a task feeds the pool from the source, within a window that the consumer moves.

That task is no child of the consumer's, so the block may be entered in one task and left in
another, as it is in an async generator.
"""

import inspect
import itertools
from collections import deque
from collections.abc import AsyncIterable, Iterable
from functools import partial
from typing import Any, TypeAlias

import anyio
import numpy as np
from anyio.lowlevel import checkpoint_if_cancelled
from typing_extensions import Self

from asynctrt.admission.checker import Inputs
from asynctrt.admission.produced import Produced
from asynctrt.admission.selection import Selection
from asynctrt.admission.state import RequestState
from asynctrt.errors import AsyncTRTError, InputError, RequestCancelledError
from asynctrt.policy import POLICY
from asynctrt.pool.map_entry import RAW, Entry
from asynctrt.pool.preparers import Outcome, Prepare, Preparers
from asynctrt.pool.router import Router
from asynctrt.runtime import clock
from asynctrt.runtime.async_with import AsyncWithOnly
from asynctrt.runtime.failures import add_note, for_caller
from asynctrt.runtime.loop import Condition

Items: TypeAlias = Iterable[Inputs] | AsyncIterable[Inputs]
AnyItems: TypeAlias = Iterable[Any] | AsyncIterable[Any]

# Taking an item from one of these runs no code that could overwrite the last.
_HOLD_THEIR_ITEMS = (list, tuple, np.ndarray)


class Results(AsyncWithOnly):
    """What `pool.map(...)` returns, and the iterator that `async with` gives."""

    _made_by = "pool.map"

    def __init__(
        self,
        router: Router,
        items: Items,
        selection: Selection | None,
        *,
        ordered: bool,
        return_exceptions: bool,
        prepare: Prepare | None,
        workers: int | None,
        with_items: bool,
    ) -> None:
        self._router = router
        self._items: Items | None = items
        self._selection, self._max_rows = selection, router.summary.max_batch
        self._ordered, self._return_exceptions = ordered, return_exceptions
        self._room = router.summary.window  # An item holds its share until it has been yielded.
        self._bytes_for_a_row = max(POLICY.map_bytes // self._room, 1)
        self._queue: deque[Entry] = deque()  # In the order in which they are to be yielded.
        self._unqueued: set[Entry] = set()  # With no order, an item joins the queue as it ends.
        self._prepare, self._workers, self._with_items = prepare, workers, with_items
        self._preparers: Preparers[Entry] | None = None
        self._count = 0
        self._chunk: Entry | None = None  # The one that is still being filled.
        self._rows: deque[tuple[int, object, Any]] = deque()  # What is left of one that has ended.
        self._is_feeding = self._is_stopped = False
        self._error: BaseException | None = None  # This follows the results of the earlier items.
        self._pulling: anyio.CancelScope | None = None  # While the feeder awaits the source.
        self._has_room, self._has_news = Condition(), Condition()
        self._turn_ends = 0.0

    async def __aenter__(self) -> Self:
        self._router.check_loop()
        items, self._items = self._items, None
        if items is None:
            raise AsyncTRTError("a map can be entered only once; call map() again")
        if self._prepare is not None:
            self._preparers = Preparers(
                self._router.loop, self._prepare, self._workers, self._max_rows, self._prepared
            )
            self._room += self._preparers.ahead
        self._is_feeding = True
        self._stop_listening = self._router.on_stop(self._pool_stopped)
        self._router.loop.spawn(partial(self._feed, items), self._fed)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._leave()
        if self._is_feeding and not self._router.is_disowned:
            with anyio.CancelScope(shield=True):  # Until the source is closed.
                await self._has_news.wait_until(self._router.loop, lambda: not self._is_feeding)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._items is not None:
            raise AsyncTRTError("use `async with pool.map(items) as results`, and iterate those")
        if clock.now() >= self._turn_ends or not self._can_yield():
            await self._has_news.wait_until(self._router.loop, self._can_yield)
            self._turn_ends = clock.now() + POLICY.map_time_slice
        elif not self._rows:
            await checkpoint_if_cancelled()

        index, item, result = self._rows.popleft() if self._rows else self._next()
        if isinstance(result, BaseException):
            add_note(result, f"in item {index} of map()")
            if not (self._return_exceptions and isinstance(result, Exception)):
                self._leave()
                raise result
        if self._with_items:
            return item, result
        return result if self._ordered else (index, result)

    def _next(self) -> tuple[int, object, Any]:
        if not self._queue:
            error, self._error = self._error, None
            raise StopAsyncIteration if error is None else error
        entry = self._queue.popleft()
        self._room += entry.share
        if self._room > 0 >= self._room - entry.share:
            self._has_room.notify()
        if entry.chunk is not None:
            self._rows += zip(itertools.count(entry.index), entry.chunk, entry.results())
            return self._rows.popleft()
        result: Any = entry.outcome
        if isinstance(result, RequestState):
            result = result.outputs if result.error is None else result.error
        return entry.index, entry.item, result

    def _can_yield(self) -> bool:
        if self._rows:
            return True
        if self._queue:  # A request loses its `on_end` as it ends.
            outcome = self._queue[0].outcome
            return (
                outcome.on_end is None if isinstance(outcome, RequestState) else outcome is not None
            )
        return self._is_stopped or not (self._is_feeding or self._unqueued)

    def _leave(self) -> None:
        """Cancel the items that have not been yielded."""
        self._stop()
        self._error = None
        for entry in (*self._queue, *self._unqueued):
            if isinstance(request := entry.outcome, RequestState):
                request.on_end = None
                entry.way.cancel(request, "map() was left")
        self._unqueued.clear()
        self._queue.clear()
        self._rows.clear()

    def _pool_stopped(self, reason: AsyncTRTError) -> None:
        if not self._is_stopped:
            self._error = for_caller(reason)
            self._stop()
            for entry in (*self._queue, *self._unqueued):
                if entry.outcome is None:
                    self._settle(entry, for_caller(reason))

    def _stop(self) -> None:
        self._is_stopped = True
        if self._pulling is not None:
            self._pulling.cancel()
        if self._preparers is not None:
            self._preparers.stop()
        self._has_room.notify()
        self._has_news.notify()

    async def _feed(self, items: Items) -> None:
        source: Any = None
        try:
            source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
            with anyio.CancelScope() as scope:
                pulling = scope if isinstance(items, AsyncIterable) else None
                await self._pull(source, pulling, is_held=type(items) in _HOLD_THEIR_ITEMS)
        finally:
            try:
                if inspect.isasyncgen(source):
                    await source.aclose()
                elif inspect.isgenerator(source):
                    source.close()
            finally:
                await self._finish_preparing()

    async def _finish_preparing(self) -> None:
        if (preparers := self._preparers) is None:
            return
        try:
            await self._has_room.wait_until(
                self._router.loop,
                lambda: not (preparers.tasks if self._is_stopped else preparers.unfinished),
            )
        finally:
            preparers.stop()
            self._preparers = None

    def _fed(self, error: BaseException | None) -> None:
        self._stop_listening()
        self._is_feeding = False
        if error is not None and not self._is_stopped:
            self._error = error
            if not isinstance(error, Exception | KeyboardInterrupt | SystemExit):
                # Raised as it is, a cancellation would end the consumer's task in silence.
                self._error = RequestCancelledError(
                    f"the source of map() was cancelled after {self._count} items"
                )
                self._error.__cause__ = error
        self._has_news.notify()

    async def _pull(self, source: Any, scope: anyio.CancelScope | None, *, is_held: bool) -> None:
        """Only an async source has a `scope`, and only the wait for it is ever cancelled."""
        turn_ends = clock.now() + POLICY.map_time_slice
        preparers, router = self._preparers, self._router
        may_chunk = preparers is None and not (self._selection and self._selection.as_tensors)
        while True:
            is_full = self._room <= 0 or (preparers and preparers.unfinished >= preparers.ahead)
            if is_full or clock.now() > turn_ends:
                await self._has_room.wait_until(self._router.loop, self._can_feed)
                turn_ends = clock.now() + POLICY.map_time_slice
            if self._is_stopped:
                return
            if self._router.refusal is not None:
                self._router.check_open()
            self._pulling = scope
            try:
                inputs = next(source) if scope is None else await anext(source)
            except (StopIteration, StopAsyncIteration):
                return
            finally:
                self._pulling = None
            if self._is_stopped:
                return
            if may_chunk and router.raw and router.raw.lots.merge and isinstance(inputs, RAW):
                self._add_to_chunk(inputs, router.raw.collator.lot)
                continue
            if self._chunk is not None:
                self._submit_chunk(self._chunk)
            entry = Entry(self._count, inputs if self._with_items else None)
            if preparers is not None:
                if self._add(entry):
                    preparers.add(entry, inputs)
                continue
            outcome: RequestState | InputError
            try:
                entry.way, outcome = way, request = router.choose(inputs)
            except InputError as error:
                outcome = error
            else:
                if not way.copy_at_once(request, is_held=is_held and _is_arrays(inputs)):
                    with way.kept_open():
                        await self._copy_and_add(entry, request)
                    continue
            if self._add(entry):
                self._settle(entry, outcome)

    def _add_to_chunk(self, item: object, most: int) -> None:
        """It is submitted when it is full, or when this task next gives way."""
        if (entry := self._chunk) is None or entry.chunk is None:
            self._add(entry := Entry(self._count, None, [item]))
            self._chunk = entry
            self._router.loop.call_soon(partial(self._submit_chunk, entry))
            return
        entry.chunk.append(item)
        self._count, self._room, entry.share = self._count + 1, self._room - 1, entry.share + 1
        if entry.share >= most:
            self._submit_chunk(entry)

    def _submit_chunk(self, entry: Entry) -> None:
        if entry is not self._chunk:
            return
        self._chunk = None
        if entry.outcome is None and not self._is_stopped:
            try:
                entry.way, request = self._router.choose(entry.chunk)
            except AsyncTRTError as error:
                self._settle(entry, error)
            else:
                request.row_errors = {}
                self._settle(entry, request)

    async def _copy_and_add(self, entry: Entry, request: RequestState) -> None:
        outcome: RequestState | InputError = request
        try:
            await entry.way.copy(request)
        except InputError as error:
            self._router.tally.invalid += 1
            outcome = error
        if self._router.refusal is not None and not self._is_stopped:
            self._router.check_open()
        if self._add(entry):
            self._settle(entry, outcome)

    def _prepared(self, outcomes: list[Outcome[Entry]]) -> None:
        """Nobody else has what `prepare` returned, so it is not copied."""
        for entry, inputs, error in outcomes:
            outcome: RequestState | BaseException | None = error
            if outcome is None:
                try:
                    entry.way, outcome = self._router.choose(inputs)
                except Exception as refusal:
                    outcome = refusal
            if entry.outcome is None and not self._is_stopped:
                self._settle(entry, outcome)
        self._has_room.notify()

    def _can_feed(self) -> bool:
        preparers = self._preparers
        is_busy = preparers is not None and 2 * preparers.unfinished > preparers.ahead
        return (self._room > 0 and not is_busy) or self._is_stopped

    def _add(self, entry: Entry) -> bool:
        if self._is_stopped:
            return False
        if self._ordered:
            self._queue.append(entry)
        else:
            self._unqueued.add(entry)
        self._count += 1
        self._room -= 1
        return True

    def _settle(self, entry: Entry, outcome: RequestState | BaseException) -> None:
        """Submit its request, or give it its error."""
        entry.outcome = outcome
        if not isinstance(outcome, RequestState):
            return self._has_news.notify() if self._ordered else self._ended(entry)
        if (outcome.rows > 1 or outcome.produced) and entry.chunk is None:
            held = sum([source.held for source in outcome.sources if isinstance(source, Produced)])
            entry.share = max(min(outcome.rows, self._max_rows), held // self._bytes_for_a_row)
            self._room -= entry.share - 1
        if self._selection is not None:
            entry.way.select(outcome, self._selection)
        outcome.in_bulk = True
        outcome.on_end = self._has_news.notify if self._ordered else partial(self._ended, entry)
        return entry.way.submit(outcome)

    def _ended(self, entry: Entry) -> None:
        self._unqueued.remove(entry)
        self._queue.append(entry)
        self._has_news.notify()


def _is_arrays(inputs: Any) -> bool:
    """Anything else may make its array on demand, in a buffer that the next item reuses."""
    if type(inputs) is dict:
        return set(map(type, inputs.values())) == {np.ndarray}
    return type(inputs) is np.ndarray
