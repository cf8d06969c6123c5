"""Loading a model until it is ready to serve, and freeing it. Both block."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass

from asynctrt.backends.choice import load_backend
from asynctrt.backends.options import Options
from asynctrt.backends.protocol import Backend
from asynctrt.backends.replicas import Replicas, close_all
from asynctrt.backends.source import Model, Source, identify
from asynctrt.memory import reclaim
from asynctrt.pool.bucketing import Bucketing
from asynctrt.pool.independence import decide_batching
from asynctrt.pool.recovery import clear_frames
from asynctrt.scheduling.padding import Padding
from asynctrt.spec import Decision


@dataclass(frozen=True, eq=False)
class Served:
    backend: Backend
    batching: Decision
    bucketing: Bucketing | None
    padding: Padding


class Loader:
    """It owns what it has loaded, so that nothing is lost if a result never reaches the loop."""

    def __init__(self, options: Options, devices: list[str], batching: bool | None) -> None:
        self.options = options
        self.devices = devices
        self._batching = batching
        self._backends: list[Backend] = []

    def identify(self, model: Model | Source) -> Source:
        return identify(model, hold=len(self.devices) > 1)

    def load(self, model: Model | Source, options: Options) -> Served:
        source = self.identify(model)
        backends: list[Backend] = []
        try:
            for device in self.devices:
                backends.append(load_backend(source, dataclasses.replace(options, device=device)))
            backend = Replicas(backends) if len(backends) > 1 else backends[0]
            bucketing = Bucketing(backend, options.buckets) if options.buckets else None
            batching = decide_batching(backend, self._batching)
        except BaseException as error:
            clear_frames(error)
            close_all(backends)
            reclaim.flush()
            raise
        self._backends.append(backend)
        if self.devices == ["auto"]:  # A later model goes to the same device.
            self.devices = [backend.device]
        ranges = backend.profiles
        captured = backend.graph_shapes if batching else ()
        padding = Padding(len(ranges.data), ranges.row_ranges, captured)
        return Served(backend, batching, bucketing, padding)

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
