"""Fitting an engine's ranges to its model: the default batch size, and a profile for one row.

A smaller batch suits any model that turns out to batch. The rest needs a graph that is proved to
keep its rows apart, since other kernels round otherwise, and samples could take that for mixing.
"""

import dataclasses
import math
from collections.abc import Sequence

from asynctrt.backends.options import Options
from asynctrt.findings import Tuning
from asynctrt.planning.profiles import Profile, Profiles
from asynctrt.policy import POLICY
from asynctrt.spec import InputSpec, Shapes

DEFAULT_MAX_BATCH = 32
ONE_ROW_PROFILE = 1


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one row, at its largest."""

    values: int
    """How many the whole graph computes."""
    moved: int
    """The bytes of its inputs and outputs."""
    weights: int


def choose(profiles: Profiles, cost: Cost, options: Options) -> Tuning:
    """For a model whose rows may vary, from one up."""
    profile, findings = profiles.widest, profiles.findings
    signature, high = profiles.signature, profile.row_limits[1]
    is_fixed = signature.key(profile.low) == signature.key(profile.high) and not profiles.valued
    has_room = is_fixed and findings.proven and options.memory_limit is None
    rows = high
    if _leaves_rows_open(profile, options):
        fitting = _power_of_two(POLICY.most_batch_bytes / max(cost.moved, 1))
        if has_room:
            rows = max(
                high, min(_power_of_two(POLICY.light_batch / max(cost.values, 1)), POLICY.most_rows)
            )
        if rows > fitting:
            is_cut = _cuts_every_request(profiles, options)
            least = max(options.fewest_rows, POLICY.fewest_rows) if is_cut else high
            rows = max(fitting, min(least, high))
    wants_more = (
        has_room
        and options.adds_profiles
        and not options.refittable
        and profile.opt == profile.high
        and cost.values >= POLICY.heavy_row
        and cost.weights <= POLICY.most_weights
    )
    return Tuning(None if rows == high else rows, wants_more)


def with_tuned_rows(profiles: Profiles) -> Profiles:
    if (rows := profiles.findings.tuning.rows) is None:
        return profiles
    return Profiles({0: _with_rows(profiles.widest, 1, rows)}, profiles.findings)


def with_one_row_profile(profiles: Profiles) -> Profiles:
    """The first keeps the whole range, for any other program that runs the engine."""
    if not profiles.findings.tuning.one_row_profile:
        return profiles
    whole = profiles.widest
    return Profiles({0: whole.inputs, ONE_ROW_PROFILE: _with_rows(whole, 1, 1)}, profiles.findings)


def without_one_row_profile(profiles: Profiles) -> tuple[Profiles, Shapes | None]:
    """The profiles that any launch may use, and the shapes of the one that was taken out."""
    one_row = profiles.numbered.get(ONE_ROW_PROFILE)
    if one_row is None or not profiles.findings.tuning.one_row_profile:
        return profiles, None
    return Profiles({0: profiles.numbered[0].inputs}, profiles.findings), one_row.opt


def _leaves_rows_open(profile: Profile, options: Options) -> bool:
    pairs = zip(profile.data, profile.signature.inputs, strict=True)
    names = {s.axis_names[a.batch] for s, a in pairs if s.axis_names and a.batch is not None}
    return options.max_batch is None and options.profiles == ({},) and not names & {*options.axes}


def _cuts_every_request(profiles: Profiles, options: Options) -> bool:
    """Whether a smaller batch would still take each request that a larger one does."""
    ties = {profiles.tie(*axis) for axis in profiles.row_axes()}
    return not (profiles.signature.shared or options.refittable or len(ties) > 1)


def _with_rows(profile: Profile, low: int, high: int) -> Sequence[InputSpec]:
    return [
        dataclasses.replace(
            spec,
            min_shape=axes.with_rows(spec.min_shape, low),
            opt_shape=axes.with_rows(spec.opt_shape, high),
            max_shape=axes.with_rows(spec.max_shape, high),
        )
        if (axes := profile.signature[spec.name]).rows_vary(spec)
        else spec
        for spec in profile.inputs
    ]


def _power_of_two(most: float) -> int:
    return 1 << max(math.floor(math.log2(most)), 0)
