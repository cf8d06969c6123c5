"""The pool as its users see it."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, overload

from anyio.lowlevel import checkpoint

from asynctrt.admission.checker import DEFAULT_PRIORITY, Input, Inputs
from asynctrt.admission.selection import Names
from asynctrt.errors import InputError
from asynctrt.graph.models import Model
from asynctrt.graph.weights import not_refittable
from asynctrt.memory.tensor import Tensor
from asynctrt.model.weights import Weights, borrowed_weights
from asynctrt.options import checks
from asynctrt.planning import tables
from asynctrt.pool.health import Health, health_of
from asynctrt.pool.map import AnyItems, Items, Results
from asynctrt.pool.preparers import Prepare
from asynctrt.pool.request import Request
from asynctrt.pool.router import Router
from asynctrt.pool.sequence import Sequence
from asynctrt.pool.statistics import Statistics, Timing
from asynctrt.pool.summary import UNDECIDED
from asynctrt.pool.swap import swap
from asynctrt.signature import Signature
from asynctrt.spec import Array, Decision, InputSpec, MemoryPlan, Stage, TensorSpec

Outputs: TypeAlias = dict[str, Array]


class Pool:
    """A model ready to serve. `open_pool` makes one."""

    def __init__(self, router: Router) -> None:
        self._router = router

    @property
    def inputs(self) -> Mapping[str, InputSpec]:
        """The model's inputs by name, in its order.

        An axis whose range follows the requests shows -1 until the first request. After that, the
        range at least doubles whenever it widens.
        """
        return self._router.summary.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The model's outputs by name, in its order."""
        return self._router.summary.outputs

    @property
    def profiles(self) -> tuple[Mapping[str, InputSpec], ...]:
        """The inputs, as each optimization profile takes them. `inputs` spans them all."""
        return self._router.summary.profiles

    @property
    def metadata(self) -> Mapping[str, Any]:
        """An ONNX model's metadata, or the JSON that Ultralytics puts before an engine."""
        return MappingProxyType(self._router.summary.metadata)

    @property
    def device(self) -> str:
        """Where the model runs, such as "cuda:0" or "cpu". Of several GPUs, the first."""
        return self.devices[0]

    @property
    def devices(self) -> tuple[str, ...]:
        """Every device that the model runs on."""
        return self._router.summary.devices

    @property
    def device_name(self) -> str:
        """The hardware and the runtime, for people to read."""
        return self._router.summary.device_name

    @property
    def streams(self) -> int:
        """How many batches can run at once, on each device."""
        return self.memory.streams

    @property
    def max_batch(self) -> int:
        """The most rows in one launch."""
        return self._router.summary.max_batch

    @property
    def batching(self) -> Decision:
        """Whether requests are merged, split and padded, and why."""
        return main.checker.batching if (main := self._router.summary.main) else UNDECIDED

    @property
    def buckets(self) -> Decision:
        """Whether free axes are padded, to which lengths, and why."""
        return main.checker.buckets.decision if (main := self._router.summary.main) else UNDECIDED

    @property
    def graphs(self) -> Decision:
        """Whether CUDA graphs are used, and for which shapes or why not.

        This names the graphs that were captured at the open, at several batch sizes. Of those for
        shapes that recur later, each stream keeps the 16 most recently used. Convolutions get no
        later graphs on a stack whose kernels can race.
        """
        main = self._router.summary.main
        return main.dispatcher.model.backend.graphs if main else UNDECIDED

    @property
    def memory(self) -> MemoryPlan:
        """What the pool holds on each device. Print it for a table.

        On a GPU the plan covers the weights, kernels, contexts, graphs, activations, buffers and
        sequences' state. On the CPU it covers the weights, external ones included, the inputs'
        buffers and the state. `map` may pin up to 256 MiB more host memory for each input.
        """
        return self._router.summary.memory

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The parts of the model, in order: where each runs, whether it batches, and why.

        The stages on the GPU share `memory_limit`, and the pool's `max_batch`, `batching` and
        `graphs` describe the first of them. The statistics count each request once, and the batches
        of every stage.
        """
        return self._router.summary.stages

    @property
    def health(self) -> Health:
        """True while the pool can serve; otherwise it says why not. Any thread may read it."""
        return health_of(self._router)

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

        `timeout` is in seconds, for both waiting and running. A higher `priority` goes ahead of
        waiting requests, but not of a batch that has been sent to the GPU. Equal priorities go in
        order of arrival, and a very large request takes turns with others.

        Two kinds of input can block the event loop. An `np.memmap` may wait for the disk, so read
        it in a thread first. A JAX array of another dtype than the model's is downloaded and
        converted.
        """
        way = self._router.direct
        try:
            request = way.admit(inputs)
        except InputError as refusal:
            way, request = self._router, self._router.reconsider(inputs, refusal)
        if not (
            timeout is None
            and priority is DEFAULT_PRIORITY
            and outputs is None
            and on_device is False
        ):
            way.check_options(request, timeout, priority, outputs, on_device)
        waiter = way.submit_and_wait(request)
        try:
            await (checkpoint() if waiter is None else waiter)
        except BaseException:
            way.cancel(request)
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
        """Start a request without waiting. Leave the inputs alone until it has `consumed` them.

        Most input errors are raised here, but a bad index, or a bad value in a large input, comes
        from the request's `result()`.
        """
        way, request = self._router.choose(inputs)
        way.check_options(request, timeout, priority, outputs, on_device)
        way.submit(request)
        return Request(self._router, way, request)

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

        By default `workers` is a thread for each core, from 4 to 32, or 64 tasks. An error from the
        source, or from a closed pool, is always raised. Leaving the block cancels the remaining
        items, and closes the source if it is a generator.
        """
        self._router.check_open()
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
            self._router,
            items,
            self._router.selector.select(outputs, on_device),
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

        When a step raises, a projector's history goes back with the state. The sequence refuses
        further steps if another request has seen the dropped frame already, or if Ctrl-C
        interrupted a blocking call after its step had run.

        Steps are not batched if some state has no batch axis. State that grows shares a batch only
        at equal lengths, unless its mask hides the padding.
        """
        if (only := self._router.summary.only) is None or only.sequences is None:
            raise InputError(
                "the pool keeps no state; open it with state=asynctrt.State({'output': 'input'})"
            )
        return Sequence(only.sequences, constants, initial)

    async def refit(self, weights: Weights) -> None:
        """Replace some or all weights under load. Each request sees the old ones or the new.

        `weights` maps names to arrays, tensors or Python's numbers, or is the path of a safetensors
        file. The pool must have been opened, or its engine built, with `refittable=True`.

        Python's numbers and lists are converted, but an array must have the weight's dtype. If the
        new weights make batching or padding unsafe, the pool warns and turns it off. Open sequences
        survive a refit. A cancelled one is applied wholly or not at all.
        """
        self._router.check_open()
        weights = borrowed_weights(weights)
        async with self._router.runners.turn:
            self._router.check_open()
            if (only := self._router.summary.only) is None:
                raise not_refittable()
            await only.changes.refit(weights)

    async def swap(self, model: Model) -> None:
        """Replace the model under load. Each request is answered wholly by the old or the new.

        The new one is loaded beside the old, with the pool's options, and must take every request
        that the pool does. If that fails, the old one serves on. When this returns, the old one
        has finished its batches and has been freed.

        A new ONNX model gets the pool's steps. While a sequence is open, the new model must have
        the same state. A cancelled swap is applied wholly or not at all.
        """
        self._router.check_open()
        await swap(self._router, model)

    def statistics(self) -> Statistics:
        """A snapshot of the counters. It works from any thread, and after the pool has closed."""
        router, only = self._router, self._router.summary.only
        counts = router.metrics.counts()
        counts["queued"] = router.queued()
        counts["in_flight"] = router.in_flight()
        counts |= {name: Timing(**timing) for name, timing in router.metrics.timings().items()}
        if sequences := only and only.sequences:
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
        only, main = self._router.summary.only, self._router.summary.main
        serving += tables.axis_rows(only.checker.profiles) if only else []
        serving.append(("buckets", str(self.buckets)))
        if only and only.sequences:
            serving.append(("state", tables.state_line(only.sequences.checker.state.plan)))
        serving.append(("graphs", str(self.graphs)))
        if main and (precaution := main.dispatcher.model.backend.precaution):
            serving.append(("precaution", precaution))
        body = tables.sections(
            ("Tensors", tables.tensor_lines(self.inputs.values(), self.outputs.values())),
            ("Profiles", tables.profile_lines(self.profiles)),
            ("Metadata", tables.metadata_lines(self.metadata)),
            ("Serving", tables.table(serving)),
            ("Stages", tables.stage_lines(self.stages) if only is None or self.stages[1:] else []),
            ("Memory", str(self.memory).splitlines()),
        )
        return f"{self!r}\n{body}"


def router_of(pool: Pool) -> Router:
    """For the blocking client and the projector."""
    return pool._router


def signature_of(pool: Pool) -> Signature:
    """Rows are taken to be first, unless one engine has the whole model."""
    only = pool._router.summary.only
    return only.checker.profiles.signature if only else Signature((), {})
