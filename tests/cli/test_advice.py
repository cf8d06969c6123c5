"""What `bench` says and draws of figures that the test gives it."""

from types import SimpleNamespace

import numpy as np
import pytest

from asynctrt import Decision
from asynctrt.cli.measuring.bounds import Bounds
from asynctrt.cli.measuring.load import Measurement
from asynctrt.cli.measuring.plot import draw
from asynctrt.cli.measuring.results import Results
from asynctrt.cli.measuring.sweep import Point, Setting, stream_counts


def point(streams, throughput, p99_ms, *, callers=None, rate=None):
    latencies = np.array([p99_ms / 2] * 9000 + [p99_ms] * 1000) / 1e3
    return Point(Setting(streams, 8), callers, Measurement(latencies, throughput, 1, rate), 0)


def results(points, budget_ms=None):
    workload = SimpleNamespace(shapes={"x": (1, 4)}, batching=Decision(True, ""))
    bounds = Bounds("A GPU", floor=0.5e-3, ceiling=10_000, streams=8, batch=8)
    return Results(workload, bounds, points, [], None, budget_ms and budget_ms / 1e3)


CLOSED = [
    point(1, 1000, 1, callers=1),
    point(1, 6000, 4, callers=16),
    point(4, 9400, 8, callers=64),
    point(8, 9500, 16, callers=128),
]
AT_RATES = [
    point(1, 1000, 1, rate=1000),
    point(1, 6000, 3, rate=8000),
    point(4, 7900, 5, rate=8000),
    point(8, 8000, 6, rate=8000),
]


@pytest.mark.parametrize(
    ("points", "budget_ms", "place"),
    [
        *((CLOSED, None, 2), (CLOSED, 100, 2), (CLOSED, 7.9, 1), (CLOSED, 4, 1), (CLOSED, 2, 0)),
        *((AT_RATES, None, 2), (AT_RATES, 4, 0)),
    ],
)
def test_the_most_throughput_within_the_budget_and_then_the_quickest(points, budget_ms, place):
    assert results(points, budget_ms).recommended is points[place]


def test_the_text_gives_the_figures_and_the_setting():
    lines = results(CLOSED, 5).text().splitlines()
    row = next(line for line in lines if line.endswith("<- recommended"))
    assert row.split()[:7] == ["1", "8", "16", "6,000", "60%", "2.00", "4.00"]
    assert lines[-1] == (
        "Recommended for a p99 within 5 ms: streams=1, max_batch=8. With 16 callers, it served "
        "6,000 requests/s, 60% of the ceiling, with a p99 of 4.00 ms."
    )


def test_it_says_why_nothing_is_recommended():
    assert results(CLOSED, 0.8).advice() == (
        "No setting fits a p99 of 0.8 ms. The lowest was 1.00 ms, "
        "from streams=1, max_batch=8 with 1 caller."
    )
    assert results(CLOSED, 0.4).advice().endswith("The budget is below the floor.")
    behind = results(AT_RATES[1:2], 100)
    assert behind.advice().startswith("No setting kept up with the arrivals.")
    assert "fell behind" in behind.text()


def test_the_plot_has_a_line_for_each_setting_less_the_points_that_fell_behind():
    (axes,) = draw(results(AT_RATES, 5.5), "m.onnx").axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert lines["streams=1, max_batch=8"] == [[1000, 1]]
    assert lines["recommended"] == lines["streams=4, max_batch=8"] == [[7900, 5]]
    assert (lines["ceiling"][0][0], lines["floor"][0][1], lines["budget"][0][1]) == (1e4, 0.5, 5.5)


def test_a_far_ceiling_does_not_squash_the_plot():
    (axes,) = draw(results(CLOSED[:1]), "m.onnx").axes
    assert axes.get_xlim()[1] < 2000
    assert any("10,000 a second" in line.get_label() for line in axes.lines)


def test_the_streams_tried_follow_the_default():
    assert list(map(stream_counts, (1, 2, 4, 8))) == [[1, 2], [1, 2, 4], [1, 4, 8], [1, 4, 8]]
