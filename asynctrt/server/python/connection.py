"""An instance's ends of its two sockets. Any of its threads may use them."""

import itertools
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from asynctrt.server.processes import link


class Connection:
    current: "Connection"

    def __init__(self, answers: socket.socket, calls: socket.socket) -> None:
        self.arguments: dict[str, str] = {}
        self.cancelled: set[int] = set()
        self.open: set[int] = set()
        self.latest = 0
        self._answers, self._calls = answers, calls
        # A sender that is collected may send, in the midst of any other code.
        self._answering, self._calling = threading.RLock(), threading.Lock()
        self._numbers = itertools.count()
        self._listeners: dict[int, Callable[[Any], None]] = {}
        threading.Thread(target=self._listen, daemon=True).start()

    def answer(self, tickets: list[link.Ticket]) -> None:
        data = link.frame(tickets)
        with self._answering, suppress(ConnectionError):
            self._answers.sendall(data)

    def call(self, make: Callable[[int], link.Ticket], listener: Callable[[Any], None]) -> int:
        """The listener gets each ticket that answers it, in another thread."""
        data = link.frame([make(number := next(self._numbers))])
        self._listeners[number] = listener
        self._send(data)
        return number

    def replies(self, make: Callable[[int], link.Ticket]) -> tuple[int, Iterator[Any]]:
        queue = SimpleQueue[Any]()

        def read() -> Iterator[Any]:
            while type(ticket := queue.get()) is link.Early:
                yield ticket
            yield ticket

        return self.call(make, queue.put), read()

    def cancel(self, number: int) -> None:
        self._send(link.frame([link.Cancel(number)]))

    def _send(self, data: bytearray) -> None:
        with self._calling:
            self._calls.sendall(data)

    def _listen(self) -> None:
        for ticket in itertools.chain.from_iterable(link.frames(self._calls)):
            number = ticket.number
            if type(ticket) is link.Early:
                self._listeners[number](ticket)
            elif type(ticket) is not link.Cancel:
                self._listeners.pop(number)(ticket)
            elif number > self.latest or number in self.open:
                self.cancelled.add(number)
