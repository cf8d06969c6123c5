"""The models' process. It has the pools, and nothing that cannot be made again."""

import asyncio
import gc
import logging
import os
import pickle
import socket
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import anyio
import numpy as np
import uvloop

import asynctrt
from asynctrt.server import arena
from asynctrt.server.calls import Operations
from asynctrt.server.cuda_regions import CudaRegions
from asynctrt.server.jobs import Models
from asynctrt.server.models.policy import Policy
from asynctrt.server.models.records import Record
from asynctrt.server.models.repository import Repository
from asynctrt.server.models.sources import Sources
from asynctrt.server.processes.children import (
    end_with_the_parent,
    inherited_socket,
    listen_for_signals,
)
from asynctrt.server.processes.peer import Peer
from asynctrt.server.processes.tickets import TicketHandler
from asynctrt.server.servable import Described
from asynctrt.server.service import LocalService

logger = logging.getLogger(__name__)

_BETWEEN_CHECKS = 0.2


@dataclass(frozen=True)
class Settings:
    sources: Sources
    policy: Policy
    idle: float
    allows_loading: bool
    allows_shared_memory: bool


def main(
    settings: Settings, records: dict[str, bytes], fronts: Sequence[tuple[int, int]], link: int
) -> None:
    """`fronts` has the descriptors of each one's memory and door."""
    end_with_the_parent()
    known = {name: pickle.loads(record) for name, record in records.items()}
    settings.policy.logs.start()
    try:
        uvloop.run(_Process(settings, known, fronts).serve(link))
    except (asynctrt.AsyncTRTError, OSError) as error:
        logger.error("%s", error)
        sys.exit(1)


class _Door:
    """Serves one front's links, one after another."""

    def __init__(self, memory: int, door: int) -> None:
        self.inputs, self._outputs = arena.halves(memory)
        self._door = inherited_socket(door)
        self.has_linked = asyncio.Event()

    async def serve(self, service: Models) -> NoReturn:
        while True:
            await anyio.wait_readable(self._door)
            [descriptor] = socket.recv_fds(self._door, 1, 1)[1]
            link = TicketHandler(service, self.inputs, self._outputs)
            await link.connect(inherited_socket(descriptor))
            try:
                await link.tell("greeting")
                if not link.lost.is_set():
                    self.has_linked.set()
                await link.ended()  # The front's successor will write over the inputs.
            finally:
                link.close()


class _Process(Operations):
    """The repository's `Host`."""

    service: Models

    def __init__(
        self, settings: Settings, records: dict[str, Record], fronts: Sequence[tuple[int, int]]
    ) -> None:
        self._settings = settings
        self._doors = [_Door(*own) for own in fronts]
        self._repository = Repository(settings.sources, settings.policy, self, records)
        self._pins: AsyncExitStack | None = None

    async def serve(self, link: int) -> None:
        """Until the supervisor closes the link, which it does once the fronts have finished."""
        listen_for_signals(lambda: None)
        settings, repository = self._settings, self._repository
        self._supervisor = await Peer(self.ask).connect(inherited_socket(link))
        on_gpus = CudaRegions(settings.policy.open_shared, self._supervisor.ask)
        self.service = service = LocalService(
            repository,
            settings.idle,
            repository if settings.allows_loading else None,
            self._supervisor.ask if settings.allows_shared_memory else None,
            on_gpus,
        )
        await on_gpus.restore()
        self._supervisor.tell("models_are_up")
        starting = repository.start()
        async with anyio.create_task_group() as tasks:
            for door in self._doors:
                tasks.start_soon(door.serve, service)
            tasks.start_soon(self._start_and_poll, starting)
            tasks.start_soon(self._watch_for_faults)
            await self._supervisor.lost.wait()
            tasks.cancel_scope.cancel()
        await service.close()
        await repository.close()

    async def prepare(self, servable: Described) -> None:
        """Only once a GPU is in use, since pinning would otherwise make a context on one."""
        if servable.devices != ("cpu",) and self._pins is None:
            self._pins = AsyncExitStack()
            for door in self._doors:
                pinned = asynctrt.pinned(np.frombuffer(door.inputs, np.uint8))
                await self._pins.enter_async_context(pinned)

    def note_restart(self) -> None:
        self._supervisor.tell("restarted", "python")

    def remember(self, name: str, record: Record | None) -> asyncio.Future[Any]:
        return self._supervisor.tell("remember", name, record and pickle.dumps(record))

    def end(self, reason: str) -> NoReturn:
        """Nothing is closed, since TensorRT's destructors can crash or hang after a fault."""
        logger.error("the models need a new process, because %s", reason)
        os._exit(1)

    async def _start_and_poll(self, starting: asyncio.Task[None]) -> None:
        await asyncio.shield(starting)
        for door in self._doors:
            await door.has_linked.wait()
        gc.freeze()
        repository = self._repository
        has_any = bool(repository.index(only_ready=True))
        self._supervisor.tell("models_have_loaded", has_any, repository.failed())
        await repository.watch()

    async def _watch_for_faults(self) -> NoReturn:
        while True:
            await anyio.sleep(_BETWEEN_CHECKS)
            self._repository.end_if_faulted()
