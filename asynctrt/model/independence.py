"""Deciding whether requests may share a batch.

They may if each output row depends on the matching input row and on nothing else. The check
runs sample batches and looks for three kinds of dependence: on the other rows' values, on
the row's position, and on the size of the batch. It gives evidence and not proof, so
whatever is inconclusive counts against batching.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

import ml_dtypes
import numpy as np

from asynctrt.backends.profiles import Profile
from asynctrt.backends.protocol import Backend, run_blocking
from asynctrt.errors import InputError, ModelError
from asynctrt.memory.dtypes import integer_limits, is_float
from asynctrt.spec import FREE, Array, Decision, InputSpec, Shapes

_SAMPLE_ROWS = 4
# Enough for a row not to be degenerate, and small enough for the check to be quick.
_SAMPLE_LENGTH = 32
# With only the neighbours changed, the same kernels do the same arithmetic on a row.
_SAME_KERNEL_ULPS = 2
# At another position or batch size, other kernels may round otherwise, and an engine may
# compute in fp16 whatever its outputs' type. These are shares of a row's largest value.
_OTHER_KERNEL_TOLERANCE = {"cpu": 1e-4, "cuda": 2e-2}
_OTHER_KERNEL_ULPS = 16

Tensors: TypeAlias = list[Array]


class _Dependent(Exception):
    """The reason why rows cannot be taken as independent."""


class _Inconclusive(_Dependent):
    """The samples showed nothing either way."""


def decide_batching(backend: Backend, batching: bool | None) -> Decision:
    """Blocks, and uses the first slot."""
    if batching is False:
        return Decision(False, "batching=False was passed")
    try:
        if backend.growing_outputs:
            name = backend.growing_outputs[0]
            raise _Dependent(f"the size of output {name!r} depends on the inputs' values")
        for profile in backend.profiles:
            _check_batch_axes(profile)
        if batching:
            return Decision(True, "batching=True was passed")
        _check_samples(backend)
    except _Dependent as reason:
        if batching:
            raise ModelError(f"batching=True is impossible: {reason}") from None
        return Decision(False, str(reason))
    return Decision(True, "rows were independent on sample inputs")


def find_dependence(backend: Backend) -> str | None:
    """After a refit: how rows now depend on each other, if the samples show that they do."""
    try:
        with suppress(_Inconclusive):
            _check_samples(backend)
    except _Dependent as reason:
        return str(reason)
    return None


def _check_batch_axes(profile: Profile) -> None:
    if not profile.data:
        raise _Dependent("every input is a shape tensor, so there are no rows")
    low, high = profile.row_limits
    for axes, spec in zip(profile.signature.inputs, profile.data, strict=True):
        fewest, most = axes.rows(spec.min_shape), axes.rows(spec.max_shape)
        if fewest is None or most is None:
            raise _Dependent(f"input {spec.name!r} is a scalar, so it has no rows")
        if not fewest <= low <= high <= most or not high:
            raise _Dependent(f"the batch axis of input {spec.name!r} cannot match the others'")


def _check_samples(backend: Backend) -> None:
    # A profile whose rows can vary shows the most.
    profile = max(backend.profiles, key=lambda p: (len(set(p.row_limits)), p.row_limits[1]))
    if profile.row_limits[1] < 2:
        raise _Inconclusive(
            "a launch holds one row, so rows cannot be compared; "
            "pass batching=True if they are independent"
        )
    modest = tuple(
        tuple(
            max(low, min(high, _SAMPLE_LENGTH))
            for low, high in zip(spec.min_shape, spec.max_shape, strict=True)
        )
        for spec in profile.data
    )
    tuned = tuple(spec.opt_shape for spec in profile.data)
    for key in dict.fromkeys(map(profile.signature.key, [modest, tuned])):
        try:
            return _Probe(backend, profile, key).check()
        except InputError as error:
            refusal = str(error)
    raise _Inconclusive(f"sample inputs were refused, so rows could not be compared: {refusal}")


class _Probe:
    """It holds each tensor with the rows first, wherever the model has them."""

    def __init__(self, backend: Backend, profile: Profile, key: Shapes) -> None:
        self._backend = backend
        self._signature = profile.signature
        self._inputs = profile.data
        self._shape_values = profile.opt[len(profile.data) :]
        self._row_shapes = [tuple(n for n in shape if n != FREE) for shape in key]
        self._low, high = profile.row_limits
        self._rows = min(high, max(_SAMPLE_ROWS, self._low + 1))
        self._random = np.random.default_rng(0)
        self._tolerance = _OTHER_KERNEL_TOLERANCE[backend.device.partition(":")[0]]

    def check(self) -> None:
        base = self._sample("unit")
        expected = self._run(base)
        responds = False
        for kind, kept in zip(self._kinds(), itertools.cycle((0, -1))):
            other = self._sample(kind)
            # The model may refuse an extreme sample, which then shows nothing.
            with suppress(*([] if kind == "unit" else [InputError])):
                responds |= self._check_neighbours(base, expected, other, kept, kind)

        self._check_placement(base, expected)
        with suppress(InputError):  # Against zeros, even a small offset stands out.
            zeros = self._sample("zeros")
            self._check_placement(zeros, self._run(zeros))
        if not responds:
            raise _Inconclusive(
                "every sample input gave the same answer, so rows could not be compared; "
                "pass batching=True if they are independent"
            )

    def _kinds(self) -> Iterator[str]:
        yield from ("unit", "large", "zeros", "ones")
        if self._backend.survives_bad_values:
            yield "wild"

    def _check_neighbours(
        self, base: Tensors, expected: Tensors, other: Tensors, kept: int, kind: str
    ) -> bool:
        """Swap one row between two batches. Returns whether their answers differ at all."""
        # Mixing is checked from both sides, because an operation such as a maximum over the
        # batch disturbs only the smaller row.
        theirs = self._run(other)
        mixed = [array.copy() for array in other]
        for array, source in zip(mixed, base, strict=True):
            array[kept] = source[kept]
        wanted = [output.copy() for output in theirs]
        if [output.shape for output in theirs] != [output.shape for output in expected]:
            raise _Dependent("the outputs' shapes depend on the inputs' values")
        for output, source in zip(wanted, expected, strict=True):
            output[kept] = source[kept]
        self._require(self._run(mixed), wanted, "the other rows", same_kernels=True)
        return kind != "wild" and not all(map(_agree, theirs, expected, itertools.repeat(0.0)))

    def _check_placement(self, sample: Tensors, expected: Tensors) -> None:
        moved = self._run([np.roll(array, 1, axis=0) for array in sample])
        rolled = [np.roll(output, 1, axis=0) for output in expected]
        self._require(moved, rolled, "its position in the batch", same_kernels=False)
        for rows in sorted({max(self._low, 1), max(self._low, self._rows // 2)} - {self._rows}):
            fewer = self._run([array[:rows] for array in sample])
            first = [output[:rows] for output in expected]
            self._require(fewer, first, "the size of the batch", same_kernels=False)

    def _require(self, found: Tensors, wanted: Tensors, cause: str, *, same_kernels: bool) -> None:
        for spec, a, b in zip(self._backend.outputs, found, wanted, strict=True):
            ulp = float(ml_dtypes.finfo(spec.dtype).eps) if is_float(spec.dtype) else 0.0
            if same_kernels or not ulp:
                tolerance = _SAME_KERNEL_ULPS * ulp
            else:
                tolerance = max(self._tolerance, _OTHER_KERNEL_ULPS * ulp)
            if not _agree(a, b, tolerance):
                raise _Dependent(f"a row of output {spec.name!r} changes with {cause}")

    def _run(self, arrays: Tensors) -> Tensors:
        rows, inputs = len(arrays[0]), zip(arrays, self._signature.inputs, strict=True)
        moved = [np.moveaxis(array, 0, axes.batch or 0) for array, axes in inputs]
        found = run_blocking(self._backend.slots[0], moved, self._shape_values)
        outputs = []
        for spec, output in zip(self._backend.outputs, found, strict=True):
            axes = self._signature[spec.name]
            if axes.rows(output.shape) != rows:
                raise _Dependent(
                    f"output {spec.name!r} has shape {output.shape} for {rows} rows, "
                    "so it cannot be split by row"
                )
            outputs.append(np.moveaxis(output, axes.batch or 0, 0))
        return outputs

    def _sample(self, kind: str) -> Tensors:
        return [
            self._values(kind, spec, (self._rows, *shape)).astype(spec.dtype)
            for spec, shape in zip(self._inputs, self._row_shapes, strict=True)
        ]

    def _values(self, kind: str, spec: InputSpec, shape: tuple[int, ...]) -> Array:
        if kind in ("zeros", "ones"):
            return np.full(shape, kind == "ones")
        if is_float(spec.dtype):
            values = self._random.random(shape, np.float32)
            if kind == "wild":
                return np.where(values < 0.5, np.float32("nan"), values)
            return (values - 0.5) * 200 if kind == "large" else values
        low, high = integer_limits(spec.dtype)
        if spec.dtype.itemsize > 1:
            # Wide integers are often indices, and a kernel need not check its bounds.
            low, high = (0, 100) if kind == "wild" else (0, 1)
        return self._random.integers(low, high, shape, endpoint=True)


def _agree(a: Array, b: Array, tolerance: float) -> bool:
    """Whether each row is the same, to within a share of its largest finite value."""
    if a.shape != b.shape:
        return False
    if not is_float(a.dtype) or not a.size:
        return bool(np.array_equal(a, b))
    a, b = (array.astype(np.float64).reshape(len(array), -1) for array in (a, b))
    scale = np.where(np.isfinite(b), np.abs(b), 0).max(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b)) | (np.abs(a - b) <= tolerance * scale)
    return bool(same.all())
