"""Deciding whether requests are padded: by what the graph showed, and then by samples."""

import logging
from typing import NamedTuple

import numpy as np

from asynctrt.backends.protocol import Backend, run_blocking
from asynctrt.errors import InputError
from asynctrt.findings import PaddingPlan, Verdict
from asynctrt.model import samples
from asynctrt.model.buckets import Bucketer
from asynctrt.model.trims import Untrimmable, find_trims
from asynctrt.planning.choices import padded_lengths, why_unpadded
from asynctrt.planning.lengths import span
from asynctrt.spec import Decision, Shape

logger = logging.getLogger(__name__)


class Padded(NamedTuple):
    decision: Decision
    bucketer: Bucketer | None = None
    advice: str = ""
    """What to say if many shapes arrive."""
    pads_state: bool = False
    """Whether sequences whose states differ in length may merge."""
    step_bucketer: Bucketer | None = None
    """How their steps are then padded."""


def decide_buckets(backend: Backend, *, is_refused: bool = False) -> Padded:
    """Blocks, and uses the first slot."""
    plan = backend.profiles.padding
    if plan is None:
        return Padded(Decision(False, why_unpadded(backend.profiles, is_refused=is_refused)))
    if not plan.applies:
        return stopped(plan, plan.verdict)
    try:
        bucketer = Bucketer(backend.profiles, plan, find_trims(backend, plan))
    except Untrimmable as error:
        if plan.asked:
            raise
        return stopped(plan, Verdict("unproven", str(error)))
    if not plan.exact:
        why = "exact=False was passed, so answers may differ"
    elif change := find_change(backend, bucketer):
        return stopped(plan, Verdict("refuted", change))
    elif plan.verdict.is_proven:
        why = "the graph shows that this keeps the answer"
    else:
        why = "as buckets= asks, though the graph does not show that this keeps the answer"
    return Padded(Decision(True, f"{padded_lengths(plan)}; {why}"), bucketer)


def stopped(plan: PaddingPlan, verdict: Verdict) -> Padded:
    reason, has_remedy = verdict.reason, verdict.kind != "ranked"
    if plan.asked:
        remedy = "; pass Buckets(..., exact=False) to pad anyway" * has_remedy
        logger.warning("exact shapes are run in place of buckets, because %s%s", reason, remedy)
    advice = f"{reason}. If that will do, pass {_option(plan)}" * (has_remedy and not plan.asked)
    return Padded(verdict.decision, None, advice)


def find_change(backend: Backend, bucketer: Bucketer) -> str:
    """How padding changes the answer to a sample, if it does."""
    plan, profiles, random = bucketer.plan, backend.profiles, np.random.default_rng(0)
    pairs = [_short_of(axis.lengths, span(profiles.data, axis.members)[0]) for axis in plan.axes]
    lengths, buckets = zip(*pairs, strict=True)
    tuned = [(p, p.tuned(max(p.row_limits[0], 1), lengths)) for p in profiles]
    fitting = [shapes for profile, shapes in tuned if profile.fits(shapes)]
    if lengths == buckets or not fitting:
        return ""
    shapes = fitting[0]
    count = len(profiles.data)
    try:
        padded_shapes, padding = bucketer.pad(shapes[:count], buckets)
    except InputError:  # The model does not take that length.
        return ""
    for kind in (
        ("unit", "ones") if plan.verdict.is_proven else ("unit", "ones", "negative", "large")
    ):
        arrays = [
            samples.sample(random, kind, *pair) for pair in zip(profiles.data, shapes, strict=False)
        ]
        for array, name in zip(arrays, (spec.name for spec in profiles.data), strict=True):
            if name in plan.values and array.size and array.dtype.kind in "biu":
                # A mask that hides everything has no right answer.
                array[..., 0] = not plan.values[name]
        padded = padding.apply(arrays, padded_shapes)
        try:
            exact = run_blocking(backend.slots[0], arrays, shapes[count:])
        except InputError:
            continue
        try:
            found = run_blocking(backend.slots[0], padded, shapes[count:])
        except InputError as error:
            return f"the model refuses a padded sample: {error}"
        for spec, wanted, whole in zip(backend.outputs, exact, found, strict=True):
            if plan.verdict.is_proven and spec.name in profiles.findings.chosen:
                continue
            part = tuple(map(slice, wanted.shape))
            own = padding.kept.get(spec.name, ()) if plan.trim is None else part[: whole.ndim]
            allowed = samples.tolerance(backend, spec.dtype, same_kernels=False)
            if not samples.agree(
                np.asarray(whole[own])[None],
                wanted[None],
                allowed,
                on_the_whole=plan.verdict.is_proven or bool(backend.gpu),
            ):
                return f"padding changes output {spec.name!r} on sample inputs"
    return ""


def _short_of(ladder: Shape, least: int) -> tuple[int, int]:
    """A length that the model takes as it is, and its bucket."""
    bucket = next((length for length in ladder if length > max(least, 1)), ladder[-1])
    return min(max(least, (bucket + 1) // 2 | 1), max(bucket - 1, least, 1)), bucket


def _option(plan: PaddingPlan) -> str:
    """The option that pads these axes whatever that does to the answer."""
    axes = [{axis for _, axis in padded.members} for padded in plan.axes]
    is_even = all(
        len(own) == 1 and {name for name, _ in padded.members} == set(plan.values)
        for own, padded in zip(axes, plan.axes, strict=True)
    )
    if not is_even:
        return "buckets=asynctrt.Buckets(exact=False)"
    lengths, chosen = [list(padded.lengths) for padded in plan.axes], tuple(map(min, axes))
    ladder, axis = (lengths[0], chosen[0]) if len(chosen) == 1 else (lengths, chosen)
    return f"buckets=asynctrt.Buckets({ladder}, {dict(plan.values)}, axis={axis}, exact=False)"
