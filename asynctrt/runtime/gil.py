"""Letting the pool's threads have the GIL beside an event loop that never sleeps.

Such a loop lets go of the GIL at every turn: too briefly for a thread to wake and take it, and yet
so often that Python never forces a switch. A thread can wait so for as long as the load lasts.
"""

import math
from time import sleep, thread_time

from asynctrt.runtime import clock


class GilRelief:
    def __init__(self, interval: float, pause: float) -> None:
        self._interval, self._pause = interval, pause
        self._due = math.inf
        self._cpu_time = 0.0

    def reset(self) -> float:
        """A thread has come back, or none has work. Returns never, as the time to look again."""
        self._due = math.inf
        return self._due

    def pause_if_starved(self) -> float:
        """Call this on the loop while threads have work, and again at the time that it returns."""
        now = clock.now()
        if now < self._due < math.inf:
            return self._due
        elapsed = now - self._due + self._interval
        if now >= self._due and thread_time() - self._cpu_time > elapsed / 2:
            sleep(self._pause)
        self._due, self._cpu_time = clock.now() + self._interval, thread_time()
        return self._due
