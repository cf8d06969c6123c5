"""Loading a model until it is ready to serve, and freeing it. Both block."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from asynctrt.backends.options import Options
from asynctrt.backends.protocol import Backend
from asynctrt.backends.replicas import Replicas, close_all
from asynctrt.cuda.captures import disturbing
from asynctrt.errors import ModelError
from asynctrt.findings import Tuning
from asynctrt.graph.source import Model, Source, identify
from asynctrt.graph.weight_files import held
from asynctrt.memory import reclaim
from asynctrt.memory.pages import Pages
from asynctrt.model.devices import load_backend
from asynctrt.model.growth import decide_growth, page_layout
from asynctrt.model.independence import UNEXPLAINED, decide_batching
from asynctrt.model.index_limits import index_limits
from asynctrt.model.padding import decide_buckets
from asynctrt.model.state import Stepping, is_step
from asynctrt.planning.engine_name import as_changed_or_not
from asynctrt.planning.lengths import batch_sizes
from asynctrt.planning.memory import with_pages
from asynctrt.planning.state import plan_state
from asynctrt.runtime.failures import clear_frames
from asynctrt.spec import FREE, Shapes

logger = logging.getLogger(__name__)

_CACHED = 1024


class LoadedModel:
    """A backend, and what the checks at open found. It is also the scheduler's `Capacity`."""

    def __init__(self, backend: Backend, options: Options, batching: bool | None) -> None:
        self.backend = backend
        self.steps: Stepping | None = None
        self.profiles = profiles = backend.profiles
        self.signature = signature = profiles.signature
        self.outputs = [(spec.name, signature[spec.name]) for spec in backend.outputs]
        self.batch_axes = [axes.batch for axes in signature.inputs]
        self.output_specs = backend.outputs
        self.index_limits = index_limits(profiles) if backend.gpu else []  # The CPU checks itself.
        self.batching = decide_batching(
            backend, batching, plan_state(options, profiles, backend.outputs)
        )

        second = backend.second_slots
        self.streams = [(s.place, [s, second[s]] if s in second else [s]) for s in backend.slots]
        self.spread = backend.spread
        full = backend.saturating
        self.saturating_key = signature.key(full) if full and self.batching else full
        captured = signature.batch_sizes(backend.graph_shapes)
        count = len(profiles.inputs)  # A key may end in a number for the inputs that are shared.

        @functools.lru_cache(_CACHED)
        def launch_for(key: Shapes, rows: int) -> tuple[Shapes, int]:
            """The shapes and rows of the smallest launch that holds these rows."""
            key = self._own(key)
            if signature.rows(key) != FREE:  # It is a whole request's.
                return key, signature.rows(key)
            rows = profiles.fewest_rows(key[:count], rows)
            return signature.with_rows(key[:count], rows), rows

        @functools.lru_cache(_CACHED)
        def sizes(key: Shapes) -> Sequence[int]:
            key = self._own(key)
            if signature.rows(key) != FREE:
                return ()
            if key[:count] in captured or not backend.prefers_few_shapes:
                return captured.get(key[:count], ())
            ranges = profiles.row_ranges(key[:count])
            return sorted({n for low, high in ranges for n in batch_sizes(max(low, 1), high)})

        self.launch_for, self.sizes = launch_for, sizes
        self.input_size = functools.lru_cache(_CACHED)(profiles.input_size)

        plan = plan_state(options, profiles, backend.outputs, by_row=bool(self.batching))
        self.steps = steps = Stepping(backend, plan, launch_for) if plan else None
        self.page_layout = page_layout(backend, steps) if steps else None
        is_refused = options.buckets is False
        if steps and steps.plan.grows:
            self.buckets = decide_growth(backend, steps, is_refused=is_refused)
        else:
            self.buckets = decide_buckets(backend, is_refused=is_refused)
        if steps and self.saturating_key:
            self.saturating_key = steps.key_like(self.saturating_key)

    def is_new(self, key: Any, size: int) -> bool:
        """A key for states of any length counts as known once it has run at one."""
        if not self.backend.is_new(self.launch_for(key, size)[0]):
            return False
        if self.steps is None or not is_step(key) or key[-1].length is not None:
            return True
        return all(self.is_new(self.steps.at_length(key, n), size) for n in self.steps.lengths(key))

    def _own(self, key: Shapes) -> Shapes:
        return self.steps.models_key(key) if self.steps and is_step(key) else key


class Loader:
    """It owns what it has loaded, so that nothing is lost if a result never reaches the loop."""

    def __init__(self, options: Options, devices: list[str], batching: bool | None) -> None:
        self.options = options
        self.batching = batching
        self._devices = devices
        self._backends: list[Backend] = []
        self._pages: dict[Backend, Pages] = {}

    def identify(self, model: Model | Source) -> Source:
        return identify(model, hold=len(self._devices) > 1)

    def load(self, model: Model | Source, options: Options) -> LoadedModel:
        with disturbing():
            loaded = as_changed_or_not(held(self.identify(model)), options, self._load)
        if loaded.batching.reason.endswith(UNEXPLAINED):
            logger.warning("batching is off, because %s", loaded.batching.reason)
        backend = loaded.backend
        self._backends.append(backend)
        if self._devices == ["auto"]:  # A later model goes to the same device.
            self._devices = [backend.device]
        return loaded

    def _load(self, source: Source, options: Options) -> LoadedModel:
        backends: list[Backend] = []
        try:
            for device in self._devices:
                backends.append(load_backend(source, dataclasses.replace(options, device=device)))
            backend = Replicas(backends) if len(backends) > 1 else backends[0]
            loaded = LoadedModel(backend, options, self.batching)
            found = backend.profiles.findings
            is_changed = found.edits.freed or found.tuning != Tuning()
            if source.is_onnx and is_changed and not loaded.batching:
                raise ModelError(loaded.batching.reason)
            self._give_pages(loaded, options)
        except BaseException as error:
            clear_frames(error)
            close_all(backends)
            reclaim.flush()
            raise
        return loaded

    def _give_pages(self, model: LoadedModel, options: Options) -> None:
        """A successor with the same state takes over the arena, and so the open sequences."""
        if model.steps is None or (layout := model.page_layout) is None:
            return
        backend, pages = model.backend, next(reversed(self._pages.values()), None)
        if pages is not None and pages.layout.tensors != layout.tensors:
            pages = None
        backend.memory = with_pages(backend.memory, pages.layout if pages else layout, options)
        pages = pages or Pages(layout, backend.memory.sequences, backend.gpus)
        model.steps.pages = self._pages[backend] = pages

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
            for pages in [self._pages.pop(backend, None) for backend in mine]:
                if pages is not None and pages not in self._pages.values():
                    pages.close()
            if any(backend.gpu is not None for backend in mine):
                reclaim.flush()
