"""The socket between two of the processes. One turn of the loop's tickets go together."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias, cast

import msgspec
from msgspec import Struct
from typing_extensions import Self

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


class Early(_Ticket):
    """One of a decoupled model's answers. The reply is still to come."""

    answer: Answer


class Told(_Ticket):
    result: Any


class Refused(_Ticket):
    status: int
    message: str


class Released(_Ticket):
    """The front has copied an answer out of the arena."""

    spots: list[tuple[int, int]]


Reply: TypeAlias = Answered | Told | Refused
Ticket: TypeAlias = Infer | Ask | Cancel | Released | Early | Reply

_PREFIX, _FEW, _BUFFER = 8, 4, 1 << 16
_encode, _decode = (
    msgspec.msgpack.Encoder().encode_into,
    msgspec.msgpack.Decoder(list[Ticket]).decode,
)


def frame(tickets: list[Ticket]) -> bytearray:
    _encode(tickets, data := bytearray(_PREFIX), _PREFIX)
    data[:_PREFIX] = (len(data) - _PREFIX).to_bytes(_PREFIX, "little")
    return data


def frames(end: socket.socket) -> Iterator[list[Ticket]]:
    """For a thread that blocks. They end with the link."""
    with end.makefile("rb", _BUFFER) as file, suppress(ConnectionError):
        while size := int.from_bytes(file.read(_PREFIX), "little"):
            if len(data := file.read(size)) == size:
                yield _decode(data)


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
        if len(self._outgoing) > 1:
            return
        if others < _FEW:
            self._flush()
        else:
            self._loop.call_soon(self._flush)

    async def connect(self, end: socket.socket) -> Self:
        await self._loop.create_unix_connection(lambda: self, sock=end)
        return self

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

    def write(self, data: bytearray) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)

    def _flush(self) -> None:
        tickets, self._outgoing = self._outgoing, []
        if tickets:
            self.write(frame(tickets))
