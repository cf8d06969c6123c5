"""A request to a Python model, or from one to another model."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from asynctrt.server.calls import Call, Step
from asynctrt.server.processes import link
from asynctrt.server.python import tensors
from asynctrt.server.python.connection import Connection
from asynctrt.server.python.errors import TritonModelException
from asynctrt.server.python.responses import InferenceResponse, Sender, parameters_of, response_for
from asynctrt.server.python.tensors import Tensor

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 2


class PreferredMemory(NamedTuple):
    """It has no effect."""

    preferred_memory_type: int = TRITONSERVER_MEMORY_CPU
    preferred_device_id: int = 0


class _Trace:
    def get_context(self) -> None:
        """As with tracing off."""


class Responses:
    """A decoupled model's. The last may be empty."""

    def __init__(self, number: int, tickets: Iterator[Any]) -> None:
        self._number, self._tickets = number, tickets

    def __iter__(self) -> "Responses":
        return self

    def __next__(self) -> InferenceResponse:
        return response_for(next(self._tickets))

    def cancel(self) -> None:
        Connection.current.cancel(self._number)


class InferenceRequest:
    __slots__ = ("_call", "_flags", "_inputs", "_sender", "_sequence", "_timeout")

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: object = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        self._inputs, self._flags, self._timeout = list(inputs), flags, timeout
        self._sequence = correlation_id if isinstance(correlation_id, str) else int(correlation_id)
        self._sender: Sender | None = None
        version, outputs = int(model_version), dict.fromkeys(map(str, requested_output_names), 0)
        self._call = Call(
            str(model_name), str(version) * (version > 0), [], outputs, id=str(request_id)
        )
        if own := parameters_of(parameters):
            self._call.parameters = json.dumps(own).encode()

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._call.id

    def correlation_id(self) -> int | str:
        return self._sequence

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        """In microseconds."""
        return self._timeout

    def parameters(self) -> str:
        return self._call.parameters.decode() or "{}"

    def requested_output_names(self) -> set[str]:
        return set(self._call.outputs)

    def trace(self) -> _Trace:
        return _Trace()

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def get_response_sender(self) -> Sender:
        if self._sender is None:
            raise TritonModelException("only a request that execute was given has a sender")
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        if flags != TRITONSERVER_REQUEST_RELEASE_ALL:
            raise TritonModelException("a request cannot be rescheduled")

    def exec(self, decoupled: bool = False) -> Any:
        responses = Responses(*Connection.current.replies(partial(self._ticket, decoupled)))
        return responses if decoupled else next(responses)

    async def async_exec(self, decoupled: bool = False) -> Any:
        if decoupled:
            return self.exec(decoupled=True)
        reply = asyncio.get_running_loop().create_future()
        number = Connection.current.call(partial(self._ticket, False), partial(_settle, reply))
        try:
            return response_for(await reply)
        except asyncio.CancelledError:
            Connection.current.cancel(number)
            raise

    def _ticket(self, decoupled: bool, number: int) -> link.Ticket:
        flags, own = self._flags, self._call
        call = Call(own.model, own.version, list(map(tensors.to_send, self._inputs)), own.outputs)
        call.id, call.parameters, call.more = own.id, own.parameters, bool(decoupled)
        call.deadline = time.monotonic() + self._timeout / 1e6 if self._timeout else None
        if self._sequence:
            call.step = Step(self._sequence, bool(flags & 1), bool(flags & 2))
        return link.Infer(number, call)


def received(ticket: link.Infer, is_decoupled: bool) -> InferenceRequest:
    request, call = object.__new__(InferenceRequest), ticket.call
    step, left = call.step, call.time_left()
    request._call, request._inputs = call, list(map(tensors.received, call.inputs))
    request._sequence, request._flags = (
        (step.sequence, step.start + 2 * step.end) if step else (0, 0)
    )
    request._timeout = 0 if left is None else max(round(left * 1e6), 1)
    request._sender = Sender(ticket.number, call, is_decoupled)
    return request


def _settle(reply: asyncio.Future[Any], ticket: Any) -> None:
    def settle() -> None:
        if not reply.done():
            reply.set_result(ticket)

    with suppress(RuntimeError):  # Its loop has closed.
        reply.get_loop().call_soon_threadsafe(settle)
