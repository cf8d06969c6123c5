"""The gRPC side: every method's handler."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import anyio
import grpc
from google.protobuf import json_format
from google.protobuf.wrappers_pb2 import Int32Value

from asynctrt.server import schema
from asynctrt.server.calls import Answer
from asynctrt.server.limits import Claim
from asynctrt.server.protocol import access, grpc_bodies
from asynctrt.server.protocol.grpc_streams import Streams
from asynctrt.server.protocol.grpc_waits import uninterrupted
from asynctrt.server.protocol.http_calls import Served
from asynctrt.server.protocol.requests import Exchange
from asynctrt.server.refusals import Refusal, refusal_for

_Handler: TypeAlias = Callable[[bytes, Any], Awaitable[Any]]

_SERVING, _NOT_SERVING = 1, 2
_UNLOGGED = nullcontext()
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    499: grpc.StatusCode.CANCELLED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
    507: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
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
        self.streams = Streams(self._infer, served.service, served.limits)

    def handlers(self) -> list[Any]:
        """Messages arrive as bytes, so that one that does not parse gets our error."""
        own = {
            name: self._unary(self._asking(name), is_open=operation in access.OPEN)
            for name, (operation, *_) in _METHODS.items()
        }
        own["ModelInfer"] = self._unary(self._infer_once)
        own["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        health = {"Check": self._unary(self._check_health, is_open=True)}
        services = {schema.SERVICE.full_name: own, "grpc.health.v1.Health": health}
        return [grpc.method_handlers_generic_handler(*service) for service in services.items()]

    async def _check_health(self, _: bytes, context: Any) -> Any:
        """The reply's one field is an enumeration, which is written as this message's is."""
        return Int32Value(value=_SERVING if await self._service.ask("ready") else _NOT_SERVING)

    async def _stream(self, _: object, context: Any) -> None:
        try:
            self._check_key(context)
        except Refusal as refusal:
            await _abort(context, refusal)
        await self.streams.serve(context)

    async def _infer_once(self, data: bytes, context: Any) -> Any:
        message = grpc_bodies.parse(data, schema.InferRequest)
        return grpc_bodies.encode(*await self._infer(message, len(data), context, None))

    async def _infer(
        self, message: Any, size: int, context: Any, more: Any
    ) -> tuple[Exchange, Answer]:
        route = f"infer {message.model_name}"
        with self._logged(route, message.id, context), Claim(self._allowance) as claim:
            claim.grow_to(size)
            exchange = grpc_bodies.decode(message, self._regions, self._limits, claim)
            return exchange, await exchange.run(self._service, more and partial(more, exchange))

    def _asking(self, method: str) -> _Handler:
        operation, fields, target = _METHODS[method]
        takes, gives = schema.messages_of(method)

        async def ask(data: bytes, context: Any) -> Any:
            request = grpc_bodies.parse(data, takes)
            arguments = [
                grpc_bodies.parameters_of(request) if n == "parameters" else getattr(request, n)
                for n in fields.split()
            ]
            with self._logged(method, "", context):
                result = await self._service.ask(operation, *arguments)
            if target == "regions":
                result = {region["name"]: region for region in result}
            return json_format.ParseDict({target: result} if target else result or {}, gives())

        return ask

    def _unary(self, handler: _Handler, *, is_open: bool = False) -> Any:
        """The method is declared as a stream, or grpcio would wait for its message for ever."""
        patience = self._limits.idle

        async def handle(_: object, context: Any) -> Any:
            try:
                if not is_open:
                    self._check_key(context)
                with anyio.move_on_after(patience) as waiting:
                    data = await uninterrupted(context.read())
                if waiting.cancelled_caught:
                    raise Refusal(
                        408, f"the message did not arrive in {patience:g} s (--idle-timeout)"
                    )
                if data is grpc.aio.EOF:
                    raise Refusal(400, "the call has no message")
                return (await handler(data, context)).SerializeToString()
            except Exception as error:
                refusal = refusal_for(error)
            return await _abort(context, refusal)

        return grpc.stream_unary_rpc_method_handler(handle)

    def _check_key(self, context: Any) -> None:
        if self._key:
            try:
                access.check_key(self._key, _header(context, "authorization").encode())
            except Refusal as refusal:
                access.log(time.monotonic(), refusal.status, client=context.peer())
                raise

    def _logged(self, route: str, id_: str, context: Any) -> AbstractContextManager[None]:
        return _logged(route, id_, context) if self._is_logged else _UNLOGGED


@contextmanager
def _logged(route: str, id_: str, context: Any) -> Iterator[None]:
    started, status, client = time.monotonic(), access.GONE, context.peer()
    id_ = id_ or _header(context, "x-request-id")
    try:
        yield
        status = 200
    except Exception as error:
        status = (refusal := refusal_for(error)).status
        raise refusal from None
    finally:
        access.log(started, status, route=route, id=id_, client=client)


def _header(context: Any, name: str) -> str:
    return next((value for key, value in context.invocation_metadata() if key == name), "")


async def _abort(context: Any, refusal: Refusal) -> None:
    try:
        await context.abort(_CODES.get(refusal.status, grpc.StatusCode.INTERNAL), refusal.message)
    except grpc.aio.InternalError:  # The call has ended already, as one that is too large does.
        raise asyncio.CancelledError from None
