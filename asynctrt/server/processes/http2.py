"""A front's server of HTTP/2, which is h2corn. It reads and writes in native code, on a thread.

It costs a quarter of what grpcio does, but has one author and a fixed limit on resets. Of the
others, pyvoy must own the process, pygrpc-native has no TLS or two-way streams of its own, and
granian sends no trailers.
"""

import asyncio
import logging
import os
import re
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import h2corn

from asynctrt.server.limits import LONGEST_HEAD, MOST_REQUESTS, Limits

logger = logging.getLogger(__name__)

_STDERR = 2
# Its banner, and what a client causes by leaving or by sending nonsense.
_ROUTINE = re.compile(r'{"level":"info"|.*"subject":"(request|connection)"')
_LONGEST_WAIT = 10**8  # Its clock has no infinity.
_LONGEST_KEEPALIVE, _PROBES, _BETWEEN_PROBES = 32767, 4, 5


@asynccontextmanager
async def serving(
    app: Any,
    listener: socket.socket,
    limits: Limits,
    patience: float,
    tls: tuple[Path, Path] | None,
) -> AsyncIterator[Callable[[], None]]:
    """Gives what stops it. Calls under way then have `patience` seconds, and the exit waits."""
    idle, (certificate, key) = min(limits.idle, _LONGEST_WAIT), tls or (None, None)
    _find_vanished_clients(listener, idle)
    listener.listen(socket.SOMAXCONN)  # The last front may have stopped it.
    config = h2corn.Config(
        bind=(f"fd://{listener.fileno()}",),
        backlog=socket.SOMAXCONN,
        certfile=certificate,
        keyfile=key,
        grpc=True,
        http1=False,
        lifespan="off",
        access_log=False,
        date_header=False,
        log_format="json",
        runtime_threads=1,
        max_concurrent_streams=MOST_REQUESTS // 4,
        limit_concurrency=2 * MOST_REQUESTS,
        limit_connections=limits.connections,
        limit_request_fields=0,
        h2_max_header_list_size=2 * LONGEST_HEAD,  # Its own refusal has no gRPC status.
        h2_max_inbound_frame_size=1 << 20,
        timeout_handshake=idle,
        timeout_keep_alive=idle,
        timeout_request_header=idle,
        h2_timeout_response_stall=idle,
        h2_timeout_write=idle,
        timeout_graceful_shutdown=min(patience, _LONGEST_WAIT),
    )

    def stop() -> None:
        server.shutdown()
        listener.shutdown(socket.SHUT_RD)  # It keeps a copy, in whose queue new clients would wait.

    server = h2corn.Server(app, config)
    running = asyncio.create_task(server.serve())
    await server.wait_started()
    try:
        yield stop
    finally:
        server.shutdown()
        await running


def _find_vanished_clients(listener: socket.socket, idle: float) -> None:
    """A stream may be silent for ever, so the system asks. Each connection inherits this."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, min(max(round(idle), 1), _LONGEST_KEEPALIVE)),
        (socket.TCP_KEEPINTVL, _BETWEEN_PROBES),
        (socket.TCP_KEEPCNT, _PROBES),
    ):
        listener.setsockopt(socket.IPPROTO_TCP, option, value)


@contextmanager
def logged() -> Iterator[None]:
    """It writes straight to standard error's descriptor. Start the log inside this block."""

    def pass_on() -> None:
        with open(reading, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                level = logging.DEBUG if _ROUTINE.match(line) else logging.WARNING
                logger.log(level, "%s", line.rstrip())

    reading, writing = os.pipe()
    sys.stderr = open(os.dup(_STDERR), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.dup2(writing, _STDERR)
    os.close(writing)
    (thread := threading.Thread(target=pass_on, daemon=True)).start()
    try:
        yield
    finally:
        os.dup2(sys.stderr.fileno(), _STDERR)
        thread.join()
