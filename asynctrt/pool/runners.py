"""All the runners and background tasks of one pool, so that closing it loses none."""

from collections.abc import Callable, Sequence
from functools import partial

import anyio

from asynctrt.cuda.device import Device
from asynctrt.errors import AsyncTRTError, DeviceError, PoolClosedError
from asynctrt.graph.source import Source
from asynctrt.options import Options
from asynctrt.pool.close import SHORTEST_FREEING, begin_closing
from asynctrt.pool.runner import Runner, Shared, open_runner
from asynctrt.runtime.failures import for_caller
from asynctrt.runtime.loop import Callback, Condition, Ended, Task


class Runners:
    def __init__(
        self,
        shared: Shared,
        gpus: Sequence[Device],
        on_change: Callback,
        on_broken: Callable[[AsyncTRTError], None],
    ) -> None:
        """`on_change` is for whoever gives a stage another runner."""
        self.shared, self.loop, self.gpus = shared, shared.loop, gpus
        self.on_change, self._on_broken = on_change, on_broken
        self.all: tuple[Runner, ...] = ()
        """With those that have been replaced and are finishing. Any thread may read it."""
        self.turn = anyio.Lock(fast_acquire=True)
        """For a change of the models in service."""
        self.waiting = 0
        """The requests that wait for a build or a copy, and so are in no runner's queue."""
        self._unlisten: dict[Runner, Callback] = {}
        self._stopped: AsyncTRTError | None = None
        self._tasks, self._task_ended = 0, Condition()

    async def open(self, source: Source, options: Options) -> Runner:
        runner = await open_runner(source, options, self.shared)
        if self._stopped is not None:
            await begin_closing(runner)()
            raise for_caller(self._stopped)
        self.all += (runner,)
        self._unlisten[runner] = runner.dispatcher.on_stop(self._on_broken)
        return runner

    def spawn(self, task: Task, ended: Ended = lambda _: None) -> None:
        def counted(error: BaseException | None) -> None:
            self._tasks -= 1
            self._task_ended.notify()
            ended(error)

        self._tasks += 1
        self.loop.spawn(task, counted)

    async def retire(self, runner: Runner) -> None:
        """Free it, once it has answered its requests."""
        await runner.finish()
        if unlisten := self._unlisten.pop(runner, None):
            unlisten()
            self.all = tuple(other for other in self.all if other is not runner)
            if abandoned := await begin_closing(runner)():
                self._on_broken(abandoned)

    def retire_soon(self, runner: Runner) -> None:
        self.spawn(partial(self.retire, runner))

    def stop(self, reason: AsyncTRTError) -> None:
        self._stopped = self._stopped or reason
        for runner in self.all:
            runner.dispatcher.stop(reason)

    async def close(self) -> DeviceError | None:
        """Returns the error to raise if memory had to be abandoned."""
        self.stop(PoolClosedError("the pool is closed"))
        waits, self._unlisten = list(map(begin_closing, self._unlisten)), {}
        errors = [await wait() for wait in waits]
        if self._tasks:
            with anyio.move_on_after(SHORTEST_FREEING, shield=True):
                await self._task_ended.wait_until(self.loop, lambda: not self._tasks)
        return next(filter(None, errors), None)
