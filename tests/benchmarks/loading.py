"""Opening from the cache, and refitting under load."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter

import numpy as np
import onnx

import asynctrt
from tests.benchmarks.rounds import latency
from tests.models import exact_matmul

REFITS, CALLERS, WIDTH = 10, 256, 512


async def cache(report, folder):
    report.heading("Opening ResNet-50 from ONNX, each time in a new process")
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-m", __name__, folder, empty]
        environment = os.environ | {"CUDA_CACHE_PATH": empty}  # The driver's cache is empty too.
        first, second = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in "12"
        )
    for name, found in (("With an empty cache", first), ("From the cache", second)):
        report.figure(
            name, "{seconds:.1f} s; then one caller's p50 is {p50:.0f} us".format(**found)
        )
    share = second["seconds"] / first["seconds"]
    report.target("The second against the first", f"{share:.0%}", "at most 25%", share <= 0.25)
    same = first["classes"] == second["classes"] == [285, 967]
    report.target("Classes from the cache", str(second["classes"]), "[285, 967]", same)


async def open_once(folder, cache):
    images, start = np.load(f"{folder}/resnet50.npz")["images"], time.perf_counter()
    async with asynctrt.open_pool(f"{folder}/resnet50.onnx", device="cuda", cache=cache) as pool:
        seconds = time.perf_counter() - start
        p50 = min([await latency(lambda: pool.infer(images[:1])) for _ in range(3)])
        classes = (await pool.infer(images))["logits"].argmax(1).tolist()
    print(json.dumps({"seconds": seconds, "p50": p50, "classes": classes}))


async def refit(report, _):
    report.heading(f"{REFITS} refits of a MatMul network under {CALLERS} callers")
    versions = [exact_matmul(WIDTH, layers=8, seed=seed) for seed in range(REFITS + 1)]
    random = np.random.default_rng(0)
    # Every tenth request is longer than a batch, and so is cut across several.
    sizes = [100 if caller % 10 == 0 else 1 for caller in range(CALLERS)]
    inputs = [random.integers(-8, 9, (size, WIDTH)).astype(np.float32) for size in sizes]
    counts, finished, slowest, seconds = Counter(), 0, 0, []

    async def caller(pool, x, answers):
        nonlocal slowest
        while finished < REFITS or not counts[REFITS]:
            oldest, start = finished, time.perf_counter()
            y = (await pool.infer(x))["y"]
            slowest = max(slowest, time.perf_counter() - start)
            possible = range(oldest, min(finished + 1, REFITS) + 1)
            counts[next((v for v in possible if np.array_equal(y, answers[v])), "wrong")] += 1
            if counts["wrong"]:
                return

    async def refit_in_turn(pool, all_weights):
        nonlocal finished
        for weights in all_weights:
            await asyncio.sleep(0.1)
            start = time.perf_counter()
            await pool.refit(weights)
            seconds.append(time.perf_counter() - start)
            finished += 1

    all_weights = [
        {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load_from_string(m).graph.initializer}
        for m, _ in versions[1:]
    ]
    answers = [[reference(x) for _, reference in versions] for x in inputs]
    async with asynctrt.open_pool(versions[0][0], refittable=True) as pool:
        callers = (caller(pool, *pair) for pair in zip(inputs, answers, strict=True))
        await asyncio.gather(refit_in_turn(pool, all_weights), *callers)
    wrong = counts.pop("wrong", 0)
    found = f"{counts.total():,} in {len(counts)} versions, {wrong} wrong"
    report.target("Answers", found, "each old or new, exactly", not wrong and len(counts) > REFITS)
    times = f"{np.median(seconds) * 1e3:.0f} ms, {slowest * 1e3:.0f} ms"
    report.figure("A refit's median time, and the slowest request", times)


if __name__ == "__main__":
    asyncio.run(open_once(*sys.argv[1:]))
