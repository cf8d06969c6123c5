"""Fitting an engine's ranges to its model: the default batch size, and profiles of a fixed size.

A smaller batch suits any model that turns out to batch. The rest needs a graph that is proved to
keep its rows apart, since other kernels round otherwise, and samples could take that for mixing.
"""

import dataclasses
from collections.abc import Sequence

from asynctrt.findings import Tuning
from asynctrt.options import Options
from asynctrt.planning.lengths import power_below
from asynctrt.planning.profiles import Profile, Profiles
from asynctrt.policy import POLICY
from asynctrt.signature import Signature
from asynctrt.spec import InputSpec

DEFAULT_MAX_BATCH = 32
ONE_ROW_PROFILE, FULL_PROFILE = 1, 2


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one row, at its largest."""

    values: int
    """How many the whole graph computes."""
    moved: int
    """The bytes of its inputs and outputs."""
    weights: int


def choose(profiles: Profiles, cost: Cost, options: Options, fewest_rows: int) -> Tuning:
    """For a model whose rows may vary, from one up. They are not lowered past `fewest_rows`."""
    profile, findings = profiles.widest, profiles.findings
    signature, high = profiles.signature, profile.row_limits[1]
    is_fixed = signature.key(profile.low) == signature.key(profile.high) and not profiles.valued
    has_room = is_fixed and findings.rows.is_proven and options.memory_limit is None
    rows = high
    wants_more = (
        has_room
        and options.profiles is None
        and not options.refittable
        and profile.opt == profile.high
        and cost.values >= POLICY.heavy_row
        and cost.weights <= POLICY.most_weights
    )
    if _leaves_rows_open(profile, options):
        if has_room:
            light = power_below(POLICY.light_batch // max(cost.values, 1))
            rows = max(high, min(light, POLICY.most_rows))
        if rows > (fitting := rows_that_fit(cost.moved)):
            # A typical step is far shorter than the longest, by which the cost was counted.
            has_steps = options.state and options.state.mask
            least = max(fewest_rows, DEFAULT_MAX_BATCH if has_steps else POLICY.fewest_rows)
            rows = (
                max(fitting, min(least, high))
                if _cuts_every_request(profiles, options)
                else max(fitting, high)
            )
    is_large = rows >= POLICY.fewest_fixed_rows
    return Tuning(None if rows == high else rows, wants_more, wants_more and is_large)


def as_asked(profiles: Profiles) -> Profiles:
    """Without the profile for a full batch, which serves no shape that the first does not."""
    if not profiles.findings.tuning.full_profile:
        return profiles
    numbered = {n: own.inputs for n, own in profiles.numbered.items() if n != FULL_PROFILE}
    return Profiles(numbered, profiles.findings)


def rows_that_fit(moved: int) -> int:
    """In a batch, if the inputs and outputs of a row have this many bytes."""
    return max(power_below(POLICY.most_batch_bytes // max(moved, 1)), 1)


def with_rows(
    specs: Sequence[InputSpec], signature: Signature, most: int | None, least: int = 1
) -> list[InputSpec]:
    """From `least` rows to `most`, wherever rows may vary. With None, the ranges stay."""
    return [
        dataclasses.replace(
            spec,
            min_shape=axes.with_rows(spec.min_shape, least),
            opt_shape=axes.with_rows(spec.opt_shape, most),
            max_shape=axes.with_rows(spec.max_shape, most),
        )
        if most and (axes := signature[spec.name]).rows_vary(spec)
        else spec
        for spec in specs
    ]


def _leaves_rows_open(profile: Profile, options: Options) -> bool:
    pairs = zip(profile.data, profile.signature.inputs, strict=True)
    names = {s.axis_names[a.batch] for s, a in pairs if s.axis_names and a.batch is not None}
    return options.max_batch is None and options.ranges == ({},) and not names & {*options.axes}


def _cuts_every_request(profiles: Profiles, options: Options) -> bool:
    """Whether a smaller batch would still take each request that a larger one does."""
    ties = {profiles.tie(*axis) for axis in profiles.row_axes()}
    return not (profiles.signature.shared or options.refittable or len(ties) > 1)
