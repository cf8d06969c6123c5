"""Real exports, unedited, against ONNX Runtime's answer to each request alone.

`python -m tests.benchmarks.exports FOLDER DEVICE [NAME...]` checks what `exporting` and
`architectures` have written.
"""

import asyncio
import sys
import time
from pathlib import Path

import numpy as np

import asynctrt
from asynctrt.checking.expected import largest_error
from asynctrt.graph.onnx_file import require
from tests.benchmarks import architectures

REQUESTS = 12
TOLERANCE = 1e-2
LINE_TOPS = (47, 65, 83, 100)
TEXT = {"axes": {"length": (1, 128)}}
CACHED = [f"past_key_values.{layer}.{part}" for layer in range(6) for part in ("key", "value")]


def text(random, number):
    ids = random.integers(1000, 5000, (1, 5 + 3 * number))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def next_token(random, number):
    past = 4 + number % 2
    cache = {name: random.normal(size=(1, 12, past, 64)).astype(np.float32) for name in CACHED}
    return cache | {
        "input_ids": random.integers(1000, 5000, (1, 1)),
        "attention_mask": np.ones((1, past + 1), np.int64),
        "position_ids": np.array([[past]]),
    }


def speech(random, _):
    return {
        "input": random.normal(0, 0.1, (1, 576)).astype(np.float32),
        "state": random.normal(0, 0.1, (2, 1, 128)).astype(np.float32),
        "sr": np.array(16000),
    }


def noise(name, *shape):
    return lambda random, _: {name: random.uniform(-1, 1, shape).astype(np.float32)}


def picture(random, _):
    return {"image": random.random((1, 3, 224, 224), np.float32)}


def graph(random, number):
    nodes = 50 + 20 * number
    return {
        "nodes": random.normal(size=(nodes, 32)).astype("f"),
        "edges": random.integers(0, nodes, (2, 5 * nodes)),
    }


def page(height, width, number=0):
    """A part of scikit-image's scanned page, scaled as RapidOCR scales it."""
    from skimage import data

    grey = np.roll(np.tile(data.page(), (5, 3)), 17 * number, axis=1)[:height, :width]
    return np.repeat(grey[None, None], 3, axis=1).astype(np.float32) / 127.5 - 1


def line(width):
    """Parts of that page's lines of text, 48 pixels high."""

    def make(_, number):
        from skimage import data, transform

        top, left = LINE_TOPS[number % 4], 60 * (number // 4)
        crop = data.page()[top : top + 20, left : left + width * 20 // 48]
        grey = transform.resize(crop, (48, width)).astype(np.float32)
        return {"x": np.repeat(grey[None, None], 3, axis=1) * 2 - 1}

    return make


def pictures(low, high):
    return {"shapes": {"x": ((1, *low), (8, *high))}, "precision": "fp16"}


# For each, the options that it needs, and what makes a request.
MODELS = {
    "minilm": ({"axes": {"sequence_length": (1, 128)}}, text),
    "cross-encoder": (TEXT, text),
    "t5": (TEXT, text),
    "gpt2": ({"axes": {"length": (1, 16), "past": (0, 64), "total": (1, 80)}}, next_token),
    "whisper": ({}, noise("input_features", 1, 80, 3000)),
    "vit": ({}, noise("pixel_values", 1, 3, 224, 224)),
    "silero": ({"shapes": {"input": [(32, 576)] * 2, "state": [(2, 32, 128)] * 2}}, speech),
    "detector": (pictures((3, 32, 32), (3, 256, 256)), lambda _, n: {"x": page(256, 256, n)}),
    "recogniser": (pictures((3, 48, 32), (3, 48, 320)), line(320)),
    "orientation": (pictures((3, 48, 192), (3, 48, 192)), line(192)),
    "iris": ({}, noise("X", 1, 4)),
    **dict.fromkeys(architectures.NAMES, ({}, picture)),
    **dict.fromkeys(architectures.TEXT, ({}, text)),
    **dict.fromkeys(
        architectures.DETECTORS,
        ({}, lambda random, _: {"image": random.random((1, 3, 320, 320), "f")}),
    ),
    "graph_network": ({}, graph),
    **dict.fromkeys(architectures.SOUND, ({}, noise("input_values", 1, 8000))),
}


def alone(session, feed):
    found = session.run(None, feed)
    arrays = (
        np.float32([list(row.values()) for row in o]) if type(o) is list else o for o in found
    )
    return dict(zip((output.name for output in session.get_outputs()), arrays, strict=True))


def share_of_boxes_missed(pairs):
    """Rounding reorders near ties, so each box is looked for anywhere, to within a pixel."""
    missed = [
        np.abs(wanted[:, None] - found).max(2).min(1, initial=np.inf) > 1 for found, wanted in pairs
    ]
    return float(np.concatenate(missed).mean())


def with_tf32_weights(path):
    onnx = require("onnx", "comparing")
    for tensor in (model := onnx.load(path)).graph.initializer:
        if tensor.data_type == tensor.FLOAT and len(tensor.dims) > 1:
            tensor.raw_data = (
                np.frombuffer(tensor.raw_data, "u4") + (1 << 12) >> 13 << 13
            ).tobytes()
    return model.SerializeToString()


async def check(path, device, **more):
    """Prints what the pool decided, and returns the largest error."""
    options, make = next(found for name, found in MODELS.items() if path.name.startswith(name))
    runtime = require("onnxruntime", "comparing")
    runtime.set_default_logger_severity(3)
    session, random = runtime.InferenceSession(path), np.random.default_rng(0)
    names = [tensor.name for tensor in session.get_inputs()]
    feeds = [{n: feed[n] for n in names} for feed in (make(random, n) for n in range(REQUESTS))]
    start = time.perf_counter()
    async with asynctrt.open_pool(path, device=device, **options | more) as pool:
        seconds = time.perf_counter() - start
        answers = await asyncio.gather(*map(pool.infer, feeds))
        batches = pool.statistics().batches
    if path.name.startswith(tuple(architectures.DETECTORS)):
        pairs = [
            (answer["output"], alone(session, feed)["output"])
            for feed, answer in zip(feeds, answers, strict=True)
        ]
        # Random weights leave near ties, so boxes are lost to TF32's rounding in any runtime.
        rounded = runtime.InferenceSession(with_tf32_weights(path))
        control = share_of_boxes_missed(
            (alone(rounded, feed)["output"], pair[1])
            for feed, pair in zip(feeds, pairs, strict=True)
        )
        print(f"Rounding the weights alone moves {control:.0%} of the boxes")
        worst = share_of_boxes_missed(pairs)
    else:
        worst = max(
            largest_error(answer[name], wanted)
            for feed, answer in zip(feeds, answers, strict=True)
            for name, wanted in alone(session, feed).items()
        )
    print(f"{path.stem}: error {worst:.1e}; {batches} batches; opened in {seconds:.1f} s")
    print(f"  batching {pool.batching}\n  buckets {pool.buckets}")
    for stage in pool.stages if pool.stages[1:] else ():
        print(f"  {stage.device}, batching {bool(stage.batching)}: {stage.reason}")
    return worst


async def main(folder, device, names):
    missed = False
    for path in sorted(folder.glob("*.onnx")):
        if path.name.startswith(tuple(names or MODELS)):
            try:
                missed |= await check(path, device) > TOLERANCE
            except asynctrt.AsyncTRTError as refusal:
                print(f"{path.stem}: refused: {refusal}")
                missed = True
    return missed


if __name__ == "__main__":
    sys.exit(asyncio.run(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])))
