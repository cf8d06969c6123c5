"""The inputs that `verify` and `bench` run: the user's own, or random ones."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from asynctrt.admission.checker import Checker
from asynctrt.admission.table import Tally
from asynctrt.backends.protocol import Backend, Slot, run_blocking
from asynctrt.checking.exercises import take_rows
from asynctrt.errors import InputError
from asynctrt.model.buckets import Bucketer, Padding
from asynctrt.model.padding import Padded
from asynctrt.model.samples import sample
from asynctrt.planning.profiles import Profiles
from asynctrt.signature import Signature
from asynctrt.spec import Array, Decision, InputSpec, Shape, Shapes

_RANDOM_ROWS = 8


class Sample(NamedTuple):
    """One launch."""

    arrays: list[Array]
    values: Shapes
    signature: Signature
    padding: Padding | None = None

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
        return self._replace(arrays=take_rows(self.signature, self.arrays, chosen))

    def unpadded(self) -> "Sample":
        """As a caller would send it."""
        if self.padding is None:
            return self
        arrays = [
            np.array(a[part]) for a, part in zip(self.arrays, self.padding.filled, strict=True)
        ]
        return self._replace(arrays=arrays, padding=None)

    def padded(self, bucketer: Bucketer | None) -> "Sample":
        if bucketer is None:
            return self
        shapes, padding = bucketer.round_up(tuple(array.shape for array in self.arrays))
        if padding is None:
            return self
        return self._replace(arrays=padding.apply(self.arrays, shapes), padding=padding)


def random_samples(profiles: Profiles, bucketer: Bucketer | None) -> list[Sample]:
    """For each profile: its opt shapes with a few rows, and its smallest and largest rows.

    Where padding is to keep the answer, one more is padded.
    """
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
    samples = [random_sample(random, profiles, shapes) for shapes in dict.fromkeys(launches)]
    if bucketer is not None and bucketer.plan.exact:
        lengths = [max(axis.lengths[0] - 1, 1) for axis in bucketer.plan.axes]
        short = random_sample(random, profiles, profile.tuned(max(low, 1), lengths))
        samples += [padded for padded in [short.padded(bucketer)] if padded.padding]
    return samples


def random_sample(random: np.random.Generator, profiles: Profiles, shapes: Shapes) -> Sample:
    arrays = [_random(random, *pair) for pair in zip(profiles.data, shapes, strict=False)]
    return Sample(arrays, shapes[len(arrays) :], profiles.signature)


def file_samples(path: Path, backend: Backend, batching: Decision, buckets: Padded) -> list[Sample]:
    """The arrays of an .npz file, checked and padded as a pool would, and cut into launches."""
    profiles, checker = backend.profiles, Checker(backend, batching, buckets, Tally())
    named = read_inputs(path)
    single = len(named) == len(profiles.inputs) - len(profiles.findings.defaults) == 1
    checked = checker.check(named.popitem()[1] if single else named)
    arrays = list(map(np.asarray, checker.copy_arrays(checked.sources)))
    key = checked.key[: len(profiles.inputs)]
    whole = Sample(arrays, key[len(arrays) :], profiles.signature)
    whole = whole.padded(buckets.bucketer if checked.padding else None)
    if checked.whole:
        return [whole]
    samples = []
    for first in range(0, checked.rows, checked.room):
        left = min(checked.rows - first, checked.room)
        samples.append(whole.rows(first, profiles.fewest_rows(key, left)))
    return samples


def read_inputs(path: Path) -> dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: loaded}
        with loaded:
            arrays = dict(loaded)
    except MemoryError:
        raise
    except Exception as error:  # Damage shows as an error of zipfile, zlib, tokenize or numpy.
        reason = getattr(error, "strerror", None) or "it is not a whole .npz file of numbers"
        raise InputError(f"cannot read the inputs {str(path)!r}: {reason}") from None
    for name in [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise InputError(f"cannot read the inputs {str(path)!r}: {name!r} in it is not an array")
    return arrays


def _random(random: np.random.Generator, spec: InputSpec, shape: Shape) -> Array:
    values = sample(random, "unit", spec, shape)
    if spec.dtype.kind in "iu" and spec.dtype.itemsize > 1 and len(shape) > 1:
        values[..., :1] = 1  # A mask that hides everything has no right answer.
    return values
