"""The models' end of the link from a front, or from a Python model that calls others."""

from functools import partial

from asynctrt.server.arena import Arena, look_up
from asynctrt.server.calls import Answer
from asynctrt.server.jobs import Models, Outcome
from asynctrt.server.processes import link
from asynctrt.server.processes.peer import Peer


class TicketHandler(Peer):
    def __init__(self, service: Models, inputs: memoryview, outputs: memoryview) -> None:
        super().__init__(service.ask)
        self._service, self._inputs, self._outputs = service, inputs, Arena(outputs)

    def received(self, ticket: link.Ticket) -> None:
        if type(ticket) is link.Infer:
            number, call = ticket.number, ticket.call
            look_up(call.inputs, self._inputs)
            if call.more:
                call.more = partial(self._answer_early, number)
            try:
                self._jobs[number] = self._service.begin(call, partial(self._answered, number))
            except Exception as error:
                self._refuse(number, error)
        elif type(ticket) is link.Released:
            self._outputs.release(ticket.spots)
        else:
            super().received(ticket)

    def _answered(self, number: int, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            return self._refuse(number, outcome)
        self._outputs.put(outcome.outputs)
        return self._reply(link.Answered(number, outcome))

    def _answer_early(self, number: int, answer: Answer) -> None:
        if number in self._jobs:
            self.send(link.Early(number, answer), len(self._jobs))
