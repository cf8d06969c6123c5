"""`steps.detections`, against greedy suppression as torchvision defines it."""

import anyio
import numpy as np
import pytest

from asynctrt import InputError, ModelError, steps
from tests import models
from tests.pool.checks import answers

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

ANCHORS = 200
RAW = models.model(f"(float[n, 7, {ANCHORS}] x) => (float[n, 7, {ANCHORS}] y)", "y = Identity(x)")


def greedy(boxes, scores, classes, iou):
    kept, areas = [], np.prod(boxes[:, 2:] - boxes[:, :2], 1)
    for n in np.argsort(-scores):
        sides = np.minimum(boxes[kept, 2:], boxes[n, 2:]) - np.maximum(
            boxes[kept, :2], boxes[n, :2]
        )
        common = sides.clip(0).prod(1)
        with np.errstate(invalid="ignore"):
            if not (
                (common / (areas[kept] + areas[n] - common) > iou) & (classes[kept] == classes[n])
            ).any():
                kept.append(n)
    return kept


def expected(anchors, step, suppress=greedy):
    scores, classes = anchors[4:].max(0), anchors[4:].argmax(0)
    boxes = np.concatenate([anchors[:2] - anchors[2:4] / 2, anchors[:2] + anchors[2:4] / 2]).T
    boxes, scores, classes = (own[scores > step.score] for own in (boxes, scores, classes))
    kept = np.int64(suppress(boxes, scores, classes, step.iou))[: step.most]
    found = np.zeros((step.most, 6), "f")
    found[: len(kept)] = np.column_stack([boxes, scores, classes])[kept]
    return found, len(kept)


def scenes():
    random = np.random.default_rng(0)
    for spread, loudest in [(100, 1), (30, 1), (600, 1), (100, 0.27), (100, 0.1)]:
        places, sides = (
            random.uniform(0, spread, (2, ANCHORS)),
            random.uniform(20, 60, (2, ANCHORS)),
        )
        scores = np.float16(random.permutation(3 * ANCHORS) * loudest / 3 / ANCHORS)  # No ties.
        yield np.concatenate([places, sides, scores.reshape(3, -1)]).astype("f")
    chain = np.zeros((7, ANCHORS), "f")  # Each box covers the next, so every second one is kept.
    chain[0], chain[2:4], chain[5] = 3 * np.arange(ANCHORS), 10, 1 - np.arange(ANCHORS) / 512
    yield chain
    yield chain * np.float32([0, 0, 0, 0, 1, 1, 1])[:, None]  # Boxes of no area cover nothing.


@pytest.mark.parametrize(
    "step", [steps.detections(most=40), steps.detections(0.5, 0.2, 250)], ids=repr
)
@pytest.mark.parametrize("precision", [None, "fp16"])
async def test_it_keeps_what_greedy_suppression_does_and_batches(
    open_pool, target, step, precision
):
    if target == "simulated" and (precision or step.most > 40):
        pytest.skip("the simulation takes long over a loop")
    async with open_pool(
        RAW, after={"y": step}, precision=precision, fallback=False, streams=1
    ) as pool:
        assert (bool(pool.batching), list(pool.outputs)) == (True, ["y", "y.count"])
        found = await answers(pool, [scene[None] for scene in scenes()])
    for scene, outputs in zip(scenes(), found, strict=True):
        boxes, count = expected(scene, step)
        assert outputs["y.count"].tolist() == [count]
        np.testing.assert_allclose(outputs["y"], boxes[None], atol=1e-4)


async def test_the_reference_is_torchvisions():
    def compare():
        torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")

        def theirs(*arrays_and_iou):
            return ops.batched_nms(*map(torch.from_numpy, arrays_and_iou[:3]), arrays_and_iou[3])

        for scene in scenes():
            step = steps.detections()
            np.testing.assert_array_equal(
                expected(scene, step)[0], expected(scene, step, theirs)[0]
            )

    await anyio.to_thread.run_sync(compare)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
async def test_mistakes(open_pool):
    for given in (
        {"score": -0.1},
        {"iou": "0.5"},
        {"iou": float("nan")},
        {"most": 0},
        {"most": 1.5},
    ):
        with pytest.raises(InputError, match=f"detections' {next(iter(given))}"):
            steps.detections(**given)
    for shape in ("n, 7", "n, 4, 9"):
        with pytest.raises(ModelError, match=r"4 \+ classes"):
            async with open_pool(models.double(shape), after={"y": steps.detections()}):
                pass
