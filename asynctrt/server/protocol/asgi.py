"""The HTTP side, as an ASGI app for asyncio."""

import asyncio
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

import anyio

from asynctrt.server.calls import Service
from asynctrt.server.limits import LONGEST_HEAD, Allowance, Claim, Limits
from asynctrt.server.protocol import access, http_bodies, http_routes, text_routes
from asynctrt.server.protocol.http_routes import Reply
from asynctrt.server.protocol.sites import Sites
from asynctrt.server.refusals import Refusal, refusal_for
from asynctrt.server.regions import Regions

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

_JSON_LENGTH = b"inference-header-content-length"
_ID = "asynctrt.id"
_FOR_TEXT = {"embeddings": text_routes.embeddings, "rerank": text_routes.rerank}
LONG_HEAD = f"the request's headers are over the limit of {LONGEST_HEAD:,} bytes"


class _Gone(Exception):
    """The client has left."""


class App:
    def __init__(
        self,
        service: Service,
        regions: Regions,
        limits: Limits,
        allowance: Allowance,
        sites: Sites | None = None,
        key: bytes = b"",
    ) -> None:
        self._sites, self._key, self._is_logged = sites, key, access.is_logged()
        self._service, self._regions = service, regions
        self._limits, self._allowance = limits, allowance

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
        elif scope["type"] == "http":
            started, reply = time.monotonic(), None
            try:
                reply = await self._handle(scope, receive)
            except _Gone:
                pass
            except Exception as error:
                is_openais = scope["path"].rstrip("/").endswith("/v1/embeddings")
                refuse = text_routes.refuse_as_openai if is_openais else http_routes.refuse
                reply = refuse(refusal_for(error))
            if self._is_logged:
                _log(scope, started, reply.status if reply else access.GONE)
            if reply:
                await _send(reply, send)

    async def _handle(self, scope: Message, receive: Receive) -> Reply:
        headers = dict(scope["headers"])
        if sum(map(len, headers.values())) > LONGEST_HEAD:
            raise Refusal(431, LONG_HEAD)
        if self._sites is not None:
            self._sites.check(headers)
        path, root = scope["path"], scope.get("root_path")
        if root and path.startswith(f"{root}/"):
            path = path[len(root) :]
        operation, names = http_routes.route(scope["method"], path)
        if self._key and operation not in access.OPEN:
            access.check_key(self._key, headers.get(b"authorization", b""))
        if operation in http_routes.CHANGES and b"origin" in headers:
            raise Refusal(403, "a web page may not change models or shared memory")
        if scope["method"] != "POST":  # A probe is answered under overload too.
            return await http_routes.answer(self._service, operation, names, b"")

        with Claim(self._allowance) as claim:
            with anyio.CancelScope() as waiting:
                body: bytes | None = None
                # Setting and clearing a deadline on the scope costs more.
                timer = asyncio.get_running_loop().call_later(self._limits.idle, waiting.cancel)
                try:
                    body = await self._read(headers, receive, claim)
                finally:
                    timer.cancel()
                if operation != "infer" and operation not in _FOR_TEXT:
                    return await http_routes.answer(self._service, operation, names, body)
                watcher = asyncio.ensure_future(_cancel_on_leaving(receive, waiting))
                try:
                    if operation != "infer":
                        return await _FOR_TEXT[operation](self._service, body)
                    return await self._infer(scope, names, headers, body, claim)
                finally:
                    watcher.cancel()
            if body is None:
                raise Refusal(
                    408, f"the body did not arrive in {self._limits.idle:g} s (--idle-timeout)"
                )
            raise _Gone

    async def _read(self, headers: dict[bytes, bytes], receive: Receive, claim: Claim) -> bytes:
        self._limits.check_size(_length(headers, b"content-length") or 0, "the body")
        pieces, size, has_more = [], 0, True
        while has_more:
            if (message := await receive())["type"] != "http.request":
                raise _Gone
            pieces.append(piece := message.get("body", b""))
            self._limits.check_size(size := size + len(piece), "the body")
            claim.grow_to(size)
            has_more = message.get("more_body", False)
        body = b"".join(pieces)
        if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            body = http_bodies.inflate(body, encoding, self._limits)
            claim.grow_to(len(body))
        return body

    async def _infer(
        self,
        scope: Message,
        names: tuple[str, ...],
        headers: dict[bytes, bytes],
        body: bytes,
        claim: Claim,
    ) -> Reply:
        model, version = names
        json_length = _length(headers, _JSON_LENGTH)
        regions = Regions() if b"origin" in headers else self._regions  # A web page is shown none.
        exchange = await http_bodies.decode(
            model, version, body, json_length, regions, self._limits, claim
        )
        scope[_ID] = exchange.call.id
        answer = await exchange.run(self._service)
        pieces, json_length = await http_bodies.encode(exchange, answer)
        if json_length is None:
            return Reply(200, pieces)
        return Reply(200, pieces, b"application/octet-stream", json_length)


def _log(scope: Message, started: float, status: int) -> None:
    given = dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1")
    route, client = f"{scope['method']} {scope['path']}", (scope.get("client") or [""])[0]
    access.log(started, status, route=route, id=scope.get(_ID) or given, client=client)


async def _cancel_on_leaving(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _send(reply: Reply, send: Send) -> None:
    length = sum(map(len, reply.body))
    headers = [(b"content-type", reply.content_type), (b"content-length", b"%d" % length)]
    if reply.json_length is not None:
        headers.append((_JSON_LENGTH, b"%d" % reply.json_length))
    if reply.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    elif reply.status == 408:
        headers.append((b"connection", b"close"))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    for piece in reply.body[:-1]:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": reply.body[-1]})


def _length(headers: dict[bytes, bytes], name: bytes) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not (text.strip().isdigit() and len(text) < 20):
        raise Refusal(400, f"{name.decode().title()} must be a number of bytes")
    return int(text)
