"""The pool as its users see it."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from numbers import Real
from threading import get_ident
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, overload

from anyio.lowlevel import checkpoint

from asynctrt.backends.protocol import Backend
from asynctrt.backends.source import Model
from asynctrt.errors import InputError, RequestCancelledError
from asynctrt.memory.tensor import Tensor
from asynctrt.pool import describing
from asynctrt.pool.arena import Arena
from asynctrt.pool.changes import Changes
from asynctrt.pool.checking import Checker, Inputs
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.health import Health
from asynctrt.pool.job import Job
from asynctrt.pool.layouts import Layouts
from asynctrt.pool.mapping import Results, running
from asynctrt.pool.refitting import Refit, Weights
from asynctrt.pool.reporting import snapshot
from asynctrt.pool.request import Request
from asynctrt.pool.selection import Names, Selector
from asynctrt.pool.serving import Loader
from asynctrt.pool.staging import LARGE_ALLOCATION, copy_cost
from asynctrt.pool.statistics import Statistics
from asynctrt.pool.swapping import Swap
from asynctrt.spec import Array, Decision, InputSpec, MemoryPlan, TensorSpec

Outputs: TypeAlias = dict[str, Array]
Items: TypeAlias = Iterable[Inputs] | AsyncIterable[Inputs]

# `map` keeps one batch running and one waiting for each slot, and one more for its twin.
_BATCHES_PER_SLOT = 2


class Pool:
    """A model ready to serve. `open_pool` makes one."""

    def __init__(self, dispatcher: Dispatcher, loader: Loader) -> None:
        self._dispatcher = dispatcher
        self._loader = loader
        self._original = served = dispatcher.slots.served  # A swap keeps its interface.
        backend = served.backend
        self._max_batch = backend.profiles.max_rows
        self._gpus = list(backend.gpus)
        layouts = Layouts(backend.profiles, served.batching, served.bucketing)
        self._checker = Checker(backend.profiles, layouts, self._gpus)
        self._arenas = [Arena(gpu) for gpu in self._gpus[:1] for _ in self._checker.specs]
        dispatcher.on_stop += [arena.close for arena in self._arenas]
        self._changes = Changes(dispatcher)
        self._inputs = MappingProxyType({spec.name: spec for spec in backend.profiles.inputs})
        self._outputs = MappingProxyType({spec.name: spec for spec in backend.outputs})
        self._selector = Selector(list(self._outputs), on_gpu=backend.gpu is not None)

    @property
    def _backend(self) -> Backend:
        return self._dispatcher.slots.served.backend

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
        profiles = self._original.backend.profiles
        return tuple(MappingProxyType({spec.name: spec for spec in p.inputs}) for p in profiles)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """An ONNX model's metadata, or the JSON that Ultralytics puts before an engine."""
        return MappingProxyType(self._backend.metadata)

    @property
    def device(self) -> str:
        """Where the model runs, such as "cuda:0" or "cpu". Of several GPUs, the first."""
        return self._backend.device

    @property
    def devices(self) -> tuple[str, ...]:
        """Every device that the model runs on."""
        return tuple(map(str, self._gpus)) or (self.device,)

    @property
    def device_name(self) -> str:
        """The hardware and the runtime, for people to read."""
        return self._backend.device_name

    @property
    def streams(self) -> int:
        """How many batches can run at once, on each device."""
        return self._backend.memory.streams

    @property
    def max_batch(self) -> int:
        """The most rows in one launch."""
        return self._max_batch

    @property
    def batching(self) -> Decision:
        """Whether requests are merged, split and padded, and why."""
        return self._original.batching

    @property
    def graphs(self) -> Decision:
        """Whether CUDA graphs are used, and for which shapes or why not."""
        return self._backend.graphs

    @property
    def memory(self) -> MemoryPlan:
        """What the pool holds on each device. Print it for a table."""
        return self._backend.memory

    @property
    def health(self) -> Health:
        """True while the pool can serve; otherwise it says why not. Any thread may read it."""
        return self._dispatcher.health()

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
        waiter = job.caller = self._dispatcher.loop.waiter()
        try:
            await waiter
        except BaseException:
            self._dispatcher.ledger.end(job, RequestCancelledError())
            raise
        return job.outputs if job.error is None else job.answer()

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

        Items are read lazily, so the source may be endless. It may reuse a buffer.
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
        batches = _BATCHES_PER_SLOT * len(self._backend.slots) + len(self._backend.twins)
        results = Results(
            self._dispatcher,
            self._checker,
            self._arenas,
            self._selector.select(outputs, on_device),
            max_rows=self._max_batch,
            window=batches * self._max_batch,
            ordered=ordered,
            return_exceptions=return_exceptions,
        )
        return running(results, items)

    async def refit(self, weights: Weights) -> None:
        """Replace some or all weights under load. Each request sees the old ones or the new.

        `weights` maps names to arrays or tensors, or is the path of a safetensors file. The pool
        must have been opened, or its engine built, with `refittable=True`.
        """
        self._dispatcher.check_open()
        await self._changes.run(Refit(self._dispatcher, weights))

    async def swap(self, model: Model) -> None:
        """Replace the model under load. Each request is answered wholly by the old or the new.

        The new one is loaded beside the old, with the pool's options, and must take every request
        that the pool does. If that fails, the old one serves on. When this returns, the old one
        has finished its batches and has been freed.
        """
        self._dispatcher.check_open()
        await self._changes.run(Swap(self._dispatcher, self._loader, model, self._original))

    def statistics(self) -> Statistics:
        """A snapshot of the counters. It works from any thread, and after the pool has closed."""
        return snapshot(self._dispatcher, self._max_batch)

    def __repr__(self) -> str:
        if health := self.health:
            now = self.statistics()
            state = f"{now.in_flight} in flight, {now.queued} queued"
        else:
            state = health.state
        devices = ", ".join(self.devices)
        return (
            f"<Pool on {devices}: {self.streams} streams, max_batch={self.max_batch}, "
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
        dispatcher, convert = self._dispatcher, None
        if dispatcher.refusal is not None or get_ident() != dispatcher.thread:
            dispatcher.check_open()
        try:
            if timeout is not None:
                timeout = _number("timeout", timeout)
            job = self._checker.check(inputs)
            job.priority = priority if type(priority) is int else _number("priority", priority)
            if outputs is not None or on_device is not False:
                self._checker.select(job, self._selector.select(outputs, on_device))
            if job.foreign:
                if copy_cost(job.sources) > LARGE_ALLOCATION:
                    convert = self._checker.convert
                else:
                    job.sources = self._checker.convert(job.sources)
        except InputError:
            dispatcher.ledger.invalid += 1
            raise
        dispatcher.submit(job, timeout, convert)
        return job


def _number(name: str, value: object) -> float:
    if not (type(value) is float or isinstance(value, Real)) or math.isnan(value):
        raise InputError(f"{name} must be a number, not {value!r}")
    return float(value)
