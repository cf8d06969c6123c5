"""Real models in fp16 against ONNX Runtime in fp32."""

import asyncio
import dataclasses
import itertools
import time

import numpy as np

import asynctrt
from asynctrt.findings import Findings
from asynctrt.graph.rewriter import Rewriter
from tests.benchmarks.assets import MINILM_INPUTS, SENTENCES, minilm_feed


def relative_error(found, expected):
    """The largest error, as a share of the largest expected value."""
    return float(np.abs(found - expected).max() / np.abs(expected).max())


async def longest_stall(stop):
    longest = 0.0
    while not stop.is_set():
        before = time.perf_counter()
        await asyncio.sleep(0.005)
        longest = max(longest, time.perf_counter() - before - 0.005)
    return longest


async def resnet(report, folder):
    report.heading("ResNet-50 in fp16, opened from ONNX")
    reference = np.load(folder / "resnet50.npz")
    opened = asyncio.Event()
    heartbeat = asyncio.create_task(longest_stall(opened))
    start = time.perf_counter()
    async with asynctrt.open_pool(folder / "resnet50.onnx") as pool:
        opened.set()
        report.figure("Device", pool.device_name)
        report.figure("Pool", repr(pool))
        report.figure("Time to open", f"{time.perf_counter() - start:.1f} s")
        report.figure("Longest stall of the loop meanwhile", f"{await heartbeat * 1e3:.0f} ms")
        for index, (photo, label) in enumerate([("cat", 285), ("coffee", 967)]):
            logits = (await pool.infer(reference["images"][index : index + 1]))["logits"][0]
            error = relative_error(logits, reference["logits"][index])
            value = f"class {logits.argmax()}, error {error:.1e}"
            report.target(
                photo, value, f"{label}, 5e-3", logits.argmax() == label and error <= 5e-3
            )
        images, expected = reference["images"][:, None], reference["logits"]
        answers = await asyncio.gather(*(pool.infer(images[i % 2]) for i in range(2048)))
        error = max(relative_error(a["logits"][0], expected[i % 2]) for i, a in enumerate(answers))
        report.figure("Worst error of 2,048 at once, in full batches", f"{error:.1e}")
        async with pool.map(images[i % 2] for i in range(2048)) as results:
            answers = [outputs async for outputs in results]
        error = max(relative_error(a["logits"][0], expected[i % 2]) for i, a in enumerate(answers))
        report.figure("The same through map", f"{error:.1e}")


async def minilm(report, folder):
    report.heading("MiniLM in fp16, sentences of mixed length in three buckets")
    reference = dict(np.load(folder / "minilm.npz"))
    buckets = asynctrt.Buckets([16, 32, 64], dict.fromkeys(MINILM_INPUTS, 0))
    async with asynctrt.open_pool(folder / "minilm.onnx", buckets=buckets) as pool:
        report.figure("Batching", pool.batching)
        for name, copies in (("alone", 1), ("by infer", 200), ("by map", 200)):
            indices = list(range(len(SENTENCES))) * copies
            feeds = (minilm_feed(reference[f"ids{index}"]) for index in indices)
            if name == "by map":
                async with pool.map(feeds) as results:
                    answers = [outputs async for outputs in results]
            elif name == "by infer":
                answers = await asyncio.gather(*map(pool.infer, feeds))
            else:
                answers = [await pool.infer(feed) for feed in feeds]
            found = [outputs["last_hidden_state"] for outputs in answers]
            expected = [reference[f"hidden{index}"] for index in indices]
            error = max(map(relative_error, found, expected))
            largest = max(np.abs(a - b).max() for a, b in zip(found, expected, strict=True))
            value = f"{error:.1e} ({largest:.1e} absolute)"
            report.target(f"Hidden states, {name}", value, "1e-2", error <= 1e-2)
        report.figure(
            "Requests, batches, graph replays", dataclasses.astuple(pool.statistics())[:3]
        )


def pages():
    """scikit-image's scan of a page, cut and tiled to sizes that the detector takes."""
    from skimage import data

    tiled = np.tile(data.page(), (6, 3)).astype(np.float32) / 127.5 - 1
    sizes = [(192, 384), (96, 320), (640, 480), (352, 960)]
    return [np.stack([tiled[:height, :width]] * 3)[None] for height, width in sizes]


async def detector(report, folder):
    import onnx
    import onnxruntime

    def on_the_cpu(model):
        session = onnxruntime.InferenceSession(model)
        return [session.run(None, {"x": page})[0] for page in given]

    def worst(found, expected):
        return max(map(relative_error, found, itertools.cycle(expected)))

    report.heading("The PP-OCRv6 detector with precision='fp16', pages of mixed size")
    path, given = folder / "detector.onnx", pages()
    full, half = (
        on_the_cpu(path),
        on_the_cpu(Rewriter(Findings(), "fp16", for_gpu=True).rewrite(onnx.load(path))),
    )
    shapes = {"x": ((1, 3, 32, 32), (1, 3, 640, 480), (1, 3, 960, 960))}
    async with asynctrt.open_pool(path, precision="fp16", shapes=shapes) as pool:
        answers = [await pool.infer(page) for page in given]
        answers += await asyncio.gather(*map(pool.infer, given * 8))
    found = [output for answer in answers for output in answer.values()]
    for name, expected in (("fp32", full), ("the same fp16 model", half)):
        error = worst(found, expected)
        report.target(f"Against ONNX Runtime on {name}", f"{error:.1e}", "1e-2", error <= 1e-2)
    report.figure("ONNX Runtime's own fp16 against its fp32", f"{worst(half, full):.1e}")
    pairs = list(zip(found, itertools.cycle(full)))
    report.figure(
        "Worst page's mean error against fp32", f"{max(abs(a - b).mean() for a, b in pairs):.1e}"
    )
    flipped = max(((a > 0.3) != (b > 0.3)).mean() for a, b in pairs)
    report.figure("Its pixels that cross the threshold of 0.3", f"{flipped:.3%}")
