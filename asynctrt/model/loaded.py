"""A backend, and what the checks at open found of it."""

import functools
from collections.abc import Sequence
from typing import Any

from asynctrt.backends.protocol import Backend
from asynctrt.model.growth import decide_growth, page_layout
from asynctrt.model.independence import decide_batching
from asynctrt.model.padding import decide_buckets
from asynctrt.model.state import ModelState, is_step
from asynctrt.model.tensors import CACHED, Tensors
from asynctrt.planning.lengths import batch_sizes
from asynctrt.planning.plan import Plan
from asynctrt.planning.stages import Contents
from asynctrt.planning.state import plan_state
from asynctrt.spec import FREE, Shapes


class LoadedModel:
    """This is also the scheduler's `Capacity`."""

    def __init__(self, backend: Backend, chosen: Plan) -> None:
        """Blocks, to run the checks."""
        self.plan: Plan | None = chosen
        """It holds the weights, so a pool drops it."""
        self.contents, options = Contents.of(chosen.source), chosen.options
        self.backend, self.profiles = backend, backend.profiles
        self.signature = signature = self.profiles.signature
        self.tensors = Tensors(self.profiles, backend.outputs, on_gpu=backend.gpu is not None)
        plan = plan_state(options, self.profiles, backend.outputs)
        self.rows = decide_batching(backend, options.batching, plan)
        self.batching = self.rows.decision
        second = backend.second_slots
        self.streams = [(s.place, [s, second[s]] if s in second else [s]) for s in backend.slots]
        self.spread = backend.spread
        full = backend.saturating
        self.saturating_key = signature.key(full) if full and self.batching else full
        self._captured = signature.batch_sizes(backend.graph_shapes)
        self._count = len(self.profiles.inputs)  # A key may end in a number for shared inputs.
        self.launch_for = functools.lru_cache(CACHED)(self._launch_for)
        self.sizes = functools.lru_cache(CACHED)(self._sizes)
        plan = plan_state(options, self.profiles, backend.outputs, by_row=self.rows.allows)
        self.state = state = ModelState(backend, plan) if plan else None
        self.page_layout = page_layout(backend, state) if state else None
        if state and state.plan.grows:
            self.buckets = decide_growth(backend, state, is_refused=options.buckets is False)
        else:
            self.buckets = decide_buckets(backend, is_refused=options.buckets is False)
        if state and self.saturating_key:
            self.saturating_key = state.key_like(self.saturating_key)

    def is_new(self, key: Any, size: int) -> bool:
        """A key for states of any length counts as known once it has run at one."""
        if not self.backend.is_new(self.launch_for(key, size)[0]):
            return False
        if self.state is None or not is_step(key) or key[-1].length is not None:
            return True
        return all(self.is_new(self.state.at_length(key, n), size) for n in self.state.lengths(key))

    def _launch_for(self, key: Shapes, rows: int) -> tuple[Shapes, int]:
        """The shapes and rows of the smallest launch that holds these rows."""
        key = self._own(key)
        if self.signature.rows(key) != FREE:  # The key is a whole request's.
            return key, self.signature.rows(key)
        rows = self.profiles.fewest_rows(key := key[: self._count], rows)
        return self.signature.with_rows(key, rows), rows

    def _sizes(self, key: Shapes) -> Sequence[int]:
        key = self._own(key)[: self._count]
        if self.signature.rows(key) != FREE:
            return ()
        if key in self._captured or not self.backend.prefers_few_shapes:
            return self._captured.get(key, ())
        ranges = self.profiles.row_ranges(key)
        return sorted({n for low, high in ranges for n in batch_sizes(max(low, 1), high)})

    def _own(self, key: Shapes) -> Shapes:
        return self.state.models_key(key) if self.state and is_step(key) else key
