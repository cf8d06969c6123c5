"""Plans to try once the plainest has given a wrong answer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from asynctrt.graph.source import Source
from asynctrt.options import Options
from asynctrt.planning.plan import Plan
from asynctrt.spec import ShapeRange

_MOST_PROFILES = 12


def remedies(
    plan: Plan, plans: Callable[[Source, Options], Iterable[Plan]]
) -> Iterator[tuple[str, Plan]]:
    """What the engine then does, and the plan. The one that costs least in speed comes first."""
    yield "compiles its largest shapes first", replace(plan, compiles_largest_first=True)
    if not plan.source.is_onnx:
        return
    if fixed := _fixed(plan, rows=False):
        yield "has a profile for each padded length", fixed
    if plan.options.precision:
        # The source has its steps in it already.
        wide = replace(plan.options, precision=None, before={}, after={})
        for other in plans(plan.source, wide):
            yield "computes in the export's own precision", other
    if fixed := _fixed(plan, rows=True):
        yield "always runs a full batch", fixed


def _fixed(plan: Plan, *, rows: bool) -> Plan | None:
    """TensorRT makes other kernels for a shape that it knows when it builds."""
    profiles, padding = plan.profiles, plan.profiles.padding
    buckets = profiles.buckets() if padding and not padding.masks else []
    can_fill = plan.findings.rows.is_proven and plan.options.batching is not False
    is_possible = can_fill and profiles.widest.rows_vary if rows else len(buckets) > 1
    if not is_possible or len(profiles) > 1 or len(buckets) > _MOST_PROFILES or plan.options.state:
        return None
    profile, signature, ranges = profiles.widest, profiles.signature, []
    for lengths in buckets or [()]:
        ends = [list(end) for end in (profile.low, profile.opt, profile.high)]
        for end in ends:
            for index, axes in enumerate(signature.inputs):
                shape = axes.with_lengths(end[index], lengths) if lengths else end[index]
                end[index] = axes.with_rows(shape, profiles.max_rows) if rows else shape
        names = (spec.name for spec in (*profiles.data, *profiles.valued))
        ranges.append(dict(zip(names, map(ShapeRange, *ends), strict=True)))
    options = replace(plan.options, profiles=tuple(ranges), shapes=None, axes={})
    # Only the buckets fit now, so each request must be padded.
    padding = replace(padding, asked=True) if padding and buckets else plan.findings.padding
    return replace(plan, options=options, findings=replace(plan.findings, padding=padding))
