"""A text model with no buckets, in fresh processes whose streams meet new shapes together.

Making the model needs torch, transformers and onnxscript.
"""

import asyncio
import itertools
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import asynctrt
from tests import models
from tests.benchmarks.rounds import scaled

STARTS, ROUNDS, NEW_LENGTHS, CALLERS = 100, 6, 8, 48
OPTIONS = {"axes": {"length": (2, 256)}, "precision": "fp16", "cache": False}
END, ROUNDING = 1999, 2e-2


def export(path):
    """CLIP's text encoder, with three layers and seeded weights."""
    import torch
    import transformers

    from tests.benchmarks.exporting import TOKENS, export_with

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 3, "max_position_embeddings": 256, "vocab_size": END + 1}
    config = transformers.CLIPTextConfig(bos_token_id=END - 1, eos_token_id=END, **sizes)
    ids = torch.randint(5, 1000, (2, 7))
    inputs = {"input_ids": (ids, TOKENS), "attention_mask": (torch.ones_like(ids), TOKENS)}
    model = transformers.CLIPTextModelWithProjection(config)
    export_with("dynamo", path, model, lambda own, given: own(**given).text_embeds, inputs)


def text(length, rows=1):
    ids = np.random.default_rng(length).integers(5, 1000, (1, length)).repeat(rows, 0)
    ids[:, -1] = END
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def model_in(folder):
    if not (path := folder / "clip.onnx").exists():
        export(path)
    return path


async def run(report, folder):
    path = model_in(folder)
    if not (expected := folder / "clip.npy").exists():
        session = models.require("onnxruntime", "comparing").InferenceSession(path)
        np.save(expected, [session.run(None, text(max(n, 2)))[0] for n in range(257)])

    def start(seed):
        command = [sys.executable, "-m", __name__, path, expected, str(seed)]
        return subprocess.run(command, capture_output=True, text=True)

    at_once = max((os.cpu_count() or 1) - 2, 1)
    report.heading(f"CLIP's text encoder: cold starts, {at_once} at a time")
    with ThreadPoolExecutor(at_once) as threads:
        ends = list(threads.map(start, range(round(scaled(STARTS)))))
    failed = [end for end in ends if end.returncode]
    value = f"{len(failed)} of {len(ends)} {dict(Counter(e.returncode for e in failed)) or ''}"
    report.target("Crashed", value, "none", not failed)
    wrong = Counter(line for end in ends for line in end.stdout.splitlines())
    beside = wrong.pop("beside others", 0)
    report.target("Lengths that are wrong only beside others", str(beside), "none", not beside)
    report.figure("Lengths that are wrong alone too", sorted(map(int, wrong)))
    for end in failed[:1]:
        print(end.stderr[-2000:])


async def known_beside_new(report, folder):
    """With no graphs, every launch of the known length needs the runtime cache."""
    report.heading("CLIP's text encoder: one caller of a known length, and one of new shapes")
    async with asynctrt.open_pool(model_in(folder), graphs=False, **OPTIONS) as pool:
        waits, compiles, is_done = [], [], False

        async def timed(length, times, rows=1):
            inputs, start = text(length, rows), time.perf_counter()
            await pool.infer(inputs)
            times.append(time.perf_counter() - start)

        async def known():
            while not is_done:
                await timed(50, waits)

        await pool.infer(text(50))
        caller = asyncio.ensure_future(known())
        for length in np.random.default_rng(0).permutation(np.arange(2, 257))[:120].tolist():
            await timed(length, compiles, 1 << length % 6)
        is_done = True
        await caller
    for name, times in {"A new shape": compiles, "A known one meanwhile": waits}.items():
        p50, p99, most = np.percentile(times, [50, 99, 100]) * 1e3
        report.figure(
            f"{name}: {len(times)}; p50, p99, most", f"{p50:.1f}, {p99:.1f}, {most:.0f} ms"
        )


async def cold_start(path, expected, seed):
    """TensorRT-RTX compiles a few shapes wrongly. Prints those lengths, if they are wrong alone."""

    async def is_wrong(length, rows=1):
        (found,) = (await pool.infer(text(length, rows))).values()
        return (
            not np.abs(found - expected[length]).max() < ROUNDING * np.abs(expected[length]).max()
        )

    lengths, wrong = np.random.default_rng(seed).permutation(np.arange(2, 257)).tolist(), set()
    async with asynctrt.open_pool(path, device="cuda", **OPTIONS) as pool:
        assert not pool.buckets
        for turn in range(ROUNDS):  # Each has new lengths, and those of the round before.
            own = lengths[max(turn - 1, 0) * NEW_LENGTHS : (turn + 1) * NEW_LENGTHS]
            sent = [own[n % len(own)] for n in range(CALLERS * (1 + turn))]
            wrong.update(itertools.compress(sent, await asyncio.gather(*map(is_wrong, sent))))
        for length in wrong:
            alone = [await is_wrong(length, rows) for rows in (32, 16, 8, 4, 2, 1)]
            print(length if any(alone) else "beside others")


if __name__ == "__main__":
    asyncio.run(cold_start(sys.argv[1], np.load(sys.argv[2]), int(sys.argv[3])))
