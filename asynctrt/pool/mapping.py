"""`Pool.map`: a task feeds the pool from the source, within a window that the consumer moves."""

import inspect
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import anyio
import numpy as np
from anyio.lowlevel import checkpoint_if_cancelled

from asynctrt.errors import InputError, RequestCancelledError
from asynctrt.pool.arena import Arena
from asynctrt.pool.checking import Checker, Inputs
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.job import Job
from asynctrt.pool.loop import Waiter, wait_until, wake_all
from asynctrt.pool.selection import Selection
from asynctrt.pool.snapshots import Snapshots

# Neither the source nor the consumer need ever await, so both give way to the loop this often.
_TIME_SLICE = 400e-6
# Taking an item from one of these runs no code that could overwrite the last.
_HOLD_THEIR_ITEMS = (list, tuple, np.ndarray)

_Item: TypeAlias = tuple[int, int, Job | InputError]
"""Its index, its share of the window, and its request or the refusal of that."""


class Results:
    """The iterator that `async with pool.map(...)` gives."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        checker: Checker,
        arenas: Sequence[Arena],
        selection: Selection | None,
        *,
        max_rows: int,
        window: int,
        ordered: bool,
        return_exceptions: bool,
    ) -> None:
        self._dispatcher = dispatcher
        self._checker = checker
        self._snapshots = Snapshots(checker, arenas)
        self._selection = selection
        self._max_rows = max_rows
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._room = window  # In rows. An item holds its share until it has been yielded.
        self._line: deque[_Item] = deque()  # In the order in which they are to be yielded.
        self._unlined: dict[int, _Item] = {}  # With no order, an item joins the line as it ends.
        self._feeding = True
        self._source_error: Exception | None = None
        self._stopped = False
        self._pulling = False
        # The feeder ends by `stop` alone, so that it can always close the source.
        self._scope = anyio.CancelScope(shield=True)
        self._feeder_waiters: list[Waiter] = []
        self._consumer_waiters: list[Waiter] = []
        self._wake_consumers = partial(wake_all, self._consumer_waiters)
        self._consumer_turn_ends = 0.0

    def __aiter__(self) -> "Results":
        return self

    async def __anext__(self) -> Any:
        if self._can_yield() and monotonic() < self._consumer_turn_ends:
            await checkpoint_if_cancelled()
        else:
            await wait_until(self._dispatcher.loop, self._consumer_waiters, self._can_yield)
            self._consumer_turn_ends = monotonic() + _TIME_SLICE

        if not self._line:
            error, self._source_error = self._source_error, None
            raise error or StopAsyncIteration
        index, rows, job = self._line.popleft()
        self._room += rows
        if self._room > 0 >= self._room - rows:
            wake_all(self._feeder_waiters)

        result = (job.error or job.outputs) if isinstance(job, Job) else job
        if isinstance(result, BaseException):
            result.add_note(f"in item {index} of map()")
            if not self._return_exceptions:
                self.stop()
                raise result
        return result if self._ordered else (index, result)

    async def feed(self, items: Iterable[Inputs] | AsyncIterable[Inputs]) -> None:
        with self._scope:
            try:
                await self._feed(items)
            except Exception as error:
                if not self._stopped:
                    self._source_error = error
            finally:
                self._feeding = False
                self._wake_consumers()

    def stop(self) -> None:
        """Pull no more items, and cancel those that have not been yielded."""
        self._stopped = True
        self._source_error = None
        if self._pulling:
            self._pulling = False
            self._scope.cancel()
        for _, _, job in (*self._line, *self._unlined.values()):
            if isinstance(job, Job):
                job.on_end = None
                self._dispatcher.ledger.end(job, RequestCancelledError("map() was left"))
        self._unlined.clear()
        self._line.clear()
        wake_all(self._feeder_waiters)
        self._wake_consumers()

    def _can_yield(self) -> bool:
        if self._line:
            job = self._line[0][2]
            return not isinstance(job, Job) or job.ended
        return self._stopped or not (self._feeding or self._unlined)

    async def _feed(self, items: Iterable[Inputs] | AsyncIterable[Inputs]) -> None:
        source: Any = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        is_async, is_held = isinstance(items, AsyncIterable), type(items) in _HOLD_THEIR_ITEMS
        dispatcher, index = self._dispatcher, 0
        turn_ends = monotonic() + _TIME_SLICE
        try:
            while True:
                if self._room <= 0:
                    await wait_until(dispatcher.loop, self._feeder_waiters, self._can_feed)
                    turn_ends = monotonic() + _TIME_SLICE
                elif monotonic() > turn_ends:
                    await dispatcher.give_way()
                    turn_ends = monotonic() + _TIME_SLICE
                if self._stopped:
                    return
                dispatcher.check_open()
                self._pulling = is_async
                try:
                    inputs = await anext(source) if is_async else next(source)
                except (StopIteration, StopAsyncIteration):
                    return
                finally:
                    self._pulling = False
                try:
                    job = self._checker.check(inputs)
                    is_usual = not (job.in_place or job.foreign or job.produced or job.pins)
                    is_safe = is_held and _is_arrays(inputs)
                    if not (is_usual and (is_safe or self._snapshots.take_at_once(job))):
                        await self._snapshots.take(job)
                except InputError as error:
                    dispatcher.ledger.invalid += 1
                    self._add((index, 1, error))
                else:
                    self._add((index, min(job.rows, self._max_rows), job))
                index += 1
        finally:
            if inspect.isasyncgen(source):
                await source.aclose()
            elif inspect.isgenerator(source):
                source.close()

    def _can_feed(self) -> bool:
        return self._room > 0 or self._stopped

    def _add(self, item: _Item) -> None:
        if self._stopped:
            return
        index, rows, job = item
        if isinstance(job, Job):
            if self._dispatcher.refusal is not None:
                self._dispatcher.check_open()
            if self._selection is not None:
                self._checker.select(job, self._selection)
            self._dispatcher.submit(job, from_map=True)
        self._room -= rows
        if not isinstance(job, Job) or job.ended:
            self._line.append(item)
            self._wake_consumers()
        elif self._ordered:
            self._line.append(item)
            job.on_end = self._wake_consumers
        else:
            self._unlined[index] = item
            job.on_end = partial(self._ended, index)

    def _ended(self, index: int) -> None:
        self._line.append(self._unlined.pop(index))
        self._wake_consumers()


def _is_arrays(inputs: Any) -> bool:
    """Anything else may make its array on demand, in a buffer that the next item reuses."""
    if type(inputs) is dict:
        return set(map(type, inputs.values())) == {np.ndarray}
    return type(inputs) is np.ndarray


@asynccontextmanager
async def running(
    results: Results, items: Iterable[Inputs] | AsyncIterable[Inputs]
) -> AsyncIterator[Results]:
    escaped: BaseException | None = None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(results.feed, items)
        try:
            yield results
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:  # The task group would wrap it in an ExceptionGroup.
            escaped = error
        finally:
            results.stop()
    if escaped is not None:
        raise escaped
