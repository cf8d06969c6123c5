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
from dataclasses import dataclass
from typing import Any, TypeAlias

import anyio

from asynctrt.server import schema
from asynctrt.server.calls import Answer, Service
from asynctrt.server.jobs import start_task
from asynctrt.server.protocol import grpc_bodies, grpc_fields
from asynctrt.server.protocol.access import GONE
from asynctrt.server.protocol.grpc_calls import GrpcCall, framed
from asynctrt.server.protocol.requests import Data, Exchange
from asynctrt.server.refusals import Outage, Refusal, refusal_for

_Infer: TypeAlias = Callable[[Any, int, GrpcCall, Any], Awaitable[tuple[Exchange, Answer]]]
_Lane: TypeAlias = tuple[str, Any, Any]
"""A model, and a sequence or else a priority."""

# With this many unanswered, or this many bytes of them, a stream is not read.
_MOST_AHEAD = 1024
_MOST_BYTES_AHEAD = 128 << 20
_READ_IN_A_ROW = 64
_STOPPING = Refusal(503, "the server is stopping")
_STANDSTILL = 1.0  # Seconds with no answer.
_RESPONSE = 2  # The number of that field.
_FINAL, _NOT_FINAL = (
    grpc_bodies.with_parameters({"triton_final_response": own}) for own in (True, False)
)


class Streams:
    def __init__(self, infer: _Infer, service: Service) -> None:
        self._infer, self._service = infer, service
        self._open: set[_Stream] = set()
        self._is_stopping = False

    def stop_reading(self) -> None:
        self._is_stopping = True
        for stream in self._open:
            stream.end(_STOPPING)

    async def serve(self, call: GrpcCall) -> None:
        self._open.add(stream := _Stream(self._infer, self._service, call))
        if self._is_stopping:
            stream.end(_STOPPING)
        try:
            with stream.writing:
                await stream.write()
        finally:
            self._open.discard(stream)
            stream.cancel()
        if why := stream.why_it_ends:
            raise Refusal(why.status, why.message)


@dataclass(slots=True, eq=False)
class _Due:
    """A request that has been read, until its last answer is written."""

    size: int
    answers: list[Data] | None = None


class _Stream:
    def __init__(self, infer: _Infer, service: Service, call: GrpcCall) -> None:
        self._infer, self._service, self._call = infer, service, call
        self._lanes: dict[_Lane, deque[_Due]] = {}
        self._running: dict[_Due, asyncio.Task[None]] = {}
        self._unsent: list[Data] = []
        self._answered: list[_Due] = []
        self._ahead = self._bytes_ahead = self._bytes_unsent = 0
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self.why_it_ends: Refusal | None = None
        self.writing = anyio.CancelScope()
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(self._has_read)

    def end(self, why: Refusal) -> None:
        """Once it has answered what it has read."""
        self.why_it_ends = self.why_it_ends or why
        self._reading.cancel()

    def cancel(self) -> None:
        self._reading.remove_done_callback(self._has_read)
        for task in self._reading, *self._running.values():
            task.cancel()

    async def write(self) -> None:
        """All the answers that are ready go in one write."""
        while self._ahead or not self._reading.done():
            await self._has_news.wait()
            self._has_news.clear()
            unsent, answered = self._unsent, self._answered
            self._unsent, self._answered, self._bytes_unsent = [], [], 0
            if unsent:
                await self._call.write(unsent)
            if answered:
                self._ahead -= len(answered)
                self._bytes_ahead -= sum(own.size for own in answered)
                self._has_room.set()

    async def _read(self) -> None:
        count = 0
        while (data := await self._call.read()) is not None:
            self._ahead += 1
            self._bytes_ahead += len(data)
            task = start_task(self._answer(due := _Due(len(data)), data))
            if due.answers is None:
                self._running[due] = task
            if not (count := count + 1) % _READ_IN_A_ROW:
                await asyncio.sleep(0)
            while self._ahead >= _MOST_AHEAD or self._bytes_ahead >= _MOST_BYTES_AHEAD:
                await self._wait_for_an_answer()

    def _has_read(self, reading: asyncio.Task[None]) -> None:
        if not reading.cancelled() and isinstance(error := reading.exception(), Exception):
            refusal = refusal_for(error)
            (self._give_up if refusal.status == GONE else self.end)(refusal)
        self._has_news.set()

    async def _wait_for_an_answer(self) -> None:
        self._has_room.clear()
        with anyio.move_on_after(_STANDSTILL):
            await self._has_room.wait()
        if not self._has_room.is_set():
            with suppress(Outage):
                await self._service.ask("turn_away", [lane[:2] for lane in self._lanes])

    async def _answer(self, due: _Due, data: Data) -> None:
        lane, id_, is_in_order = None, "", True
        try:
            message = grpc_bodies.parse_inference(data)
            del data
            lane, id_ = _lane_of(message.rest), message.id
            self._lanes.setdefault(lane, deque()).append(due)
            exchange, answer = await self._infer(message, due.size, self._call, self._answer_early)
            answers = _written(exchange, answer, _FINAL)
            if answer.decoupled:
                is_in_order, own = False, exchange.form.parameters
                answers *= own.triton_enable_empty_final_response or not answer.decoupled.is_blank
        except Exception as error:
            response = schema.InferResponse(id=id_).SerializeToString()
            answers = _wrapped(refusal_for(error).message, [response, _FINAL])
            if isinstance(error, Outage):  # An answer has no status, so only the stream's can say.
                self.end(Outage())
        self._running.pop(due, None)
        due.answers = answers
        if lane is None:
            return self._release(due)
        waiting = self._lanes[lane]
        if not is_in_order:
            waiting.remove(due)
            self._release(due)
        while waiting and waiting[0].answers is not None:
            self._release(waiting.popleft())
        if not waiting:
            del self._lanes[lane]
        return None

    def _answer_early(self, exchange: Exchange, answer: Answer) -> None:
        if self._bytes_unsent > _MOST_BYTES_AHEAD:
            return self._give_up(Refusal(503, "the answers were not read"))
        return self._put(_written(exchange, answer, _NOT_FINAL))

    def _release(self, due: _Due) -> None:
        self._answered.append(due)
        self._put(due.answers or [])

    def _put(self, answers: list[Data]) -> None:
        self._unsent += answers
        self._bytes_unsent += sum(map(len, answers))
        self._has_news.set()

    def _give_up(self, why: Refusal) -> None:
        self.end(why)
        self.writing.cancel()


def _written(exchange: Exchange, answer: Answer, mark: bytes) -> list[Data]:
    error = answer.decoupled.error if answer.decoupled else ""
    return _wrapped(error, [*grpc_bodies.encode(exchange, answer), mark])


def _wrapped(error: str, response: list[Data]) -> list[Data]:
    first = schema.StreamResponse(error_message=error).SerializeToString() if error else b""
    return framed([first + grpc_fields.head(_RESPONSE, sum(map(len, response))), *response])


def _lane_of(message: Any) -> _Lane:
    own, model = message.parameters, message.model_name
    if "sequence_id" in own and (sequence := grpc_bodies.value_of(own["sequence_id"])):
        return model, sequence, None
    return model, None, grpc_bodies.value_of(own["priority"]) if "priority" in own else None
