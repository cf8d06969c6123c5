"""An HTTP/1.1 connection, on httptools' parser. An ASGI server would cost twice as much.

Its requests are answered one at a time, in order, each with one write. The rest of a body that
has room in the arena is read straight into that, and a new parser takes over after it.
"""

import asyncio
import re
import time
from collections import deque
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote

import httptools

from asynctrt.server.jobs import start_task
from asynctrt.server.limits import LONGEST_HEAD
from asynctrt.server.protocol.http_calls import LONG_HEAD, HttpCall, Served, headers_of
from asynctrt.server.protocol.http_routes import Reply, refuse
from asynctrt.server.refusals import Refusal

_MOST_PIPELINED = 1024
# All connections read into these, and parse at once. The short one leaves a body in the socket.
_FOR_A_BODY = memoryview(bytearray(256 << 10))
_FOR_A_HEAD = _FOR_A_BODY[: 8 << 10]
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)
_FIRST_LINES = {own.value: f"HTTP/1.1 {own.value} {own.phrase}\r\n".encode() for own in HTTPStatus}


class Connection(asyncio.BufferedProtocol):
    def __init__(self, served: Served, everyone: set["Connection"]) -> None:
        self._served, self._everyone = served, everyone
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._calls: deque[HttpCall] = deque()  # Those that are not answered yet.
        self._arriving: HttpCall | None = None  # Its body has not all come.
        self._last: HttpCall | None = None  # After its answer, the connection closes.
        self._task: asyncio.Task[None] | None = None
        self._is_busy = self._is_reading_paused = self._is_writing_paused = False
        self._url, self._headers = b"", dict[bytes, bytes]()
        self._head = 0  # The bytes since the last that belonged to a body.
        self._since = time.monotonic()

    # The transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client = str((transport.get_extra_info("peername") or [""])[0])
        self._everyone.add(self)
        self._is_surplus = len(self._everyone) > self._served.limits.connections

    def connection_lost(self, exc: Exception | None) -> None:
        self._everyone.discard(self)
        self._drop_all()

    def get_buffer(self, sizehint: int) -> memoryview:
        if (call := self._arriving) is None:
            return _FOR_A_HEAD if self._parser else _FOR_A_BODY
        return _FOR_A_BODY if call.room is None else call.room[call.size :]

    def buffer_updated(self, nbytes: int) -> None:
        if (call := self._arriving) is None or call.room is None:
            return self._parse(_FOR_A_BODY[:nbytes].tobytes())
        call.size += nbytes
        if call.size == len(call.room):
            self._parser = httptools.HttpRequestParser(self)
            self.on_message_complete()
        return self._go_on()

    def _parse(self, data: bytes) -> None:
        if self._parser is None or (self._last is not None and self._arriving is None):
            return None
        if self._is_surplus:  # Refusing before it has sent anything would lose the message.
            most = self._served.limits.connections
            return self._end(503, f"{most:,} connections are open already (--max-connections)")
        self._head += len(data)
        if self._arriving is None and (found := _UPGRADE.search(data, 0, _end_of_head(data))):
            # Java and curl offer HTTP/2 so, and the parser would then drop the request's body.
            data = b"%s\r\nx-%s" % (data[: found.start()], data[found.start() + 2 :])
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if self._last is None or self._arriving is not None:
                return self._end(400, f"this is not an HTTP/1.1 request: {error}")
        if self._head > LONGEST_HEAD:
            return self._end(431, LONG_HEAD)
        if len(self._calls) > _MOST_PIPELINED:
            return self._transport.abort()
        return self._go_on()

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused, self._since = False, time.monotonic()
        self._go_on()

    # The parser

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # Otherwise it is a trailer.
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        url, headers, self._url, self._headers = self._url, self._headers, b"", {}
        path = unquote(httptools.parse_url(url).path or b"/")
        method = self._parser.get_method().decode()
        self._arriving = call = HttpCall(self._served, method, path, headers, self._client)
        if not self._parser.should_keep_alive() or self._parser.get_http_version() == "1.0":
            self._last = call
        if not self._calls:
            self._since = time.monotonic()
        self._calls.append(call)

    def on_body(self, body: bytes) -> None:
        assert self._arriving is not None
        self._head = 0
        self._arriving.add(body)

    def on_message_complete(self) -> None:
        self._head, self._arriving = 0, None

    # The front

    def end_if_idle(self, now: float) -> None:
        """An answer may take any time."""
        if self._is_busy or now - self._since <= (idle := self._served.limits.idle):
            return
        if self._is_writing_paused or self._parser is None or self._transport.is_closing():
            self._transport.abort()
        elif self._calls:
            self._last = self._calls[0]
            self._last.time_out()
            self._go_on()
        elif self._head and self._arriving is None:
            self._end(408, f"the headers did not arrive in {idle:g} s")
        else:
            self._transport.abort()

    def finish(self) -> None:
        """It closes once it has answered what it has accepted."""
        if self._calls:
            self._last = self._last or self._calls[-1]
        else:
            self._transport.close()

    # Answers

    def _go_on(self) -> None:
        calls = self._calls
        while calls and not (
            self._is_busy or self._is_writing_paused or self._transport.is_closing()
        ):
            if (call := calls[0]) is self._arriving:
                awaits_leave = call.headers.pop(b"expect", b"").lower() == b"100-continue"
                if call.refusal is None:
                    if awaits_leave:
                        self._transport.write(_FIRST_LINES[100] + b"\r\n")
                    break
                self._last = call if awaits_leave else self._last  # Its body may never come.
            self._is_busy, self._task = True, None
            self._task = start_task(self._answer(call))
        if (len(calls) > 1) != self._is_reading_paused and not self._transport.is_closing():
            # A short request is still read, so that a client that leaves is noticed.
            if self._is_reading_paused:
                self._transport.resume_reading()
                self._is_reading_paused = False
            elif sum(own.size for own in calls) > LONGEST_HEAD:
                self._transport.pause_reading()
                self._is_reading_paused = True

    async def _answer(self, call: HttpCall) -> None:
        reply = await call.reply()
        call.close(reply.status)
        if self._calls:
            self._calls.popleft()
            self._write(reply, has_body=call.method != "HEAD", is_last=call is self._last)
        self._is_busy, self._since = False, time.monotonic()
        if self._task is not None:  # Otherwise it ended as it began, within `_go_on`.
            self._task = None
            self._go_on()

    def _write(self, reply: Reply, *, has_body: bool, is_last: bool) -> None:
        if self._transport.is_closing():
            return
        head = [_FIRST_LINES.get(reply.status) or b"HTTP/1.1 %d Error\r\n" % reply.status]
        head += [b"%s: %s\r\n" % pair for pair in headers_of(reply)]
        head.append(b"connection: close\r\n\r\n" if is_last else b"\r\n")
        self._transport.writelines([b"".join(head), *reply.body * has_body])
        if is_last and reply.status != 408 and (self._arriving or self._parser is None):
            self._linger()
        elif is_last:
            self._transport.close()

    def _end(self, status: int, message: str) -> None:
        self._drop_all()
        self._write(refuse(Refusal(status, message)), has_body=True, is_last=True)

    def _linger(self) -> None:
        """To close on a client that is still sending would reset it, and lose it the reply."""
        self._parser = self._arriving = None
        self._since = time.monotonic()
        if self._transport.can_write_eof():
            self._transport.write_eof()
        if self._is_reading_paused:
            self._is_reading_paused = False
            self._transport.resume_reading()

    def _drop_all(self) -> None:
        if self._task is not None:
            self._task.cancel()
        while self._calls:
            self._calls.pop().close()
        self._parser = self._task = self._arriving = self._last = None
        self._is_busy = False


def _end_of_head(data: bytes) -> int:
    return end if (end := data.find(b"\r\n\r\n")) >= 0 else len(data)
