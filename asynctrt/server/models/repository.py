"""Which models are loaded: at the start, on demand, on request, and as their files change."""

import asyncio
import math
from collections.abc import Mapping

import anyio

from asynctrt.server.models.catalog import Catalog, no_such_model
from asynctrt.server.models.flow import members_of
from asynctrt.server.models.loads import Loads
from asynctrt.server.models.policy import Policy
from asynctrt.server.models.records import UNLOADED, Entry, Found, Host, Record
from asynctrt.server.models.served import ServedModel
from asynctrt.server.models.sources import Sources
from asynctrt.server.models.versions import OpenVersions
from asynctrt.server.refusals import Refusal


class Repository(Catalog):
    def __init__(
        self, sources: Sources, policy: Policy, host: Host, records: Mapping[str, Record]
    ) -> None:
        """`records` are what the last process left, if there was one."""
        self._sources, self._policy, self._host, self._records = sources, policy, host, records
        self._entries = {name: Entry(name, path) for name, path in sources.paths().items()}
        self._open = OpenVersions(policy, host, self._member)
        self._loads = Loads(self._entries, sources, policy, self._open, host)
        self.end_if_faulted = self._loads.end_if_faulted
        self._has_started = False

    def start(self) -> asyncio.Task[None]:
        due = [] if self._policy.is_lazy or self._records else list(self._entries.values())
        for name, record in self._records.items():
            if entry := self._entries.get(name):
                entry.restore(record)
                due += [entry] * (record.due != "nothing")
        due.sort(key=lambda own: not own.unfinished)
        return asyncio.create_task(self._start(list(map(self._loads.begin, due))))

    async def _start(self, loads: list[asyncio.Task[Refusal | None]]) -> None:
        refusals = await asyncio.gather(*loads)
        had_models = any(record.previous for record in self._records.values())
        # A process that has failed to reach the GPU never does, even once the GPU is back.
        if had_models and not self.loaded() and any(own and own.status == 503 for own in refusals):
            self._host.end("no model could be loaded again")
        self._has_started = True

    def in_service(self, name: str, version: str) -> ServedModel | None:
        if (entry := self._entries.get(name)) is None or not entry.versions:
            return None
        found = entry.versions.get(version or next(reversed(entry.versions)))
        return None if found is None else found.model

    async def find(self, name: str, version: str, timeout: float | None = None) -> ServedModel:
        entry = self._entries.get(name)
        if not (entry and entry.versions) and (entry := await self._look_up(name)) is None:
            raise no_such_model(name, version)
        if not entry.versions and (entry.loading or self._loads_on_demand(entry)):
            entry.waiters += 1
            try:
                with anyio.fail_after(timeout):
                    refusal = await asyncio.shield(entry.loading or self._loads.begin(entry))
            finally:
                entry.waiters -= 1
                self._open.notify()
            if refusal and not (entry.failure or entry.versions):
                raise Refusal(refusal.status, refusal.message)
        if model := self.in_service(name, version):
            return model
        why = f"its versions are {list(entry.versions)}" if entry.versions else entry.failure
        raise no_such_model(name, version, why or "it is not loaded")

    async def _member(self, name: str, version: str) -> ServedModel:
        """As in Triton, loading an ensemble loads its models."""
        await self.refresh()
        entry = self._entries.get(name)
        if entry and not (entry.versions or entry.loading or entry.has_failed):
            self._loads.begin(entry)
        return await self.find(name, version)

    def loaded(self) -> list[ServedModel]:
        return [own.model for entry in self._entries.values() for own in entry.versions.values()]

    async def is_ready(self, name: str, version: str) -> bool:
        """Clients wait for this before they send anything, so one that loads on demand is ready."""
        entry = await self._look_up(name)
        if entry and not entry.versions and self._loads_on_demand(entry):
            found = await self._loads.read(entry)
            return not isinstance(found, str) and version in ("", *(own.number for own in found))
        if not await super().is_ready(name, version):
            return False
        members = members_of((await self.find(name, version)).config.message)
        return all([await self.is_ready(*own) for own in members])

    async def is_all_ready(self) -> bool:
        if self._policy.is_strict and self.failed():
            await self.refresh()  # No request may come to find that it is mended, or has gone.
            for name in self.failed():
                await self._look_up(name)
            if self.failed():
                return False
        return self._has_started and await super().is_all_ready()

    def failed(self) -> list[str]:
        return [name for name, entry in self._entries.items() if entry.has_failed]

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        found = super().index(only_ready)
        for entry in self._entries.values():
            if not entry.versions and (self._loads_on_demand(entry) or not only_ready):
                reason = (
                    "it loads at its first request" if self._policy.is_lazy else "it is not loaded"
                )
                state = "LOADING" if entry.loading else "UNAVAILABLE"
                found.append(
                    {"name": entry.name, "state": state, "reason": entry.failure or reason}
                )
        return sorted(found, key=lambda own: own["name"])

    async def refresh(self) -> None:
        await self._list()

    async def _list(self) -> set[str]:
        """Returns the names that are on disk. A loaded model outlasts its folder."""
        try:
            paths = await asyncio.to_thread(self._sources.paths)
        except OSError as error:
            raise Refusal(503, f"cannot read the model repository: {error}") from None
        for name, path in paths.items():
            self._entries.setdefault(name, Entry(name, path))
        for name, entry in list(self._entries.items()):
            if not (name in paths or entry.versions or entry.loading):
                del self._entries[name]
                self._host.remember(name, None)
        return set(paths)

    async def load(self, name: str, config: str) -> None:
        if name not in await self._list():
            raise Refusal(404, f"failed to load {name!r}: the repository does not have it")
        (entry := self._entries[name]).goes_back = False
        if refusal := await asyncio.shield(self._loads.begin(entry, config)):
            raise Refusal(refusal.status, f"failed to load {name!r}: {refusal.message}")
        for member in (own for v in entry.in_service for own in members_of(v.config.message)):
            await self._member(*member)

    async def unload(self, name: str) -> None:
        if (entry := self._entries.get(name)) is None:
            raise no_such_model(name, "")
        while entry.loading:
            await asyncio.shield(entry.loading)
        entry.failure = UNLOADED
        self._loads.retire(entry, "unloaded")
        await self._loads.remember(entry)

    async def watch(self) -> None:
        """For ever. A change is taken up once two polls agree on it, as files arrive slowly."""
        seen: dict[str, Found] = {}
        while True:
            await anyio.sleep(self._policy.poll or math.inf)
            try:
                names = await self._list()
            except Refusal:
                continue
            before, seen = seen, {}
            for name, entry in list(self._entries.items()):
                if name not in names:
                    self._loads.retire(entry, "unloaded, because its folder has gone")
                elif entry.failure != UNLOADED and not entry.loading:
                    seen[name] = found = await self._loads.read(entry)
                    if found == before.get(name) and found != entry.tried:
                        entry.failure = ""
                        if entry.versions or not self._policy.is_lazy:
                            self._loads.begin(entry)

    async def close(self) -> None:
        await self._loads.cancel()
        for entry in self._entries.values():
            self._loads.retire(entry)
        await self._open.finish_closing()

    def _loads_on_demand(self, entry: Entry) -> bool:
        return self._policy.is_lazy and not entry.failure

    async def _look_up(self, name: str) -> Entry | None:
        """For loading on demand, a new folder is found, and one that failed gets another try."""
        if self._policy.is_lazy and name not in self._entries:
            await self.refresh()
        if (entry := self._entries.get(name)) and self._policy.is_lazy:
            failure = entry.failure
            if entry.has_failed and await self._loads.read(entry) != entry.tried:
                entry.failure = "" if entry.failure == failure else entry.failure
        return entry
