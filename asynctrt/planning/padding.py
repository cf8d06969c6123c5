"""Choosing what to pad, and asking the graph whether that keeps the answer.

It needs onnx-ir, so it is imported only where it is used.
"""

from collections.abc import Sequence
from dataclasses import replace

from asynctrt.findings import PaddedAxis, PaddingPlan, Verdict
from asynctrt.graph.analysis.evaluation import Trace
from asynctrt.graph.analysis.padding import PaddingStudy, shortest_that_runs
from asynctrt.graph.analysis.probe import Probe, Range
from asynctrt.options import Options
from asynctrt.planning import axes
from asynctrt.planning.lengths import span, with_lengths
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.trials import at_any_values, length_ranges
from asynctrt.spec import FREE, DeclaredTensor

_MOST_PADDED_AXES = 2


def planned_padding(
    profiles: Profiles,
    options: Options,
    inputs: Sequence[DeclaredTensor],
    probe: Probe | None,
    rows: Trace | None,
) -> PaddingPlan | None:
    """`rows` is the run that followed the rows, if there was one."""
    findings = profiles.findings
    plan = axes.unless_ranked(
        findings.padding or axes.planned_by_range(profiles, options), findings
    )
    if plan is None:
        return None
    full = with_lengths(plan, [profile.inputs for profile in profiles]).axes
    shapes = {tensor.name: tensor.shape for tensor in inputs}
    if plan.applies:
        if probe is None or any(shapes[n][axis] != FREE for own in full for n, axis in own.members):
            gap = findings.rows.kind == "open" and findings.rows.reason
            return _in_doubt(plan, gap or "the graph cannot be followed")
        if len(full) > _MOST_PADDED_AXES and not plan.asked:
            return _in_doubt(plan, f"the inputs have {len(full)} lengths that vary apart")
        if plan.asked and not _runs_padded(full, probe):
            return plan  # That is a mistake in the option, which the open reports.
        indexes = {bound.input for bound in findings.bounds}
        may_mask = options.state is None and (rows is not None or profiles.max_rows == 1)
        study = PaddingStudy(
            at_any_values(probe, profiles),
            [*length_ranges(profiles), *_row_ranges(profiles, probe)],
            [_padded_range(axis, profiles, probe if plan.asked else None) for axis in full],
            rows,
            [name for name in plan.values if may_mask and name not in indexes],
        )
        if (plan := study.judged(plan) if plan.exact else plan).applies:
            return replace(plan, cuts=study.cuts())
    return replace(plan, shortest=shortest_that_runs(probe, full)) if plan.asked and probe else plan


def _padded_range(axis: PaddedAxis, profiles: Profiles, probe: Probe | None) -> Range:
    """With a probe, it begins where the model does: `Buckets` takes any shorter request too."""
    low, _, high = span(profiles.inputs, axis.members)
    return Range(
        axis.members, max(min(shortest_that_runs(probe, [axis]), low) if probe else low, 1), high
    )


def _row_ranges(profiles: Profiles, probe: Probe) -> list[Range]:
    shapes, found = {spec.name: spec.shape for spec in profiles.data}, []
    are_equal = profiles.findings.rows.is_proven
    for members in [probe.row_axes] if are_equal else [(member,) for member in probe.row_axes]:
        if members and all(shapes[name][axis] == FREE for name, axis in members):
            low, _, high = span(profiles.inputs, members)
            found.append(Range(members, min(max(low, 1), high), high))
    return found


def _runs_padded(full: Sequence[PaddedAxis], probe: Probe) -> bool:
    return all(
        probe.with_lengths((m, axis.lengths[end]) for axis in full for m in axis.members).fits()
        for end in (0, -1)
    )


def _in_doubt(plan: PaddingPlan, reason: str) -> PaddingPlan:
    return replace(plan, verdict=Verdict("open" if plan.asked else "unproven", reason))
