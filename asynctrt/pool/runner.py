"""One loaded model in service: its dispatcher, the checks on its requests, and its changes.

Loading and freeing block, so they run in a thread that outlives cancellation.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import anyio

from asynctrt.admission.checker import Checker
from asynctrt.admission.selection import Selection
from asynctrt.admission.state import RequestState
from asynctrt.execution.dispatcher import Dispatcher
from asynctrt.execution.metrics import Metrics
from asynctrt.execution.sequences.reservations import Sequences
from asynctrt.execution.tracer import Tracer
from asynctrt.graph.source import Source
from asynctrt.model.loaded import LoadedModel
from asynctrt.model.loader import Loader
from asynctrt.options import Options
from asynctrt.pool import process
from asynctrt.pool.changes import Changes
from asynctrt.pool.snapshots import Snapshots
from asynctrt.runtime.loop import Condition, Loop, result_of
from asynctrt.runtime.threads import Threads
from asynctrt.spec import FREE, InputSpec, TensorSpec

Spec = TypeVar("Spec", bound=TensorSpec)

# A launch may include TensorRT-RTX's compiling, for some seconds. On the CPU it may take any time.
GPU_WATCHDOG = 120.0


class Shared(NamedTuple):
    """By all the runners of a pool."""

    loop: Loop
    metrics: Metrics
    tracer: Tracer | None


class Runner:
    """This is a `Way`."""

    def __init__(self, model: LoadedModel, loader: Loader, thread: Threads, shared: Shared) -> None:
        options, self.loader, self.thread = loader.options, loader, thread
        watchdog = options.watchdog or (GPU_WATCHDOG if model.backend.gpu else math.inf)
        self.dispatcher = dispatcher = Dispatcher(
            shared.loop, model, options.max_queue, watchdog, shared.tracer, shared.metrics
        )
        self.checker = checker = Checker(
            model.backend, model.batching, model.buckets, dispatcher.tally, counts_refusals=False
        )
        self._snapshots = Snapshots(checker, model.signature)
        dispatcher.on_stop(self._snapshots.close)
        self.sequences = Sequences(dispatcher, model.state) if model.state else None
        if self.sequences:
            checker.advice = "; or to have the pool keep the state, use pool.sequence()"
        self.changes = Changes(dispatcher, checker, loader, self.sequences, self._show)
        self._show(model)
        self._users, self._released = 0, Condition()

        submitter = dispatcher.submitter
        self.admit: Callable[..., RequestState] = partial(submitter.check, checker.fast_path)
        self.submit, self.submit_and_wait = submitter.submit, submitter.submit_and_wait
        self.check_options = checker.check_options
        process.open_pools.add(dispatcher)

    def select(self, request: RequestState, selection: Selection) -> None:
        self.checker.select(request, selection)

    def cancel(self, request: RequestState, why: str = "") -> bool:
        return self.dispatcher.cancel(request, why)

    def copy_at_once(self, request: RequestState, *, is_held: bool) -> bool:
        return _is_plain(request) and (is_held or self._snapshots.take_at_once(request))

    async def copy(self, request: RequestState) -> None:
        await self._snapshots.take(request, is_plain=_is_plain(request))
        self.checker.lay_out_again(request)  # A refit may have come meanwhile.

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._released.notify()

    async def finish(self) -> None:
        """For one that has been replaced."""
        await self._released.wait_until(self.dispatcher.loop, lambda: not self._users)
        await self.dispatcher.finish()

    def as_declared(self, specs: Iterable[Spec]) -> Mapping[str, Spec]:
        """An input with a default is left out, and a freed batch axis shows its one row."""
        findings, found = self.profiles.findings, {}
        for spec in specs:
            if isinstance(spec, InputSpec):
                spec = _without_ends(spec, {axis for n, axis in findings.guessed if n == spec.name})
            if spec.name not in findings.defaults:
                found[spec.name] = replace(
                    spec, shape=findings.declared.get(spec.name) or spec.shape
                )
        return MappingProxyType(found)

    def _show(self, model: LoadedModel) -> None:
        """A swap keeps the interface, but for the state."""
        self.profiles = model.profiles
        self.inputs = self.as_declared(model.profiles.inputs)
        self.outputs = self.as_declared(model.backend.outputs)


async def open_runner(source: Source, options: Options, shared: Shared) -> Runner:
    """Or fail, and leave nothing behind."""

    def load() -> LoadedModel:
        with options.progress.shown():
            return loader.load(source)

    loader, thread = Loader(options), Threads(1, "asynctrt-open")
    loading = thread.submit(load)
    try:
        return Runner(await result_of(loading), loader, thread, shared)
    except BaseException:
        unloading = thread.submit(loader.unload)
        thread.close()
        # A build may take seconds to notice that it should stop, so a cancelled open does not wait.
        if loading.done():
            with anyio.CancelScope(shield=True):
                await result_of(unloading)
        raise


def _is_plain(request: RequestState) -> bool:
    return not (request.in_place or request.converts or request.produced or request.pins)


def _without_ends(spec: Spec, axes: set[int]) -> Spec:
    ends = {
        name: tuple(FREE if axis in axes else n for axis, n in enumerate(getattr(spec, name)))
        for name in ("min_shape", "opt_shape", "max_shape")
    }
    return replace(spec, **ends)  # type: ignore[arg-type]
