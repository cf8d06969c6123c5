"""Timing how a model's batches share the GPU when they run side by side."""

from collections.abc import Sequence
from time import perf_counter

from asynctrt.backends.tensorrt.slot import GpuSlot
from asynctrt.spec import Shapes

_MOST_WAYS = 4
_TOLERANCE = 1.15
_ROUNDS = 3
_SHORTEST_RUN = 200e-6  # Below this, the host's work for the further batches outweighs any gain.
_LONGEST_RUN = 20e-3  # Above this, the host's work hardly counts, and timing would slow the open.


def count_ways(slots: Sequence[GpuSlot], captured: Sequence[Shapes], data_inputs: int) -> int:
    """Among how many streams a wave of requests is best shared. Blocks.

    A batch runs as fast in parts where a small one leaves most of the GPU idle. It does not where
    the time goes on reading the weights, or on the launch, since each part pays for those again.
    """
    ways = min(len(slots), _MOST_WAYS)
    if ways == 1 or not data_inputs or not captured or not captured[0][0]:
        return 1
    row = captured[0][0][1:]
    by_rows = {shapes[0][0]: shapes for shapes in captured if shapes[0][1:] == row}
    parts = [n for n in by_rows if n * ways in by_rows and n * ways < max(by_rows)]
    if not parts:
        return 1
    part, whole = by_rows[max(parts)], by_rows[max(parts) * ways]
    if min(slots[0].time_a_replay(whole) for _ in range(_ROUNDS)) < _SHORTEST_RUN:
        return 1
    limit = _seconds(slots[:1], whole) * _TOLERANCE
    return ways if _seconds(slots[:ways], part) <= limit else 1


def find_heavy(slots: Sequence[GpuSlot], captured: Sequence[Shapes], full: int) -> Shapes | None:
    """The largest full batch, if two at a time run nearly as fast as four. Blocks."""
    shapes = max((shapes for shapes in captured if shapes[0][:1] == (full,)), default=None)
    if shapes is None or len(slots) < _MOST_WAYS:
        return None
    if not _SHORTEST_RUN < slots[0].time_a_replay(shapes) < _LONGEST_RUN:
        return None
    in_pairs = _seconds(slots[:2], shapes) * _MOST_WAYS / 2
    return shapes if in_pairs <= _seconds(slots[:_MOST_WAYS], shapes) * _TOLERANCE else None


def _seconds(slots: Sequence[GpuSlot], shapes: Shapes) -> float:
    for slot in slots:
        for buffer in slot.stage(shapes):
            buffer[...] = 0
    times = []
    for _ in range(_ROUNDS):
        start = perf_counter()
        for slot in slots:
            slot.launch(None, None)
        for slot in slots:
            slot.wait()
        times.append(perf_counter() - start)
    return min(times)
