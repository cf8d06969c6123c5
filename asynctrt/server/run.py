"""`asynctrt serve`, from its ports to its last process's end."""

import os
import resource
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop

from asynctrt.server.limits import Limits
from asynctrt.server.processes import front, models
from asynctrt.server.processes.ports import Port
from asynctrt.server.processes.supervisor import Supervisor
from asynctrt.server.protocol.sites import Sites

_MOST_FRONTS_BY_DEFAULT = 8


@dataclass(frozen=True)
class Network:
    host: str
    http_port: int
    grpc_port: int
    workers: int | None
    limits: Limits
    grace: float
    allowed_hosts: list[str]
    key: bytes
    tls: tuple[Path, Path] | None


def run(network: Network, for_models: models.Settings) -> None:
    """Serve until SIGTERM or SIGINT."""
    with suppress(ValueError, OSError):  # Each connection and each region is a descriptor.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    count = network.workers or min(
        max(len(os.sched_getaffinity(0)) // 2, 1), _MOST_FRONTS_BY_DEFAULT
    )
    with ExitStack() as ports:
        http = ports.enter_context(closing(Port(network.host, network.http_port)))
        with closing(http.listener()):  # So that the second port cannot be the same.
            grpc = ports.enter_context(closing(Port(network.host, network.grpc_port)))
        is_guarded = http.is_loopback or network.allowed_hosts
        sites = Sites(network.host, network.allowed_hosts) if is_guarded else None
        own = sites, for_models.policy.logs, network.key, network.tls
        for_fronts = front.Settings(network.limits, network.grace, *own)
        uvloop.run(Supervisor(count, (http, grpc), for_fronts, for_models).run())
