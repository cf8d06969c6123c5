"""The HTTP side over pools that the user's own program has opened."""

from collections.abc import Mapping
from inspect import iscoroutinefunction

from asynctrt import InputError, ModelError
from asynctrt.server.limits import Allowance, Limits
from asynctrt.server.models.catalog import Catalog
from asynctrt.server.models.config import Config
from asynctrt.server.models.served import ServedModel
from asynctrt.server.protocol.asgi import App
from asynctrt.server.protocol.http_calls import Served
from asynctrt.server.regions import Regions
from asynctrt.server.servable import Servable
from asynctrt.server.service import LocalService

_VERSION = "1"


def app(pools: Mapping[str, Servable], *, max_body: int = Limits().body) -> App:
    """An ASGI app that serves these pools by name, on the asyncio loop that opened them.

    The mapping is read at each request, so a lifespan may fill it later. Loading, unloading and
    shared memory are off. `max_body` is the most bytes in one request.
    """
    if not isinstance(pools, Mapping) or not all(
        isinstance(name, str) and isinstance(pool, Servable) and iscoroutinefunction(pool.infer)
        for name, pool in pools.items()
    ):
        raise InputError(
            f"app takes a mapping from names to open pools, such as {{'resnet50': pool}}, "
            f"not {pools!r}"
        )
    if type(max_body) is not int or max_body < 1:
        raise InputError(f"max_body must be a number of bytes, not {max_body!r}")
    limits = Limits(body=max_body)
    service = LocalService(_GivenPools(pools), limits.idle)
    return App(Served(service, Regions(), limits, Allowance(limits)))


class _GivenPools(Catalog):
    def __init__(self, pools: Mapping[str, Servable]) -> None:
        self._pools = pools
        self._models: dict[str, ServedModel] = {}

    def in_service(self, name: str, version: str) -> ServedModel | None:
        return self._model(name) if name in self._pools and version in ("", _VERSION) else None

    def loaded(self) -> list[ServedModel]:
        models = []
        for name in list(self._pools):
            try:
                models.append(self._model(name))
            except ModelError:  # The protocol cannot carry it, as a request to it is told.
                continue
        self._models = {model.name: model for model in models}
        return models

    def _model(self, name: str) -> ServedModel:
        model, pool = self._models.get(name), self._pools[name]
        if model is None or model.servable is not pool:
            model = self._models[name] = ServedModel(name, _VERSION, pool, Config())
        return model
