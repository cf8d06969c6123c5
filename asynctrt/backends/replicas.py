"""One model on several GPUs, as one backend."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import zip_longest

from asynctrt.backends.protocol import Backend, Slot
from asynctrt.spec import Array, Shapes


class Replicas:
    """Each GPU has its own engine. They were given the same model and options, so they agree."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = backends
        first = backends[0]
        self.device, self.gpu = first.device, first.gpu
        self.gpus = [gpu for backend in backends for gpu in backend.gpus]
        self.device_name = "; ".join(dict.fromkeys(backend.device_name for backend in backends))
        self.memory = max((backend.memory for backend in backends), key=lambda plan: plan.total)
        self.metadata, self.profiles, self.outputs = first.metadata, first.profiles, first.outputs
        self.growing_outputs = first.growing_outputs
        self.survives_bad_values = first.survives_bad_values
        self.prefers_few_shapes = first.prefers_few_shapes
        self.precaution = max(backend.precaution for backend in backends)
        self.output_shapes = first.output_shapes
        self.spread = sum(backend.spread for backend in backends)
        self.saturating: Shapes | None = None  # Keeping a batch back might leave another GPU idle.
        self.second_slots: Mapping[Slot, Slot] = {
            slot: second for backend in backends for slot, second in backend.second_slots.items()
        }
        fewest = min(backends, key=lambda backend: len(backend.graph_shapes))
        self.graphs = fewest.graphs
        self.graph_shapes: Sequence[Shapes] = fewest.graph_shapes
        # The first free slot is taken, so taking turns here spreads the load.
        in_turn = zip_longest(*(backend.slots for backend in backends))
        self.slots = [slot for slots in in_turn for slot in slots if slot is not None]

    @property
    def has_too_many_shapes(self) -> bool:
        return any(backend.has_too_many_shapes for backend in self._backends)

    def is_new(self, shapes: Shapes) -> bool:
        return all(backend.is_new(shapes) for backend in self._backends)

    def forget_shapes(self) -> None:
        for backend in self._backends:
            if backend.has_too_many_shapes:
                backend.forget_shapes()

    def prepare_refit(self, weights: Mapping[str, Array]) -> Callable[[], None]:
        changes = [backend.prepare_refit(weights) for backend in self._backends]

        def apply() -> None:
            for change in changes:
                change()

        return apply

    def drop_graphs(self) -> None:
        for backend in self._backends:
            backend.drop_graphs()
        self.graph_shapes = ()

    def close(self) -> None:
        self.slots, self.second_slots = [], {}
        close_all(self._backends)


def close_all(backends: Sequence[Backend]) -> None:
    """Each is closed, even if another fails to be."""
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(backend.close)
