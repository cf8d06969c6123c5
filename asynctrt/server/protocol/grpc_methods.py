"""The gRPC side: an ASGI app with every method's handler."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

from google.protobuf import json_format
from google.protobuf.wrappers_pb2 import Int32Value

from asynctrt.server import schema
from asynctrt.server.calls import Answer
from asynctrt.server.limits import Claim
from asynctrt.server.protocol import access, grpc_bodies
from asynctrt.server.protocol.asgi import Message, Receive, Send
from asynctrt.server.protocol.grpc_calls import GrpcCall, framed
from asynctrt.server.protocol.grpc_streams import Streams
from asynctrt.server.protocol.http_calls import Served
from asynctrt.server.protocol.requests import Data, Exchange
from asynctrt.server.refusals import Refusal, refusal_for

_Handler: TypeAlias = Callable[[GrpcCall], Awaitable[None]]

_SERVING, _NOT_SERVING = 1, 2
_UNLOGGED = nullcontext()
_HEALTH = "/grpc.health.v1.Health/Check"
# Each method's operation, the request's fields that it takes, and the field that its result fills.
_METHODS = {
    "ServerLive": ("live", "", "live"),
    "ServerReady": ("ready", "", "ready"),
    "ServerMetadata": ("server_metadata", "", ""),
    "ModelReady": ("model_ready", "name version", "ready"),
    "ModelMetadata": ("model_metadata", "name version", ""),
    "ModelConfig": ("config", "name version", "config"),
    "ModelStatistics": ("statistics", "name version", ""),
    "RepositoryIndex": ("index", "ready", "models"),
    "RepositoryModelLoad": ("load", "model_name parameters", ""),
    "RepositoryModelUnload": ("unload", "model_name", ""),
    "SystemSharedMemoryStatus": ("regions", "name", "regions"),
    "SystemSharedMemoryRegister": ("register", "name key offset byte_size", ""),
    "SystemSharedMemoryUnregister": ("unregister", "name", ""),
    "CudaSharedMemoryStatus": ("cuda_regions", "name", "regions"),
    "CudaSharedMemoryRegister": ("register_cuda", "name raw_handle device_id byte_size", ""),
    "CudaSharedMemoryUnregister": ("unregister_cuda", "name", ""),
}


class Methods:
    def __init__(self, served: Served) -> None:
        self._service, self._regions, self._key = served.service, served.regions, served.key
        self._limits, self._allowance = served.limits, served.allowance
        self._is_logged = served.is_logged
        self._reading: dict[asyncio.Task[None], float] = {}  # Since when each awaits its message.
        self.streams = Streams(self._infer_on_a_stream, served.service)
        own = f"/{schema.SERVICE.full_name}/"
        self._handlers: dict[str, _Handler] = {
            **{own + name: self._asking(name) for name in _METHODS},
            f"{own}ModelInfer": self._infer_once,
            f"{own}ModelStreamInfer": self.streams.serve,
            _HEALTH: self._check_health,
        }
        self._open = {_HEALTH, *(own + n for n in _METHODS if _METHODS[n][0] in access.OPEN)}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        call, path, refusal = GrpcCall(scope, receive, send, self._limits), scope["path"], None
        try:
            call.check()
            if (handler := self._handlers.get(path)) is None:
                raise Refusal(501, f"there is no method {path!r}")
            if self._key and path not in self._open:
                self._check_key(call)
            if (seconds := call.time_allowed()) is None:
                await handler(call)
            else:
                await _within(seconds, handler(call))
        except Exception as error:
            refusal = refusal_for(error).with_traceback(None)
        await call.end(refusal)

    async def _check_health(self, call: GrpcCall) -> None:
        """The reply's one field is an enumeration, which is written as this message's is."""
        await self._only_message(call, None)
        reply = Int32Value(value=_SERVING if await self._service.ask("ready") else _NOT_SERVING)
        await call.write(framed([reply.SerializeToString()]))

    async def _infer_once(self, call: GrpcCall) -> None:
        with Claim(self._allowance) as claim:
            data = await self._only_message(call, claim)
            message, size = grpc_bodies.parse_inference(data), len(data)
            del data
            with self._logged(message, call):
                claim.grow_to(size)
                exchange = grpc_bodies.decode(message, self._regions, self._limits, claim)
                answer = await exchange.run(self._service)
        await call.write(framed(grpc_bodies.encode(exchange, answer)))

    async def _infer_on_a_stream(
        self, message: grpc_bodies.Message, size: int, call: GrpcCall, more: Any
    ) -> tuple[Exchange, Answer]:
        with self._logged(message, call), Claim(self._allowance) as claim:
            claim.grow_to(size)
            exchange = grpc_bodies.decode(message, self._regions, self._limits, claim)
            return exchange, await exchange.run(self._service, partial(more, exchange))

    def _asking(self, method: str) -> _Handler:
        operation, fields, target = _METHODS[method]
        takes, gives = schema.messages_of(method)

        async def ask(call: GrpcCall) -> None:
            request = grpc_bodies.parse(await self._only_message(call, None), takes)
            arguments = [
                grpc_bodies.parameters_of(request) if n == "parameters" else getattr(request, n)
                for n in fields.split()
            ]
            with _logged(method, "", call) if self._is_logged else _UNLOGGED:
                result = await self._service.ask(operation, *arguments)
            if target == "regions":
                result = {region["name"]: region for region in result}
            reply = json_format.ParseDict({target: result} if target else result or {}, gives())
            await call.write(framed([reply.SerializeToString()]))

        return ask

    def end_the_idle(self, now: float) -> None:
        """A timer for each call would cost a tenth of it."""
        for task, since in list(self._reading.items()):
            if now - since > self._limits.idle:
                del self._reading[task]
                task.cancel()

    async def _only_message(self, call: GrpcCall, claim: Claim | None) -> Data:
        task: Any = asyncio.current_task()
        self._reading[task] = time.monotonic()
        try:
            data = await call.read(claim)
        except asyncio.CancelledError:
            if task in self._reading or task.uncancel():
                raise
            problem = f"the message did not arrive in {self._limits.idle:g} s (--idle-timeout)"
            raise Refusal(408, problem) from None
        finally:
            self._reading.pop(task, None)
        if data is None:
            raise Refusal(400, "the call has no message")
        return data

    def _check_key(self, call: GrpcCall) -> None:
        try:
            access.check_key(self._key, call.headers.get(b"authorization", b""))
        except Refusal as refusal:
            access.log(time.monotonic(), refusal.status, client=call.client)
            raise

    def _logged(self, message: grpc_bodies.Message, call: GrpcCall) -> AbstractContextManager[None]:
        if not self._is_logged:
            return _UNLOGGED
        return _logged(f"infer {message.rest.model_name}", message.id, call)


async def _within(seconds: float, work: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(seconds) as deadline:
            await work
    except TimeoutError:
        if deadline.expired():  # The client may notice first, and these are its words then.
            raise Refusal(504, "Deadline Exceeded") from None
        raise


@contextmanager
def _logged(route: str, id_: str, call: GrpcCall) -> Iterator[None]:
    started, status = time.monotonic(), access.GONE
    id_ = id_ or call.headers.get(b"x-request-id", b"").decode("latin-1")
    try:
        yield
        status = 200
    except Exception as error:
        status = (refusal := refusal_for(error)).status
        raise refusal from None
    finally:
        access.log(started, status, route=route, id=id_, client=call.client)
