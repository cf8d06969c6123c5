"""A front process. It reads and writes the network, and knows nothing of any model."""

import asyncio
import gc
import socket
import ssl
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec
import uvloop

from asynctrt.runtime.heap import trim_heap
from asynctrt.server import arena
from asynctrt.server.calls import Operations
from asynctrt.server.limits import MOST_REQUESTS, Allowance, Limits
from asynctrt.server.logs import Logs
from asynctrt.server.processes import http2
from asynctrt.server.processes.children import inherited_socket, listen_for_signals
from asynctrt.server.processes.peer import Peer
from asynctrt.server.processes.remote import Remote
from asynctrt.server.protocol.connections import Connection
from asynctrt.server.protocol.grpc_methods import Methods
from asynctrt.server.protocol.http_calls import Served
from asynctrt.server.protocol.sites import Sites
from asynctrt.server.regions import Regions, Registration

_MOST_ABANDONED = 16 << 20
_TO_REFUSE = 1.0  # Seconds after the grace, in which to tell the clients that still wait.
_BETWEEN_LOOKS = 0.02


@dataclass(frozen=True)
class Settings:
    limits: Limits
    grace: float
    sites: Sites | None
    logs: Logs
    key: bytes
    tls: tuple[Path, Path] | None
    """The certificate and its private key."""


class _Follower(Operations):
    """Keeps this front's regions as the supervisor has them."""

    def __init__(self) -> None:
        self.regions = Regions(has_others=True)

    async def _follow(self, registrations: list[Any]) -> None:
        for registration in msgspec.convert(registrations, list[Registration]):
            self.regions.follow(registration)

    async def _unregister(self, name: str) -> None:
        self.regions.unregister(name)


def main(settings: Settings, memory: int, *sockets: int) -> None:
    with http2.logged():
        settings.logs.start()
        uvloop.run(_serve(settings, memory, *map(inherited_socket, sockets)))


async def _serve(
    settings: Settings,
    memory: int,
    door: socket.socket,
    for_http: socket.socket,
    for_grpc: socket.socket,
    link: socket.socket,
) -> None:
    limits, follower, stopping = settings.limits, _Follower(), asyncio.Event()
    listen_for_signals(stopping.set)
    supervisor = await Peer(follower.ask).connect(link)
    await supervisor.tell("send_regions")
    inputs, outputs = arena.halves(memory)
    allowance = Allowance(limits, arena.Arena(inputs))
    remote = Remote(supervisor, allowance.arena, outputs)
    linking = asyncio.create_task(remote.keep_linked(door))
    ends = [linking, *(asyncio.create_task(own.wait()) for own in (stopping, supervisor.lost))]
    # No client is refused only because this front is quicker to start than its link.
    outage = supervisor.tell("outage")
    linked = asyncio.create_task(remote.has_linked.wait())
    await asyncio.wait([outage, linked, *ends], return_when=asyncio.FIRST_COMPLETED)

    guards = settings.sites, settings.key, settings.logs.has_access
    served = Served(remote, follower.regions, limits, allowance, *guards)
    methods, connections, patience = Methods(served), set[Connection](), settings.grace + _TO_REFUSE
    async with http2.serving(methods, for_grpc, limits, patience, settings.tls) as stop_grpc:
        over_http = await (loop := asyncio.get_running_loop()).create_server(
            partial(Connection, served, connections),
            sock=for_http,
            backlog=socket.SOMAXCONN,
            **_tls_options(settings),
        )
        sweeping = asyncio.create_task(_sweep(connections, methods, limits, allowance))
        gc.freeze()
        supervisor.tell("front_is_listening")

        await asyncio.wait([sweeping, *ends], return_when=asyncio.FIRST_COMPLETED)
        over_http.close()
        stop_grpc()
        methods.streams.stop_reading()
        loop.call_later(settings.grace, remote.give_up)
        await _finish(connections, patience)


def _tls_options(settings: Settings) -> dict[str, Any]:
    if settings.tls is None:
        return {}
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*settings.tls)
    return {"ssl": context, "ssl_handshake_timeout": settings.limits.idle}


async def _finish(connections: set[Connection], patience: float) -> None:
    with anyio.move_on_after(patience):
        while True:
            await asyncio.sleep(_BETWEEN_LOOKS)  # First, so that what has been sent is read.
            if not connections:
                return
            for connection in list(connections):
                connection.finish()


async def _sweep(
    connections: set[Connection], methods: Methods, limits: Limits, allowance: Allowance
) -> None:
    while True:
        await asyncio.sleep(min(limits.idle / 4, 1))
        now = time.monotonic()
        for connection in list(connections):
            connection.end_if_idle(now)
        methods.end_the_idle(now)
        # An error keeps its request's tensors in a cycle, and the collector counts no bytes.
        if allowance.abandoned > (0 if allowance.requests == MOST_REQUESTS else _MOST_ABANDONED):
            allowance.abandoned = 0
            gc.collect()
            trim_heap()
