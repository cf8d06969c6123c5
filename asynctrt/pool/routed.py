"""One request on its way through a model's stages.

Callbacks carry it, like a batch. Only a wait for a build, or a copy between the host and a GPU,
takes a task.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio
import numpy as np

from asynctrt.admission.interface import Feed
from asynctrt.admission.selection import Selection, holds_numbers
from asynctrt.admission.state import RequestState
from asynctrt.admission.table import TIMED_OUT
from asynctrt.errors import InputError, RequestCancelledError
from asynctrt.memory.tensor import Tensor
from asynctrt.pool.runner import Runner
from asynctrt.pool.runners import Runners
from asynctrt.pool.stage import OpenStage
from asynctrt.runtime import clock
from asynctrt.runtime.failures import for_caller
from asynctrt.runtime.loop import Callback, Condition


class _Watcher(Condition):
    __slots__ = ("_callback",)

    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def notify(self) -> None:
        self._callback()


class Routed:
    def __init__(
        self,
        request: RequestState,
        feed: Feed,
        selection: Selection,
        root: OpenStage,
        runners: Runners,
        ended: Callable[["Routed", BaseException | None], None],
        stages: list[OpenStage] | None = None,
    ) -> None:
        """With no `stages` left, the feed has the outputs."""
        self.request, self.root, self._runners, self._ended = request, root, runners, ended
        self._values, self._selection = feed, selection
        self._stages = [root] if stages is None else stages
        self._given = set(feed)
        self._part: tuple[Runner, RequestState] | None = None
        self._scope: anyio.CancelScope | None = None
        self._backlog: tuple[OpenStage, int] | None = None
        self._is_waiting = False

    def advance(self) -> None:
        """Take it as far as it goes without waiting. An error is the request's."""
        values, stages = self._values, self._stages
        while stages:
            stage = stages[0]
            feed = {name: values[name] for name in stage.contents.names if name in values}
            flags = {part.when[0] for part in stage.parts if part.when}
            on_host = flags if stage.shares_tensors else feed
            if names := [name for name in on_host if _is_on_a_gpu(feed[name])]:
                return self._wait(partial(self._move, names, "cpu"))
            found = stage.admit(feed)
            if callable(found):
                self._count_in(stage)
                return self._wait(found)
            if isinstance(found, tuple):
                return self._submit(stage, *found)
            stages[:1] = chosen = [part for part in found if self._passes(part)]
            for part in chosen:
                values |= {name: array.copy() for name, array in part.constants.items()}
        return self._answer()

    def cancel(self, error: BaseException) -> None:
        part, scope = self._part, self._scope
        self._end(error)
        if part is not None:
            part[0].cancel(part[1])
        if scope is not None:
            scope.cancel()

    def _passes(self, stage: OpenStage) -> bool:
        if stage.when is None:
            return True
        name, wanted = stage.when
        if (flag := np.asarray(self._values[name])).size != 1:
            raise InputError(f"input {name!r} chooses a branch, so it must hold one value")
        return bool(flag) == wanted

    def _submit(self, stage: OpenStage, runner: Runner, part: RequestState) -> None:
        request = self.request
        kept = self._kept_by(runner) if stage.shares_tensors else []
        runner.checker.select(part, runner.checker.selector.select(None, kept or False))
        part.priority, part.deadline, part.is_part = request.priority, request.deadline, True
        part.in_bulk, part.owns_inputs = request.in_bulk, self._given.isdisjoint(runner.inputs)
        part.changed = _Watcher(partial(self._check_consumed, part))
        part.on_end = partial(self._part_ended, part)
        self._count_in(stage)
        self._part, request.readers = (runner, part), request.readers + 1
        try:
            runner.submit(part)
        except BaseException:
            self._part, request.readers = None, request.readers - 1
            self._count_in(None)
            raise

    def _kept_by(self, runner: Runner) -> list[str]:
        """The outputs that stay on the GPU. A few integers may be a shape, which the host reads."""
        if not runner.checker.gpus:
            return []
        later, selection = self._stages[1:], self._selection
        on_host = {name for own in later if not own.shares_tensors for name in own.contents.names}
        on_host |= selection.downloaded
        return [
            name
            for name, spec in runner.outputs.items()
            if name in selection.kept
            or not (name in on_host or (spec.dtype.kind in "iu" and len(spec.shape) < 2))
        ]

    def _check_consumed(self, part: RequestState) -> None:
        if part.consumed and part.changed is not None:
            part.changed = None
            self.request.readers -= 1
            if self.request.changed is not None:
                self.request.changed.notify()

    def _part_ended(self, part: RequestState) -> None:
        request, self._part = self.request, None
        if request.ended:
            return None
        if part.error is not None:
            return self._end(part.error)
        if request.phase == "queued":
            request.phase, request.started = "running", part.started
        del self._stages[0]
        self._given -= part.outputs.keys()
        needed = {
            *self._selection.names,
            *(n for stage in self._stages for n in stage.contents.names),
        }
        self._values = {n: own for n, own in (self._values | part.outputs).items() if n in needed}
        return self._resume(None)

    def _resume(self, error: BaseException | None) -> None:
        self._stop_waiting()
        if self.request.ended:
            return
        try:
            if error is not None:
                raise error if isinstance(error, Exception) else RequestCancelledError()
            self.advance()
        except Exception as failure:
            self._end(failure if isinstance(failure, TimeoutError) else for_caller(failure))

    def _wait(self, wait: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            left = self.request.deadline - clock.now()
            with anyio.move_on_after(left if left < math.inf else None) as scope:
                if not self.request.ended:
                    self._scope = scope
                    await wait()
            if scope.cancelled_caught:
                raise TimeoutError(TIMED_OUT)

        self._is_waiting = True
        self._runners.waiting += 1
        self._runners.spawn(run, self._resume)

    def _stop_waiting(self) -> None:
        self._runners.waiting -= self._is_waiting
        self._scope, self._is_waiting = None, False

    async def _move(self, names: Sequence[str], device: str) -> None:
        """A copy that has begun reads the caller's memory, so it is seen to its end."""

        def moved(value: Any) -> Any:
            return value.numpy() if device == "cpu" else Tensor.from_numpy(value).to(device)

        request, values = self.request, [self._values[name] for name in names]
        request.readers += 1
        try:
            found = await anyio.to_thread.run_sync(lambda: list(map(moved, values)))
        finally:
            request.readers -= 1
            if request.changed is not None:
                request.changed.notify()
        self._values |= zip(names, found, strict=True)
        self._given.difference_update(names)

    def _answer(self) -> None:
        values, selection = self._values, self._selection
        if names := [name for name in selection.downloaded if _is_on_a_gpu(values[name])]:
            return self._wait(partial(self._move, names, "cpu"))
        if names := [name for name in selection.kept if holds_numbers(values[name])]:
            return self._wait(partial(self._move, names, str(self._runners.gpus[0])))
        self.request.outputs = {
            name: values[name].copy() if name in self._given else values[name]
            for name in selection.names
        }
        return self._end(None)

    def _count_in(self, stage: OpenStage | None) -> None:
        if self._backlog is not None:
            self._backlog[0].add_backlog(-1, -self._backlog[1])
        self._backlog = None
        if stage is not None and self.request.phase == "running":
            own = (value for name, value in self._values.items() if name not in self._given)
            self._backlog = stage, sum(getattr(value, "nbytes", 0) for value in own)
            stage.add_backlog(1, self._backlog[1])

    def _end(self, error: BaseException | None) -> None:
        self._count_in(None)
        self._stop_waiting()
        self._values, self._stages = {}, []
        self._ended(self, error)


def _is_on_a_gpu(value: object) -> bool:
    return type(value) is Tensor and value.device != "cpu"
