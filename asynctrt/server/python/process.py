"""One instance's process, as the models' process sees it.

It has two sockets. Each frame on the first is a batch, which its main thread reads when it is free,
and all its answers come back there. A thread of its own reads the second, which has cancellations,
and the replies to its calls to other models.
"""

import asyncio
import itertools
import math
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from asynctrt import ModelError
from asynctrt.server.calls import Call, Tensor
from asynctrt.server.jobs import Models
from asynctrt.server.logs import Logs
from asynctrt.server.processes import link
from asynctrt.server.processes.children import PATIENCE, Child
from asynctrt.server.processes.tickets import TicketHandler
from asynctrt.server.python import worker
from asynctrt.server.python.queue import Pending, Queue, Rules
from asynctrt.server.refusals import Refusal
from asynctrt.server.schema import ModelConfig

_BETWEEN_CHECKS = 0.2
_SLOWER_TO_START = 10
# So that a quick model never waits for a round trip, it is sent this many seconds of full batches.
_LEAD, _MOST_AHEAD = 0.002, 16
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1"}
_NO_ARENA = memoryview(b"")


@dataclass(frozen=True)
class Setting:
    service: Models
    note_restart: Callable[[], None]
    logs: Logs
    timeout: float
    """Seconds of silence, with work in hand, after which an instance counts as hung."""


class _Calls(TicketHandler):
    last_heard = 0.0

    def send(self, ticket: link.Ticket, others: int = 0) -> None:
        if type(ticket) is link.Answered:
            self.last_heard = time.monotonic()
        super().send(ticket, others)


class Process(link.Link):
    def __init__(self, name: str, setting: Setting) -> None:
        super().__init__()
        self.name, self._setting = name, setting
        self.on_batch: Callable[[float], None] = lambda _: None
        """Called with the seconds that each took."""
        self.own = Queue(Rules(ModelConfig()))
        """The steps of its sequences."""
        self.slots: set[int] = set()
        self.batches: deque[list[Pending]] = deque()
        self.is_up = self._has_served = False
        self._open: dict[int, Pending] = {}
        self._numbers, self._asked = itertools.count(1), self._loop.create_future()
        self._last_heard, self._usual = time.monotonic(), _LEAD
        self._calls = _Calls(setting.service, _NO_ARENA, _NO_ARENA)
        self._end, theirs = socket.socketpair()
        with theirs:
            main = partial(worker.main, setting.logs, theirs.fileno())
            self._child = Child("python", main, self._calls, [theirs.fileno()], _ENVIRONMENT)
        self.ending = asyncio.create_task(self._run())

    @property
    def has_room(self) -> bool:
        return len(self.batches) <= min(_LEAD / self._usual, _MOST_AHEAD)

    async def ask(self, operation: str, *arguments: Any) -> Any:
        """Of its main thread, one at a time."""
        if self._transport is None and not self.lost.is_set():
            await self.connect(self._end)
        self._asked, self._last_heard = self._loop.create_future(), time.monotonic()
        self.write(link.frame([link.Ask(0, operation, arguments)]))
        await asyncio.wait([self._asked, self.ending], return_when=asyncio.FIRST_COMPLETED)
        if not self._asked.done():
            raise ModelError(f"instance {self.name!r} {self.ending.result()}, in {operation}")
        if type(reply := self._asked.result()) is link.Refused:
            raise ModelError(reply.message)
        return reply.result

    def serve(self, rules: Rules, on_batch: Callable[[float], None]) -> None:
        self.own, self.on_batch = Queue(rules), on_batch
        self.is_up = self._has_served = True

    def start(self, batch: list[Pending], calls: list[Call | Pending]) -> None:
        """A bare call only fills a slot, and nobody hears its answer."""
        tickets: list[link.Ticket] = []
        if not (self.batches or self._open):
            self._last_heard = time.monotonic()
        for own in calls:
            number = next(self._numbers)
            if isinstance(own, Pending):
                own.process, own.number, self._open[number] = self, number, own
                own = own.call
            own.inputs = list(map(Tensor.packed, own.inputs))
            tickets.append(link.Infer(number, replace(own, more=None) if own.more else own))
        self.batches.append(batch)
        self.write(link.frame(tickets))

    def cancel(self, pending: Pending) -> None:
        if self._open.pop(pending.number, None):
            self._calls.send(link.Cancel(pending.number))

    def received(self, ticket: link.Ticket) -> None:
        self._last_heard = time.monotonic()
        if not ticket.number:
            self._asked.set_result(ticket)
        elif type(ticket) is link.Told:
            self.batches.popleft()
            self._usual = max(ticket.result, 0.9 * self._usual, 1e-6)
            self.on_batch(ticket.result)
        elif type(ticket) is link.Early:
            if pending := self._open.get(ticket.number):
                pending.call.more(ticket.answer)
        elif pending := self._open.pop(ticket.number, None):
            if type(ticket) is link.Answered:
                pending.end(ticket.answer)
            elif type(ticket) is link.Refused:
                pending.end(Refusal(ticket.status, ticket.message))

    def unanswered(self) -> tuple[list[Pending], list[Pending]]:
        """Once it has ended: those that it had begun, and those that it had not."""
        later = [own for batch in list(self.batches)[1:] for own in batch]
        later = [own for own in later if self._open.pop(own.number, None)]
        begun, self._open = list(self._open.values()), {}
        return begun, later

    async def stop(self) -> None:
        """One that has served gets time to exit by itself, which closes its files."""
        self.is_up = False
        self.close()
        if self._transport is None:
            self._end.close()
        try:
            await asyncio.wait([self.ending], timeout=PATIENCE * self._has_served)
        finally:
            self.ending.cancel()
        await asyncio.wait([self.ending])

    async def _run(self) -> str:
        """Returns how it ended."""
        ending, limit = "", 0.0

        async def wait() -> None:
            nonlocal ending
            ending = await self._child.run()
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait)
            while self._silence() < (limit := self._limit()):
                await anyio.sleep(_BETWEEN_CHECKS)
                if self._child.process.poll() is not None:  # Its own children may hold its sockets.
                    self._calls.close()
            tasks.cancel_scope.cancel()
        self.is_up = False
        self._calls.close()
        self.close()
        return ending or f"hung for {limit:g} s (--python-timeout)"

    def _silence(self) -> float:
        is_busy = self.batches or self._open or not self._asked.done()
        since = max(self._last_heard, self._calls.last_heard)
        return time.monotonic() - since if is_busy else -math.inf

    def _limit(self) -> float:
        return self._setting.timeout * (1 if self._has_served else _SLOWER_TO_START)
