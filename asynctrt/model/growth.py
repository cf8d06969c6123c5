"""Runs at open that show how far state grows, and whether states of unlike lengths may merge.

A shorter state is padded in front, and a shorter step behind, and the mask hides both. The user has
vouched for that by naming the mask, so samples decide, as they do for `Buckets`.

Splitting a decoder's batch, to overlap its callers with the GPU, gains under a tenth.
"""

import logging
from contextlib import suppress

import numpy as np

from asynctrt.backends.protocol import Backend, run_blocking
from asynctrt.errors import InputError, ModelError
from asynctrt.findings import RANKED, Cut, PaddedAxis
from asynctrt.memory.pages import PageLayout
from asynctrt.model import samples
from asynctrt.model.buckets import Bucketer
from asynctrt.model.padding import Padded
from asynctrt.model.state import ModelState
from asynctrt.model.trims import same_as
from asynctrt.spec import Array, Decision, Shapes

logger = logging.getLogger(__name__)

_FEW = 3  # Fewer positions broadcast, and so show less.


class _Changes(Exception):
    """How padding changes a sample's answer."""


def page_layout(backend: Backend, state: ModelState) -> PageLayout:
    """Blocks, and uses the first slot. It also checks that the outputs fit what they feed."""
    plan, capacity = state.plan, state.plan.longest
    for count in dict.fromkeys(plan.step_range):
        for profile in backend.profiles:
            rows, length = max(profile.row_limits[0], 1), plan.longest_before(count)
            for end in dict.fromkeys([profile.high, profile.opt] if plan.grows else [profile.opt]):
                step = plan.step_of(
                    profile.signature.with_rows(end, rows) if profile.rows_vary else end, count
                )
                if profile.fits(shapes := plan.launch_of(step, rows, length)):
                    with suppress(InputError):  # Each launch is checked too.
                        outputs = backend.output_shapes(shapes)
                        capacity = max(capacity, _length_after(state, outputs, rows))
    return PageLayout(plan.tensors, capacity)


def decide_growth(backend: Backend, state: ModelState, *, is_refused: bool = False) -> Padded:
    """Blocks, and uses the first slot."""
    plan = state.plan
    samples = _Samples(backend, state)
    samples.check_positions()
    if is_refused:
        return Padded(Decision(False, "buckets=False was passed"))
    try:
        if not plan.may_pad:
            raise _Changes(
                "the mask or the positions have no rows" if plan.mask else "State names no mask"
            )
        if backend.profiles.findings.ranked:
            raise _Changes(RANKED)
        samples.check_state()
    except _Changes as reason:
        logger.warning("only states of one length share a batch, because %s", str(reason))
        return Padded(Decision(False, str(reason)))
    described = f"state is padded to {plan.lengths(plan.step_range[0])}"
    bucketer = None
    if padding := state.tensors.profiles.padding:
        try:
            bucketer = Bucketer(
                state.tensors.profiles, padding, samples.check_steps(padding.axes[0])
            )
            described += f", and steps to {list(padding.axes[0].lengths)}"
        except _Changes as reason:
            described += f", but not steps, as {reason}"
    decision = Decision(True, f"{described}; the mask hid the padding from sample inputs")
    return Padded(decision, pads_state=True, step_bucketer=bucketer)


def _length_after(state: ModelState, outputs: Shapes, rows: int) -> int:
    try:
        return state.length_after(outputs, rows)
    except InputError as error:
        raise ModelError(f"state= does not fit: {error}") from None


