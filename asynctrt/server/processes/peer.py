"""One end of a link, which asks the other end, and runs a job for each thing that it is asked."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from asynctrt.server.jobs import Job, job_for
from asynctrt.server.processes import link
from asynctrt.server.refusals import Outage, Refusal, refusal_for


class Peer(link.Link):
    """Each question gets exactly one reply. Once the link is lost, that is an `Outage`."""

    def __init__(self, answer: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        super().__init__()
        self._answer, self._numbers = answer, itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._jobs: dict[int, Job] = {}
        self._has_ended = asyncio.Event()

    async def ask(self, operation: str, *arguments: Any) -> Any:
        return await self._reply_to(link.Ask(next(self._numbers), operation, arguments))

    def tell(self, operation: str, *arguments: Any) -> asyncio.Future[Any]:
        """Nothing cancels it. The future is done once the other end has acted, or has gone."""
        return self._post(link.Ask(next(self._numbers), operation, arguments))

    def give_up(self) -> None:
        for number, reply in self._replies.items():
            if not reply.done():
                reply.set_result(link.Refused(number, 503, "the server stopped before it answered"))

    async def ended(self) -> None:
        """Wait until the link is lost, and nothing that it asked for still runs."""
        await self.lost.wait()
        if self._jobs:
            await self._has_ended.wait()

    def received(self, ticket: link.Ticket) -> None:
        if type(ticket) is link.Ask:
            work = self._answer(ticket.operation, *ticket.arguments)
            self._jobs[ticket.number] = job_for(work, partial(self._told, ticket.number))
        elif type(ticket) is link.Cancel:
            if job := self._jobs.get(ticket.number):
                job.cancel()
        else:
            self._settle(ticket.number, ticket.result if type(ticket) is link.Told else ticket)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for job in self._jobs.values():
            job.cancel()
        for number in list(self._replies):
            self._settle(number, Outage)

    def _post(self, ticket: link.Infer | link.Ask) -> asyncio.Future[Any]:
        reply = self._loop.create_future()
        if self._transport is None:
            reply.set_result(Outage)
        else:
            self.send(ticket, len(self._replies))
            self._replies[ticket.number] = reply
        return reply

    async def _reply_to(self, ticket: link.Infer | link.Ask) -> Any:
        try:
            result = await self._post(ticket)
        except asyncio.CancelledError:
            self.send(link.Cancel(ticket.number))
            raise
        if type(result) is link.Refused:
            raise Refusal(result.status, result.message)
        if result is Outage:
            raise Outage
        return result

    def _settle(self, number: int, result: Any) -> None:
        if not (reply := self._replies.pop(number)).done():
            reply.set_result(result)

    def _told(self, number: int, result: Any) -> None:
        if isinstance(result, Exception):
            return self._refuse(number, result)
        return self._reply(link.Told(number, result))

    def _refuse(self, number: int, error: Exception) -> None:
        refusal = refusal_for(error)
        self._reply(link.Refused(number, refusal.status, refusal.message))

    def _reply(self, reply: link.Reply) -> None:
        self._jobs.pop(reply.number, None)
        self.send(reply, len(self._jobs))
        if self._transport is None and not self._jobs:
            self._has_ended.set()
