"""The benchmark of steps, on a small model. Speed is never judged."""

import numpy as np

import asynctrt
from asynctrt.graph.models import read
from asynctrt.options import Options
from asynctrt.planning.candidates import plans
from tests import models
from tests.benchmarks import generated, limits, steps
from tests.simulated.test_benchmarks import briefly, measured  # noqa: F401 - It is a fixture.
from tests.simulation.install import RTX


def small_detector(side):
    return models.model(
        f"(float[n, 3, {side}, {side}] image) => (float[n, 6, {side * side // 2}] detections)",
        "detections = Reshape(image, to)",
        to=np.int64([0, 6, -1]),
    )


@RTX
def test_the_pool_is_measured_against_the_ceiling(simulated):
    _, figures = measured(steps.set_up(small_detector, side=4, boxes=3, callers=32))
    assert {steps.POOL, limits.CEILING, "Against the ceiling"} <= set(figures)


def test_the_full_detectors_batching_does_not_rest_on_the_order_of_near_ties():
    findings = next(plans(read(generated.detector()), Options.of(**steps.step_options()))).findings
    assert (findings.chosen, findings.rows.is_proven) == (
        ("detections", "detections.classes"),
        True,
    )


def test_the_step_keeps_the_detectors_best_boxes():
    model, options = generated.detector(64), steps.step_options(10)
    image = np.random.default_rng(0).integers(256, size=(1, 64, 64, 3), dtype=np.uint8)
    floats = image.transpose(0, 3, 1, 2) * np.float32(1 / 255)
    ((whole,),) = (found["detections"] for found in models.alone(model, [{"image": floats}]))
    with asynctrt.open_blocking(model, device="cpu", max_batch=2, **options) as pool:
        assert "the graph keeps rows independent" in pool.batching.reason
        boxes, (scores,), (classes,) = (output[0] for output in pool.infer(image).values())
    best = np.argsort(-whole[4:].max(0), kind="stable")[:10]
    assert boxes.tolist() == whole[:4, best].tolist()
    assert scores.tolist() == whole[4:, best].max(0).tolist() == whole[4 + classes, best].tolist()
