"""Deciding whether requests may share a batch.

They may if each output row depends on the matching input row and on nothing else. That takes the
graph's proof, or the user's word. Samples can only take it back: they look for dependence on the
other rows' values, on the row's position, and on the size of the batch.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from asynctrt.backends.protocol import Backend, run_blocking
from asynctrt.errors import InputError, ModelError
from asynctrt.findings import Verdict
from asynctrt.model import samples
from asynctrt.planning.profiles import Profile
from asynctrt.planning.state import StatePlan
from asynctrt.spec import FREE, Array, Shapes, is_boxed

_SAMPLE_ROWS = 4
# Enough for a row not to be degenerate, and small enough for the check to be quick.
_SAMPLE_LENGTH = 32
_MOST_CAPTURED_VALUES = 16 << 20
_ROWS_COMPARED = 8  # At each end of the largest batch, if the graph gave proof.

_UNEXPLAINED = (
    ", although the graph seems to keep rows apart, so the engine's answers may be wrong; "
    "check them with `asynctrt verify`"
)

Tensors: TypeAlias = list[Array]


class _Dependent(Exception):
    """The reason why rows cannot be taken as independent."""


class _Differs(_Dependent):
    """A sample's answer changed."""


def decide_batching(
    backend: Backend, batching: bool | str | None, state: StatePlan | None = None
) -> Verdict:
    """Blocks, and uses the first slot."""
    if batching is False:
        return Verdict("declined", "batching=False was passed")
    rows = backend.profiles.findings.rows
    try:
        if backend.growing_outputs:
            name = backend.growing_outputs[0]
            raise _Dependent(f"the size of output {name!r} depends on the inputs' values")
        for spec in (*backend.profiles.data, *filter(lambda s: is_boxed(s.dtype), backend.outputs)):
            if spec.dtype.hasobject:
                raise _Dependent(f"{spec.name!r} is text, a sequence or a map")
        for profile in backend.profiles:
            _check_batch_axes(profile)
        if batching is True:
            return Verdict("allowed", "batching=True was passed")
        if not rows.allows:
            return rows
        if not (rows.is_proven or batching):
            why = rows.reason or "a launch holds one row"
            return Verdict("unproven", f"{why}; pass batching=True if its rows are independent")
        _check_samples(backend, state, is_proven=rows.is_proven)
    except _Dependent as reason:
        if batching is True:
            raise ModelError(f"batching=True is impossible: {reason}") from None
        if rows.is_proven and isinstance(reason, _Differs):
            return Verdict("faulty", f"{reason}{_UNEXPLAINED}")
        return Verdict("refuted", str(reason))
    if rows.is_proven:
        return Verdict("proven", "the graph keeps rows independent, and no sample showed otherwise")
    return Verdict("allowed", "the rows are declared independent, and no sample showed otherwise")


def find_dependence(backend: Backend, state: StatePlan | None) -> str | None:
    """After a refit: how rows now depend on each other, if the samples show that they do."""
    try:
        _check_samples(backend, state, is_proven=False)
    except _Dependent as reason:
        return str(reason)
    return None


def _check_batch_axes(profile: Profile) -> None:
    if not profile.data:
        raise _Dependent("it has no inputs but shape tensors, so there are no rows")
    if len(profile.signature.shared) == len(profile.data):
        raise _Dependent("no input has rows: each is a scalar, or is shared")
    low, high = profile.row_limits
    for axes, spec in zip(profile.signature.inputs, profile.data, strict=True):
        fewest, most = axes.rows(spec.min_shape), axes.rows(spec.max_shape)
        if fewest is None or most is None:
            continue
        if not fewest <= low <= high <= most or not high:
            raise _Dependent(f"the batch axis of input {spec.name!r} cannot match the others'")


