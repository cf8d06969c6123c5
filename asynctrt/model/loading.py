"""Loading a model until it is ready to serve, and freeing it. Both block."""

import dataclasses
import functools
from contextlib import suppress

from asynctrt.backends.choice import load_backend
from asynctrt.backends.options import Options
from asynctrt.backends.protocol import Backend
from asynctrt.backends.replicas import Replicas, close_all
from asynctrt.backends.source import Model, Source, identify
from asynctrt.memory import reclaim
from asynctrt.model.buckets import Bucketing
from asynctrt.model.independence import decide_batching
from asynctrt.runtime.failures import clear_frames
from asynctrt.spec import Buckets, Shapes

_CACHED = 1024


class LoadedModel:
    """A backend, and what the checks at open found. It is also the scheduler's `Capacity`."""

    def __init__(self, backend: Backend, buckets: Buckets | None, batching: bool | None) -> None:
        self.backend = backend
        self.profiles = profiles = backend.profiles
        self.signature = signature = profiles.signature
        self.outputs = [(spec.name, signature[spec.name]) for spec in backend.outputs]
        self.batching = decide_batching(backend, batching)
        self.bucketing = Bucketing(backend, buckets, bool(self.batching)) if buckets else None

        second = backend.second_slots
        self.streams = [(s.place, [s, second[s]] if s in second else [s]) for s in backend.slots]
        self.graph_shapes = frozenset(backend.graph_shapes)
        self.graph_sizes = signature.batch_sizes(backend.graph_shapes if self.batching else ())
        self.spread = backend.spread
        full = backend.saturating
        self.saturating_key = signature.key(full) if full and self.batching else full

        @functools.lru_cache(_CACHED)
        def launch_for(key: Shapes, rows: int) -> tuple[Shapes, int]:
            """The shapes and rows of the smallest launch that holds these rows."""
            rows = profiles.fewest_rows(key, rows)
            return signature.with_rows(key, rows), rows

        self.launch_for = launch_for


class Loader:
    """It owns what it has loaded, so that nothing is lost if a result never reaches the loop."""

    def __init__(self, options: Options, devices: list[str], batching: bool | None) -> None:
        self.options = options
        self.batching = batching
        self._devices = devices
        self._backends: list[Backend] = []

    def identify(self, model: Model | Source) -> Source:
        return identify(model, hold=len(self._devices) > 1)

    def load(self, model: Model | Source, options: Options) -> LoadedModel:
        source = self.identify(model)
        backends: list[Backend] = []
        try:
            for device in self._devices:
                backends.append(load_backend(source, dataclasses.replace(options, device=device)))
            backend = Replicas(backends) if len(backends) > 1 else backends[0]
            loaded = LoadedModel(backend, options.buckets, self.batching)
        except BaseException as error:
            clear_frames(error)
            close_all(backends)
            reclaim.flush()
            raise
        self._backends.append(backend)
        if self._devices == ["auto"]:  # A later model goes to the same device.
            self._devices = [backend.device]
        return loaded

    def unload(self, *backends: Backend) -> None:
        """Free these, or all. Their slots must be given no more work."""
        mine = []
        for backend in backends or self._backends[:]:
            with suppress(ValueError):
                self._backends.remove(backend)
                mine.append(backend)
        try:
            close_all(mine)
        finally:
            if any(backend.gpu is not None for backend in mine):
                reclaim.flush()
