"""`BlockingPool.map`: a task runs `Pool.map`, and asks the calling thread for its items.

The source is read only in that thread, so it may block, and may depend on thread-local state.
"""

import inspect
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from time import perf_counter
from typing import Any, TypeAlias

import anyio
import numpy as np

from asynctrt.admission.checker import Inputs
from asynctrt.blocking.gpu_inputs import borrowed
from asynctrt.blocking.portal import Portal, TaskCall
from asynctrt.pool.map_entry import RAW
from asynctrt.pool.pool import Pool, router_of

AsyncMap: TypeAlias = Callable[
    [AsyncIterator[Inputs]], AbstractAsyncContextManager[AsyncIterator[Any]]
]

# A trip to the loop and back costs more than copying a small item, so a quick source is read in
# chunks. An item that is not copied ends its chunk, since the source may reuse its buffer.
_CHUNK_TIME = 500e-6
_LARGEST_COPY = 256 << 10


class Keys:
    """Gives each result its item as the caller made it, since the loop may be sent a copy."""

    def __init__(self, *, ordered: bool) -> None:
        self._ordered = ordered
        self._items: dict[int, object] = {}
        self._sent, self._received = itertools.count(), itertools.count()

    def add(self, item: object) -> None:
        self._items[next(self._sent)] = item

    def paired(self, result: Any) -> tuple[object, Any]:
        index, outputs = (next(self._received), result) if self._ordered else result
        return self._items.pop(index), outputs


class Results:
    """The iterator that `with pool.map(...)` gives."""

    def __init__(
        self,
        pool: Pool,
        portal: Portal,
        run: AsyncMap,
        source: Iterator[Any],
        keys: Keys | None,
        *,
        are_inputs: bool,
    ) -> None:
        self._keys, self._are_inputs = keys, are_inputs
        self._pool = pool
        self._portal = portal
        self._map = run
        self._source = source
        self._chunk_size = raw.collator.lot if (raw := router_of(pool).raw) else pool.max_batch
        self._call = TaskCall(self._run)
        self._ready: deque[Any] = deque()
        self._wanted: anyio.Event | None = None  # While the loop waits for a chunk.
        self._chunk: list[Inputs] = []
        self._source_end: Exception | None = None

    def __iter__(self) -> "Results":
        return self

    def __next__(self) -> Any:
        call = self._call
        while True:
            ended = call.ended  # Read first: the last results come just before the end.
            if self._wanted is not None and not ended and len(self._ready) < self._chunk_size:
                self._supply(self._wanted)
            if self._ready:
                result = self._ready.popleft()
                return result if self._keys is None else self._keys.paired(result)
            if ended:
                call.outcome()
                raise StopIteration
            self._portal.wait(call)

    def start(self) -> None:
        self._portal.begin(self._call)

    def stop(self) -> None:
        """Cancel the items that have not been yielded, and close the source."""
        try:
            self._portal.cancel(self._call)
        finally:
            self._ready.clear()
            self._call.error = None
            if inspect.isgenerator(self._source):
                self._source.close()

    def _supply(self, wanted: anyio.Event) -> None:
        self._wanted = None
        chunk: list[Inputs] = []
        self._chunk = chunk
        ends = perf_counter() + _CHUNK_TIME
        try:
            while True:
                item = next(self._source)
                if self._keys is not None:
                    self._keys.add(item)
                more = len(chunk) + 1 < self._chunk_size and perf_counter() < ends
                if self._are_inputs and not isinstance(item, RAW):
                    item = borrowed(self._pool, item)
                    copy = _copied(item) if more else None
                    item, more = (item, False) if copy is None else (copy, True)
                chunk.append(item)
                if not more:
                    break
        except Exception as error:  # The error is raised after the results of the items before it.
            self._source_end = error
        finally:
            self._portal.post(wanted.set)

    # On the loop

    async def _run(self) -> None:
        async with self._map(self._items()) as results:
            async for result in results:
                self._ready.append(result)
                self._call.wake()

    async def _items(self) -> AsyncIterator[Inputs]:
        while self._source_end is None:
            self._wanted = wanted = anyio.Event()
            self._call.wake()
            await wanted.wait()
            for item in self._chunk:
                yield item
        if not isinstance(self._source_end, StopIteration):
            raise self._source_end


def _copied(item: Any) -> Any:
    """A private copy of a request that holds only small numpy arrays, or else None."""
    if type(item) is dict:
        copies = {name: _copied_array(value) for name, value in item.items()}
        return None if any(copy is None for copy in copies.values()) else copies
    return _copied_array(item)


def _copied_array(value: Any) -> Any:
    if isinstance(value, RAW):
        return value
    return value.copy() if type(value) is np.ndarray and value.nbytes <= _LARGEST_COPY else None
