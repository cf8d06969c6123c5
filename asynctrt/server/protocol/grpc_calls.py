"""One gRPC call over ASGI: the framing of its messages, its deadline and its status."""

import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote

from asynctrt.server.limits import LONGEST_HEAD, Claim, Limits
from asynctrt.server.protocol.access import GONE
from asynctrt.server.protocol.asgi import Message, Receive, Send
from asynctrt.server.protocol.http_bodies import inflate
from asynctrt.server.protocol.http_calls import LONG_HEAD
from asynctrt.server.protocol.requests import Data
from asynctrt.server.refusals import Refusal

_PREFIX = 5  # Whether a message is compressed, and then its length.
_CONTENT_TYPE = re.compile(rb"application/grpc(\+proto)?(;.*)?")
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_USUAL_SHARE, _ON_THE_WAY, _LEAST_SHARE = 0.97, 0.003, 0.8
_HEADERS = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"gzip,deflate")]
_START = {"type": "http.response.start", "status": 200, "headers": _HEADERS, "trailers": True}
_OK = [(b"grpc-status", b"0")]
_LEFT = "the client has left"
_INTERNAL = 13
_CODES = {
    400: 3,  # INVALID_ARGUMENT
    401: 16,  # UNAUTHENTICATED
    403: 7,  # PERMISSION_DENIED
    404: 5,  # NOT_FOUND
    499: 1,  # CANCELLED
    503: 14,  # UNAVAILABLE
    **dict.fromkeys((408, 504), 4),  # DEADLINE_EXCEEDED
    **dict.fromkeys((413, 429, 431, 507), 8),  # RESOURCE_EXHAUSTED
    **dict.fromkeys((415, 501), 12),  # UNIMPLEMENTED
}


def framed(pieces: list[Data]) -> list[Data]:
    """One message's."""
    return [sum(map(len, pieces)).to_bytes(_PREFIX, "big"), *pieces]


class GrpcCall:
    """If its client leaves, `read` or `write` raises. If neither waits, its task is cancelled."""

    __slots__ = (
        *("_has_begun", "_has_more", "_limits", "_receive", "_scope", "_send", "_unread"),
        "headers",
    )

    def __init__(self, scope: Message, receive: Receive, send: Send, limits: Limits) -> None:
        self._scope, self._receive, self._send, self._limits = scope, receive, send, limits
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._unread, self._has_more, self._has_begun = memoryview(b""), True, False

    @property
    def client(self) -> str:
        return str((self._scope["client"] or [""])[0])

    def check(self) -> None:
        if sum(map(len, self.headers.values())) > LONGEST_HEAD:
            raise Refusal(431, LONG_HEAD)
        # No web page can send this type to another site, unless that site agrees.
        kind = self.headers.get(b"content-type", b"")
        is_grpc = kind == b"application/grpc" or _CONTENT_TYPE.fullmatch(kind)
        if self._scope["method"] != "POST" or not is_grpc:
            raise Refusal(415, "this port takes only gRPC, as a POST of application/grpc")

    def time_allowed(self) -> float | None:
        """A little less than the client allows, so that the call ends before the client resets it.

        h2corn closes a connection on which 200 open calls are reset within ten seconds.
        """
        if (text := self.headers.get(b"grpc-timeout")) is None:
            return None
        if not (found := _TIMEOUT.fullmatch(text)):
            raise Refusal(400, "grpc-timeout must be a number and its unit")
        seconds = int(found[1]) * _SECONDS[found[2]]
        return max(seconds * _USUAL_SHARE - _ON_THE_WAY, seconds * _LEAST_SHARE)

    async def read(self, claim: Claim | None = None) -> Data | None:
        """The next message, if there is one. The claim counts its bytes, and may hold them."""
        unread = self._unread
        while len(unread) < _PREFIX:
            if not (unread or self._has_more):
                return None
            more = await self._next(is_due=bool(unread))
            unread = memoryview(bytes(unread) + more if unread else more)
        is_compressed, size = unread[0], int.from_bytes(unread[1:_PREFIX], "big")
        self._limits.check_size(size, "the message")
        if len(unread) >= (end := _PREFIX + size):
            data: Data = unread[_PREFIX:end]
            self._unread = unread[end:]
        else:
            data = await self._rest_of(unread[_PREFIX:], size, claim)
        if is_compressed:
            return inflate(data, self.headers.get(b"grpc-encoding", b""), self._limits)
        return data

    async def _rest_of(self, piece: memoryview, size: int, claim: Claim | None) -> Data:
        """Its last tensor ends with it, so the end is what is aligned."""
        room, pieces, done = claim.room(size, size) if claim else None, [], 0
        while True:
            piece, self._unread = piece[: size - done], piece[size - done :]
            start, done = done, done + len(piece)
            if room is None:
                pieces.append(piece)
            else:
                room[start:done] = piece
            if done == size:
                return room or b"".join(pieces)
            if claim is not None:
                claim.grow_to(done)
            piece = memoryview(await self._next(is_due=True))

    async def write(self, pieces: Iterable[Data]) -> None:
        """Whole messages, each of which is `framed`."""
        body = {"type": "http.response.body", "body": b"".join(pieces), "more_body": True}
        try:
            if not self._has_begun:
                self._has_begun = True
                await self._send(_START)
            await self._send(body)
        except OSError:
            raise Refusal(GONE, _LEFT) from None

    async def end(self, refusal: Refusal | None) -> None:
        status = _OK
        if refusal is not None:
            code, message = _CODES.get(refusal.status, _INTERNAL), quote(refusal.message)
            status = [(b"grpc-status", b"%d" % code), (b"grpc-message", message.encode())]
        with suppress(OSError):
            if not self._has_begun:  # A client tries again only if the status comes in the headers.
                await self._send({**_START, "headers": _HEADERS + status, "trailers": False})
            await self._send({"type": "http.response.body"})
            if self._has_begun:
                await self._send({"type": "http.response.trailers", "headers": status})

    async def _next(self, *, is_due: bool) -> bytes:
        if is_due and not self._has_more:
            raise Refusal(400, "the call ends within a message")
        if (event := await self._receive())["type"] != "http.request":
            raise Refusal(GONE, _LEFT)
        self._has_more = event.get("more_body", False)
        return event.get("body", b"")  # type: ignore[no-any-return]
