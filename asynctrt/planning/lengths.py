"""Choosing the few lengths that a batch, or a free axis, is padded to."""

import dataclasses
import math
from collections.abc import Sequence

from asynctrt.findings import Member, PaddingPlan
from asynctrt.spec import InputSpec

MOST_SIZES = 8  # Of batch, for one shape of row.
_SHORTEST = 16  # A GPU does a shorter row no sooner.
_MOST_LENGTHS = 10
_MOST_ON_EACH_OF_SEVERAL = 3
_STEP = 1.4  # Between lengths on each of several axes, so that the area doubles.
_ALIGNMENT = 64  # A convolutional model needs a multiple of its stride.


def with_lengths(plan: PaddingPlan, profiles: Sequence[Sequence[InputSpec]]) -> PaddingPlan:
    """An axis that has none gets them from its range, with each profile's opt and max."""
    axes = []
    for axis in plan.axes:
        if not axis.lengths:
            lows, opts, highs = zip(*(span(specs, axis.members) for specs in profiles), strict=True)
            choose = ladder if len(plan.axes) == 1 else _few
            chosen = {*choose(max(min(lows), 1), max(highs)), *opts, *highs} - {0}
            axis = axis._replace(lengths=tuple(sorted(chosen)))
        axes.append(axis)
    return dataclasses.replace(plan, axes=tuple(axes))


def batch_sizes(low: int, high: int, most: int = MOST_SIZES) -> list[int]:
    """Both ends and the powers of two between them, thinned evenly."""
    powers = (1 << bit for bit in range(high.bit_length()))
    sizes = sorted(size for size in {low, high, *powers} if low <= size <= high)
    while len(sizes) > most:
        narrowest = min(range(1, len(sizes) - 1), key=lambda i: sizes[i + 1] / sizes[i - 1])
        del sizes[narrowest]
    return sizes


def doublings(low: int, high: int) -> list[int]:
    """The powers of two from `low` up, and `high`."""
    return [*(1 << bit for bit in range(high.bit_length()) if low <= 1 << bit < high), high]


def power_above(length: int) -> int:
    return 1 << max(length - 1, 0).bit_length()


def power_below(length: int) -> int:
    return 1 << length.bit_length() >> 1


def span(specs: Sequence[InputSpec], members: Sequence[Member]) -> tuple[int, int, int]:
    """The least, the tuned and the greatest length that all these axes take."""
    by_name = {spec.name: spec for spec in specs}
    lows, opts, highs = zip(
        *(
            (s.min_shape[n], s.opt_shape[n], s.max_shape[n])
            for k, n in members
            for s in [by_name[k]]
        ),
        strict=True,
    )
    return max(lows), min(opts), min(highs)


def ladder(low: int, high: int) -> list[int]:
    """Powers of two, and the lengths midway between them while there is room."""
    powers = [_SHORTEST << bit for bit in range(high.bit_length())]
    lengths = [length for length in powers if low <= length < high]
    midway = [power * 3 // 2 for power in powers[1:] if low <= power * 3 // 2 < high]
    return lengths + midway[: max(_MOST_LENGTHS - 1 - len(lengths), 0)]


def _few(low: int, high: int) -> list[int]:
    """The axes' combinations multiply, and TensorRT-RTX compiles each."""
    low, unit = max(low, min(high, _SHORTEST)), math.gcd(high, _ALIGNMENT)
    count = min(math.ceil(math.log(high / low, _STEP)), _MOST_ON_EACH_OF_SEVERAL)
    ratio = min((high / low) ** (1 / max(count, 1)), 2)
    return [math.ceil(high / ratio**step / unit) * unit for step in range(count)]
