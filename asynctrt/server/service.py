"""What each of the protocol's routes does, in the process that has the pools."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib import metadata
from typing import Any, Protocol

from asynctrt.server.calls import Answer, Call, Operations
from asynctrt.server.cuda_regions import CudaRegions
from asynctrt.server.jobs import Done, Job, answer_of, job_for
from asynctrt.server.metrics import CustomMetrics, report
from asynctrt.server.models import reports
from asynctrt.server.models.catalog import Catalog
from asynctrt.server.models.sequences import Sequences
from asynctrt.server.models.served import ServedModel
from asynctrt.server.refusals import Refusal

_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration"),
    *("parameters", "schedule_policy", "sequence", "statistics"),
)


class Loader(Protocol):
    async def load(self, name: str, config: str) -> None: ...

    async def unload(self, name: str) -> None: ...


class LocalService(Operations):
    """These are `Models`. `shared` asks the keeper of the regions. Without it or a `loader`, their
    routes are refused.
    """

    def __init__(
        self,
        catalog: Catalog,
        idle: float,
        loader: Loader | None = None,
        shared: Callable[..., Awaitable[Any]] | None = None,
        on_gpus: CudaRegions | None = None,
    ) -> None:
        self._catalog, self._loader, self._shared = catalog, loader, shared
        self._sequences, self._on_gpus = Sequences(catalog, idle), on_gpus
        self._custom = CustomMetrics()

    def begin(self, call: Call, done: Done) -> Job:
        if call.places is not None and self._on_gpus is not None:
            return job_for(self._on_gpus.infer(call, self), done)
        if call.step is not None:
            return job_for(self._sequences.step(call, call.step), done)
        if (model := self._catalog.in_service(call.model, call.version)) is None:
            return job_for(self._once_found(call), done)
        return _begin_on(model, call, done)

    async def infer(self, call: Call) -> Answer:
        return await answer_of(partial(self.begin, call))

    async def _once_found(self, call: Call) -> Answer:
        model = await self._catalog.find(call.model, call.version, call.time_left())
        return await answer_of(partial(_begin_on, model, call))

    async def close(self) -> None:
        await self._sequences.close()

    async def _end_sequence(self, model: str, version: str, sequence: int | str) -> None:
        await self._sequences.end(model, version, sequence)

    async def _turn_away(self, sequences: list[tuple[str, int | str]]) -> None:
        self._sequences.turn_away({(model, sequence) for model, sequence in sequences})

    async def _live(self) -> bool:
        return not self._catalog.has_faulted()

    async def _ready(self) -> bool:
        return await self._catalog.is_all_ready()

    async def _model_ready(self, name: str, version: str) -> bool:
        return await self._catalog.is_ready(name, version)

    async def _server_metadata(self) -> dict[str, Any]:
        extensions = [*_EXTENSIONS]
        extensions += ["model_repository"] if self._loader else []
        extensions += ["system_shared_memory", "cuda_shared_memory"] if self._shared else []
        version = next((own.version for own in metadata.distributions(name="asynctrt")), "unknown")
        return {"name": "asynctrt", "version": version, "extensions": extensions}

    async def _model_metadata(self, name: str, version: str) -> dict[str, Any]:
        with await self._catalog.find(name, version) as model:
            versions = [own.version for own in self._catalog.loaded() if own.name == name]
            return reports.metadata(model, [version] if version else versions)

    async def _config(self, name: str, version: str) -> dict[str, Any]:
        with await self._catalog.find(name, version) as model:
            return reports.config(model)

    async def _text_model(self, inputs: list[str]) -> str:
        """The one that takes these, for a request that names none."""
        wanted, loaded = set(inputs) - {"prompt"}, self._catalog.loaded()
        names = {own.name for own in loaded if set(own.interface.inputs) == wanted}
        if len(names) != 1:
            problem = f"{len(names)} loaded models take {sorted(wanted)}"
            raise Refusal(400 if names else 404, f"{problem}, so name one in 'model'")
        return names.pop()

    async def _statistics(self, name: str, version: str) -> dict[str, Any]:
        if name:
            await self._catalog.find(name, version)
        models = [
            m for m in self._catalog.loaded() if name in ("", m.name) and version in ("", m.version)
        ]
        return {"model_stats": list(map(reports.statistics, models))}

    async def _metrics(self) -> bytes:
        return report(self._catalog.loaded(), self._custom)

    async def _metric(self, *change: Any) -> float:
        return self._custom.change(*change)

    async def _index(self, only_ready: bool) -> list[dict[str, str]]:
        await self._catalog.refresh()
        return self._catalog.index(only_ready)

    async def _load(self, name: str, parameters: dict[str, Any]) -> None:
        loader, config = self._allowed_loader(), parameters.pop("config", "")
        if parameters or not isinstance(config, str):
            raise Refusal(
                400,
                f"the load parameter {next(iter(parameters), 'config')!r} is not supported: "
                "a config is a string of JSON, and a model's files come only from the repository",
            )
        await loader.load(name, config)

    async def _unload(self, name: str) -> None:
        await self._allowed_loader().unload(name)

    async def _regions(self, name: str) -> list[dict[str, Any]]:
        known = await self._shared("regions") if self._shared else []
        return [
            {"name": r["name"], "key": r["key"], "offset": r["offset"], "byte_size": r["size"]}
            for r in _named(known, name)
        ]

    async def _register(self, name: str, key: str, offset: int, size: int) -> None:
        shared, on_gpus = self._allowed_regions()
        if name in on_gpus:
            raise Refusal(400, f"shared memory region {name!r} is registered already")
        await shared("register", name, key, offset, size)

    async def _unregister(self, name: str) -> None:
        if self._shared is not None:
            await self._shared("unregister", name)

    async def _cuda_regions(self, name: str) -> list[dict[str, Any]]:
        return _named(self._on_gpus.status() if self._on_gpus is not None else [], name)

    async def _register_cuda(self, name: str, handle: bytes, gpu: int, size: int) -> None:
        shared, on_gpus = self._allowed_regions()
        if any(own["name"] == name for own in await shared("regions")):
            raise Refusal(400, f"shared memory region {name!r} is registered already")
        await on_gpus.register(name, handle, gpu, size)

    async def _unregister_cuda(self, name: str) -> None:
        if self._on_gpus is not None:
            await self._on_gpus.unregister(name)

    def _allowed_regions(self) -> tuple[Callable[..., Awaitable[Any]], CudaRegions]:
        if self._shared is None or self._on_gpus is None:
            raise Refusal(403, "shared memory is off; `asynctrt serve --shared-memory` turns it on")
        return self._shared, self._on_gpus

    def _allowed_loader(self) -> Loader:
        if self._loader is None:
            raise Refusal(
                403, "loading and unloading are off; `asynctrt serve --loading` turns them on"
            )
        return self._loader


def _begin_on(model: ServedModel, call: Call, done: Done) -> Job:
    if model.interface.needs_a_sequence:
        raise Refusal(400, f"model {call.model!r} keeps state, so it needs a sequence_id")
    return model.begin(call, None, done)


def _named(regions: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    if not (found := [own for own in regions if name in ("", own["name"])]) and name:
        raise Refusal(404, f"no shared memory region is registered as {name!r}")
    return found
