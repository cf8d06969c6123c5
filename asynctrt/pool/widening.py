"""Building wider engines for a stage, as requests come that none of its engines takes.

One build runs at a time, in a task of its own, so a request that leaves does not stop it.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from asynctrt.admission.interface import Feed
from asynctrt.errors import (
    AsyncTRTError,
    InputError,
    ModelError,
    OutOfMemory,
    RefusedError,
    WrongAnswerError,
)
from asynctrt.planning.open_range import LastRange, Range, Sizes
from asynctrt.planning.range_search import RangeSearch, graph_of
from asynctrt.planning.stages import StagePlan
from asynctrt.policy import POLICY
from asynctrt.pool.coverage import Coverage
from asynctrt.pool.runners import Runners
from asynctrt.runtime.failures import clear_frames, for_caller
from asynctrt.runtime.loop import Condition, in_a_thread

if TYPE_CHECKING:
    from asynctrt.planning.shape_check import ShapeCheck

logger = logging.getLogger(__name__)

_MOST_REMEMBERED = 16


@dataclass(eq=False)
class _Wish:
    feed: Feed
    sizes: Sizes
    is_over: bool = False
    error: AsyncTRTError | None = None


class Wishes:
    """The requests that wait for a change to their stage."""

    def __init__(self, runners: Runners, grant: Callable[[Feed, Sizes], Awaitable[None]]) -> None:
        self._runners, self._grant = runners, grant
        self._waiting: dict[_Wish, None] = {}
        self._changed = Condition()
        self._is_at_work = False

    async def wait(self, feed: Feed, sizes: Sizes) -> None:
        """Until the stage has changed, though perhaps not enough for this request."""
        self._waiting[wish := _Wish(feed, sizes)] = None
        if not self._is_at_work:
            self._is_at_work = True
            self._runners.spawn(self._work, self._stopped)
        try:
            await self._changed.wait_until(self._runners.loop, lambda: wish.is_over)
        finally:
            self._waiting.pop(wish, None)
        if wish.error is not None:
            raise wish.error

    async def _work(self) -> None:
        """The largest goes first, since its engine is likely to take the rest."""
        while self._waiting:
            wish = max(self._waiting, key=lambda w: sum(map(math.prod, w.sizes.shapes.values())))
            try:
                await self._grant(wish.feed, wish.sizes)
            except Exception as error:
                self._end([other for other in self._waiting if other.sizes == wish.sizes], error)
            else:
                self._end(list(self._waiting), None)
        self._is_at_work = False

    def _stopped(self, error: BaseException | None) -> None:
        if error is not None:
            self._is_at_work = False
            self._end(list(self._waiting), error)

    def _end(self, wishes: list[_Wish], error: BaseException | None) -> None:
        for wish in wishes:
            wish.is_over, wish.error = True, None if error is None else for_caller(error)
            del self._waiting[wish]
        self._changed.notify()


class Widener:
    def __init__(self, plan: StagePlan, runners: Runners) -> None:
        """The plan's source has its steps in it."""
        self.plan, self._runners = plan, runners
        self.last = LastRange(plan.source, plan.options)
        self._builds = 0
        self._is_rigid = False  # Each new size would take a build, so ONNX Runtime is better.
        self._too_large: list[tuple[Sizes, str]] = []

    @property
    def is_spent(self) -> bool:
        return self._builds >= POLICY.most_builds or self._is_rigid

    def check_size(self, sizes: Sizes) -> None:
        for other, reason in self._too_large:
            if sizes.reaches(other):
                raise InputError(f"inputs of {sizes} do not fit in memory: {reason}")

    async def open(self, asked: Range) -> Coverage:
        options = self.plan.options
        runner = await self._runners.open(self.plan.source, asked.added_to(options))
        runner.dispatcher.model.plan = None
        is_capped = options.max_batch is not None or (options.states_ranges and bool(asked.rows))
        return Coverage(runner, asked, is_capped=is_capped)

    async def widen(
        self, feed: Feed, sizes: Sizes, before: Range | None, *, is_split: bool
    ) -> Coverage:
        """An engine that takes the request, and if it can, all that the one before did."""
        search = await in_a_thread(
            lambda: RangeSearch(
                self.plan.source,
                self._graph,
                self.plan.options,
                sizes,
                is_inner=self.plan.depth > 0,
            )
        )
        ranges = search.ranges(before, is_split=is_split)
        failure: AsyncTRTError = RefusedError("there is no range that the model takes")
        was_refused = False
        while asked := await in_a_thread(next, ranges, None):
            if self.is_spent:
                raise RefusedError(f"{self._builds} engines have been built; pass axes= or shapes=")
            self._builds += 1
            try:
                found = await self.open(asked)
            except (ModelError, InputError, OutOfMemory) as error:
                logger.info("the range %s was refused: %s", asked, str(error))
                clear_frames(failure := error)
                was_refused |= isinstance(error, RefusedError)
                is_named = isinstance(error, RefusedError) and error.names
                if is_named or isinstance(error, WrongAnswerError):
                    raise
                continue
            if found.takes(feed, sizes):
                is_a_point = asked.low == asked.high and not asked.valued
                self._is_rigid = is_a_point and was_refused and self.plan.options.fallback
                return found
            await self._runners.retire(found.runner)  # Only now does it show that it cuts no rows.
            if is_split:
                return await self.widen(feed, sizes, before, is_split=False)
        if isinstance(failure, OutOfMemory):
            self._too_large = [(sizes, str(failure)), *self._too_large[: _MOST_REMEMBERED - 1]]
            self.check_size(sizes)
        kind = RefusedError if isinstance(failure, ModelError) else type(failure)
        raise kind(f"no engine opens for {sizes}: {failure}")

    @cached_property
    def _graph(self) -> "ShapeCheck":
        return graph_of(self.plan.source)
