"""Opening and closing the pool of each version, and counting the memory that they hold."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

import asynctrt
from asynctrt.server.models.options import pool_options
from asynctrt.server.models.policy import Policy
from asynctrt.server.models.served import ServedModel
from asynctrt.server.models.sources import Version
from asynctrt.server.servable import Servable


@dataclass(eq=False)
class OpenVersion:
    source: Version
    model: ServedModel
    held: AsyncExitStack

    @property
    def size(self) -> int:
        return self.model.servable.memory.total


class OpenVersions:
    def __init__(self, policy: Policy, prepare: Callable[[Servable], Awaitable[None]]) -> None:
        self._policy, self._prepare = policy, prepare
        self._open: set[OpenVersion] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._fault = ""
        self._change = asyncio.Event()

    @property
    def size(self) -> int:
        """Those that still finish their last requests count too."""
        return sum(own.size for own in self._open)

    def fault(self) -> str:
        """What only a new process can mend. A GPU stays broken after its pools have closed."""
        for own in self._open:
            self._note_fault(own.model)
        return self._fault or "the GPU has faulted" * self._policy.gpu_has_faulted()

    async def open(self, name: str, source: Version) -> OpenVersion:
        policy, message = self._policy, source.config.message
        flags = await asyncio.to_thread(policy.flags_for, source.path)
        has_shapes = message.input or message.HasField("sequence_batching")
        declared = await asyncio.to_thread(policy.shapes_of, source.path) if has_shapes else {}
        options = {"memory_limit": policy.budget, **pool_options(source.config, flags, declared)}
        async with AsyncExitStack() as held:
            try:
                pool = await held.enter_async_context(asynctrt.open_pool(source.path, **options))
            except asynctrt.ModelError as error:
                flag = "--memory-limit" if "memory_limit" in flags else "--memory-budget"
                raise asynctrt.ModelError(str(error).replace("memory_limit", flag)) from None
            state = options.get("state")
            model = ServedModel(name, source.number, pool, source.config, source.platform, state)
            await self._prepare(pool)
            self._open.add(opened := OpenVersion(source, model, held.pop_all()))
        model.on_idle = self.notify
        return opened

    def retire(self, version: OpenVersion) -> asyncio.Task[None]:
        """The version closes once its requests and sequences have ended. No new one may find it."""
        self._closing.add(closing := asyncio.create_task(self._close_when_idle(version)))
        closing.add_done_callback(self._closing.discard)
        return closing

    async def finish_closing(self) -> None:
        await asyncio.gather(*self._closing)

    def notify(self) -> None:
        self._change.set()
        self._change.clear()

    async def changed(self) -> None:
        """Wait until a version falls idle or has closed."""
        await self._change.wait()

    def _note_fault(self, model: ServedModel) -> None:
        if model.has_faulted:
            self._fault = f"model {model.name!r} is {model.servable.health}"

    async def _close_when_idle(self, version: OpenVersion) -> None:
        while version.model.users:
            await self.changed()
        self._note_fault(version.model)
        try:
            await version.held.aclose()
        except asynctrt.AsyncTRTError as error:
            self._fault = f"model {version.model.name!r} did not close: {error}"
        self._open.discard(version)
        self.notify()
