"""One HTTP request, from its headers to its reply, whichever server carries it."""

import time
from dataclasses import dataclass

from asynctrt.server.arena import SMALLEST
from asynctrt.server.calls import Service
from asynctrt.server.limits import LONGEST_HEAD, Allowance, Claim, Limits
from asynctrt.server.protocol import access, http_bodies, http_routes, text_routes
from asynctrt.server.protocol.http_routes import Reply
from asynctrt.server.protocol.sites import Sites
from asynctrt.server.refusals import Refusal, refusal_for
from asynctrt.server.regions import Regions

LONG_HEAD = f"the request's headers are over the limit of {LONGEST_HEAD:,} bytes"

_JSON_LENGTH = b"inference-header-content-length"
_FOR_TEXT = {"embeddings": text_routes.embeddings, "rerank": text_routes.rerank}


@dataclass(frozen=True)
class Served:
    """What all of a front's requests share, on both protocols."""

    service: Service
    regions: Regions
    limits: Limits
    allowance: Allowance
    sites: Sites | None = None
    key: bytes = b""
    is_logged: bool = False


class HttpCall:
    """It has a part of the allowance until `close`."""

    __slots__ = (
        *("_claim", "_client", "_id", "_names", "_operation", "_path", "_pieces", "_served"),
        *("_started", "headers", "method", "refusal", "room", "size"),
    )

    def __init__(
        self, served: Served, method: str, path: str, headers: dict[bytes, bytes], client: str
    ) -> None:
        self._served, self.method, self._path, self.headers = served, method, path, headers
        self._client, self._id, self._operation = client, "", ""
        self._started = time.monotonic() if served.is_logged else None
        self._pieces: list[bytes] = []
        self._claim: Claim | None = None
        self.size = 0
        self.room: memoryview | None = None
        """Where a large binary body goes. It may be read into straight, from `size` on."""
        self.refusal: Refusal | None = None
        """With one, it can be answered before its body has come."""
        try:
            self._admit()
        except Refusal as refusal:
            self.refusal = refusal.with_traceback(None)

    def add(self, piece: bytes) -> None:
        if self.refusal is None and self._claim is not None:
            self.size += len(piece)
            try:
                self._served.limits.check_size(self.size, "the body")
                self._claim.grow_to(self.size)
                if self.room is None:
                    self._pieces.append(piece)
                else:
                    self.room[self.size - len(piece) : self.size] = piece
            except Refusal as refusal:
                self.refusal, self._pieces, self.room = refusal.with_traceback(None), [], None

    def time_out(self) -> None:
        idle = self._served.limits.idle
        self.refusal = Refusal(408, f"the body did not arrive in {idle:g} s (--idle-timeout)")

    async def reply(self) -> Reply:
        if (refusal := self.refusal) is None:
            try:
                return await self._answer()
            except Exception as error:
                refusal = refusal_for(error)
        is_openais = self._path.rstrip("/").endswith("/v1/embeddings")
        return (text_routes.refuse_as_openai if is_openais else http_routes.refuse)(refusal)

    def close(self, status: int = access.GONE) -> None:
        if self._claim is not None:
            self._claim.release(is_abandoned=status != 200)
        if self._started is not None:
            id_ = self._id or self.headers.get(b"x-request-id", b"").decode("latin-1")
            route = f"{self.method} {self._path}"
            access.log(self._started, status, route=route, id=id_, client=self._client)
        self._claim = self._started = self.room = None

    def _admit(self) -> None:
        served, headers = self._served, self.headers
        if sum(map(len, headers.values())) > LONGEST_HEAD:
            raise Refusal(431, LONG_HEAD)
        if served.sites is not None:
            served.sites.check(headers)
        self._operation, self._names = http_routes.route(self.method, self._path)
        if served.key and self._operation not in access.OPEN:
            access.check_key(served.key, headers.get(b"authorization", b""))
        if self._operation in http_routes.CHANGES and b"origin" in headers:
            raise Refusal(403, "a web page may not change models or shared memory")
        if self.method == "POST":  # A probe is answered under overload too.
            served.limits.check_size(size := _length(headers, b"content-length") or 0, "the body")
            self._claim = Claim(served.allowance).__enter__()
            if size >= SMALLEST and self._operation == "infer":
                json_length = _length(headers, _JSON_LENGTH)
                if json_length is not None and b"content-encoding" not in headers:
                    self.room = self._claim.room(size, json_length)

    async def _answer(self) -> Reply:
        served, headers, claim = self._served, self.headers, self._claim
        body, self._pieces = b"".join(self._pieces), []
        if (
            claim
            and (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity"
        ):
            body = http_bodies.inflate(body, encoding, served.limits)
            claim.grow_to(len(body))
        if self._operation in _FOR_TEXT:
            return await _FOR_TEXT[self._operation](served.service, body)
        if self._operation != "infer" or claim is None:
            return await http_routes.answer(served.service, self._operation, self._names, body)
        model, version = self._names
        data = body if self.room is None else self.room[: self.size]
        json_length = _length(headers, _JSON_LENGTH)
        regions = Regions() if b"origin" in headers else served.regions  # A web page is shown none.
        exchange = await http_bodies.decode(
            model, version, data, json_length, regions, served.limits, claim
        )
        self._id = exchange.call.id
        pieces, json_length = await http_bodies.encode(exchange, await exchange.run(served.service))
        if json_length is None:
            return Reply(200, pieces)
        return Reply(200, pieces, b"application/octet-stream", json_length)


def headers_of(reply: Reply) -> list[tuple[bytes, bytes]]:
    length = sum(map(len, reply.body))
    headers = [(b"content-type", reply.content_type), (b"content-length", b"%d" % length)]
    if reply.json_length is not None:
        headers.append((_JSON_LENGTH, b"%d" % reply.json_length))
    if reply.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return headers


def _length(headers: dict[bytes, bytes], name: bytes) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not (text.strip().isdigit() and len(text) < 20):
        raise Refusal(400, f"{name.decode().title()} must be a number of bytes")
    return int(text)
