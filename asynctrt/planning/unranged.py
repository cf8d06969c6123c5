"""Axes for which the options give no range, on a backend that needs none."""

from collections.abc import Sequence
from dataclasses import replace

from asynctrt.findings import ANY_RANK, Findings, Member
from asynctrt.options import Options
from asynctrt.spec import FREE, DeclaredTensor

_PROVED_FOR = (1, 64, 1024)  # Longer requests gain nothing from sharing a batch on a CPU.


def with_guesses(findings: Findings, missing: Sequence[Member]) -> Findings:
    lengths = tuple((member, _PROVED_FOR) for member in missing)
    return replace(findings, lengths=lengths, unbounded=tuple(missing))


def with_open_ends(
    findings: Findings, inputs: Sequence[DeclaredTensor], options: Options
) -> Findings:
    """Every axis that the user has not bounded, and every input that has no rank."""
    if not options.takes_any_size:
        return findings
    ranks = [
        (t.name, ANY_RANK) for t in inputs if not (t.has_rank or t.name in findings.edits.ranks)
    ]
    is_stated = options.max_batch or (options.states_ranges and not findings.lengths)
    rows = [
        (t.name, axis)
        for t in inputs
        if not is_stated
        and (axis := findings.batch_axes.get(t.name, 0)) is not None
        and t.shape[axis : axis + 1] == (FREE,)
        and t.name not in findings.declared
        and t.axis_names[axis] not in options.axes
        and not (options.shapes or options.profiles)
    ]
    return replace(findings, unbounded=(*findings.unbounded, *rows, *ranks))
