"""The inputs that `verify` and `bench` run: the user's own, or random ones."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asynctrt.admission.checking import Checker
from asynctrt.backends.profiles import Profiles
from asynctrt.backends.protocol import Backend, Slot, run_blocking
from asynctrt.errors import InputError
from asynctrt.memory.dtypes import integer_limits, is_float
from asynctrt.signature import Signature
from asynctrt.spec import Array, Decision, InputSpec, Shape, Shapes

_RANDOM_ROWS = 8


class Sample(NamedTuple):
    """One launch."""

    arrays: list[Array]
    values: Shapes
    signature: Signature

    @property
    def shapes(self) -> Shapes:
        return (*(array.shape for array in self.arrays), *self.values)

    @property
    def key(self) -> Shapes:
        return self.signature.key(self.shapes)

    @property
    def size(self) -> int:
        return self.signature.rows(self.shapes)

    def run(self, slot: Slot) -> list[Array]:
        return run_blocking(slot, self.arrays, self.values)

    def rows(self, first: int, count: int) -> "Sample":
        """Rows from `first` on, starting over at the end."""
        chosen = np.arange(first, first + count)
        pairs = zip(self.arrays, self.signature.inputs, strict=True)
        return self._replace(arrays=[a.take(chosen, axes.batch, mode="wrap") for a, axes in pairs])


def random_samples(profiles: Profiles) -> list[Sample]:
    """For each profile: its opt shapes with a few rows, and its smallest and largest rows."""
    random, launches, inputs = np.random.default_rng(0), [], profiles.signature.inputs
    for profile in profiles:
        low, high = profile.row_limits
        launches.append(profile.tuned(min(max(low, _RANDOM_ROWS), high)))
        for end in (profile.low, profile.high):
            varied = [
                axes.with_rows(shape, axes.rows(fewest) or 0)
                for axes, fewest, shape in zip(
                    inputs, profile.tuned(max(low, 1)), end, strict=False
                )
            ]
            launches.append((*varied, *profile.opt[len(profile.data) :]))
    return [random_sample(random, profiles, shapes) for shapes in dict.fromkeys(launches)]


def random_sample(random: np.random.Generator, profiles: Profiles, shapes: Shapes) -> Sample:
    arrays = [_random(random, *pair) for pair in zip(profiles.data, shapes, strict=False)]
    return Sample(arrays, shapes[len(arrays) :], profiles.signature)


def file_samples(path: Path, backend: Backend, batching: Decision) -> list[Sample]:
    """The arrays of an .npz file, checked as a pool would, and cut into launches."""
    profiles, checker = backend.profiles, Checker(backend, batching, None)
    named = read_inputs(path)
    single = len(named) == len(profiles.inputs) == 1
    checked = checker.check(named.popitem()[1] if single else named)
    arrays = list(map(np.asarray, checker.copy_arrays(checked.sources)))
    whole = Sample(arrays, checked.key[len(arrays) :], profiles.signature)
    if checked.whole:
        return [whole]
    samples = []
    for first in range(0, checked.rows, checked.room):
        left = min(checked.rows - first, checked.room)
        samples.append(whole.rows(first, profiles.fewest_rows(checked.key, left)))
    return samples


def read_inputs(path: Path) -> dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: loaded}
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or "it is not a whole .npz file of numbers"
        raise InputError(f"cannot read the inputs {str(path)!r}: {reason}") from None


def _random(random: np.random.Generator, spec: InputSpec, shape: Shape) -> Array:
    if is_float(spec.dtype):
        return np.asarray(random.random(shape, np.float32)).astype(spec.dtype)
    # Wide integers are often indices or masks, and a kernel need not check its bounds.
    low, high = integer_limits(spec.dtype) if spec.dtype.itemsize == 1 else (0, 1)
    values = np.asarray(random.integers(low, high, shape, endpoint=True)).astype(spec.dtype)
    if spec.dtype.itemsize > 1 and len(shape) > 1:
        values[..., :1] = 1  # A mask that hides everything has no right answer.
    return values
