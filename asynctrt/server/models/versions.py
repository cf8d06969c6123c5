"""Opening and closing each version, and counting the memory that they hold."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Protocol

import asynctrt
from asynctrt.server.calls import DTYPES
from asynctrt.server.jobs import Models
from asynctrt.server.models.config import ENSEMBLE, FILE_NAME, PYTHON, TORCH, datatype_of
from asynctrt.server.models.ensemble import Ensemble
from asynctrt.server.models.flow import members_of
from asynctrt.server.models.options import pool_options
from asynctrt.server.models.policy import Policy
from asynctrt.server.models.served import ServedModel
from asynctrt.server.models.sources import Version
from asynctrt.server.models.warmup import warm_up
from asynctrt.server.python.instances import Setting, open_python
from asynctrt.server.refusals import Refusal
from asynctrt.server.servable import Described


class Surroundings(Protocol):
    @property
    def service(self) -> Models: ...

    async def prepare(self, servable: Described) -> None: ...

    def note_restart(self) -> None: ...


@dataclass(eq=False)
class OpenVersion:
    source: Version
    model: ServedModel
    held: AsyncExitStack

    @property
    def size(self) -> int:
        return self.model.servable.memory.total


class OpenVersions:
    def __init__(
        self,
        policy: Policy,
        host: Surroundings,
        member: Callable[[str, str], Awaitable[ServedModel]],
    ) -> None:
        self._policy, self._host, self._member = policy, host, member
        self._opening: dict[str, Version] = {}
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
        ways = {PYTHON: self._python, ENSEMBLE: self._ensemble}
        async with AsyncExitStack() as held:
            model = await ways.get(source.platform, self._pool)(name, source, held)
            await self._host.prepare(model.servable)
            await warm_up(model)
            self._open.add(opened := OpenVersion(source, model, held.pop_all()))
        model.on_idle = self.notify
        return opened

    async def _pool(self, name: str, source: Version, held: AsyncExitStack) -> ServedModel:
        policy, message = self._policy, source.config.message
        model = await self._exported(source) if source.platform == TORCH else source.path
        flags = await asyncio.to_thread(policy.flags_for, name, model)
        has_shapes = message.input or message.HasField("sequence_batching")
        declared = await asyncio.to_thread(policy.shapes_of, model) if has_shapes else {}
        options = {"memory_limit": policy.budget, **pool_options(source.config, flags, declared)}
        try:
            pool = await held.enter_async_context(asynctrt.open_pool(model, **options))
        except asynctrt.ModelError as error:
            flag = "--memory-limit" if "memory_limit" in flags else "--memory-budget"
            raise asynctrt.ModelError(str(error).replace("memory_limit", flag)) from None
        state = options.get("state")
        return ServedModel(name, source.number, pool, source.config, source.platform, state)

    async def _exported(self, source: Version) -> bytes:
        message, inputs = source.config.message, []
        for own in message.input:
            if (dtype := DTYPES.get(datatype_of(own.data_type))) is None:
                raise asynctrt.ModelError(f"{FILE_NAME}: input {own.name!r} needs a data_type")
            dims = own.reshape.shape if own.HasField("reshape") else own.dims
            shape = (*[-1] * bool(message.max_batch_size), *dims)
            inputs.append(asynctrt.TensorSpec(own.name, dtype, shape))
        outputs = [own.name for own in message.output]
        return await asyncio.to_thread(self._policy.export, source.path, inputs, outputs)

    async def _python(self, name: str, source: Version, held: AsyncExitStack) -> ServedModel:
        policy, host = self._policy, self._host
        flags = await asyncio.to_thread(policy.flags_for, name, None)
        has_a_gpu = flags.get("device") != "cpu" and await asyncio.to_thread(policy.has_a_gpu)
        setting = Setting(host.service, host.note_restart, policy.logs, policy.python_timeout)
        model = await held.enter_async_context(open_python(name, source, flags, has_a_gpu, setting))
        config = replace(source.config, message=model.config)
        return ServedModel(name, source.number, model, config, PYTHON, model.state)

    async def _ensemble(self, name: str, source: Version, _: AsyncExitStack) -> ServedModel:
        self._opening[name], members = source, {}
        try:
            self._check_for_a_cycle([name], set())
            for own in members_of(source.config.message):
                members[own] = await self._member(*own)
        except Refusal as refusal:
            raise asynctrt.ModelError(f"a step cannot run: {refusal.message}") from None
        finally:
            del self._opening[name]
        model = Ensemble(name, source.config.message, members, self._host.service)
        config = replace(
            source.config, message=model.config, labels=model.labels | source.config.labels
        )
        return ServedModel(name, source.number, model, config, ENSEMBLE)

    def _check_for_a_cycle(self, path: list[str], seen: set[str]) -> None:
        """Whichever of a cycle's ensembles opens last finds it."""
        opening = self._opening.get(path[-1])
        sources = (
            [opening] if opening else [v.source for v in self._open if v.model.name == path[-1]]
        )
        for name, _ in (own for source in sources for own in members_of(source.config.message)):
            if name == path[0]:
                raise asynctrt.ModelError(f"ensembles form a cycle: {' -> '.join([*path, name])}")
            if name not in seen:
                seen.add(name)
                self._check_for_a_cycle([*path, name], seen)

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
