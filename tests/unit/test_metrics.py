import math
from types import SimpleNamespace

import numpy as np
import pytest

from asynctrt import Timing
from asynctrt.admission.layouts import Layout
from asynctrt.admission.state import RequestState
from asynctrt.execution.metrics import Metrics
from tests.reachable import reachable
from tests.stepped import counted_batch


def request_that_waited(seconds):
    request = RequestState([], Layout((), 1, 8, False, None))
    request.arrived, request.started = -seconds, 0.0
    return request


def test_percentiles_and_buckets_match_the_samples():
    metrics, waits = Metrics(), np.random.default_rng(0).lognormal(-6, 2, 30_000)
    for now, group in enumerate(waits.reshape(-1, 30)):
        metrics.started(counted_batch(30, now))
        metrics.answered(list(map(request_that_waited, group)), 1.0)
    assert len(reachable(metrics)) < 5000  # The rest have been sorted away.
    timing = Timing(**metrics.timings()["queue_time"])
    assert timing == Timing(**metrics.timings()["queue_time"])
    assert (timing.count, timing.total) == (len(waits), pytest.approx(waits.sum()))
    expected = np.percentile(waits, [50, 90, 99])
    assert [timing.p50, timing.p90, timing.p99] == pytest.approx(expected, rel=0.03)
    assert [count for _, count in timing.buckets] == [(waits <= b).sum() for b, _ in timing.buckets]
    assert {0.001, 0.0025, 0.005, 10.0, math.inf} <= {bound for bound, _ in timing.buckets}


def test_times_beyond_the_bounds_are_counted():
    metrics = Metrics()
    metrics.ran((0.0, 0.0, 1e6, 1e6))
    timings = SimpleNamespace(**{name[:-5]: Timing(**t) for name, t in metrics.timings().items()})
    assert (timings.copy_in.count, timings.compute.count, timings.compute.total) == (1, 1, 1e6)
    assert timings.copy_in.p99 <= 1e-6 < 9e3 < timings.compute.p99 < math.inf
