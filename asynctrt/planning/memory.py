"""Fitting a pool's memory to `memory_limit=`, before that memory is allocated."""

import dataclasses
import math
import sys

from asynctrt.errors import ModelTooLargeError
from asynctrt.memory.pages import PageLayout
from asynctrt.options import Options
from asynctrt.planning.profiles import Profiles
from asynctrt.policy import POLICY
from asynctrt.spec import MemoryPlan


def input_sizes(profiles: Profiles) -> list[int]:
    """The most bytes of each data input, in any profile. One with no range counts as empty."""
    guessed = {name for name, _ in profiles.findings.guessed}
    return [
        max(math.prod(s.max_shape) * s.dtype.itemsize * (s.name not in guessed) for s in specs)
        for specs in zip(*(profile.data for profile in profiles), strict=True)
    ]


def plan_memory(
    options: Options,
    default_streams: int,
    *,
    weights: int | None,
    activations: int | None,
    buffers: int,
    pinned: int,
    contexts: int = 0,
    reserve: int = 0,
    pages: PageLayout | None = None,
) -> MemoryPlan:
    """The plan with the most streams that fit, unless the user chose their number."""
    limit = options.memory_limit
    streams = options.streams or default_streams
    plan = MemoryPlan(
        weights=weights,
        activations=activations,
        buffers=buffers,
        contexts=contexts,
        reserve=reserve,
        pinned=pinned,
        streams=streams,
        limit=limit,
    )
    plan = plan if pages is None else _with_state(plan, pages, options)
    if limit is None or plan.total <= limit:
        return plan
    fitting = (limit - (weights or 0) - reserve - plan.state) // max(plan.per_slot, 1)
    if fitting > 0 and options.streams is None:
        return dataclasses.replace(plan, streams=fitting)
    plan = dataclasses.replace(plan, streams=options.streams or 1)
    fewer = f"pass streams={fitting}, " if fitting > 0 and activations is not None else ""
    raise _too_large(plan, fewer + "pass graphs=False, " * bool(contexts and options.graphs))


def with_pages(plan: MemoryPlan, pages: PageLayout, options: Options) -> MemoryPlan:
    """Once the slots exist, and runs have shown how large a sequence's state really is."""
    plan = _with_state(plan, pages, options)
    if plan.limit is not None and plan.total > plan.limit:
        raise _too_large(plan, "")
    return plan


def _with_state(plan: MemoryPlan, pages: PageLayout, options: Options) -> MemoryPlan:
    room = min(POLICY.state_arena, int((plan.limit or sys.maxsize) * POLICY.state_share))
    fitting = min(max((room // max(pages.size, 1) - 1) // 2, 1), plan.sequences or POLICY.sequences)
    count = options.max_sequences or fitting
    return dataclasses.replace(plan, state=pages.arena_size(count), sequences=count)


def _too_large(plan: MemoryPlan, remedy: str) -> ModelTooLargeError:
    more = "max_sequences=, " * (plan.sequences > 1)
    return ModelTooLargeError(
        f"the pool does not fit in memory_limit; {remedy}lower {more}max_batch= or shapes=, "
        f"or raise the limit\n{plan}"
    )


def check_early(options: Options, weights: int | None, profiles: Profiles | None) -> None:
    """Refuse on what is known so far, before a build or a load spends time and memory."""
    size = sum(input_sizes(profiles)) if profiles else 0
    plan_memory(options, 1, weights=weights, activations=None, buffers=size, pinned=size)
