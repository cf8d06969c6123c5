import math

import numpy as np
import pytest

from asynctrt.pool.meter import Meter


def test_percentiles_and_buckets_match_the_samples():
    meter, waits = Meter(), np.random.default_rng(0).lognormal(-6, 2, 30_000)
    for now, group in enumerate(waits.reshape(-1, 30)):
        meter.started(30, 32, True, now)
        meter.answered(0.0, 1.0, (-group).tolist())
    assert len(meter._totals.answers) < 100  # The rest have been sorted away.
    timing = meter.timings().queue
    assert timing == meter.timings().queue
    assert (timing.count, timing.total) == (len(waits), pytest.approx(waits.sum()))
    expected = np.percentile(waits, [50, 90, 99])
    assert [timing.p50, timing.p90, timing.p99] == pytest.approx(expected, rel=0.03)
    assert [count for _, count in timing.buckets] == [(waits <= b).sum() for b, _ in timing.buckets]
    assert {0.001, 0.0025, 0.005, 10.0, math.inf} <= {bound for bound, _ in timing.buckets}


def test_times_beyond_the_bounds_are_counted():
    meter = Meter()
    meter.ran((0.0, 0.0, 1e6, 1e6))
    timings = meter.timings()
    assert (timings.copy_in.count, timings.compute.count, timings.compute.total) == (1, 1, 1e6)
    assert timings.copy_in.p99 <= 1e-6 < 9e3 < timings.compute.p99 < math.inf
