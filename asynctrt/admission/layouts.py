"""Checking a request's shapes, and working out how it is scheduled."""

import functools
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from asynctrt.admission.shared_inputs import ALONE
from asynctrt.errors import InputError
from asynctrt.findings import ANY_RANK
from asynctrt.model.buckets import Padding
from asynctrt.model.padding import Padded
from asynctrt.planning.profiles import Profiles, within
from asynctrt.policy import POLICY
from asynctrt.signature import Axes
from asynctrt.spec import FREE, Decision, InputSpec, Shape, Shapes, format_range

logger = logging.getLogger(__name__)

MANY_SHAPES = 8
_MANY = "requests have come in %d shapes, which is slow. They are not padded, because %s"
CACHED = 1024


class Layout(NamedTuple):
    """Only requests with equal keys share a batch, which holds at most `room` rows.

    A `whole` request is never merged, split or given more rows. Its key has its full shapes, and
    it counts as a full batch.
    """

    key: Shapes
    rows: int
    room: int
    whole: bool
    padding: Padding | None


class Layouts:
    def __init__(
        self, profiles: Profiles, batching: Decision, buckets: Padded, most_bytes: float = math.inf
    ) -> None:
        """`most_bytes` is for the inputs of one launch, where an axis has no bound."""
        self._profiles, self._most_bytes = profiles, most_bytes
        self._unbounded = set(profiles.findings.unbounded)
        self._specs = profiles.data
        self._batching, self._splitting = batching, profiles.findings.splitting
        self._bucketer, self._advice_on_shapes = buckets.bucketer, buckets.advice
        self._keys: set[Shapes] = set()
        self._ties = profiles.tied_axes()
        self._rows_may_differ = len({profiles.tie(*axis) for axis in profiles.row_axes()}) > 1
        # The queue compares keys by identity first, which is far quicker.
        self._same_object = functools.lru_cache(CACHED)(lambda key: key)
        self.of = functools.lru_cache(CACHED)(self._choose)

    def _choose(
        self, shapes: Shapes, values: Shapes = (), shared: int | None = None, pads: bool = True
    ) -> Layout:
        """The pool's own padding gives way, if a request cannot be padded or would then not fit."""
        bucketer = self._bucketer
        if bucketer is not None and bucketer.plan.asked:
            return self._check(*bucketer.round_up(shapes), values, shared)
        if bucketer is not None and pads:
            with suppress(InputError):
                return self._check(*bucketer.round_up(shapes), values, shared)
        layout = self._check(shapes, None, values, shared)
        if self._advice_on_shapes:
            self._keys.add(self._profiles.signature.key(shapes))
            if len(self._keys) == MANY_SHAPES:
                advice, self._advice_on_shapes = self._advice_on_shapes, ""
                logger.warning(_MANY, MANY_SHAPES, advice)
        return layout

    def _check(
        self, shapes: Shapes, padding: Padding | None, values: Shapes, shared: int | None
    ) -> Layout:
        profiles, signature = self._profiles, self._profiles.signature
        rows = {n for n in map(Axes.rows, signature.inputs, shapes) if n is not None}
        is_uneven = len(rows) > 1 and self._rows_may_differ
        is_too_many = max(rows, default=0) > profiles.max_rows and not self._splitting.allows
        whole = not self._batching or 0 in rows or shared == ALONE or is_uneven or is_too_many
        is_outside = False
        for spec, axes, shape in zip(self._specs, signature.inputs, shapes, strict=True):
            skipped = Axes(None) if whole else axes
            if not fits_but_for_rows(spec, skipped, shape):
                is_outside = True
                if not fits_but_for_rows(spec, skipped, self._bounded(spec, shape)):
                    raise InputError(
                        f"input {spec.name!r}: shape {shape} is outside "
                        f"{format_range(spec.min_shape, spec.max_shape)}; "
                        f"{self._advice(spec, axes, self._bounded(spec, shape))}"
                    )
        if is_outside:
            self._copies_that_fit(shapes)
            return Layout((*shapes, *values), profiles.max_rows, profiles.max_rows, True, None)
        for tied in self._ties:
            self._check_equal(shapes, tied, "the model gives these axes one name")
        launch = (*shapes, *values)
        if whole:
            if profiles.choose(launch) is not None:
                self._copies_that_fit(shapes)
                return Layout(launch, profiles.max_rows, profiles.max_rows, True, padding)
        else:
            remedy = "if they are not rows, open with batching=False"
            self._check_equal(shapes, profiles.row_axes(), remedy)
            key = signature.key(launch)
            if room := max((high for _, high in profiles.row_ranges(key)), default=0):
                if profiles.findings.guessed:
                    least = 1 if self._splitting.allows else signature.rows(shapes)
                    room = min(
                        room, least * self._copies_that_fit(signature.with_rows(shapes, least))
                    )
                key = self._same_object(key if shared is None else (*key, (shared,)))
                return Layout(key, signature.rows(shapes), room, False, padding)
        offered = (", ".join(map(format_range, p.low, p.high)) for p in profiles)
        names = [spec.name for spec in (*self._specs, *profiles.valued)]
        raise InputError(
            f"inputs {names}: {', '.join(map(str, launch))} fits no one profile; "
            f"they take {'; or '.join(offered)}"
        )

    def _bounded(self, spec: InputSpec, shape: Shape) -> Shape:
        """With each length that may be any brought into its range."""
        if (spec.name, ANY_RANK) in self._unbounded:
            return spec.min_shape
        return tuple(
            spec.opt_shape[axis] if (spec.name, axis) in self._unbounded else length
            for axis, length in enumerate(shape)
        )

    def _copies_that_fit(self, shapes: Shapes) -> int:
        """How many inputs of these shapes a batch may hold."""
        if (size := self._profiles.input_size(shapes)) > self._most_bytes and self._unbounded:
            raise InputError(f"inputs of shapes {shapes} do not fit in memory_limit")
        return max(int(min(POLICY.most_batch_bytes, self._most_bytes) // max(size, 1)), 1)

    def _check_equal(self, shapes: Shapes, axes: Sequence[tuple[int, int]], why: str) -> None:
        if len({shapes[index][axis] for index, axis in axes}) > 1:
            found = ", ".join(
                f"{shapes[index][axis]} on axis {axis} of {self._specs[index].name!r}"
                for index, axis in axes
            )
            raise InputError(f"inputs disagree in length: {found}; {why}")

    def _advice(self, spec: InputSpec, axes: Axes, shape: Shape) -> str:
        rank = len(spec.shape)
        if len(shape) == rank - 1 and axes.batch is not None:
            return (
                f"for a single item, add the batch axis with array[{':, ' * (axes.batch or 0)}None]"
            )
        if len(shape) != rank:
            return f"the model takes {rank} axes"
        if not fits_but_for_rows(spec, axes, shape):
            wider = FREE in axes.with_rows(spec.shape, 1)
            return "resize it, or open with wider shapes=" if wider else "resize it"
        if axes.rows(shape) == 0:
            return "send at least one row"
        if self._batching and not self._splitting.allows:
            return f"raise max_batch=, since among more rows {self._splitting.reason}"
        if self._batching:
            return "rows are not split, as its shared inputs are large or on a GPU, or rows differ"
        return f"rows are neither split nor padded, because batching is {self._batching}"


def fits_but_for_rows(spec: InputSpec, axes: Axes, shape: Shape) -> bool:
    ends = (axes.with_rows(end, 1) for end in (shape, spec.min_shape, spec.max_shape))
    return len(shape) == len(spec.shape) and within(*ends)
