"""A front process. It reads and writes the network, and knows nothing of any model."""

import asyncio
import ctypes
import gc
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import grpc
import msgspec
import uvicorn
import uvloop

from asynctrt.server.calls import Operations
from asynctrt.server.limits import LONGEST_HEAD, MOST_REQUESTS, Allowance, Limits
from asynctrt.server.logs import Logs
from asynctrt.server.processes import arena
from asynctrt.server.processes.children import inherited_socket, listen_for_signals
from asynctrt.server.processes.peer import Peer
from asynctrt.server.processes.remote import Remote
from asynctrt.server.protocol.asgi import App
from asynctrt.server.protocol.connections import Connection
from asynctrt.server.protocol.grpc_methods import Methods
from asynctrt.server.protocol.sites import Sites
from asynctrt.server.regions import Regions, Registration

_MOST_ABANDONED = 16 << 20
_TO_REFUSE = 1.0  # Seconds after the grace, in which to tell the clients that still wait.
_C_LIBRARY = ctypes.CDLL(None)
_LARGEST_OPTION = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    grpc_address: str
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


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def main(settings: Settings, memory: int, door: int, listener: int, link: int) -> None:
    settings.logs.start()
    uvloop.run(_serve(settings, memory, *map(inherited_socket, (door, listener, link))))


async def _serve(
    settings: Settings,
    memory: int,
    door: socket.socket,
    listener: socket.socket,
    link: socket.socket,
) -> None:
    limits, follower, stopping = settings.limits, _Follower(), asyncio.Event()
    listen_for_signals(stopping.set)
    supervisor = await Peer(follower.ask).connect(link)
    await supervisor.tell("send_regions")
    remote = Remote(supervisor, *arena.halves(memory))
    linking = asyncio.create_task(remote.keep_linked(door))
    ends = [linking, *(asyncio.create_task(own.wait()) for own in (stopping, supervisor.lost))]
    # No client is refused only because this front is quicker to start than its link.
    outage = supervisor.tell("outage")
    linked = asyncio.create_task(remote.has_linked.wait())
    await asyncio.wait([outage, linked, *ends], return_when=asyncio.FIRST_COMPLETED)

    parts = remote, follower.regions, limits, (allowance := Allowance(limits))
    http = _http_server(App(*parts, settings.sites, settings.key), settings)
    methods = Methods(*parts, settings.key)
    over_grpc = _grpc_server(methods, settings)
    await over_grpc.start()
    serving = asyncio.create_task(http.serve([listener]))
    sweeping = asyncio.create_task(_sweep(http, limits, allowance))
    gc.freeze()
    supervisor.tell("front_is_listening")

    await asyncio.wait([serving, sweeping, *ends], return_when=asyncio.FIRST_COMPLETED)
    http.should_exit = True
    methods.streams.stop_reading()
    asyncio.get_running_loop().call_later(settings.grace, remote.give_up)
    await asyncio.gather(serving, over_grpc.stop(settings.grace + _TO_REFUSE))


def _http_server(app: App, settings: Settings) -> uvicorn.Server:
    certificate, key = settings.tls or (None, None)
    config = uvicorn.Config(
        app,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        http=cast(Any, partial(Connection, settings.limits)),
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=cast(int, settings.limits.idle),
        timeout_graceful_shutdown=cast(int, settings.grace + _TO_REFUSE),
    )
    return _HttpServer(config)


async def _sweep(http: uvicorn.Server, limits: Limits, allowance: Allowance) -> None:
    while True:
        await asyncio.sleep(min(limits.idle / 4, 1))
        now = time.monotonic()
        for connection in list(http.server_state.connections):
            cast(Connection, connection).end_if_idle(now)
        # grpcio keeps a cancelled call's tensors in a cycle, and the collector counts no bytes.
        if allowance.abandoned > (0 if allowance.requests == MOST_REQUESTS else _MOST_ABANDONED):
            allowance.abandoned = 0
            gc.collect()
            if trim := getattr(_C_LIBRARY, "malloc_trim", None):  # Only glibc has it, or needs it.
                trim(0)


def _grpc_server(methods: Methods, settings: Settings) -> Any:
    limits = settings.limits
    idle = max(round(limits.idle * 1000), 1)
    options = {
        "grpc.so_reuseport": 1,
        "grpc.max_receive_message_length": limits.body,
        "grpc.max_send_message_length": -1,
        "grpc.absolute_max_metadata_size": LONGEST_HEAD,
        "grpc.max_allowed_incoming_connections": limits.connections,
        "grpc.max_concurrent_streams": MOST_REQUESTS // 4,
        "grpc.server_handshake_timeout_ms": idle,
        "grpc.max_connection_idle_ms": idle,
        "grpc.keepalive_time_ms": idle,
        "grpc.http2.max_ping_strikes": 0,
    }
    server = grpc.aio.server(
        handlers=methods.handlers(),
        options=[(name, min(value, _LARGEST_OPTION)) for name, value in options.items()],
        maximum_concurrent_rpcs=2 * MOST_REQUESTS,
    )
    if settings.tls:
        certificate, key = (path.read_bytes() for path in settings.tls)
        credentials = grpc.ssl_server_credentials([(key, certificate)])
        server.add_secure_port(settings.grpc_address, credentials)
    else:
        server.add_insecure_port(settings.grpc_address)
    return server
