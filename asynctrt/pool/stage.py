"""A stage in service. A whole model begins as one, and most stay so.

A request goes to the first of these that applies:

1. One of the stage's engines, of which there are several only if no one range holds all requests.
2. Its parts, if TensorRT has refused it or got it wrong. Each is a stage like any other.
3. ONNX Runtime, if the request is empty or no engine could be built for its sizes.
4. A wider engine, for which it waits.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from asynctrt.admission.interface import Feed, Interface
from asynctrt.admission.state import RequestState
from asynctrt.errors import AsyncTRTError, InputError, ModelError, OutOfMemory, RefusedError
from asynctrt.graph.models import Model
from asynctrt.graph.source import Source
from asynctrt.model.fallback import Fallback
from asynctrt.model.loaded import LoadedModel
from asynctrt.planning.open_range import Range, Sizes
from asynctrt.planning.range_search import NotForAGpu
from asynctrt.planning.ranges import MissingRange
from asynctrt.planning.stages import Contents, StagePlan, on_onnx_runtime
from asynctrt.policy import POLICY
from asynctrt.pool.coverage import Coverage
from asynctrt.pool.runner import Runner
from asynctrt.pool.runners import Runners
from asynctrt.pool.widening import Widener, Wishes
from asynctrt.runtime import clock
from asynctrt.runtime.failures import clear_frames, for_caller
from asynctrt.runtime.loop import in_a_thread
from asynctrt.spec import FREE

logger = logging.getLogger(__name__)

MOST_ENGINES = 4
_MOST_REFUSALS = 256

Wait: TypeAlias = Callable[[], Awaitable[None]]
Next: TypeAlias = "tuple[Runner, RequestState] | list[OpenStage] | Wait"
"""A request that is ready to submit; or stages to go through instead; or what to await first."""


class OpenStage:
    def __init__(self, plan: StagePlan, runners: Runners, root: "OpenStage | None" = None) -> None:
        """Its parts have the whole model's stage as their `root`."""
        self.on_gpu, self.reason, self.when = plan.on_gpu, plan.reason, plan.when
        self.constants, self.options, self._depth = plan.constants, plan.options, plan.depth
        self._runners, self.root = runners, root or self
        self.engines: tuple[Coverage, ...] = ()  # The newest first.
        self.parts: list[OpenStage] = []
        self._twin: list[OpenStage] = []  # All of it in ONNX Runtime, once that is needed.
        self._widener: Widener | None = None
        self._wishes = Wishes(runners, self._make_room)
        self._refusals: dict[str, AsyncTRTError] = {}
        self._backlog = self._backlog_bytes = 0
        self._is_behind = False
        self._describe(Contents())

    @property
    def may_take_more(self) -> bool:
        """Than its engines do."""
        return bool(self._widener or self.parts)

    @property
    def shares_tensors(self) -> bool:
        """Whether it takes and gives tensors on any of the pool's GPUs."""
        gpus = list(self._runners.gpus)
        return self.on_gpu or any(list(e.runner.checker.gpus) == gpus for e in self.engines)

    @property
    def has_open_lengths(self) -> bool:
        """Whether more than the rows of its inputs may yet widen."""
        return any(stage._widener and any(e.asked for e in stage.engines) for stage in self.all())

    def all(self) -> Iterator["OpenStage"]:
        """Those that may run requests themselves, in the order in which a request meets them."""
        if self.engines or not self.parts:
            yield self
        for stage in (*self._twin, *self.parts):
            yield from stage.all()

    # Opening

    async def open(self, source: Source, ranges: Sequence[Range] = ()) -> None:
        """If it has to wait for a request, it tries those of the ranges that suit it instead."""
        plan = StagePlan(source, self.options, self.reason, depth=self._depth)
        may_remember = self._may_fall_back(source) and self.options.cache
        if may_remember and (parts := await in_a_thread(lambda: Fallback(plan).remembered())):
            return await self._divide(await in_a_thread(plan.with_steps), parts, ranges)
        try:
            if self._may_widen(source) and not await in_a_thread(_has_ranks, plan):
                raise MissingRange("an input has no rank")
            runner = await self._runners.open(source, self.options)
        except MissingRange:
            if not self._may_widen(source):
                raise
            return await self._open_without_ranges(plan, ranges)
        except RefusedError as refusal:
            if not self._may_fall_back(source):
                raise
            clear_frames(refusal)
            parts = await in_a_thread(lambda error: Fallback(plan).after(error), refusal)
            return await self._divide(await in_a_thread(plan.with_steps), parts, ranges)
        return self._serve_alone(runner, None, runner.dispatcher.model)

    async def _open_without_ranges(self, given: StagePlan, ranges: Sequence[Range]) -> None:
        plan = await in_a_thread(given.with_steps)
        may_split = self._may_fall_back(plan.source)
        if may_split and (parts := await in_a_thread(lambda: Fallback(given).foreseen())):
            return await self._divide(plan, parts, ranges)
        self._describe(await in_a_thread(Contents.of, plan.source))
        self._widener = widener = Widener(plan, self._runners)
        names = {tensor.name for tensor in self.contents.inputs}
        known = [own for own in ranges if own.low.keys() == names]
        if last := next(iter(known), None) or await in_a_thread(widener.last.read):
            with suppress(InputError, ModelError, OutOfMemory):
                self.engines = (await widener.open(last),)
        return self._runners.on_change()

    async def _divide(
        self, plan: StagePlan, plans: Sequence[StagePlan], ranges: Sequence[Range] = ()
    ) -> None:
        self._describe(await in_a_thread(Contents.of, plan.source))
        self.parts, self._widener = await self._opened(plans, ranges), None
        self._runners.on_change()

    async def _opened(
        self, plans: Sequence[StagePlan], ranges: Sequence[Range] = ()
    ) -> list["OpenStage"]:
        stages = [OpenStage(plan, self._runners, self.root) for plan in plans]
        try:
            for stage, plan in zip(stages, plans, strict=True):
                await stage.open(plan.source, ranges)
        except BaseException:
            for runner in (runner for stage in stages for runner in stage.runners()):
                self._runners.retire_soon(runner)
            raise
        if reasons := dict.fromkeys(stage.reason for stage in stages if not stage.on_gpu):
            share = "a part of the model" if stages[1:] or self.root is not self else "the model"
            logger.warning("ONNX Runtime runs %s (%s)", share, "; ".join(reasons))
        return stages

    def runners(self) -> list[Runner]:
        return [engine.runner for stage in self.all() for engine in stage.engines]

    def _describe(self, contents: Contents) -> None:
        self.contents, self.interface = contents, Interface(contents, self._runners.gpus)

    def _may_widen(self, source: Source) -> bool:
        """A new engine would lose a refit's weights, and a sequence's state."""
        options = self.options
        has_lengths = options.buckets and options.buckets.lengths
        return (
            self.on_gpu
            and source.is_onnx
            and not (options.state or options.refittable or has_lengths)
        )

    def _may_fall_back(self, source: Source) -> bool:
        options = self.options
        return (
            options.fallback
            and self.on_gpu
            and source.is_onnx
            and not (options.state or options.refittable)
        )

    def _serve_alone(self, runner: Runner, asked: Range | None, model: LoadedModel) -> None:
        """The model has just been opened, or swapped in."""
        assert model.plan is not None
        source, model.plan = model.plan.source, None
        for other in self.runners():
            if other is not runner:
                self._runners.retire_soon(other)
        self._describe(model.contents)
        is_open = any(FREE in t.shape or not t.has_rank for t in model.contents.inputs)
        if self._may_widen(source) and (asked or (is_open and not self.options.states_ranges)):
            plan = StagePlan(source, self.options, self.reason, depth=self._depth)
            self._widener = Widener(plan.of(source), self._runners)
        else:
            self._widener = None
        self.engines = (Coverage(runner, asked, is_capped=self.options.max_batch is not None),)
        self.parts, self._twin = [], []
        self._refusals.clear()
        self._runners.on_change()

    async def swap(self, model: Model | Source) -> None:
        """In its newest engine, whose queue carries over."""
        engine = self.engines[0]
        options = engine.asked.added_to(self.options) if engine.asked else self.options
        switched = partial(self._serve_alone, engine.runner, engine.asked)
        await engine.runner.changes.swap(model, options, switched)

    async def stop_changing(self) -> None:
        """For a model that has been swapped out, and has no requests left."""
        async with self._runners.turn:
            self.drop_sources()

    def drop_sources(self) -> None:
        for stage in self.all():
            stage._widener = None

    # Requests

    def admit(self, feed: Feed) -> Next:
        sizes = None
        for engine in self.engines:
            try:
                request, engine.last_used = engine.runner.checker.check(feed), clock.now()
                return engine.runner, request
            except InputError:
                if not self.may_take_more or engine.takes(
                    feed, sizes := sizes or self.interface.sizes(feed)
                ):
                    raise
        if self.parts:
            return self.parts
        assert self._widener is not None
        self._widener.check_size(sizes := sizes or self.interface.sizes(feed))
        refusal = self._refusals.get(str(sizes))
        if refusal is not None and not self.options.fallback:
            raise for_caller(refusal)
        if self._twin and (refusal or sizes.is_empty or self._widener.is_spent):
            return self._twin
        return partial(self._wishes.wait, feed, sizes)

    def refuses(self, feed: Feed) -> bool:
        """Whether its newest engine's refusal of these inputs stands."""
        return self.engines[0].takes(feed, self.interface.sizes(feed))

    async def _make_room(self, feed: Feed, sizes: Sizes) -> None:
        if (widener := self._widener) is None:
            return None
        if not (self.options.fallback and sizes.is_empty):
            try:
                return await self._widen(widener, feed, sizes)
            except (RefusedError, NotForAGpu) as error:
                refusal = error
            is_general = isinstance(refusal, RefusedError) and (refusal.names or not self.engines)
            if self.options.fallback and is_general and isinstance(refusal, RefusedError):
                parts = await in_a_thread(lambda: Fallback(widener.plan).after(refusal))
                return await self._if_still(widener, partial(self._divide, widener.plan, parts))
            if len(self._refusals) >= _MOST_REFUSALS:
                del self._refusals[next(iter(self._refusals))]
            self._refusals[str(sizes)] = for_caller(refusal)
        if self.options.fallback and not self._twin:
            await self._if_still(widener, partial(self._open_twin, widener.plan))
        return None

    async def _open_twin(self, plan: StagePlan) -> None:
        reason = "for requests that are empty, or that no engine could be built for"
        self._twin = await self._opened(
            [StagePlan(plan.source, on_onnx_runtime(plan.options), reason)]
        )
        self._runners.on_change()

    async def _if_still(self, widener: Widener, change: Wait) -> None:
        """Unless another model has been swapped in meanwhile."""
        async with self._runners.turn:
            if self._widener is widener:
                await change()

    async def _widen(self, widener: Widener, feed: Feed, sizes: Sizes) -> None:
        before = self.engines[0].range if self.engines else None
        is_split = all(engine.splits(feed, sizes) for engine in self.engines)
        new = await widener.widen(feed, sizes, before, is_split=is_split)
        await in_a_thread(widener.last.write, new.range)
        async with self._runners.turn:
            earlier, kept = self.engines, list(self.engines)
            if self._widener is widener:
                logger.info("the pool now takes %s", new.range)
                for direct in earlier[:1]:  # Its requests do not pass through here.
                    direct.last_used = clock.now()
                kept = [engine for engine in earlier if not new.range.covers(engine.range)]
                if len(kept) >= MOST_ENGINES:
                    kept.remove(min(kept, key=lambda engine: engine.last_used))
                kept.insert(0, new)
            self.engines = tuple(kept)
            self._runners.on_change()
        for engine in (new, *earlier):
            if engine not in kept:
                self._runners.retire_soon(engine.runner)

    def add_backlog(self, requests: int, size: int) -> None:
        """Requests that have come from an earlier stage, and the bytes that they hold."""
        self._backlog += requests
        self._backlog_bytes += size
        is_behind = (
            self._backlog > POLICY.backlog_requests or self._backlog_bytes > POLICY.backlog_bytes
        )
        if is_behind != self._is_behind:
            self._is_behind, is_held = is_behind, False
            for stage in reversed(list(self.root.all())):
                for engine in stage.engines:
                    engine.runner.dispatcher.hold(is_held)
                is_held |= stage._is_behind


def _has_ranks(plan: StagePlan) -> bool:
    """Or else the options give them."""
    tensors = plan.source.tensors()[0]
    return all(tensor.has_rank for tensor in tensors) or bool(plan.options.ranges[0])
