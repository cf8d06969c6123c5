"""uvicorn's HTTP connection, with the limits that it lacks."""

import asyncio
import re
import time
from collections import deque
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from asynctrt.server.limits import LONGEST_HEAD, Limits
from asynctrt.server.protocol.asgi import LONG_HEAD
from asynctrt.server.protocol.http_routes import refuse
from asynctrt.server.refusals import Refusal

_MOST_PIPELINED = 1024
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._idle_since = time.monotonic()
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._is_in_a_body = False
        self._head = 0  # The bytes since the last that belonged to a body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._is_surplus = len(self.connections) > self._limits.connections

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for cycle in self._unanswered:  # Of pipelined requests, uvicorn tells only the last.
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()

    def data_received(self, data: bytes) -> None:
        if self._is_surplus:  # Refusing before it has sent anything would lose the message.
            most = self._limits.connections
            return self._end(503, f"{most:,} connections are open already (--max-connections)")
        self._head += len(data)
        if not self._is_in_a_body and (found := _UPGRADE.search(data, 0, _end_of_head(data))):
            # Java and curl offer HTTP/2 so, and the parser would then drop the request's body.
            data = b"%s\r\nx-%s" % (data[: found.start()], data[found.start() + 2 :])
        super().data_received(data)
        if self._head > LONGEST_HEAD:
            self._end(431, LONG_HEAD)
        elif len(self._unanswered) > _MOST_PIPELINED:
            self.transport.abort()
        return None

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._is_in_a_body = True

    def on_body(self, body: bytes) -> None:
        self._head = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head, self._is_in_a_body = 0, False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        if self._unanswered:
            self._unanswered.popleft()
        super().on_response_complete()

    def end_if_idle(self, now: float) -> None:
        """The app times a body itself, and an answer may take any time."""
        if self.cycle and not (self.cycle.response_complete or self.flow.write_paused):
            self._idle_since = now
        elif now - self._idle_since > self._limits.idle:
            if self._head and not self.transport.is_closing():
                self._end(408, f"the headers did not arrive in {self._limits.idle:g} s")
            else:
                self.transport.abort()

    def _end(self, status: int, message: str) -> None:
        [body] = refuse(Refusal(status, message)).body
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        if not self.transport.is_closing():
            self.transport.write(head.encode() + body)
            self.transport.close()


def _end_of_head(data: bytes) -> int:
    return end if (end := data.find(b"\r\n\r\n")) >= 0 else len(data)
