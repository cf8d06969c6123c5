"""The command's own process. It runs no model and reads no request, so nothing should crash it."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from prometheus_client import CollectorRegistry, Counter, generate_latest

from asynctrt import AsyncTRTError, ModelError
from asynctrt.server.calls import Operations
from asynctrt.server.logs import news
from asynctrt.server.processes import front, models
from asynctrt.server.processes.children import PATIENCE, Child, listen_for_signals, next_pause
from asynctrt.server.processes.fronts import Front, SharedRegions
from asynctrt.server.processes.peer import Peer
from asynctrt.server.processes.ports import Port
from asynctrt.server.regions import Registration

logger = logging.getLogger(__name__)


class Supervisor(Operations):
    def __init__(
        self,
        count: int,
        ports: tuple[Port, Port],
        for_fronts: front.Settings,
        for_models: models.Settings,
    ) -> None:
        self._for_fronts, self._for_models = for_fronts, for_models
        self._greeting = (
            f"Listening for HTTP on {ports[0]} and gRPC on {ports[1]}, with --workers {count}"
        )
        self._fronts = [Front(ports, for_fronts) for _ in range(count)]
        self._shared = SharedRegions(self._fronts)
        self._records: dict[str, bytes] = {}
        self._on_gpus: list[Any] = []
        self._models: Child | None = None
        self._have_been_up = self._have_loaded = False
        self._fronts_to_start = count
        self._failure: AsyncTRTError | None = None
        self._is_listening, self._is_out = asyncio.Event(), asyncio.Event()
        self._is_stopping = asyncio.Event()
        self._registry = CollectorRegistry()
        self._restarts = Counter(
            "asynctrt_server_restarts",
            "Processes that ended, and were replaced.",
            ["process"],
            registry=self._registry,
        )

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT. A second signal ends the wait for requests."""
        whole, grace = anyio.CancelScope(), self._for_fronts.grace + PATIENCE
        listen_for_signals(lambda: (whole.cancel if self._is_stopping.is_set() else self._stop)())
        with whole:
            async with anyio.create_task_group() as outer:
                outer.start_soon(self._keep, "models", self._start_models)
                async with anyio.create_task_group() as inner:
                    for own in self._fronts:
                        inner.start_soon(self._keep, "front", partial(own.start, self.ask))
                    await self._is_stopping.wait()
                    inner.cancel_scope.deadline = anyio.current_time() + grace
                if self._models:
                    self._models.link.close()
                outer.cancel_scope.deadline = anyio.current_time() + grace
        if self._failure:
            raise self._failure

    def _stop(self, failure: AsyncTRTError | None = None) -> None:
        self._failure = self._failure or failure
        self._is_stopping.set()
        for own in self._fronts:
            own.stop()

    async def _keep(self, role: str, start: Callable[[], Child]) -> None:
        pause, restarts = 0.0, self._restarts.labels(role)
        while not self._is_stopping.is_set():
            began, is_its_own_fault = time.monotonic(), True
            try:
                child = start()
            except OSError as error:
                ending = f"could not start: {error}"
            else:
                ending = await child.run()
                is_its_own_fault = child.process.returncode > 0
            if role == "models":
                self._is_out.set()
            has_worked = self._have_been_up if role == "models" else self._is_listening.is_set()
            if is_its_own_fault and not has_worked:
                self._stop(AsyncTRTError(f"the {role} process {ending}"))
            if self._is_stopping.is_set():
                break
            pause = next_pause(role, pause, time.monotonic() - began)
            logger.warning("the %s process %s; starting another in %g s", role, ending, pause)
            restarts.inc()
            with anyio.move_on_after(pause):
                await self._is_stopping.wait()

    def _start_models(self) -> Child:
        fronts = [(own.memory, own.door.fileno()) for own in self._fronts]
        main = partial(models.main, self._for_models, self._records, fronts)
        self._models = Child("models", main, Peer(self.ask), sum(fronts, ()), {})
        return self._models

    # What a front asks.

    async def _send_regions(self) -> None:
        """As a change, so that it keeps its order among the others."""
        await self._shared.send_all()

    async def _outage(self) -> None:
        """Returns while there is no models' process to wait for."""
        await self._is_out.wait()

    async def _front_is_listening(self) -> None:
        self._fronts_to_start -= 1
        if not self._fronts_to_start:
            news.info("%s", self._greeting)
            self._is_listening.set()

    async def _metrics(self) -> bytes:
        return generate_latest(self._registry)

    # What the models' process asks.

    async def _models_are_up(self) -> None:
        self._have_been_up = True
        self._is_out.clear()

    async def _models_have_loaded(self, has_any: bool, failed: list[str]) -> None:
        await self._is_listening.wait()
        if has_any or self._have_loaded or self._for_models.sources.folder:
            self._have_loaded = True
            news.info(
                "%s", f"Serving, but these models did not load: {failed}" if failed else "Ready"
            )
        else:
            self._stop(ModelError("no model could be loaded"))

    async def _remember(self, name: str, record: bytes | None) -> None:
        self._records.pop(name, None)
        if record:
            self._records[name] = record

    async def _restarted(self, role: str) -> None:
        self._restarts.labels(role).inc()

    async def _cuda_regions(self, changed: list[Any] | None = None) -> list[Any]:
        self._on_gpus = self._on_gpus if changed is None else changed
        return self._on_gpus

    async def _regions(self) -> list[Registration]:
        return self._shared.registrations()

    async def _register(self, name: str, key: str, offset: int, size: int) -> None:
        await self._shared.register(name, key, offset, size)

    async def _unregister(self, name: str) -> None:
        await self._shared.unregister(name)
