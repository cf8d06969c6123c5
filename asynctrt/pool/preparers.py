"""Running a map's `prepare` on many items side by side: in threads, or as tasks if it is async."""

import contextvars
import inspect
import math
import os
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeAlias, TypeVar

import anyio

from asynctrt.errors import RequestCancelledError
from asynctrt.policy import POLICY
from asynctrt.pool.worker_count import Pace
from asynctrt.runtime import clock
from asynctrt.runtime.loop import Loop
from asynctrt.runtime.threads import Threads

K = TypeVar("K")
Prepare: TypeAlias = Callable[[Any], Any]
Outcome: TypeAlias = tuple[K, Any, BaseException | None]

_PATIENCE_AT_EXIT = 1.0


class Preparers(Generic[K]):
    """Only `_work` runs in the threads. Items begin in the order in which they were given."""

    def __init__(
        self,
        loop: Loop,
        prepare: Prepare,
        workers: int | None,
        max_rows: int,
        prepared: Callable[[list[Outcome[K]]], None],
    ) -> None:
        self._loop, self._prepare, self._prepared = loop, prepare, prepared
        self._is_async = any(map(inspect.iscoroutinefunction, (prepare, type(prepare).__call__)))
        threads = min(max(os.cpu_count() or 1, POLICY.fewest_preparers), POLICY.most_preparers)
        self._most = workers or (POLICY.preparing_tasks if self._is_async else threads)
        self.ahead = max(2 * self._most, POLICY.prepared_ahead)
        """How many items it should be given at a time."""
        self.unfinished = 0
        self.tasks: dict[K, anyio.CancelScope | None] = {}
        self._context = contextvars.copy_context()
        self._threads = Threads(self._most, "asynctrt-prepare", _PATIENCE_AT_EXIT)
        self._one_thread = Threads(1, "asynctrt-prepare", _PATIENCE_AT_EXIT)
        self._pace = None if workers or self._is_async else Pace(clock.now())
        # Each visit of the loop, and each launch, takes the GIL from a thread that works alone.
        self._lot = max_rows * math.ceil(POLICY.fewest_collected / max_rows)
        self._collected_at = 0.0
        self._waiting: deque[tuple[K, Any]] = deque()
        self._coroutines: deque[tuple[K, Coroutine[Any, Any, Any]]] = deque()
        self._done: deque[Outcome[K]] = deque()
        self._is_rung = self._is_stopped = self._is_alone = self._is_visiting = False

    def add(self, key: K, item: object) -> None:
        self.unfinished += 1
        self._waiting.append((key, item))
        if self._is_async:
            self._work()  # That only makes its coroutine.
        else:
            self._start_a_thread()

    def stop(self) -> None:
        """Tasks are cancelled. A thread cannot be, so it ends its call unseen."""
        self._is_stopped = True
        self._waiting.clear()
        self._threads.close()
        self._one_thread.close()
        for scope in filter(None, self.tasks.values()):
            scope.cancel()
        self._start_tasks()

    def _start_a_thread(self) -> None:
        if self._is_alone:
            self._one_thread.start(self._work)
        else:
            self._threads.start(self._work_among_many)

    def _work_among_many(self) -> None:
        if not self._is_alone:
            self._work()

    def _work(self) -> None:
        try:
            key, item = self._waiting.popleft()
        except IndexError:
            return
        try:
            self._done.append((key, self._context.copy().run(self._prepare, item), None))
        except BaseException as error:
            self._done.append((key, None, error))
        if not self._is_rung and (not self._is_alone or len(self._done) >= self._lot):
            self._is_rung = True
            self._loop.call_from_thread(self._collect)

    def _collect(self) -> None:
        self._is_rung, outcomes = False, []
        count, now = len(self._done), clock.now()
        if self._is_alone and count > self._lot:
            count -= count % self._lot
        self._collected_at = now
        for _ in range(count):
            key, inputs, _ = outcome = self._done.popleft()
            if inspect.iscoroutine(inputs):  # A lambda can give one too.
                self._coroutines.append((key, inputs))
            else:
                outcomes.append(outcome)
        if self._pace is not None and not self._is_stopped:
            self._pace.count(count, now)
            self._work_alone(self._pace.is_alone)
        self._start_tasks()
        self._report(outcomes)

    def _work_alone(self, is_alone: bool) -> None:
        if is_alone != self._is_alone:
            self._is_alone = is_alone
            for _ in range(len(self._waiting)):
                self._start_a_thread()
        if is_alone and not self._is_visiting:
            self._is_visiting = True
            self._loop.spawn(self._visit, self._visited)

    async def _visit(self) -> None:
        """This also notices a call that is not brief after all, while the others wait behind it."""
        while self._is_alone and not self._is_stopped:
            await anyio.sleep(POLICY.collecting_interval)
            if clock.now() >= self._collected_at + POLICY.collecting_interval:
                self._collect()

    def _visited(self, error: BaseException | None) -> None:
        self._is_visiting = False
        if error is not None:  # Somebody has cancelled the loop's tasks.
            self._pace = None
            self._work_alone(False)
        self._collect()

    def _start_tasks(self) -> None:
        while self._coroutines and self._is_stopped:
            self._coroutines.pop()[1].close()
        while self._coroutines and len(self.tasks) < self._most:
            self._spawn(*self._coroutines.popleft())

    def _spawn(self, key: K, coroutine: Coroutine[Any, Any, Any]) -> None:
        found = []

        async def run() -> None:
            with anyio.CancelScope() as self.tasks[key]:
                if not self._is_stopped:
                    found.append(await coroutine)

        def ended(error: BaseException | None) -> None:
            del self.tasks[key]
            coroutine.close()
            self._start_tasks()
            if not found and not isinstance(error, Exception | KeyboardInterrupt | SystemExit):
                cause, error = error, RequestCancelledError("prepare was cancelled")
                error.__cause__ = cause
            self._report([(key, found.pop() if found else None, error)])

        self.tasks[key] = None
        self._context.copy().run(self._loop.spawn, run, ended)

    def _report(self, outcomes: list[Outcome[K]]) -> None:
        self.unfinished -= len(outcomes)
        self._prepared([] if self._is_stopped else outcomes)
