"""Inference over a gRPC stream. Its requests run side by side, and one that fails does not end it.

Answers keep their requests' order for each model, sequence and priority. One order for all would
let a sequence that waits for a place hold up the answer that leads another to give up its own. A
decoupled model's answers go as they come.

A stream that is too far ahead is not read. If all its requests wait for places, the steps that
would free those may be among the unread, so the waiting sequences are refused.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import anyio
import grpc
from anyio.abc import TaskGroup

from asynctrt.server import schema
from asynctrt.server.calls import Answer, Service
from asynctrt.server.limits import Limits
from asynctrt.server.protocol import grpc_bodies
from asynctrt.server.protocol.grpc_waits import uninterrupted
from asynctrt.server.protocol.requests import Exchange
from asynctrt.server.refusals import Outage, refusal_for

_Infer: TypeAlias = Callable[[Any, int, Any, Any], Awaitable[tuple[Exchange, Answer]]]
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

    async def serve(self, context: Any) -> None:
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
        self._ahead = self._bytes_ahead = self._bytes_unsent = 0
        self._unsent: deque[bytes] = deque()
        self._flushing: asyncio.Task[None] | None = None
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
                tasks.start_soon(self._answer, data, tasks)
                while self._ahead >= _MOST_AHEAD or self._bytes_ahead >= _MOST_BYTES_AHEAD:
                    await self._wait_for_an_answer()

    async def _wait_for_an_answer(self) -> None:
        self._has_room.clear()
        with anyio.move_on_after(_STANDSTILL):
            await self._has_room.wait()
        if not self._has_room.is_set():
            with suppress(Outage):
                await self._service.ask("turn_away", [lane[:2] for lane in self._last if lane])

    async def _answer(self, data: bytes, tasks: TaskGroup) -> None:
        reply = schema.StreamResponse()
        lane, before, sent = None, None, asyncio.Event()
        try:
            message = grpc_bodies.parse(data, schema.InferRequest)
            reply.infer_response.id = message.id
            lane = _lane_of(message)
            before, self._last[lane] = self._last.get(lane), sent
            more = partial(self._answer_early, tasks)
            exchange, answer = await self._infer(message, len(data), self._context, more)
            reply = _reply_for(exchange, answer)
            if answer.decoupled:
                before, is_wanted = None, exchange.parameters.triton_enable_empty_final_response
                reply = None if answer.decoupled.is_blank and not is_wanted else reply
        except Exception as error:
            reply.error_message = refusal_for(error).message
            if isinstance(error, Outage):  # An answer has no status, so only the stream's can say.
                self.end(error.message)
        if before is not None:
            await before.wait()
        if reply is not None:
            self._put(reply, is_final=True)
        await self._flush(tasks)
        sent.set()
        if self._last.get(lane) is sent:
            del self._last[lane]
        self._ahead -= 1
        self._bytes_ahead -= len(data)
        self._has_room.set()

    def _answer_early(self, tasks: TaskGroup, exchange: Exchange, answer: Answer) -> None:
        if self._bytes_unsent > _MOST_BYTES_AHEAD:
            return self._give_up(tasks)
        if self._flushing is None or self._flushing.done():  # A task group starts none from here.
            self._flushing = asyncio.create_task(self._flush(tasks))
        return self._put(_reply_for(exchange, answer), is_final=False)

    def _put(self, reply: Any, *, is_final: bool) -> None:
        reply.infer_response.parameters["triton_final_response"].bool_param = is_final
        self._unsent.append(data := reply.SerializeToString())
        self._bytes_unsent += len(data)

    async def _flush(self, tasks: TaskGroup) -> None:
        async with self._writing:
            try:
                while self._unsent:
                    self._bytes_unsent -= len(data := self._unsent.popleft())
                    with anyio.fail_after(self._patience):
                        await uninterrupted(self._context.write(data))
            except (TimeoutError, grpc.aio.BaseError, asyncio.InvalidStateError):
                self._unsent.clear()
                self._give_up(tasks)

    def _give_up(self, tasks: TaskGroup) -> None:
        self.end("the answers were not read")
        tasks.cancel_scope.cancel()


def _reply_for(exchange: Exchange, answer: Answer) -> Any:
    error = answer.decoupled.error if answer.decoupled else ""
    response = grpc_bodies.encode(exchange, answer)
    return schema.StreamResponse(error_message=error, infer_response=response)


def _lane_of(message: Any) -> _Lane:
    own, model = message.parameters, message.model_name
    if "sequence_id" in own and (sequence := grpc_bodies.value_of(own["sequence_id"])):
        return model, sequence, None
    return model, None, grpc_bodies.value_of(own["priority"]) if "priority" in own else None
