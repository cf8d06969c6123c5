"""Letting the pool's threads have the GIL beside an event loop that never sleeps.

Such a loop lets go of the GIL at every turn: too briefly for a thread to wake and take it, and yet
so often that Python never forces a switch. A thread can wait so for as long as the load lasts.
"""

import math
from contextlib import suppress
from time import monotonic, sleep, thread_time

INTERVAL = 5e-3  # Python's own switch interval, in seconds.
_LONGEST_INTERVAL = 80e-3  # Looks grow rarer while the loop is found asleep.
_PAUSE = 100e-6


class Fairness:
    """The loop is to `look` when a thread is given work, and then whenever that is `due`."""

    def __init__(self) -> None:
        self.due = math.inf
        self._since = self._used = 0.0

    def reset(self) -> None:
        """A thread has come back, or none has work."""
        self.due = math.inf

    def look(self) -> None:
        """Pause for a moment if the loop has mostly been awake since the last look that was due."""
        now = monotonic()
        if now < self.due < math.inf:
            return
        used, interval = thread_time(), INTERVAL
        if now >= self.due and used - self._used < (now - self._since) / 2:
            interval = min(2 * (self.due - self._since), _LONGEST_INTERVAL)
        elif now >= self.due:
            with suppress(Exception):  # A detector of blocking calls must not break the pool.
                sleep(_PAUSE)
        self._since, self._used = monotonic(), used
        self.due = self._since + interval
