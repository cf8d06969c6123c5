"""The tensors that a request gives and gets: a model's, or for a step those that are not state."""

import functools
from collections.abc import Sequence

from asynctrt.model.index_limits import index_limits
from asynctrt.planning.profiles import Profiles
from asynctrt.spec import TensorSpec

CACHED = 1024


class Tensors:
    def __init__(self, profiles: Profiles, outputs: Sequence[TensorSpec], *, on_gpu: bool) -> None:
        self.profiles, self.signature, self.output_specs = profiles, profiles.signature, outputs
        self.outputs = [(spec.name, self.signature[spec.name]) for spec in outputs]
        self.batch_axes = [axes.batch for axes in self.signature.inputs]
        self.index_limits = index_limits(profiles) if on_gpu else []  # The CPU checks for itself.
        self.input_size = functools.lru_cache(CACHED)(profiles.input_size)
