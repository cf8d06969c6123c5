"""The HTTP side, as an ASGI app for asyncio."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import closing
from typing import Any, TypeAlias

import anyio

from asynctrt.server.protocol.http_calls import HttpCall, Served, headers_of
from asynctrt.server.protocol.http_routes import Reply

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]


class App:
    def __init__(self, served: Served) -> None:
        self._served = served

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
        elif scope["type"] == "http" and (reply := await self._reply(scope, receive)):
            headers = headers_of(reply) + [(b"connection", b"close")] * (reply.status == 408)
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            for piece in reply.body[:-1]:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)
            await send({"type": "http.response.body", "body": reply.body[-1]})

    async def _reply(self, scope: Message, receive: Receive) -> Reply | None:
        """None if the client has left."""
        path, root = scope["path"], scope.get("root_path")
        if root and path.startswith(f"{root}/"):
            path = path[len(root) :]
        with closing(
            HttpCall(self._served, scope["method"], path, dict(scope["headers"]), "")
        ) as call:
            has_more = True
            with anyio.move_on_after(self._served.limits.idle) as reading:
                while has_more and call.refusal is None:
                    if (message := await receive())["type"] != "http.request":
                        return None
                    call.add(message.get("body", b""))
                    has_more = message.get("more_body", False)
            if reading.cancelled_caught:
                call.time_out()
            with anyio.CancelScope() as waiting:
                watcher = asyncio.ensure_future(_cancel_on_leaving(receive, waiting))
                try:
                    return await call.reply()
                finally:
                    watcher.cancel()
        return None


async def _cancel_on_leaving(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
