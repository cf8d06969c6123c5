"""One end of a link, which asks the other end, and runs a task for each thing that it is asked."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from asynctrt.server.processes import link
from asynctrt.server.refusals import Outage, Refusal, refusal_for
from asynctrt.server.tasks import start_task


class Peer(link.Link):
    """Each question gets exactly one reply. Once the link is lost, that is an `Outage`."""

    def __init__(self, answer: Callable[..., Awaitable[Any]]) -> None:
        super().__init__()
        self._answer, self._numbers = answer, itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._tasks: dict[int, asyncio.Task[None] | None] = {}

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
        if tasks := list(filter(None, self._tasks.values())):
            await asyncio.wait(tasks)

    def received(self, ticket: link.Ticket) -> None:
        if type(ticket) is link.Ask:
            self._begin(ticket.number, self._respond(ticket))
        elif type(ticket) is link.Cancel:
            self._cancel(ticket.number)
        else:
            self._settle(ticket.number, ticket.result if type(ticket) is link.Told else ticket)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for number in list(self._tasks):
            self._cancel(number)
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

    def _begin(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[number] = None
        task = start_task(work)
        if number in self._tasks:
            self._tasks[number] = task

    def _cancel(self, number: int) -> None:
        if task := self._tasks.get(number):
            task.cancel()  # If it has not begun, none of its code will run.
            task.add_done_callback(lambda _: self._reply(link.Refused(number, 499, "cancelled")))

    async def _respond(self, ticket: link.Ask) -> None:
        try:
            result = await self._answer(ticket.operation, *ticket.arguments)
        except Exception as error:
            self._refuse(ticket.number, error)
        else:
            self._reply(link.Told(ticket.number, result))

    def _refuse(self, number: int, error: Exception) -> None:
        refusal = refusal_for(error)
        self._reply(link.Refused(number, refusal.status, refusal.message))

    def _reply(self, reply: link.Reply) -> None:
        if reply.number in self._tasks:
            del self._tasks[reply.number]
            self._finish(reply)

    def _finish(self, reply: link.Reply) -> None:
        self.send(reply, len(self._tasks))
