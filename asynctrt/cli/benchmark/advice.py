"""Which of the measured settings to recommend."""

import math
from collections.abc import Sequence

from asynctrt.cli.benchmark.sweep import Point

# Throughputs this close differ by chance from run to run.
_AS_GOOD = 0.97


def recommend(points: Sequence[Point], budget: float | None) -> Point | None:
    """Of the points that serve the most with a p99 within the budget, the quickest."""
    limit = math.inf if budget is None else budget
    fitting = [point for point in points if point.found.kept_up and point.found.p99 <= limit]
    enough = _AS_GOOD * max(map(_served, fitting), default=0)
    return quickest([point for point in fitting if _served(point) >= enough])


def quickest(points: Sequence[Point]) -> Point | None:
    steady = [point for point in points if point.found.kept_up]
    return min(steady, key=lambda point: point.found.p99, default=None)


def _served(point: Point) -> float:
    return point.found.offered or point.found.throughput