def _check_samples(backend: Backend, state: StatePlan | None, *, is_proven: bool) -> None:
    profile = backend.profiles.widest
    if profile.row_limits[1] < 2:
        return
    modest = tuple(
        tuple(
            max(low, min(high, _SAMPLE_LENGTH))
            for low, high in zip(spec.min_shape, spec.max_shape, strict=True)
        )
        for spec in profile.data
    )
    if state and state.mask:  # The mask's lengths must add up.
        length = max(state.shortest, min(state.longest_before(state.step_range[0]), _SAMPLE_LENGTH))
        modest = state.tuned(profile, 1, length)[: len(modest)]
    low, high = profile.row_limits
    rows = min(high, max(_SAMPLE_ROWS, low + 1))
    sizes = sorted({max(low, 1), max(low, rows // 2), rows, high})
    values, signature = profile.opt[len(profile.data) :], profile.signature
    keys = {signature.key(shapes): sizes for shapes in ((*modest, *values), profile.opt)}
    captured = signature.batch_sizes(filter(profile.fits, backend.graph_shapes))
    if captured:  # These need no more kernels, which TensorRT-RTX would compile.
        key = min(captured, key=lambda key: (_values_in(key) < _values_in(modest), _values_in(key)))
        if (
            captured[key][-1] > 1
            and _values_in(key) * _main(captured[key]) <= _MOST_CAPTURED_VALUES
        ):
            keys = {key: captured[key]} | {k: own for k, own in keys.items() if k != key}
    for key, own in keys.items():
        with suppress(InputError):  # The model may take other samples.
            _Probe(backend, profile, key, own, is_proven).check()
            return


def _values_in(shapes: Shapes) -> int:
    return sum(abs(math.prod(shape)) for shape in shapes)


def _main(sizes: Sequence[int]) -> int:
    """The size at which most samples are run."""
    return next((size for size in sizes[1:] if size >= _SAMPLE_ROWS), sizes[-1])


class _Probe:
    """The probe holds each tensor with the rows first, wherever the model has them."""

    def __init__(
        self, backend: Backend, profile: Profile, key: Shapes, sizes: Sequence[int], is_proven: bool
    ) -> None:
        self._backend, self._sizes, self._is_proven = backend, sizes, is_proven
        self._signature = profile.signature
        self._shape_values = key[len(profile.data) :]
        self._rows = _main(sizes)
        self._random = np.random.default_rng(0)
        inputs = list(zip(profile.data, key, self._signature.inputs, strict=False))
        self._inputs = [
            (spec, tuple(n for n in shape if n != FREE))
            for spec, shape, axes in inputs
            if axes.batch is not None
        ]
        # Ones keep a factor from hiding anything, and are a valid index.
        self._shared = [
            samples.sample(self._random, "unit" if shape else "ones", spec, shape)
            for spec, shape, axes in inputs
            if axes.batch is None
        ]

    def check(self) -> None:
        base = self._sample("unit")
        expected = self._run(base)
        for kind, kept in zip(self._kinds(), itertools.cycle((0, -1))):
            other = self._sample(kind)
            # The model may refuse an extreme sample, which then shows nothing.
            with suppress(*([] if kind == "unit" else [InputError])):
                self._check_neighbours(base, expected, other, kept)

        self._check_placement(base, expected)
        if not self._is_proven:
            with suppress(InputError):  # Against zeros, even a small offset stands out.
                zeros = self._sample("zeros")
                self._check_placement(zeros, self._run(zeros))
        if self._sizes[-1] > self._rows:
            self._check_largest(base, expected)

    def _kinds(self) -> Iterator[str]:
        yield "unit"
        if not self._is_proven:
            yield from ("large", "zeros", "ones")
            if self._backend.survives_bad_values:
                yield from ("wild", "huge")

    def _check_neighbours(
        self, base: Tensors, expected: Tensors, other: Tensors, kept: int
    ) -> None:
        """Swap one row between two batches."""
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

    def _check_placement(self, sample: Tensors, expected: Tensors) -> None:
        moved = self._run([np.roll(array, 1, axis=0) for array in sample])
        rolled = [np.roll(output, 1, axis=0) for output in expected]
        self._require(moved, rolled, "its position in the batch", same_kernels=False)
        for rows in [size for size in self._sizes if size < self._rows]:
            fewer = self._run([array[:rows] for array in sample])
            first = [output[:rows] for output in expected]
            self._require(fewer, first, "the size of the batch", same_kernels=False)

    def _check_largest(self, sample: Tensors, expected: Tensors) -> None:
        order = np.arange(self._sizes[-1]) % self._rows
        try:
            found = self._run([array[order] for array in sample])
        except InputError as error:
            raise _Dependent(f"a batch of {len(order)} rows was refused: {error}") from None
        ends = np.arange(len(order))
        if self._is_proven:
            ends = np.union1d(ends[:_ROWS_COMPARED], ends[-_ROWS_COMPARED:])
        wanted = [output[order[ends]] for output in expected]
        self._require([a[ends] for a in found], wanted, "the size of the batch", same_kernels=False)

    def _require(self, found: Tensors, wanted: Tensors, cause: str, *, same_kernels: bool) -> None:
        # Between near ties a step may choose either way, and the scores beside it show a fault.
        findings = self._backend.profiles.findings
        has_scores = len(findings.chosen) < len(found)
        may_tip = findings.rows.is_proven and (has_scores or not same_kernels)
        for spec, a, b in zip(self._backend.outputs, found, wanted, strict=True):
            if may_tip and spec.name in findings.chosen:
                continue
            allowed = samples.tolerance(self._backend, spec.dtype, same_kernels=same_kernels)
            if not samples.agree(a, b, allowed, on_the_whole=self._is_proven and not same_kernels):
                raise _Differs(f"a row of output {spec.name!r} changes with {cause}")

    def _run(self, arrays: Tensors) -> Tensors:
        rows, own, shared = len(arrays[0]), iter(arrays), iter(self._shared)
        moved = [
            next(shared) if axes.batch is None else np.moveaxis(next(own), 0, axes.batch)
            for axes in self._signature.inputs
        ]
        found = run_blocking(self._backend.slots[0], moved, self._shape_values, is_alone=True)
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
            samples.sample(self._random, kind, spec, (self._rows, *shape))
            for spec, shape in self._inputs
        ]
