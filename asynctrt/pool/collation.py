"""What makes a model's inputs from raw items, such as texts or photos, many at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from asynctrt.admission.interface import Feed
from asynctrt.errors import InputError
from asynctrt.spec import FREE, Array, Decision, InputSpec, Stage, TensorSpec


class Collated(NamedTuple):
    groups: list[tuple[Sequence[int], Feed]]
    """The numbers of some items, and inputs with a row for each. A group of all is in order."""
    notes: Mapping[str, Array]
    """With a row for every item."""
    errors: Mapping[int, InputError] = {}
    truncated: int = 0
    size: int = 0
    """The bytes that it holds, if they are many."""


class Collator(Protocol):
    inputs: Mapping[str, InputSpec]
    notes: Mapping[str, TensorSpec]
    """Outputs for only those requests that name them. It gives any that the model does not."""
    metadata: Mapping[str, Any]
    stage: Stage
    threads: int
    least: int
    """Waiting items are divided among the threads, but into no smaller lots than this."""
    lot: int
    """The most items for one call of `collate`."""

    def take(self, inputs: Any) -> tuple[list[Any], bool]:
        """A request's items, which nothing can change; and whether any may take long."""

    def is_quick(self, items: Sequence[Any]) -> bool:
        """Whether the event loop may collate these."""

    def collate(self, items: list[Any]) -> Collated:
        """Any thread may call this."""


def raw_stage(runtime: str, batching: str, reason: str) -> Stage:
    together = Decision(True, batching)
    return Stage(device="cpu", runtime=runtime, operators={}, batching=together, reason=reason)


def raw_input(name: str) -> InputSpec:
    return InputSpec(name, np.dtype(object), (FREE,), (0,), (1,), (FREE,), ("batch",))


def listed(name: str, value: Any, kinds: tuple[type, ...], noun: str) -> list[Any]:
    """From one item, or a list, a tuple or an array of them."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
        value = value.ravel().tolist()
    items = list(value) if isinstance(value, list | tuple) else [value]
    for kind in set(map(type, items)):
        if not issubclass(kind, kinds):
            raise InputError(f"input {name!r} takes {noun}, or a list of them; not {kind.__name__}")
    return items
