"""Tallying how far one set of answers is from another."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from asynctrt.checking.expected import largest_error
from asynctrt.spec import Array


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
        errors = {
            name: largest_error(a, b) for name, a, b in zip(names, found, expected, strict=True)
        }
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
