"""The pool as its users see it."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, TypeVar, overload

from anyio.lowlevel import checkpoint

from asynctrt.admission.checker import DEFAULT_PRIORITY, Checker, Input, Inputs
from asynctrt.admission.selection import Names
from asynctrt.backends.protocol import Backend
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.execution.dispatcher import Dispatcher
from asynctrt.execution.sequences.reservations import Sequences
from asynctrt.graph.source import Model
from asynctrt.memory.tensor import Tensor
from asynctrt.model.loaded import LoadedModel
from asynctrt.model.loader import Loader
from asynctrt.model.weights import Weights
from asynctrt.options import checks
from asynctrt.planning import tables
from asynctrt.planning.profiles import Profiles
from asynctrt.pool.changes import Changes
from asynctrt.pool.health import Health
from asynctrt.pool.map import AnyItems, Items, Results
from asynctrt.pool.preparers import Prepare
from asynctrt.pool.request import Request
from asynctrt.pool.sequence import Sequence
from asynctrt.pool.snapshots import Snapshots
from asynctrt.pool.statistics import Statistics, Timing
from asynctrt.spec import Array, Decision, InputSpec, MemoryPlan, TensorSpec

Outputs: TypeAlias = dict[str, Array]
Spec = TypeVar("Spec", bound=TensorSpec)


class Pool:
    """A model ready to serve. `open_pool` makes one."""

    def __init__(self, dispatcher: Dispatcher, loader: Loader) -> None:
        self._dispatcher = dispatcher
        model = dispatcher.model  # A swap keeps its interface, but for the state.
        self._checker = Checker(model.backend, model.batching, model.buckets)
        self._submitter, self._fast_path = dispatcher.submitter, self._checker.fast_path
        self._snapshots = Snapshots(self._checker, model.signature)
        dispatcher.on_stop(self._snapshots.close)
        self._sequences = Sequences(dispatcher, model.state) if model.state else None
        if self._sequences:
            self._checker.advice = "; or to have the pool keep the state, use pool.sequence()"
        self._changes = Changes(dispatcher, self._checker, loader, self._sequences, self._show)
        self._show(model)

    def _show(self, model: LoadedModel) -> None:
        self._profiles = model.profiles
        self._inputs = self._as_declared(model.profiles.inputs)
        self._outputs = self._as_declared(model.backend.outputs)

    def _as_declared(self, specs: Iterable[Spec]) -> Mapping[str, Spec]:
        """An input with a default is left out, and a freed batch axis shows its one row."""
        findings = self._profiles.findings
        return MappingProxyType(
            {
                spec.name: replace(spec, shape=findings.declared.get(spec.name) or spec.shape)
                for spec in specs
                if spec.name not in findings.defaults
            }
        )

    @property
    def _backend(self) -> Backend:
        return self._dispatcher.model.backend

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
        return tuple(self._as_declared(profile.inputs) for profile in self._profiles)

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
        return tuple(map(str, self._checker.gpus)) or (self.device,)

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
        return self._profiles.max_rows

    @property
    def batching(self) -> Decision:
        """Whether requests are merged, split and padded, and why."""
        return self._checker.batching

    @property
    def buckets(self) -> Decision:
        """Whether free axes are padded, to which lengths, and why."""
        return self._checker.buckets.decision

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
        return Health(*self._dispatcher.health())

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
        request = self._submitter.check(self._fast_path, inputs)
        if not (
            timeout is None
            and priority is DEFAULT_PRIORITY
            and outputs is None
            and on_device is False
        ):
            self._checker.check_options(request, timeout, priority, outputs, on_device)
        waiter = self._submitter.submit_and_wait(request)
        try:
            await (checkpoint() if waiter is None else waiter)
        except BaseException:
            self._dispatcher.cancel(request)
            raise
        return request.answer()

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
        request = self._submitter.check(self._fast_path, inputs)
        self._checker.check_options(request, timeout, priority, outputs, on_device)
        self._submitter.submit(request)
        return Request(self._dispatcher, request)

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
        items: AnyItems,
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        outputs: Names | None = None,
        on_device: bool | Names = False,
        prepare: Prepare | None = None,
        workers: int | None = None,
        with_items: bool = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]: ...

    def map(
        self,
        items: AnyItems,
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        outputs: Names | None = None,
        on_device: bool | Names = False,
        prepare: Prepare | None = None,
        workers: int | None = None,
        with_items: bool = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Run each item as a request: `async with pool.map(items) as results: async for ...`.

        Items are read lazily, so the source may be endless. It may reuse a buffer.
        With `ordered=False`, results come as they finish, as `(index, outputs)`. With
        `return_exceptions=True`, a failed item's error takes the place of its outputs.

        `prepare(item)` makes an item's inputs. Up to `workers` calls run side by side, in threads,
        or as tasks if it is async; an error of one is its item's. With `with_items=True`, results
        are `(item, outputs)`.
        """
        self._dispatcher.check_open()
        if isinstance(items, Mapping | str | bytes) or not (
            isinstance(items, Iterable | AsyncIterable) or hasattr(items, "__getitem__")
        ):
            raise InputError(
                f"map() takes an iterable of requests, not a {type(items).__name__}; "
                "for one request, use infer()"
            )
        if not (callable(prepare) or prepare is workers is None):
            raise InputError(f"prepare must be a function, which workers= needs too: {prepare!r}")
        return Results(
            self._dispatcher,
            self._checker,
            self._snapshots,
            items,
            self._checker.selector.select(outputs, on_device),
            max_rows=self.max_batch,
            ordered=ordered,
            return_exceptions=return_exceptions,
            prepare=prepare,
            workers=checks.count("workers", workers),
            with_items=checks.flag("with_items", with_items),
        )

    def sequence(
        self,
        constants: Mapping[str, Input] | None = None,
        *,
        initial: Mapping[str, Input] | None = None,
    ) -> Sequence:
        """Steps that share a state: `async with pool.sequence() as sequence: sequence.infer(...)`.

        `constants` are the inputs that are the same at every step. The state begins as zeros, or
        empty where it grows, unless `initial` gives it. Entering waits while `max_sequences` are
        open.
        """
        if self._sequences is None:
            raise InputError(
                "the pool keeps no state; open it with state=asynctrt.State({'output': 'input'})"
            )
        return Sequence(self._sequences, constants, initial)

    async def refit(self, weights: Weights) -> None:
        """Replace some or all weights under load. Each request sees the old ones or the new.

        `weights` maps names to arrays, tensors or Python's numbers, or is the path of a safetensors
        file. The pool must have been opened, or its engine built, with `refittable=True`.
        """
        self._dispatcher.check_open()
        await self._changes.refit(weights)

    async def swap(self, model: Model) -> None:
        """Replace the model under load. Each request is answered wholly by the old or the new.

        The new one is loaded beside the old, with the pool's options, and must take every request
        that the pool does. If that fails, the old one serves on. When this returns, the old one
        has finished its batches and has been freed.
        """
        self._dispatcher.check_open()
        await self._changes.swap(model)

    def statistics(self) -> Statistics:
        """A snapshot of the counters. It works from any thread, and after the pool has closed."""
        counts, timings = self._dispatcher.statistics()
        counts |= {name: Timing(**timing) for name, timing in timings.items()}
        counts["invalid"] = self._checker.invalid
        if sequences := self._sequences:
            counts["invalid"] += sequences.checker.invalid
            counts["open_sequences"] = len(sequences.open)
            counts["waiting_sequences"] = len(sequences.places.waiting)
        return Statistics(
            **counts,
            fill=min(counts["rows"] / (max(counts["batches"], 1) * self.max_batch), 1.0),
            memory=self.memory,
        )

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
        serving += [*tables.axis_rows(self._checker.profiles), ("buckets", str(self.buckets))]
        if self._sequences:
            serving.append(("state", tables.state_line(self._sequences.checker.state.plan)))
        serving.append(("graphs", str(self.graphs)))
        if precaution := self._backend.precaution:
            serving.append(("precaution", precaution))
        body = tables.sections(
            ("Tensors", tables.tensor_lines(self.inputs.values(), self.outputs.values())),
            ("Profiles", tables.profile_lines(self.profiles)),
            ("Metadata", tables.metadata_lines(self.metadata)),
            ("Serving", tables.table(serving)),
            ("Memory", str(self.memory).splitlines()),
        )
        return f"{self!r}\n{body}"


def dispatcher_of(pool: Pool) -> Dispatcher:
    """For the blocking client."""
    return pool._dispatcher


def profiles_of(pool: Pool) -> Profiles:
    return pool._checker.profiles


def gpus_of(pool: Pool) -> list[Device]:
    return list(pool._checker.gpus)
