"""Loading a model, and evicting others to make room for it.

Loads run one at a time, each in a task of its own, so a client that leaves does not stop one. A new
version opens beside the old, which closes when its last request has ended. A Python model or an
ensemble gives up its turn while it opens, since it may wait for others to load.

Each open is on record before it begins, so a new process can tell which one its predecessor died
in. A request to another model may have been the cause, so it gets one more try, before any other
model is loaded. After that, those files are refused.
"""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

import anyio

from asynctrt import InputError, ModelError
from asynctrt.server.logs import news
from asynctrt.server.models.flow import members_of
from asynctrt.server.models.policy import Policy
from asynctrt.server.models.records import Entry, Found, Host
from asynctrt.server.models.sources import Sources, Version
from asynctrt.server.models.versions import OpenVersion, OpenVersions
from asynctrt.server.refusals import Refusal, refusal_for

logger = logging.getLogger(__name__)

_TRIES_WHILE_FILES_CHANGE = 3
_MOST_CRASHES = 2


class Loads:
    def __init__(
        self,
        entries: Mapping[str, Entry],
        sources: Sources,
        policy: Policy,
        opened: OpenVersions,
        host: Host,
    ) -> None:
        self._entries, self._sources, self._policy = entries, sources, policy
        self._open, self._host = opened, host
        self._turn = (
            asyncio.Semaphore()
        )  # A cancelled load may release it twice, but only at the end.
        self._tasks: set[asyncio.Task[Refusal | None]] = set()
        self._warned: set[tuple[str, str]] = set()

    def begin(self, entry: Entry, config: str | None = None) -> asyncio.Task[Refusal | None]:
        deadline = anyio.current_time() + self._policy.patience
        load = asyncio.create_task(self._load_in_turn(entry, deadline, config))
        self._tasks.add(load)
        load.add_done_callback(self._tasks.discard)
        entry.loading = load
        self.remember(entry)
        return load

    def remember(self, entry: Entry) -> asyncio.Future[Any]:
        return self._host.remember(entry.name, entry.record())

    def end_if_faulted(self) -> None:
        if fault := self._open.fault():
            self._host.end(fault)

    async def read(self, entry: Entry) -> Found:
        try:
            return await asyncio.to_thread(self._sources.versions, entry.path, entry.config)
        except ModelError as error:
            return str(error)

    def retire(
        self, entry: Entry, why: str = "", previous: list[Version] | None = None
    ) -> list[asyncio.Task[None]]:
        versions, entry.versions, entry.previous = entry.versions, {}, previous
        self.remember(entry)
        if versions and why:
            news.info("Model %r is %s", entry.name, why)
        return list(map(self._open.retire, versions.values()))

    async def cancel(self) -> None:
        for load in self._tasks:
            load.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _load_in_turn(
        self, entry: Entry, deadline: float, config: str | None
    ) -> Refusal | None:
        try:
            async with entry.turn, self._turn:
                before, entry.config = entry.config, entry.config if config is None else config
                try:
                    await self._load(entry, deadline)
                except BaseException:
                    entry.config = before
                    raise
            entry.failure = ""
            self._give_another_try(entry.name)
            return None
        except Exception as error:
            refusal = refusal_for(error)
            if not entry.versions and (refusal.status == 400 or not self._policy.is_lazy):
                entry.failure = refusal.message
            logger.error("model %r did not load: %s", entry.name, refusal.message)
            return refusal
        finally:
            if entry.loading is asyncio.current_task():
                entry.loading = None
            entry.goes_back &= not entry.versions
            await self.remember(entry)

    def _give_another_try(self, member: str) -> None:
        """To ensembles that failed without it, as if their files had changed."""
        for entry in self._entries.values():
            tried = entry.tried if entry.has_failed and isinstance(entry.tried, list) else []
            if any(member in dict(members_of(own.config.message)) for own in tried):
                entry.tried = None

    async def _load(self, entry: Entry, deadline: float) -> None:
        if entry.goes_back and entry.previous:
            entry.tried = entry.previous
            try:
                return await self._bring_into_service(entry, entry.previous, deadline)
            except (ModelError, InputError):  # The model's files have changed or gone.
                entry.previous = None
        for tries_left in reversed(range(_TRIES_WHILE_FILES_CHANGE)):
            entry.tried = found = await self.read(entry)
            try:
                return await self._bring_into_service(entry, found, deadline)
            except (ModelError, InputError):
                if tries_left and await self.read(entry) != found:
                    continue
                if not entry.versions and entry.previous not in (None, found):
                    await self._bring_into_service(entry, entry.previous, deadline)
                raise
        return None

    async def _bring_into_service(self, entry: Entry, sources: Found, deadline: float) -> None:
        """All of its versions together, or none."""
        if isinstance(sources, str):
            raise ModelError(sources)
        for name in sources[0].config.ignored:
            if (entry.name, name) not in self._warned:
                self._warned.add((entry.name, name))
                logger.warning("model %r: %s in config.pbtxt has no effect", entry.name, name)
        versions, new = {}, []
        try:
            for source in sources:
                version = entry.versions.get(source.number)
                is_stale = version is None or version.source != source
                if is_stale and source.is_hosted:
                    new.append(version := await self._open_out_of_turn(entry, source))
                elif is_stale:
                    guess = entry.sizes.get(source.number, source.size)
                    await self._make_room(entry, guess, deadline)
                    started = anyio.current_time()
                    new.append(version := await self._open_on_record(entry, source))
                    deadline += anyio.current_time() - started
                    entry.sizes[source.number] = version.size
                    await self._make_room(entry, 0, deadline)
                assert version is not None
                versions[source.number] = version
        except BaseException:
            for version in new:
                self._open.retire(version)
            raise
        for version in set(entry.versions.values()).difference(versions.values()):
            self._open.retire(version)
        entry.versions = versions
        for own in new:
            news.info(
                "Loaded %r, version %s: %r", entry.name, own.source.number, own.model.servable
            )

    async def _open_out_of_turn(self, entry: Entry, source: Version) -> OpenVersion:
        self._turn.release()
        try:
            return await self._open.open(entry.name, source)
        finally:
            await self._turn.acquire()

    async def _open_on_record(self, entry: Entry, source: Version) -> OpenVersion:
        if entry.unfinished.count(source) >= _MOST_CRASHES:
            raise ModelError(
                f"loading {source.path} has ended the models' process {_MOST_CRASHES} times, so it "
                "is not tried again until its files change"
            )
        self.end_if_faulted()
        entry.unfinished.append(source)
        await self.remember(entry)
        try:
            return await self._open.open(entry.name, source)
        finally:
            self.end_if_faulted()
            entry.unfinished = [own for own in entry.unfinished if own != source]

    async def _make_room(self, entry: Entry, size: int, deadline: float) -> None:
        """A model's old versions are left out, or one that fills the budget could never change."""
        if (budget := self._policy.budget) is None or size > budget:
            return  # Either its pool will refuse it, or the guess was too high.
        size -= sum(own.size for own in entry.versions.values())
        while self._open.size + size > budget:
            others = [own for own in self._entries.values() if own.versions and own is not entry]
            others = [own for own in others if not own.in_service[0].is_hosted]
            if idle := [own for own in others if own.is_idle]:
                oldest = min(idle, key=lambda own: own.last_used)
                why = f"evicted, to make room for {entry.name!r}"
                await asyncio.wait(self.retire(oldest, why, oldest.in_service))
                continue
            with anyio.CancelScope(deadline=deadline) as waiting:
                await self._open.changed()
            if waiting.cancelled_caught:
                raise Refusal(
                    503, f"the models in use leave no room for {entry.name!r} in --memory-budget"
                )
