"""Tallying how far one set of answers is from another."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asynctrt.memory.dtypes import is_float
from asynctrt.spec import Array

# An output that is zero throughout, to this precision, gives no scale to judge by.
_NEGLIGIBLE = 1e-3


@dataclass
class Tally:
    name: str
    tolerance: float
    skipped: str | None = None
    runs: int = 0
    failures: int = 0
    error: float = 0.0
    where: str = ""
    excused: Collection[str] = ()
    """Outputs that follow from a step's choice. A difference in one is told, and is no failure."""
    tipped: dict[str, int] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return "failed" if self.failures else "passed" if self.runs else "skipped"

    def add(
        self, names: Sequence[str], found: Sequence[Array], expected: Sequence[Array], on: str
    ) -> None:
        errors = {name: error(a, b) for name, a, b in zip(names, found, expected, strict=True)}
        for name in [name for name in self.excused if errors.pop(name) > self.tolerance]:
            self.tipped[name] = self.tipped.get(name, 0) + 1
        name = max(errors, key=errors.__getitem__)
        self.runs += 1
        self.failures += errors[name] > self.tolerance
        if errors[name] > self.error:
            self.error, self.where = errors[name], f"output {name!r}, on inputs {on}"

    def detail(self) -> str:
        return self._verdict() + "".join(
            f"; {name!r} differs in {count:,}, as it can where scores nearly tie"
            for name, count in self.tipped.items()
        )

    def _verdict(self) -> str:
        if not self.runs:
            return self.skipped or "no sample could be run"
        counted = f"{self.failures:,} of {self.runs:,} runs differ by more than {self.tolerance:g}"
        worst = f"the largest error is {self.error:.2g}, in {self.where}" if self.error else ""
        if self.failures:
            return f"{counted}; {worst}"
        return f"{self.runs:,} run{'s' * (self.runs > 1)}; {worst or 'all are identical'}"

    def fields(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("runs", "failures", "error", "tolerance")}
        return {"name": self.name, "status": self.status, **counts, "detail": self.detail()}


def error(found: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest expected value.

    It is infinite if the shapes differ, or any integer does, or only one side has a NaN.
    """
    if found.shape != expected.shape:
        return np.inf
    if found.dtype == expected.dtype and found.tobytes() == expected.tobytes():
        return 0.0
    if not is_float(expected.dtype):
        return 0.0 if np.array_equal(found, expected) else np.inf
    a, b = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    scale = max(np.abs(b[finite]).max(initial=0), _NEGLIGIBLE)
    return float(np.abs(a[finite] - b[finite]).max(initial=0) / scale)
