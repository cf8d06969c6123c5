"""The eight models, each with its options and its requests. Nothing here needs a GPU."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests import models
from tests.benchmarks import generated
from tests.benchmarks.assets import resnet_images, sentences
from tests.benchmarks.light import BUCKETS
from tests.benchmarks.rounds import CALLERS


class Workload(NamedTuple):
    onnx: Path | bytes
    options: dict
    """What the model cannot be opened without."""
    requests: list
    """Of one row each."""

    def length(self, request):
        """The bucket that it falls into, or 0 if the model has none."""
        if "buckets" not in self.options:
            return 0
        own = next(iter(request.values())).shape[1]
        return min(length for length in self.options["buckets"].lengths if length >= own)

    def padded(self, request, length):
        if not length:
            return request
        return {name: np.pad(x, [(0, 0), (0, length - x.shape[1])]) for name, x in request.items()}

    def at_quantile(self, quantile):
        """The requests in the bucket at that place between the shortest and the longest."""
        lengths = [self.length(request) for request in self.requests]
        wanted = sorted(lengths)[int(quantile * len(lengths))]
        return [r for r, length in zip(self.requests, lengths, strict=True) if length == wanted]


def images(side, count=CALLERS):
    """Separate arrays, which together are far larger than a processor's cache."""
    first = np.random.default_rng(0).random((1, 3, side, side), np.float32)
    return [np.roll(first, shift, axis=2) for shift in range(count)]


def each_caller(make):
    return [make(number) for number in range(CALLERS)]


MODELS = {
    "resnet50": lambda folder: Workload(
        folder / "resnet50.onnx", {}, resnet_images(folder, CALLERS)
    ),
    "mobilenet": lambda _: Workload(generated.mobilenet(), {}, images(224)),
    "vit": lambda _: Workload(generated.vit(), {}, images(224)),
    "detector": lambda _: Workload(generated.detector(), {}, images(640, 64)),
    "minilm": lambda folder: Workload(
        folder / "minilm.onnx", {"buckets": BUCKETS}, sentences(folder)
    ),
    "recurrent": lambda _: Workload(
        models.recurrent_step(width=128), {}, each_caller(lambda n: models.step_inputs(n, 128))
    ),
    "ranker": lambda _: Workload(generated.ranker(), {}, each_caller(generated.ranker_inputs)),
    "floats": lambda _: Workload(models.D, {}, each_caller(models.rows)),
}
TITLES = {
    "resnet50": "ResNet-50",
    "mobilenet": "MobileNetV3-Large",
    "vit": "ViT-S/16",
    "detector": "YOLOv8s-like detector",
    "minilm": "MiniLM",
    "recurrent": "LSTM step",
    "ranker": "Ranker with 27 inputs",
    "floats": "Four floats",
}
