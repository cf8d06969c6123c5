"""The gRPC side: every method's handler."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import anyio
import grpc
from google.protobuf import json_format
from google.protobuf.wrappers_pb2 import Int32Value

from asynctrt.server import schema
from asynctrt.server.calls import Service
from asynctrt.server.limits import Allowance, Claim, Limits
from asynctrt.server.protocol import grpc_bodies
from asynctrt.server.protocol.grpc_streams import Streams
from asynctrt.server.protocol.grpc_waits import uninterrupted
from asynctrt.server.refusals import Refusal, refusal_for
from asynctrt.server.regions import Regions

_Handler: TypeAlias = Callable[[bytes], Awaitable[Any]]

_SERVING, _NOT_SERVING = 1, 2
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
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
    "CudaSharedMemoryStatus": ("cuda_regions", "", "regions"),
    "CudaSharedMemoryRegister": ("register_cuda", "", ""),
    "CudaSharedMemoryUnregister": ("unregister_cuda", "", ""),
}


class Methods:
    def __init__(
        self, service: Service, regions: Regions, limits: Limits, allowance: Allowance
    ) -> None:
        self._service, self._regions = service, regions
        self._limits, self._allowance = limits, allowance
        self.streams = Streams(self._infer, service, limits)

    def handlers(self) -> list[Any]:
        """Messages arrive as bytes, so that one that does not parse gets our error."""
        unary = partial(_unary, self._limits.idle)
        own = {name: unary(self._asking(name)) for name in _METHODS}
        own["ModelInfer"] = unary(self._infer_once)
        own["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self.streams.serve)
        services = {
            schema.SERVICE.full_name: own,
            "grpc.health.v1.Health": {"Check": unary(self._check_health)},
        }
        return [grpc.method_handlers_generic_handler(*service) for service in services.items()]

    async def _check_health(self, _: bytes) -> Any:
        """The reply's one field is an enumeration, which is written as this message's is."""
        return Int32Value(value=_SERVING if await self._service.ask("ready") else _NOT_SERVING)

    def _infer_once(self, data: bytes) -> Awaitable[Any]:
        return self._infer(grpc_bodies.parse(data, schema.InferRequest), len(data))

    async def _infer(self, message: Any, size: int) -> Any:
        with Claim(self._allowance) as claim:
            claim.grow_to(size)
            exchange = grpc_bodies.decode(message, self._regions, self._limits, claim)
            answer = await exchange.run(self._service)
            return grpc_bodies.encode(exchange, answer)

    def _asking(self, method: str) -> _Handler:
        operation, fields, target = _METHODS[method]
        takes, gives = schema.messages_of(method)

        async def ask(data: bytes) -> Any:
            request = grpc_bodies.parse(data, takes)
            arguments = [
                list(request.parameters) if field == "parameters" else getattr(request, field)
                for field in fields.split()
            ]
            result = await self._service.ask(operation, *arguments)
            if target == "regions":
                result = {region["name"]: region for region in result}
            return json_format.ParseDict({target: result} if target else result or {}, gives())

        return ask


def _unary(patience: float, handler: _Handler) -> Any:
    """The method is declared as a stream, or grpcio would wait for its message for ever."""

    async def handle(_: object, context: Any) -> Any:
        try:
            with anyio.move_on_after(patience) as waiting:
                data = await uninterrupted(context.read())
            if waiting.cancelled_caught:
                raise Refusal(408, f"the message did not arrive in {patience:g} s (--idle-timeout)")
            if data is grpc.aio.EOF:
                raise Refusal(400, "the call has no message")
            return (await handler(data)).SerializeToString()
        except Exception as error:
            refusal = refusal_for(error)
        code = _CODES.get(refusal.status, grpc.StatusCode.INTERNAL)
        try:
            return await context.abort(code, refusal.message)
        except grpc.aio.InternalError:  # The call has ended already, as one that is too large does.
            raise asyncio.CancelledError from None

    return grpc.stream_unary_rpc_method_handler(handle)
