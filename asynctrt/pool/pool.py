"""The pool as its users see it."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from numbers import Real
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, overload

from anyio.lowlevel import checkpoint

from asynctrt.backends.protocol import Backend
from asynctrt.errors import InputError, PoolClosedError, RequestCancelledError
from asynctrt.memory.tensor import Tensor
from asynctrt.pool import describing
from asynctrt.pool.batch import LARGE_ALLOCATION, copy_cost
from asynctrt.pool.checking import Checker, Inputs
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.job import Job
from asynctrt.pool.layouts import Layouts
from asynctrt.pool.mapping import Results, running
from asynctrt.pool.refitting import Refits, Weights
from asynctrt.pool.request import Request
from asynctrt.pool.selection import Names, Selector
from asynctrt.pool.statistics import Statistics
from asynctrt.spec import Array, Decision, InputSpec, MemoryPlan, TensorSpec

Outputs: TypeAlias = dict[str, Array]
Items: TypeAlias = Iterable[Inputs] | AsyncIterable[Inputs]

# `map` keeps one batch running and one waiting for each slot.
_BATCHES_PER_SLOT = 2


class Pool:
    """A model ready to serve. `open_pool` makes one."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        backend: Backend,
        layouts: Layouts,
        batching: Decision,
    ) -> None:
        self._dispatcher = dispatcher
        self._backend = backend
        self._batching = batching
        self._max_batch = backend.profiles.max_rows
        self._streams = len(backend.slots)
        self._gpus = [backend.gpu] if backend.gpu else []
        self._checker = Checker(backend.profiles, layouts, self._gpus)
        self._refits = Refits(dispatcher, backend)
        self._inputs = MappingProxyType({spec.name: spec for spec in backend.profiles.inputs})
        self._outputs = MappingProxyType({spec.name: spec for spec in backend.outputs})
        self._selector = Selector(list(self._outputs), on_gpu=backend.gpu is not None)

    @property
    def inputs(self) -> Mapping[str, InputSpec]:
        """The model's inputs by name, in its order."""
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The model's outputs by name, in its order."""
        return self._outputs

    @property
    def profiles(self) -> tuple[Mapping[str, InputSpec], ...]:
        """The inputs, as each optimization profile takes them. `inputs` spans them all."""
        profiles = self._backend.profiles
        return tuple(MappingProxyType({spec.name: spec for spec in p.inputs}) for p in profiles)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """An ONNX model's metadata, or the JSON that Ultralytics puts before an engine."""
        return MappingProxyType(self._backend.metadata)

    @property
    def device(self) -> str:
        """Where the model runs, such as "cuda:0" or "cpu"."""
        return self._backend.device

    @property
    def device_name(self) -> str:
        """The hardware and the runtime, for people to read."""
        return self._backend.device_name

    @property
    def streams(self) -> int:
        """How many batches can run at once."""
        return self._streams

    @property
    def max_batch(self) -> int:
        """The most rows in one launch."""
        return self._max_batch

    @property
    def batching(self) -> Decision:
        """Whether requests are merged, split and padded, and why."""
        return self._batching

    @property
    def graphs(self) -> Decision:
        """Whether CUDA graphs are used, and for which shapes or why not."""
        return self._backend.graphs

    @property
    def memory(self) -> MemoryPlan:
        """What the pool holds on its device. Print it for a table."""
        return self._backend.memory

    @overload
    async def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: Literal[False] = False,
    ) -> Outputs: ...

    @overload
    async def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: Literal[True],
    ) -> dict[str, Tensor]: ...

    @overload
    async def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names,
    ) -> dict[str, Any]: ...

    async def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names = False,
    ) -> dict[str, Any]:
        """Run one request, and return its outputs by name.

        `inputs` maps names to arrays; for a model with one input it may be the array itself.
        `outputs` names the outputs that are wanted, if not all are. With `on_device`, all or the
        named ones stay where the model runs, as `Tensor`s. Cancelling the caller cancels the
        request.
        """
        job = self._submit(inputs, timeout, priority, outputs, on_device)
        if job.ended:  # Its launch failed at once.
            await checkpoint()
            return job.answer()
        waiter = self._dispatcher.loop.waiter()
        job.waiters.append(waiter)
        try:
            await waiter
        except BaseException:
            self._dispatcher.ledger.end(job, RequestCancelledError())
            raise
        return job.answer()

    def submit(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names = False,
    ) -> Request:
        """Start a request without waiting. Leave the inputs alone until it has `consumed` them."""
        job = self._submit(inputs, timeout, priority, outputs, on_device)
        return Request(self._dispatcher, job)

    @overload
    def map(
        self,
        items: Items,
        *,
        ordered: Literal[True] = True,
        return_exceptions: Literal[False] = False,
        outputs: Names | None = None,
        on_device: Literal[False] = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Outputs]]: ...

    @overload
    def map(
        self,
        items: Items,
        *,
        ordered: Literal[False],
        return_exceptions: Literal[False] = False,
        outputs: Names | None = None,
        on_device: Literal[False] = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[tuple[int, Outputs]]]: ...

    @overload
    def map(
        self,
        items: Items,
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        outputs: Names | None = None,
        on_device: bool | Names = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]: ...

    def map(
        self,
        items: Items,
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        outputs: Names | None = None,
        on_device: bool | Names = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Run each item as a request: `async with pool.map(items) as results: async for ...`.

        Items are read lazily, and copied, so the source may be endless and may reuse a buffer.
        With `ordered=False`, results come as they finish, as `(index, outputs)`. With
        `return_exceptions=True`, a failed item's error takes the place of its outputs.
        """
        self._dispatcher.check_open()
        if isinstance(items, Mapping | str | bytes) or not (
            isinstance(items, Iterable | AsyncIterable) or hasattr(items, "__getitem__")
        ):
            raise InputError(
                f"map() takes an iterable of requests, not a {type(items).__name__}; "
                "for one request, use infer()"
            )
        results = Results(
            self._dispatcher,
            self._checker,
            self._selector.select(outputs, on_device),
            max_rows=self._max_batch,
            window=_BATCHES_PER_SLOT * self._streams * self._max_batch,
            ordered=ordered,
            return_exceptions=return_exceptions,
        )
        return running(results, items)

    async def refit(self, weights: Weights) -> None:
        """Replace some or all weights under load. Each request sees the old ones or the new.

        `weights` maps names to arrays or tensors, or is the path of a safetensors file. The pool
        must have been opened, or its engine built, with `refittable=True`.
        """
        await self._refits.run(weights)

    def statistics(self) -> Statistics:
        """A snapshot of the counters. It still works after the pool has closed."""
        return self._dispatcher.statistics()

    def __repr__(self) -> str:
        refusal = self._dispatcher.refusal
        if refusal is None:
            now = self.statistics()
            state = f"{now.in_flight} in flight, {now.queued} queued"
        else:
            state = "closed" if isinstance(refusal, PoolClosedError) else "broken"
        return (
            f"<Pool on {self.device}: {self.streams} streams, max_batch={self.max_batch}, "
            f"batching {'on' if self.batching else 'off'}, "
            f"graphs {'on' if self.graphs else 'off'}, {state}>"
        )

    def __str__(self) -> str:
        serving = [("device", self.device_name), ("batching", str(self.batching))]
        body = describing.sections(
            ("Tensors", describing.tensor_lines(self.inputs.values(), self.outputs.values())),
            ("Profiles", describing.profile_lines(self.profiles)),
            ("Metadata", describing.metadata_lines(self.metadata)),
            ("Serving", describing.table([*serving, ("graphs", str(self.graphs))])),
            ("Memory", str(self.memory).splitlines()),
        )
        return f"{self!r}\n{body}"

    def _submit(
        self,
        inputs: Inputs,
        timeout: float | None,
        priority: float,
        outputs: Names | None,
        on_device: bool | Names,
    ) -> Job:
        self._dispatcher.check_open()
        if timeout is not None:
            timeout = _number("timeout", timeout)
        if type(priority) is not int:
            priority = _number("priority", priority)
        selection = self._selector.select(outputs, on_device)
        checked = self._checker.check(inputs)
        convert = None
        if checked.foreign:
            if copy_cost(checked.sources) > LARGE_ALLOCATION:
                convert = self._checker.convert
            else:
                checked.sources = self._checker.convert(checked.sources)
        return self._dispatcher.submit(
            checked, selection, priority=priority, timeout=timeout, convert=convert
        )


def _number(name: str, value: object) -> float:
    if not isinstance(value, Real) or math.isnan(value):
        raise InputError(f"{name} must be a number, not {value!r}")
    return float(value)
