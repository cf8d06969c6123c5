"""Fitting a pool's memory to `memory_limit=`, before that memory is allocated."""

import dataclasses
import math

from asynctrt.backends.options import Options
from asynctrt.backends.profiles import Profiles
from asynctrt.errors import ModelError
from asynctrt.spec import MemoryPlan


def input_sizes(profiles: Profiles) -> list[int]:
    """The most bytes of each data input, in any profile."""
    return [
        max(math.prod(spec.max_shape) * spec.dtype.itemsize for spec in specs)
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
) -> MemoryPlan:
    """The plan with the most streams that fit, unless the user chose their number."""
    limit = options.memory_limit
    streams = options.streams or default_streams
    plan = MemoryPlan(
        weights=weights,
        activations=activations,
        buffers=buffers,
        contexts=contexts,
        pinned=pinned,
        streams=streams,
        limit=limit,
    )
    if limit is None or plan.total <= limit:
        return plan
    fitting = (limit - (weights or 0)) // max(plan.per_slot, 1)
    if fitting > 0 and options.streams is None:
        return dataclasses.replace(plan, streams=fitting)
    plan = dataclasses.replace(plan, streams=options.streams or 1)
    fewer = f"pass streams={fitting}, " if fitting > 0 and activations is not None else ""
    raise ModelError(
        f"the pool does not fit in memory_limit; {fewer}lower max_batch= or shapes=, "
        f"or raise the limit\n{plan}"
    )


def check_early(options: Options, weights: int | None, profiles: Profiles | None) -> None:
    """Refuse on what is known so far, before a build or a load spends time and memory."""
    size = sum(input_sizes(profiles)) if profiles else 0
    plan_memory(options, 1, weights=weights, activations=None, buffers=size, pinned=size)
