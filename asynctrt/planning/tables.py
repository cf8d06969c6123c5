"""A model's interface as plain text. Names are written by `repr`, so a terminal obeys none."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asynctrt.planning.profiles import Profiles
from asynctrt.planning.state import StatePlan
from asynctrt.spec import InputSpec, Stage, TensorSpec, format_range

_LONGEST_VALUE = 70


def directed(
    inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]
) -> list[tuple[str, TensorSpec]]:
    return [*(("input", spec) for spec in inputs), *(("output", spec) for spec in outputs)]


def tensor_lines(inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> list[str]:
    return table(
        (str(index), direction, repr(spec.name), str(spec.dtype), str(spec.shape))
        for index, (direction, spec) in enumerate(directed(inputs, outputs))
    )


def profile_lines(profiles: Sequence[Mapping[str, InputSpec]]) -> list[str]:
    rows = []
    for number, profile in enumerate(profiles):
        for name, spec in profile.items():
            if spec.min_values is None or spec.max_values is None:
                span, tuned = format_range(spec.min_shape, spec.max_shape), spec.opt_shape
            else:
                span = f"values {format_range(spec.min_values, spec.max_values)}"
                tuned = spec.opt_values or ()
            rows.append((str(number), repr(name), span, f"tuned for {tuned}"))
    return table(rows)


def axis_rows(profiles: Profiles) -> list[tuple[str, str]]:
    """What is unusual about where the rows lie, as rows of a table."""
    findings, places = profiles.findings, dict[str, list[str]]()
    for name, axis in findings.batch_axes.items():
        if axis != 0 and name not in findings.defaults:
            places.setdefault("shared" if axis is None else f"rows on axis {axis}", []).append(name)
    places["optional"] = list(findings.defaults)
    rows = [
        (label, _shortened(", ".join(map(repr, names)))) for label, names in places.items() if names
    ]
    if findings.declared:
        rows.append(("freed", f"the export takes one row, and now takes {profiles.max_rows}"))
    return rows


def stage_lines(stages: Sequence[Stage]) -> list[str]:
    lines = []
    for number, stage in enumerate(stages):
        operators = ", ".join(f"{count} {name!r}" for name, count in stage.operators.items())
        lines.append(f"{number}  {stage.runtime} on {stage.device}: {_shortened(operators)}")
        lines += [f"   {stage.reason!r}", f"   batching {stage.batching}"]
    return lines


def metadata_lines(metadata: Mapping[str, Any]) -> list[str]:
    return table((repr(key), _shortened(repr(value))) for key, value in metadata.items())


def sections(*titled: tuple[str, Sequence[str]]) -> str:
    lines = [
        line
        for title, body in titled
        if body
        for line in (f"{title}:", *(f"  {line}" for line in body))
    ]
    return "\n".join(lines)


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def state_line(plan: StatePlan) -> str:
    (name, output), more = next(iter(plan.links.items())), len(plan.links) - 1
    growth = f"; it grows, and takes a step at lengths up to {plan.longest}" * plan.grows
    return f"{output!r} feeds {name!r}{f', like {more} more' * (more > 0)}{growth}"
