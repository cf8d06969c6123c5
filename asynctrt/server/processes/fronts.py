"""The supervisor's side of the fronts: what each one keeps, and the regions that all follow."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import anyio

from asynctrt.server import arena
from asynctrt.server.processes import front
from asynctrt.server.processes.children import PATIENCE, Child
from asynctrt.server.processes.peer import Peer
from asynctrt.server.processes.ports import Port
from asynctrt.server.regions import Regions

_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc hands each request's buffers back, and the next one faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Front:
    """A front's memory and its sockets outlast a process, so no waiting connection is lost."""

    def __init__(self, ports: tuple[Port, Port], settings: front.Settings) -> None:
        self.memory, self._settings = arena.create(), settings
        self._listeners = [own.listener() for own in ports]
        self._own_door, self.door = socket.socketpair(type=socket.SOCK_SEQPACKET)
        """The front sends a new link through it, for the models' process to take."""
        self.child: Child | None = None

    def start(self, answer: Callable[..., Coroutine[Any, Any, Any]]) -> Child:
        inherited = self.memory, *(own.fileno() for own in (self._own_door, *self._listeners))
        main = partial(front.main, self._settings, *inherited)
        self.child = Child("front", main, Peer(answer), inherited, _ENVIRONMENT)
        return self.child

    def stop(self) -> None:
        """The front finishes what it has accepted, within the grace."""
        for listener in self._listeners:
            listener.close()
        if self.child:
            self.child.process.terminate()


class SharedRegions:
    def __init__(self, fronts: list[Front]) -> None:
        self._fronts, self._regions = fronts, Regions()
        self.registrations = self._regions.registrations

    async def register(self, name: str, key: str, offset: int, size: int) -> None:
        await self._tell("follow", [self._regions.register(name, key, offset, size)])

    async def unregister(self, name: str) -> None:
        self._regions.unregister(name)
        await self._tell("unregister", name)

    async def send_all(self) -> None:
        await self._tell("follow", self._regions.registrations())

    async def _tell(self, *change: Any) -> None:
        told = [own.child.link.tell(*change) for own in self._fronts if own.child]
        with anyio.move_on_after(PATIENCE):
            await asyncio.gather(*told)
