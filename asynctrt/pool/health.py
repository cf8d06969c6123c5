"""Whether a pool can serve, and if not, why."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

State: TypeAlias = Literal["ok", "recovering", "stuck", "broken", "closing", "closed"]


@dataclass(frozen=True)
class Health:
    """Health is true while the pool can be given work: when it is "ok" or "recovering".

    - "recovering": a batch has failed, and its slot is being brought to rest. The others serve.
    - "stuck": a launch has outlasted the watchdog. If it ends after all, the pool is "ok" again.
    - "broken": every request fails, now and for good.
    """

    state: State
    reason: str = ""

    def __bool__(self) -> bool:
        return self.state in ("ok", "recovering")

    def __str__(self) -> str:
        return f"{self.state}: {self.reason}" if self.reason else self.state
