"""A Python model's responses, and the way back for them."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from asynctrt.server.calls import Answer, Call, Decoupled
from asynctrt.server.processes import link
from asynctrt.server.python import tensors
from asynctrt.server.python.connection import Connection
from asynctrt.server.python.errors import TritonError, TritonModelException, error_for, status_of
from asynctrt.server.python.tensors import Tensor
from asynctrt.server.refusals import Refusal

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = (),
        error: TritonError | None = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        self._tensors, self._parameters = list(output_tensors or ()), parameters_of(parameters)
        self._error = (
            error if error is None or isinstance(error, TritonError) else TritonError(error)
        )
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"output_tensors must be Tensors, not {type(tensor).__name__}")

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})


class Sender:
    """One request's. It gives exactly one reply, even if the model forgets to."""

    __slots__ = ("_is_decoupled", "_number", "_wanted", "is_open")

    def __init__(self, number: int, call: Call, is_decoupled: bool) -> None:
        self._number, self._wanted, self._is_decoupled = number, call.outputs, is_decoupled
        self.is_open = True
        Connection.current.open.add(number)

    def __del__(self) -> None:
        if self.is_open:
            Connection.current.answer([self.refusal(500, "the model never gave its last response")])

    def is_cancelled(self) -> bool:
        return self._number in Connection.current.cancelled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        is_final = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if response is None and not is_final:
            raise TritonModelException("send needs a response, or the final flag")
        if response is None and not self._is_decoupled:
            return  # Its one response was its last. If there was none, `__del__` says so.
        if not self.is_open:
            raise TritonModelException("the request's last response has been sent already")
        Connection.current.answer([self.ticket(response, is_final or not self._is_decoupled)])

    def ticket(self, response: InferenceResponse | None, is_final: bool) -> link.Ticket:
        if response is None:
            answer = Answer("", [], Decoupled(is_blank=True))
        elif not isinstance(response, InferenceResponse):
            raise TypeError(
                f"a response must be an InferenceResponse, not {type(response).__name__}"
            )
        elif (error := response._error) is None:
            wanted = (own for own in response._tensors if own._name in self._wanted)
            kind = Decoupled() if self._is_decoupled else None
            answer = Answer("", list(map(tensors.to_send, wanted)), kind, response._parameters)
        elif is_final:
            return self.refusal(status_of(error), error.message())
        else:
            answer = Answer("", [], Decoupled(Refusal(500, error.message() or "error").message))
        if not is_final:
            return link.Early(self._number, answer)
        self._close()
        return link.Answered(self._number, answer)

    def refusal(self, status: int, message: str) -> link.Ticket:
        self._close()
        return link.Refused(self._number, status, Refusal(status, message).message)

    def _close(self) -> None:
        self.is_open = False
        Connection.current.open.discard(self._number)
        Connection.current.cancelled.discard(self._number)


def response_for(ticket: Any) -> InferenceResponse:
    if type(ticket) is link.Refused:
        return InferenceResponse(error=error_for(ticket.status, ticket.message))
    answer = ticket.answer
    error = (
        TritonError(answer.decoupled.error) if answer.decoupled and answer.decoupled.error else None
    )
    return InferenceResponse(map(tensors.received, answer.outputs), error, answer.parameters)


def parameters_of(given: Mapping[str, Any] | str | None) -> dict[str, Any] | None:
    if not given:
        return None
    try:
        found = json.loads(given) if isinstance(given, str) else dict(given)
        msgspec.json.encode(found)
        return msgspec.convert(found, dict[str, bool | _Int64 | str])
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise TritonModelException(
            f"parameters are names with a bool, int or str: {error}"
        ) from None
