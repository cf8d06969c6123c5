"""What `bench` says and draws of figures that the test gives it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from asynctrt import Decision
from asynctrt.cli.benchmark.bounds import Bounds
from asynctrt.cli.benchmark.load import Measurement
from asynctrt.cli.benchmark.plot import draw
from asynctrt.cli.benchmark.results import Results
from asynctrt.cli.benchmark.speeds import Bus, Traffic
from asynctrt.cli.benchmark.sweep import Point, Setting, stream_counts


def point(streams, throughput, p99_ms, *, callers=None, rate=None):
    latencies = np.array([p99_ms / 2] * 9000 + [p99_ms] * 1000) / 1e3
    return Point(Setting(streams, 8), callers, Measurement(latencies, throughput, 1, rate), 0)


SMALL = Traffic({"x": 16}, {"y": 16})


def results(points, budget_ms=None, traffic=SMALL, on_gpu=True, **facts):
    usual = {"shapes": {"x": (1, 4)}, "batching": Decision(True, "")}
    workload = SimpleNamespace(**usual | {"float_images": [], "is_fp16": False} | facts)
    bus = Bus(40e9, 40e9, 40e9 / max(traffic.up, traffic.down)) if on_gpu else None
    bounds = Bounds(
        "A GPU", 0.5e-3, 10_000, 8, 8, traffic, copy_speed=4e9, bus=bus, default_batch=8
    )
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


def busy(throughput, *, loop=0.1, copying=0.0):
    idle = point(4, throughput, 8, callers=64)
    found = replace(idle.found, loop_busy=loop, cores=2)
    return [replace(idle, found=found, streams_copying=copying)]


IMAGES = {"traffic": Traffic({"x": 3.9e6}, {"y": 16}), "float_images": ["x"]}
MASKS = {"traffic": Traffic({"x": 16}, {"boxes": 100, "masks": 3 << 20})}
OFF = {"batching": Decision(False, "rows mix")}
RANKER = {"shapes": {f"x{n}": (1, 1) for n in range(27)}}
COPYING = busy(1000, copying=0.8)


@pytest.mark.parametrize(
    ("points", "facts", "verdict", "said", "unsaid"),
    [
        (CLOSED, {}, "gpu", ['precision="fp16"', "Add GPUs"], ["streams", "Batching"]),
        (CLOSED, {"is_fp16": True} | OFF, "gpu", ["off: rows mix"], ["fp16"]),
        (CLOSED, {"on_gpu": False}, "cpu", ["doctor"], ["fp16", "Add GPUs"]),
        (CLOSED, IMAGES, "bus", ["'x' as uint8"], ["pinned_empty", "on_device", "outputs="]),
        (COPYING, IMAGES, "host_copies", ["uint8", "pinned_empty"], ["on_device"]),
        (COPYING, MASKS, "host_copies", ["'masks' is 3.00 MiB", "on_device="], ["pinned_empty"]),
        (COPYING, MASKS | {"on_gpu": False}, "host_copies", ["outputs="], ["GPU"]),
        (busy(500, loop=1), RANKER, "loop", ["pool.map", "27 inputs", "uvloop"], ["Batching"]),
        (busy(500, loop=1), OFF, "loop", ["off: rows mix", "processes"], ["rows in", "inputs"]),
        (CLOSED[:1], {}, "callers", ["--callers 16"], ["fp16"]),
        (AT_RATES, {}, "arrivals", ["--rate 100%"], ["fp16"]),
        (busy(500), {}, "unclear", ["more streams"], ["fp16"]),
    ],
)
def test_what_to_try_follows_what_was_seen(points, facts, verdict, said, unsaid):
    found = results(points, **facts)
    limit = found.fields()["limit"]
    assert limit["verdict"] == verdict
    assert [words for words in said + unsaid if words in " ".join(limit["try"])] == said
    assert "\n- ".join([limit["summary"], *limit["try"]]) in found.text()


def test_the_limit_is_judged_at_the_most_load_whatever_the_budget():
    assert results(CLOSED, 2).limit.point is CLOSED[3]
    collapsed = [point(1, 5000, 1, rate=5000), point(1, 4000, 900, rate=50_000)]
    assert results(collapsed).limit.point is collapsed[1]
    assert results([]).fields()["limit"] is None


def test_the_limits_stand_in_one_table():
    text = results(busy(1000, loop=0.25, copying=0.8), **IMAGES).text()
    table = """
             requests/s
served            1,000  streams=4, max_batch=8, with 64 callers
GPU              10,000  the ceiling
bus              10,256  3.72 MiB up at 40.0 GB/s, 16 B down at 40.0 GB/s
host copies       1,250  80% of the time; 3.72 MiB in, 16 B out; a core copies 4.00 GB/s
loop              4,000  25% of the time, apart from copying
"""
    assert table in text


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
