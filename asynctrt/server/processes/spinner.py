"""Staying awake for a single client that asks again as soon as it is answered.

Each of its requests would otherwise wake two sleeping processes twice, and a core that has slept
runs slowly at first. It costs up to two cores, for as long as that client keeps it up.
"""

import asyncio
import os
import time

_SOON = 0.002
_TIMES_IN_A_ROW = 4
_FEWEST_CORES = 6


class Spinner:
    """Keeps the loop polling, in place of sleeping."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._until, self._is_spinning = 0.0, False

    def spin(self, seconds: float) -> None:
        self._until = time.monotonic() + seconds
        if not self._is_spinning:
            self._is_spinning = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._is_spinning = time.monotonic() < self._until
        if self._is_spinning:
            self._loop.call_soon(self._turn)


class SingleClient:
    """In the models' process, which sees every front's requests."""

    FRONT_SPINS_FOR = 2 * _SOON

    def __init__(self, may_spin: bool = True) -> None:
        self._spinner = Spinner()
        self._has_cores = may_spin and len(os.sched_getaffinity(0)) >= _FEWEST_CORES
        self._open = self._in_a_row = 0
        self._answered = 0.0

    def began(self) -> None:
        self._open += 1
        if self._open == 1 and time.monotonic() - self._answered < _SOON:
            self._in_a_row += 1
            self._spinner.spin(0)  # The pool paces itself.
        else:
            self._in_a_row = 0

    def ended(self) -> bool:
        """Whether the next request is expected at once."""
        self._open -= 1
        if self._open:
            return False
        self._answered = time.monotonic()
        if is_expected := self._has_cores and self._in_a_row >= _TIMES_IN_A_ROW:
            self._spinner.spin(_SOON)
        return is_expected
