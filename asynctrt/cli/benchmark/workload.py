"""The requests that `bench` sends, and the launches that they make."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asynctrt.admission.checker import Inputs
from asynctrt.cli.checks import runnable
from asynctrt.cli.samples import Sample, file_samples, random_sample
from asynctrt.model.loaded import LoadedModel
from asynctrt.planning.profiles import Profiles
from asynctrt.spec import Array, Decision, Shape

_MOST_DISTINCT = 256
_SMALLEST_IMAGE = 28


@dataclass(frozen=True)
class Workload:
    """With batching, a request is one row. Without, it is the whole of the inputs."""

    batching: Decision
    requests: list[Inputs]
    shapes: dict[str, Shape]
    """Those of one request."""
    smallest: Sample
    full: Sample
    float_images: list[str]
    """The float32 inputs that are shaped like images."""
    is_fp16: bool
    """As far as can be told: an engine from elsewhere does not say."""

    @property
    def batch_limits(self) -> tuple[int, int]:
        """The fewest and most requests that a launch has room for."""
        if not self.batching:
            return 1, 1
        return self.smallest.size, self.full.size


def choose_workload(model: LoadedModel, inputs: Path | None) -> Workload:
    backend, profiles, batching = model.backend, model.profiles, model.batching
    if inputs is None:
        first = next(iter(profiles))
        shapes = first.tuned(first.row_limits[1]) if batching else first.opt
        samples, _ = runnable(backend, [random_sample(np.random.default_rng(0), profiles, shapes)])
    else:
        samples = file_samples(inputs, backend, batching, model.buckets)
    smallest = full = samples[0]
    if batching and full.size:
        lows, highs = zip(*profiles.row_ranges(full.key), strict=True)
        smallest, full = full.rows(0, max(min(lows), 1)), full.rows(0, max(highs))
        rows = (sample.rows(row, 1) for sample in samples for row in range(sample.size))
        samples = list(itertools.islice(rows, _MOST_DISTINCT))
    elif batching:
        batching = Decision(False, "the inputs have no rows")
    names = [spec.name for spec in profiles.data]
    request_shapes = dict(zip(names, samples[0].unpadded().shapes, strict=False))
    requests = [_request(profiles, sample.unpadded()) for sample in samples]
    images = [name for name, a in zip(names, full.arrays, strict=True) if _is_float_image(a)]
    is_fp16 = profiles.findings.halved or any(a.dtype == np.float16 for a in full.arrays)
    return Workload(batching, requests, request_shapes, smallest, full, images, is_fp16)


def _is_float_image(array: Array) -> bool:
    if array.dtype != np.float32 or array.ndim != 4:
        return False
    channels, *sides = sorted(array.shape[1:])
    return channels in (1, 3, 4) and min(sides) >= _SMALLEST_IMAGE


def _request(profiles: Profiles, sample: Sample) -> Inputs:
    named = {spec.name: array for spec, array in zip(profiles.data, sample.arrays, strict=True)}
    for spec, values in zip(profiles.valued, sample.values, strict=True):
        named[spec.name] = np.array(values, spec.dtype).reshape(spec.shape)
    return named if len(named) > 1 else named.popitem()[1]
