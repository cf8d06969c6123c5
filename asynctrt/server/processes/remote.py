"""The `Service`, as a front sees it: over a link to the models' process, while there is one."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from asynctrt.server.arena import Arena, Spot, look_up
from asynctrt.server.calls import Answer, Call
from asynctrt.server.processes import link
from asynctrt.server.processes.peer import Peer
from asynctrt.server.refusals import Outage

_DURING_AN_OUTAGE = {"ready": False, "model_ready": False, "metrics": b""}


class Remote:
    def __init__(self, supervisor: Peer, inputs: Arena, outputs: memoryview) -> None:
        self._supervisor, self._inputs, self._outputs = supervisor, inputs, outputs
        self._link = _ModelsLink(self._greeted, inputs, outputs)  # With no socket, it refuses all.
        self._next = self._link
        self.has_linked = asyncio.Event()

    async def keep_linked(self, door: socket.socket) -> None:
        """The far end waits in the door until a models' process takes it, and greets us."""
        while True:
            ours, theirs = socket.socketpair()
            self._next = _ModelsLink(self._greeted, self._inputs, self._outputs)
            await self._next.connect(ours)
            try:
                socket.send_fds(door, [b"."], [theirs.fileno()])
            except ConnectionError:  # The supervisor has gone.
                return
            finally:
                theirs.close()
            await self._next.lost.wait()

    def infer(self, call: Call) -> Coroutine[Any, Any, Answer]:
        return self._link.infer(call)

    async def ask(self, operation: str, *arguments: Any) -> Any:
        if operation == "live":  # The supervisor mends all but a process that never answers.
            with suppress(Outage):
                await self._link.ask(operation)
            return True
        try:
            result = await self._link.ask(operation, *arguments)
        except Outage:
            if (result := _DURING_AN_OUTAGE.get(operation)) is None:
                raise
        return result + await self._supervisor.ask(operation) if operation == "metrics" else result

    def give_up(self) -> None:
        self._link.give_up()

    async def _greeted(self, _: str) -> None:
        self._link = self._next
        self.has_linked.set()


class _ModelsLink(Peer):
    def __init__(
        self,
        answer: Callable[..., Coroutine[Any, Any, Any]],
        inputs: Arena,
        outputs: memoryview,
    ) -> None:
        super().__init__(answer)
        self._inputs, self._outputs = inputs, outputs
        self._held: dict[int, list[Spot]] = {}
        self._more: dict[int, Callable[[Answer], None]] = {}

    async def infer(self, call: Call) -> Answer:
        if self._transport is None:
            raise Outage
        number = next(self._numbers)
        if spots := self._inputs.put(call.inputs):
            self._held[number] = spots
        if call.more:
            self._more[number], call.more = call.more, True
        try:
            return await self._reply_to(link.Infer(number, call))  # type: ignore[no-any-return]
        finally:
            self._more.pop(number, None)

    def received(self, ticket: link.Ticket) -> None:
        if type(ticket) is link.Early:
            return more(ticket.answer) if (more := self._more.get(ticket.number)) else None
        if type(ticket) is not link.Answered:
            return super().received(ticket)
        if spots := look_up(ticket.answer.outputs, self._outputs):
            for tensor in ticket.answer.outputs:
                tensor.data = bytes(tensor.data)
            self.send(link.Released(ticket.number, spots))
        return self._settle(ticket.number, ticket.answer)

    def _settle(self, number: int, result: Any) -> None:
        # The GPU may still read a cancelled request's inputs, but only for rows that it drops.
        if spots := self._held.pop(number, None):
            self._inputs.release(spots)
        Peer._settle(self, number, result)
