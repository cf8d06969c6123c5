"""Whether a pool can serve, and if not, why."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from asynctrt.errors import PoolClosedError
from asynctrt.pool.router import Router

State: TypeAlias = Literal["ok", "recovering", "stuck", "broken", "closing", "closed"]

_WORST_FIRST = ["broken", "stuck", "closed", "closing", "recovering", "ok"]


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


def health_of(router: Router) -> Health:
    """The worst of its own and its runners'."""
    found = [Health(*runner.dispatcher.health()) for runner in router.runners.all]
    found = [own for own in found if own.state not in ("closing", "closed")]
    if isinstance(router.refusal, PoolClosedError):
        found.append(Health("closed" if router.is_stopped else "closing"))
    elif router.refusal is not None:
        found.append(Health("broken", str(router.refusal)))
    return min(found, key=lambda own: _WORST_FIRST.index(own.state), default=Health("ok"))
