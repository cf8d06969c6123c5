"""An instance's process. The model's code runs in its main thread, and a coroutine in one other."""

import asyncio
import functools
import importlib.util
import inspect
import json
import logging
import signal
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from asynctrt.server.logs import Logs
from asynctrt.server.processes import link
from asynctrt.server.processes.children import STOP_SIGNALS, end_with_the_parent, inherited_socket
from asynctrt.server.python import api, requests
from asynctrt.server.python.configs import ModelConfig, using_decoupled_model_transaction_policy
from asynctrt.server.python.connection import Connection
from asynctrt.server.python.responses import Sender
from asynctrt.server.refusals import Refusal

logger = logging.getLogger(__name__)

_END_OF_A_BATCH = -1


def main(logs: Logs, batches: int, calls: int) -> None:
    end_with_the_parent()
    for number in STOP_SIGNALS:  # Ctrl-C reaches it too, but it must finish what was accepted.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    logs.start()
    Connection.current = Connection(end := inherited_socket(batches), inherited_socket(calls))
    instance = _Instance()
    for tickets in link.frames(end):
        if type(first := tickets[0]) is link.Ask:
            Connection.current.answer([instance.answer(first)])
        else:
            instance.execute(tickets)


class _Instance:
    def __init__(self) -> None:
        self._connection, self._name, self._is_decoupled = Connection.current, "", False
        self._kind: Any = None
        self._model: Any = None

    def answer(self, ticket: link.Ask) -> link.Ticket:
        try:
            return link.Told(0, getattr(self, f"_{ticket.operation}")(*ticket.arguments))
        except Exception as error:
            return link.Refused(0, 400, Refusal(400, self._report(ticket.operation, error)).message)

    def execute(self, tickets: list[Any]) -> None:
        started, replies = time.perf_counter(), list[link.Ticket]()
        batch = [requests.received(ticket, self._is_decoupled) for ticket in tickets]
        senders = [request.get_response_sender() for request in batch]
        self._connection.latest = tickets[-1].number
        try:
            if inspect.iscoroutine(responses := self._model.execute(batch)):
                running = asyncio.run_coroutine_threadsafe(responses, _loop())
                if self._is_decoupled:  # As in Triton, the next batch need not wait for it.
                    running.add_done_callback(functools.partial(self._ended, senders))
                responses = None if self._is_decoupled else running.result()
            self._collect(responses, senders, replies)
        except Exception as error:
            replies += self._refusals(senders, error)
        replies.append(link.Told(_END_OF_A_BATCH, time.perf_counter() - started))
        self._connection.answer(replies)

    def _collect(self, responses: Any, senders: list[Sender], replies: list[link.Ticket]) -> None:
        if responses is None:
            return
        if self._is_decoupled:
            raise TypeError("a decoupled model's execute must return None")
        if not isinstance(responses, list | tuple) or len(responses) != len(senders):
            raise TypeError(
                f"execute must return a list of {len(senders)}, a response for each request"
            )
        for sender, response in zip(senders, responses, strict=True):
            if response is not None and sender.is_open:
                replies.append(sender.ticket(response, True))

    def _ended(self, senders: list[Sender], running: Future[Any]) -> None:
        if not running.cancelled() and (error := running.exception()):
            self._connection.answer(self._refusals(senders, error))

    def _refusals(self, senders: list[Sender], error: BaseException) -> list[link.Ticket]:
        message = self._report("execute", error)
        return [sender.refusal(500, message) for sender in senders if sender.is_open]

    def _report(self, operation: str, error: BaseException) -> str:
        where = f"{operation} of instance {self._name!r} failed"
        logger.error("%s", where, exc_info=error)
        return f"{where}: {type(error).__name__}: {error}"

    def _import(self, path: str, arguments: dict[str, str]) -> None:
        """As in Triton, its version's folder is a package, and is on the path with its parent."""
        self._connection.arguments, self._name = arguments, arguments["model_instance_name"]
        folder, version = Path(arguments["model_repository"]).absolute(), arguments["model_version"]
        sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = api
        sys.dont_write_bytecode = True
        sys.path += [str(folder), str(folder / version)]
        spec = importlib.util.spec_from_file_location(f"{version}.{Path(path).stem}", path)
        if spec is None or spec.loader is None:
            raise ImportError(f"{path} is not a Python file")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._kind = module.TritonPythonModel
        if not hasattr(self._kind, "execute"):
            raise AttributeError("TritonPythonModel has no execute")

    def _auto_complete_config(self, config: str) -> str | None:
        if not hasattr(self._kind, "auto_complete_config"):
            return None
        own = ModelConfig(config)
        return str(self._kind.auto_complete_config(own) or own)

    def _initialize(self, config: str) -> None:
        self._is_decoupled = using_decoupled_model_transaction_policy(json.loads(config))
        self._model = self._kind()
        if hasattr(self._model, "initialize"):
            self._model.initialize({"model_config": config, **self._connection.arguments})

    def _finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop
