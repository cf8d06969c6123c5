"""What a sample's answer should be, how far rounding may move it, and a sketch of both.

An error is the distance between two rows. A sketch keeps distances, to within about a third.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from asynctrt.findings import SketchedOutput
from asynctrt.memory.dtypes import is_float
from asynctrt.spec import Array, Shape

_PLAINLY_ROUNDING = 0.02  # Of an output's spread. Past this, the model's sensitivity decides.
_A_FAULT = 0.3  # The known faults move answers by at least this much.
_LEAST_SPREAD = 0.1  # Of its size, for one that is nearly constant.
_NEGLIGIBLE = 1e-6
_NO_SCALE = 1e-3  # An output that is zero throughout, to this precision, gives none to judge by.
_HUGE = 1e6  # An output with larger values is compared by their logarithms.
_MOST_COMPARED = 1 << 22
_ROWS_AT_EACH_END = 4
_BINS, _SIGNS_IN_A_BIN, _SKETCH_SLACK = 24, 61, 1.5


@dataclass(frozen=True)
class Expected:
    """One output. Unless rows are independent, the whole of it counts as one row."""

    shape: Shape
    """A row's."""
    rows: Array
    is_wild: bool
    spread: float
    allowed: float
    is_sketch: bool = False

    @classmethod
    def of(cls, output: Array) -> "Expected":
        """The rows are on the first axis."""
        is_wild = not (np.abs(_flat(output, False)) < _HUGE).all()
        rows = _flat(output, is_wild)
        size, spread = (
            _norms(own).max() for own in (rows, rows - (rows.mean() if rows.size else 0))
        )
        spread = max(spread, _LEAST_SPREAD * size) + _NEGLIGIBLE / _PLAINLY_ROUNDING * math.sqrt(
            rows.shape[1]
        )
        return cls(
            output.shape[1:], rows, is_wild, float(spread), float(_PLAINLY_ROUNDING * spread)
        )

    @classmethod
    def from_sketch(cls, sketch: SketchedOutput) -> "Expected":
        shape, rows, *rest = sketch
        return cls(shape, np.array(rows, np.float32), *rest, is_sketch=True)  # type: ignore[arg-type, misc]

    @property
    def is_telling(self) -> bool:
        """Whether it could show a fault."""
        varies = self.rows.size and np.ptp(self.rows) > _NO_SCALE
        return bool(varies and self.allowed < _A_FAULT * self.spread)

    def sketch(self) -> SketchedOutput:
        def short(number: float) -> float:
            return float(f"{number:.5g}")

        rows = tuple(tuple(map(short, row)) for row in _sketched(self.rows))
        allowed = min(self.allowed * _SKETCH_SLACK, 1e30)
        return SketchedOutput(self.shape, rows, self.is_wild, short(self.spread), short(allowed))

    def allowing(self, error: float) -> "Expected":
        return replace(self, allowed=max(self.allowed, error))

    def error(self, output: Array, order: Array) -> float:
        """`order` says which of the expected rows each of the output's is."""
        if output.shape != (len(order), *self.shape):
            return math.inf
        if output.size > _MOST_COMPARED and len(order) > 2 * _ROWS_AT_EACH_END:
            ends = np.arange(-_ROWS_AT_EACH_END, _ROWS_AT_EACH_END)
            output, order = output[ends], order[ends]
        with np.errstate(all="ignore"):
            rows = _flat(output, self.is_wild)
            found = _norms((_sketched(rows) if self.is_sketch else rows) - self.rows[order]).max()
        return math.inf if np.isnan(found) else float(found)


Answer = Mapping[str, Expected]


def largest_error(found: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest expected value.

    It is infinite if the shapes differ, or any integer does, or only one side has a NaN.
    """
    if found.shape != expected.shape:
        return np.inf
    if found.dtype == expected.dtype and found.tobytes() == expected.tobytes():
        return 0.0
    if not is_float(expected.dtype):
        return 0.0 if np.array_equal(found, expected) else np.inf
    a, b = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    scale = max(np.abs(b[finite]).max(initial=0), _NO_SCALE)
    return float(np.abs(a[finite] - b[finite]).max(initial=0) / scale)


def _flat(output: Array, is_wild: bool) -> Array:
    with np.errstate(over="ignore"):
        rows = output.astype(np.float32, copy=False).reshape(
            len(output), math.prod(output.shape[1:])
        )
    return np.arcsinh(np.nan_to_num(rows, nan=np.nan)) if is_wild else rows


def _norms(rows: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


def _sketched(rows: Array) -> Array:
    """Each value goes into one bin, with a random sign. Engines store these, so it is frozen."""
    period, random = _BINS * _SIGNS_IN_A_BIN, np.random.RandomState(0)
    folded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % period)])
    folded = folded.reshape(len(rows), folded.shape[1] // period, period)
    within, across = (
        np.sign(random.random_sample(n) - 0.5).astype("f") for n in (period, folded.shape[1])
    )
    bins: Array = (across @ folded * within).reshape(len(rows), _SIGNS_IN_A_BIN, _BINS).sum(1)
    return bins
