"""Inference over a gRPC stream. Its requests run side by side, and one that fails does not end it.

Answers keep their requests' order for each model, sequence and priority. One order for all would
let a sequence that waits for a place hold up the answer that leads another to give up its own.

A stream that is too far ahead is not read. If all its requests wait for places, the steps that
would free those may be among the unread, so the waiting sequences are refused.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias

import anyio
import grpc
from anyio.abc import TaskGroup

from asynctrt.server import schema
from asynctrt.server.calls import Service
from asynctrt.server.limits import Limits
from asynctrt.server.protocol import grpc_bodies
from asynctrt.server.protocol.grpc_waits import uninterrupted
from asynctrt.server.refusals import Outage, refusal_for

_Infer: TypeAlias = Callable[[Any, int], Awaitable[Any]]
_Lane: TypeAlias = tuple[str, Any, Any]
"""A model, and a sequence or else a priority."""

# With this many unanswered, or this many bytes of them, a stream is not read.
_MOST_AHEAD = 1024
_MOST_BYTES_AHEAD = 128 << 20
_STOPPING = "the server is stopping"
_STANDSTILL = 1.0  # Seconds with no answer.


class Streams:
    def __init__(self, infer: _Infer, service: Service, limits: Limits) -> None:
        self._infer, self._service, self._limits = infer, service, limits
        self._open: set[_Stream] = set()
        self._is_stopping = False

    def stop_reading(self) -> None:
        self._is_stopping = True
        for stream in self._open:
            stream.end(_STOPPING)

    async def serve(self, _: object, context: Any) -> None:
        self._open.add(stream := _Stream(self._infer, self._service, context, self._limits.idle))
        if self._is_stopping:
            stream.end(_STOPPING)
        try:
            async with anyio.create_task_group() as tasks:
                await stream.read(tasks)
        finally:
            self._open.discard(stream)
        if stream.why_it_ends:
            context.set_code(grpc.StatusCode.UNAVAILABLE)
            context.set_details(stream.why_it_ends)


class _Stream:
    def __init__(self, infer: _Infer, service: Service, context: Any, patience: float) -> None:
        self._infer, self._service = infer, service
        self._context, self._patience = context, patience
        self._last: dict[_Lane | None, asyncio.Event] = {}
        self._writing, self._has_room = asyncio.Lock(), asyncio.Event()
        self._ahead = self._bytes_ahead = 0
        self._reading, self.why_it_ends = anyio.CancelScope(), ""

    def end(self, why: str) -> None:
        """Once it has answered what it has read."""
        self.why_it_ends = self.why_it_ends or why
        self._reading.cancel()

    async def read(self, tasks: TaskGroup) -> None:
        with self._reading:
            while (data := await uninterrupted(self._context.read())) is not grpc.aio.EOF:
                self._ahead += 1
                self._bytes_ahead += len(data)
                tasks.start_soon(self._answer, data, tasks.cancel_scope)
                while self._ahead >= _MOST_AHEAD or self._bytes_ahead >= _MOST_BYTES_AHEAD:
                    await self._wait_for_an_answer()

    async def _wait_for_an_answer(self) -> None:
        self._has_room.clear()
        with anyio.move_on_after(_STANDSTILL):
            await self._has_room.wait()
        if not self._has_room.is_set():
            with suppress(Outage):
                await self._service.ask("turn_away", [lane[:2] for lane in self._last if lane])

    async def _answer(self, data: bytes, whole: anyio.CancelScope) -> None:
        reply = schema.StreamResponse()
        lane, before, sent = None, None, asyncio.Event()
        try:
            message = grpc_bodies.parse(data, schema.InferRequest)
            reply.infer_response.id = message.id
            lane = _lane_of(message)
            before, self._last[lane] = self._last.get(lane), sent
            reply.infer_response.CopyFrom(await self._infer(message, len(data)))
        except Exception as error:
            reply.error_message = refusal_for(error).message
            if isinstance(error, Outage):  # An answer has no status, so only the stream's can say.
                self.end(error.message)
        reply.infer_response.parameters["triton_final_response"].bool_param = True
        if before is not None:
            await before.wait()
        async with self._writing:
            try:
                with anyio.fail_after(self._patience):
                    await uninterrupted(self._context.write(reply.SerializeToString()))
            except (TimeoutError, grpc.aio.BaseError, asyncio.InvalidStateError):
                self.end("the answers were not read")
                whole.cancel()
        sent.set()
        if self._last.get(lane) is sent:
            del self._last[lane]
        self._ahead -= 1
        self._bytes_ahead -= len(data)
        self._has_room.set()


def _lane_of(message: Any) -> _Lane:
    own, model = message.parameters, message.model_name
    if "sequence_id" in own and (sequence := grpc_bodies.value_of(own["sequence_id"])):
        return model, sequence, None
    return model, None, grpc_bodies.value_of(own["priority"]) if "priority" in own else None