class _Samples:
    """A sample is a state of some length, and a step of some count."""

    def __init__(self, backend: Backend, state: ModelState) -> None:
        self._backend, self._state, self._plan = backend, state, state.plan
        self._profile = backend.profiles.widest
        self._rows = max(self._profile.row_limits[0], 1)
        self._least, most = self._plan.step_range
        self._odd = max(min(max(self._least + 1, _FEW), most - 1), self._least)

    def check_positions(self) -> None:
        """Positions are counted from the state's length, so that must gain each of them."""
        plan, count = self._plan, self._least
        length = plan.longest_before(count)
        with suppress(InputError):
            if plan.positions and (gained := self._gain(length, count)) != count:
                raise ModelError(
                    f"State names positions=, but a state of length {length} gains {gained} in a "
                    f"step of {count}; leave it out, and pass the positions with each step"
                )

    def check_state(self) -> None:
        plan, least = self._plan, self._least
        buckets = [n for n in plan.lengths(least) if self._profile.fits(self._shapes(n, least))]
        if not buckets or buckets[-1] <= plan.shortest:
            raise _Changes("the ranges leave no room to pad the state")
        short = max(min(_FEW, buckets[-1] - 1), plan.shortest)
        nearest = next(length for length in buckets if length > short)
        padded = self._run(short, least, nearest, least)
        if name := self._differs(self._run(short, least, nearest, least, junk=True), padded, True):
            unmasked = [self._run(short, least, nearest, least, junk=j, shows=True) for j in (0, 1)]
            if not self._differs(unmasked[0], unmasked[1], True):
                raise ModelError(
                    "the mask hides the positions at which it is 1, but the pool fills it with 1 "
                    "for those to be seen; leave mask= out, and pass it with each step"
                )
            raise _Changes(f"the mask does not hide the padding from output {name!r}")
        for length, count, bucket in dict.fromkeys(
            [
                (short, least, nearest),
                (short, least, buckets[-1]),
                (plan.shortest, self._odd, min(nearest, plan.longest_before(self._odd))),
            ]
        ):
            exact = self._run(length, count, length, count)
            if name := self._differs(self._run(length, count, bucket, count), exact, False):
                advice = "" if plan.positions else "; if an input takes positions, name it in State"
                raise _Changes(f"padding the state changes output {name!r}{advice}")

    def check_steps(self, axis: PaddedAxis) -> dict[str, list[Cut]]:
        """Returns how to cut back the outputs of a padded step."""
        plan, count = self._plan, self._odd
        longer = next(length for length in axis.lengths if length > count)
        bucket = plan.lengths(longer)[0]
        exact = self._run(plan.shortest, count, plan.shortest, count)
        padded, trims = self._run(plan.shortest, count, bucket, longer), {}
        for spec in self._state.tensors.output_specs:
            pairs = list(zip(exact[spec.name][0].shape, padded[spec.name][0].shape, strict=True))
            step = same_as(axis.members[0])
            if own := [Cut(a, step) for a, pair in enumerate(pairs) if pair == (count, longer)]:
                trims[spec.name] = own
                kept = tuple(slice(count if pair == (count, longer) else None) for pair in pairs)
                padded[spec.name] = [padded[spec.name][0][kept]]
        if name := self._differs(padded, exact, False):
            raise _Changes(f"padding one changes output {name!r}")
        return trims

    def _shapes(self, length: int, count: int) -> Shapes:
        return self._plan.tuned(self._profile, self._rows, length, count)

    def _gain(self, length: int, count: int) -> int:
        outputs = self._backend.output_shapes(self._shapes(length, count))
        return _length_after(self._state, outputs, self._rows) - length

    def _run(
        self, length: int, count: int, bucket: int, longer: int, junk: int = 0, shows: bool = False
    ) -> dict[str, list[Array]]:
        """Each output, in parts that are compared apart: a state's old and its new positions."""
        plan, data, random = self._plan, self._backend.profiles.data, np.random.default_rng(0)
        own, shapes = self._shapes(length, count), self._shapes(bucket, longer)
        values = [samples.sample(random, "unit", *pair) for pair in zip(data, own, strict=False)]
        arrays = []
        for number, (spec, shape, value) in enumerate(zip(data, shapes, values, strict=False)):
            is_state = number in plan.inputs
            arrays.append(samples.sample(random, "unit" if junk else "zeros", spec, shape))
            ends = zip(shape, value.shape, strict=True)
            arrays[-1][tuple(slice(n - m, n) if is_state else slice(m) for n, m in ends)] = value
        plan.fill(arrays, bucket, np.array([length]), np.array([count]))
        if shows and plan.mask:  # The model is taken to hide what is 1.
            arrays[plan.mask.input][...] = arrays[plan.mask.input] == 0
        try:
            if not self._profile.fits(shapes):
                raise InputError("they are outside its ranges")
            outputs = run_blocking(
                self._backend.slots[0], arrays, shapes[len(data) :], is_alone=True
            )
        except InputError as error:
            raise _Changes(f"the model refuses sample inputs: {error}") from None
        after = _length_after(self._state, tuple(o.shape for o in outputs), self._rows)
        if after < bucket + (longer if plan.step_axes else 0):
            raise _Changes(f"a state of length {bucket} does not gain the whole of a step")
        found = {spec.name: [o] for spec, o in zip(self._backend.outputs, outputs, strict=True)}
        for tensor, name in zip(plan.tensors, plan.links.values(), strict=True):
            if (axis := tensor.growing_axis) is not None:
                cuts = [bucket - length, bucket, after - (longer - count)]
                found[name] = np.split(found[name][0], cuts, axis)[1:3]
        return found

    def _differs(
        self, found: dict[str, list[Array]], wanted: dict[str, list[Array]], same_kernels: bool
    ) -> str | None:
        on_the_whole = bool(self._backend.gpu) and not same_kernels
        outputs, chosen = self._backend.outputs, self._backend.profiles.findings.chosen
        for spec in [spec for spec in outputs if same_kernels or spec.name not in chosen]:
            allowed = samples.tolerance(self._backend, spec.dtype, same_kernels=same_kernels)
            for a, b in zip(found[spec.name], wanted[spec.name], strict=True):
                if not samples.agree(a[None], b[None], allowed, on_the_whole=on_the_whole):
                    return spec.name
        return None
