"""A model's interface as plain text. Names are written by `repr`, so a terminal obeys none."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asynctrt.spec import InputSpec, TensorSpec, format_range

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
