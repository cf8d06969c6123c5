"""What it costs to suppress a detector's boxes, and to give a text model no ranges.

`python -m tests.benchmarks.stages FOLDER` needs the benchmarks' MiniLM there.
"""

import asyncio
import statistics
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np

import asynctrt
from asynctrt import steps
from asynctrt.graph.models import read
from tests import models
from tests.benchmarks import generated, rounds, workloads

CANDIDATES = 0.01  # The share of anchors that pass the threshold, as in a busy photo.


def suppression(score):
    """As exporters append it."""
    numbers = {"zero": 0, "one": 1, "four": 4, "end": 1 << 30, "most": 300}
    return models.model(
        "(float[n, values, all] detections) => (int64[k, 3] kept)",
        """
        sides = Slice(detections, zero, four, one)
        boxes = Transpose<perm = [0, 2, 1]>(sides)
        odds = Slice(detections, four, end, one)
        kept = NonMaxSuppression<center_point_box = 1>(boxes, odds, most, iou, score)
        """,
        iou=np.float32([0.45]),
        score=np.float32([score]),
        **{name: np.int64([number]) for name, number in numbers.items()},
    )


async def compare(pools, requests, count=5):
    """Each pool's rate, and its share of the first one's."""
    rates = {name: [] for name in pools}
    for _ in range(count + 1):
        for name, pool in pools.items():
            rates[name].append(await rounds.in_turn(pool.infer, requests))
    first = next(iter(rates.values()))
    for (name, own), pool in zip(rates.items(), pools.values(), strict=True):
        share = statistics.median(np.divide(own, first)[1:])
        alone = await rounds.latency(lambda pool=pool: pool.infer(requests[0]))
        print(
            f"{name}: {statistics.median(own[1:]):,.0f} a second, {share:.0%}; "
            f"alone, {alone:,.0f} us; {pool!r}",
            flush=True,
        )


async def detector(ready):
    model = generated.detector()
    images = list(np.random.default_rng(0).integers(0, 256, (64, 1, 640, 640, 3), np.uint8))
    options = {"before": {"image": steps.pixels(scale=1 / 255)}}
    async with AsyncExitStack() as stack:

        def opened(**more):
            return stack.enter_async_context(asynctrt.open_pool(model, **options, **more))

        pools = {"The detector": await opened()}
        (raw,) = (await pools["The detector"].infer(images[0]))["detections"]
        score = float(np.sort(raw[4:], None)[-int(CANDIDATES * raw.shape[1])])
        ends = {
            "NonMaxSuppression": suppression(score),
            "steps.detections": steps.detections(score),
        }
        opening = [opened(after={"detections": end}) for end in ends.values()]
        pools |= zip(ends, [await own for own in opening], strict=True)
        await ready()
        await compare(pools, images)


async def text(folder, ready):
    workload = workloads.MODELS["minilm"](folder)
    (length,) = {tensor.axis_names[1] for tensor in read(workload.onnx).tensors()[0]}
    async with (
        asynctrt.open_pool(workload.onnx, axes={length: (1, 128)}) as ranged,
        asynctrt.open_pool(workload.onnx) as free,
    ):
        await ready()
        await compare({"MiniLM with axes=": ranged, "With no ranges": free}, workload.requests)


async def main(folder):
    await detector(lambda: asyncio.sleep(0))
    await text(folder, lambda: asyncio.sleep(0))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
