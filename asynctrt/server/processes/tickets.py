"""The models' end of the link from a front, or from a Python model that calls others."""

from collections.abc import Coroutine
from functools import partial
from typing import Any

from asynctrt.server.calls import Answer, Call, Service
from asynctrt.server.processes import link
from asynctrt.server.processes.arena import Arena, look_up
from asynctrt.server.processes.peer import Peer
from asynctrt.server.processes.spinner import SingleClient


class TicketHandler(Peer):
    def __init__(
        self, service: Service, inputs: memoryview, outputs: memoryview, single_client: SingleClient
    ) -> None:
        super().__init__(service.ask)
        self._service, self._inputs, self._outputs = service, inputs, Arena(outputs)
        self._single_client = single_client

    def received(self, ticket: link.Ticket) -> None:
        if type(ticket) is link.Infer:
            self._begin(ticket.number, self._infer(ticket.number, ticket.call))
        elif type(ticket) is link.Released:
            self._outputs.release(ticket.spots)
        else:
            super().received(ticket)

    async def _infer(self, number: int, call: Call) -> None:
        try:
            look_up(call.inputs, self._inputs)
            if call.more:
                call.more = partial(self._answer_early, number)
            answer = await self._service.infer(call)
        except Exception as error:
            self._refuse(number, error)
        else:
            self._outputs.put(answer.outputs)
            self._reply(link.Answered(number, answer))

    def _answer_early(self, number: int, answer: Answer) -> None:
        if number in self._tasks:
            self.send(link.Early(number, answer), len(self._tasks))

    def _begin(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        self._single_client.began()
        Peer._begin(self, number, work)

    def _finish(self, reply: link.Reply) -> None:
        if self._single_client.ended() and type(reply) is link.Answered:
            reply.expects_more = True
        self.send(reply, len(self._tasks))
