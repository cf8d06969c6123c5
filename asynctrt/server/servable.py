"""All that the server asks of a model. A `Pool` is one kind."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, runtime_checkable

from asynctrt import Decision, Health, InputSpec, MemoryPlan, Statistics, TensorSpec


class Answers(Protocol):
    """A model, or one of its sequences."""

    async def infer(
        self, inputs: Any, *, timeout: float | None, priority: float, outputs: Any, on_device: Any
    ) -> dict[str, Any]: ...


class Described(Protocol):
    """Each member means what `Pool`'s does."""

    @property
    def inputs(self) -> Mapping[str, InputSpec]: ...

    @property
    def outputs(self) -> Mapping[str, TensorSpec]: ...

    @property
    def metadata(self) -> Mapping[str, Any]: ...

    @property
    def devices(self) -> tuple[str, ...]: ...

    @property
    def streams(self) -> int: ...

    @property
    def max_batch(self) -> int: ...

    @property
    def batching(self) -> Decision: ...

    @property
    def memory(self) -> MemoryPlan: ...

    @property
    def health(self) -> Health: ...

    def statistics(self) -> Statistics: ...

    def sequence(self, *, initial: Any) -> AbstractAsyncContextManager[Any]: ...


@runtime_checkable
class Servable(Answers, Described, Protocol):
    pass
