"""The socket between two of the processes. One turn of the loop's tickets go together."""

import asyncio
from typing import Any, TypeAlias, cast

import msgspec
from msgspec import Struct

from asynctrt.server.calls import Answer, Call


class _Ticket(Struct, array_like=True, tag=True, gc=False):
    number: int


class Infer(_Ticket):
    call: Call


class Ask(_Ticket):
    operation: str
    arguments: tuple[Any, ...]


class Cancel(_Ticket):
    """The request still gets exactly one reply, which frees its inputs' room."""


class Answered(_Ticket):
    answer: Answer
    expects_more: bool = False


class Told(_Ticket):
    result: Any


class Refused(_Ticket):
    status: int
    message: str


class Released(_Ticket):
    """The front has copied an answer out of the arena."""

    spots: list[tuple[int, int]]


Reply: TypeAlias = Answered | Told | Refused
Ticket: TypeAlias = Infer | Ask | Cancel | Released | Reply

_PREFIX, _FEW = 8, 4
_encode, _decode = (
    msgspec.msgpack.Encoder().encode_into,
    msgspec.msgpack.Decoder(list[Ticket]).decode,
)


class Link(asyncio.Protocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._outgoing: list[Ticket] = []
        self._incoming = bytearray()
        self._transport: asyncio.Transport | None = None
        self.lost = asyncio.Event()

    def received(self, ticket: Ticket) -> None:
        raise NotImplementedError

    def send(self, ticket: Ticket, others: int = 0) -> None:
        """With few `others` under way, there is little to gain by waiting for their tickets."""
        self._outgoing.append(ticket)
        if others < _FEW:
            self._flush()
        elif len(self._outgoing) == 1:
            self._loop.call_soon(self._flush)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.lost.set()

    def data_received(self, data: bytes) -> None:
        incoming = self._incoming
        incoming += data
        while len(incoming) >= (end := _PREFIX + int.from_bytes(incoming[:_PREFIX], "little")):
            tickets = _decode(incoming[_PREFIX:end])
            del incoming[:end]
            for ticket in tickets:
                self.received(ticket)

    def _flush(self) -> None:
        tickets, self._outgoing, frame = self._outgoing, [], bytearray(_PREFIX)
        if tickets and self._transport is not None and not self._transport.is_closing():
            _encode(tickets, frame, _PREFIX)
            frame[:_PREFIX] = (len(frame) - _PREFIX).to_bytes(_PREFIX, "little")
            self._transport.write(frame)
