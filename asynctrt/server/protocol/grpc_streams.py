"""Inference over a gRPC stream. Its requests run side by side, and one that fails does not end it.

Answers keep their requests' order for each model, sequence and priority. One order for all would
let a sequence that waits for a place hold up the answer that leads another to give up its own.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeAlias

import anyio
import grpc
from anyio.abc import TaskGroup

from asynctrt.server import schema
from asynctrt.server.limits import Limits
from asynctrt.server.protocol import grpc_bodies
from asynctrt.server.protocol.grpc_waits import uninterrupted
from asynctrt.server.refusals import refusal_for

_Infer: TypeAlias = Callable[[Any, int], Awaitable[Any]]

# With this many unanswered, or this many bytes of them, a stream is not read.
_MOST_AHEAD = 1024
_MOST_BYTES_AHEAD = 128 << 20


class Streams:
    def __init__(self, infer: _Infer, limits: Limits) -> None:
        self._infer, self._limits = infer, limits
        self._readers: set[anyio.CancelScope] = set()
        self._is_stopping = False

    def stop_reading(self) -> None:
        """Each stream ends once it has answered what it has read."""
        self._is_stopping = True
        for reader in self._readers:
            reader.cancel()

    async def serve(self, _: object, context: Any) -> None:
        stream = _Stream(self._infer, context, self._limits.idle)
        async with anyio.create_task_group() as tasks:
            with anyio.CancelScope() as reader:
                self._readers.add(reader)
                try:
                    if not self._is_stopping:
                        await stream.read(tasks)
                finally:
                    self._readers.discard(reader)
        if stream.is_stalled or self._is_stopping:
            why = "the answers were not read" if stream.is_stalled else "the server is stopping"
            context.set_code(grpc.StatusCode.UNAVAILABLE)
            context.set_details(why)


class _Stream:
    def __init__(self, infer: _Infer, context: Any, patience: float) -> None:
        self._infer, self._context, self._patience = infer, context, patience
        self._last: dict[Hashable, asyncio.Event] = {}
        self._writing, self._has_room = asyncio.Lock(), asyncio.Event()
        self._ahead = self._bytes_ahead = 0
        self.is_stalled = False

    async def read(self, tasks: TaskGroup) -> None:
        while (data := await uninterrupted(self._context.read())) is not grpc.aio.EOF:
            self._ahead += 1
            self._bytes_ahead += len(data)
            tasks.start_soon(self._answer, data, tasks.cancel_scope)
            while self._ahead >= _MOST_AHEAD or self._bytes_ahead >= _MOST_BYTES_AHEAD:
                self._has_room.clear()
                await self._has_room.wait()

    async def _answer(self, data: bytes, whole: anyio.CancelScope) -> None:
        reply = schema.StreamResponse()
        line, before, sent = None, None, asyncio.Event()
        try:
            message = grpc_bodies.parse(data, schema.InferRequest)
            reply.infer_response.id = message.id
            line = _line_of(message)
            before, self._last[line] = self._last.get(line), sent
            reply.infer_response.CopyFrom(await self._infer(message, len(data)))
        except Exception as error:
            reply.error_message = refusal_for(error).message
        reply.infer_response.parameters["triton_final_response"].bool_param = True
        if before is not None:
            await before.wait()
        async with self._writing:
            try:
                with anyio.fail_after(self._patience):
                    await uninterrupted(self._context.write(reply.SerializeToString()))
            except (TimeoutError, grpc.aio.BaseError, asyncio.InvalidStateError):
                self.is_stalled = True
                whole.cancel()
        sent.set()
        if self._last.get(line) is sent:
            del self._last[line]
        self._ahead -= 1
        self._bytes_ahead -= len(data)
        self._has_room.set()


def _line_of(message: Any) -> Hashable:
    own = message.parameters
    name = "sequence_id" if "sequence_id" in own else "priority"
    return message.model_name, name, own[name].SerializeToString() if name in own else None
