"""When the dispatcher's next step runs on the event loop, and for how long."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from asynctrt.pool.alarm import make_alarm
from asynctrt.pool.loop import Callback, Loop

_LONG_STEP = 120e-6  # In seconds. After this, other tasks get a turn before the next leg.
# Where those tasks take long, giving way to them costs as much. A step then has this share of that.
_SHARE_OF_A_TURN = 1 / 4


class Stepper:
    def __init__(
        self, loop: Loop, legs: Sequence[Callable[[], bool]], guard: Callable[[Callback], None]
    ) -> None:
        """A step runs `legs` in order, inside `guard`, until one returns False."""
        self.is_due = False
        self.alarm_time = math.inf
        self._loop = loop
        self._legs = legs
        self._next_leg = 0
        self._asked_at = 0.0
        self._guarded_step = partial(guard, self._step)
        self._alarm = make_alarm(loop, self._ring)

    def soon(self) -> None:
        if not self.is_due:
            self.is_due, self._asked_at = True, monotonic()
            self._loop.call_soon(self._guarded_step)

    def by(self, when: float, *, napping: bool) -> None:
        """Take a step at this time, or sooner."""
        now = monotonic()
        if when <= now:
            self.soon()
        elif when < self.alarm_time:
            self.alarm_time = when
            self._alarm.set(when - now, napping)

    def halt(self) -> None:
        """Run no further leg. This does not touch the loop."""
        self._legs = ()

    def close(self) -> None:
        self.halt()
        self._alarm.close()

    def _ring(self) -> None:
        self.alarm_time = math.inf
        if not self.is_due:
            self._guarded_step()

    def _step(self) -> None:
        now = monotonic()
        waited = now - self._asked_at if self.is_due else 0
        give_way_at = now + max(_LONG_STEP, waited * _SHARE_OF_A_TURN)
        leg, self._next_leg, self.is_due = self._next_leg, 0, False
        while leg < len(self._legs) and self._legs[leg]():
            leg += 1
            if monotonic() > give_way_at:
                self._next_leg = leg
                self.soon()
                return
