"""Telling when a batch has held its slot for too long."""

import logging
import math

from asynctrt.pool.batch import Batch

logger = logging.getLogger(__name__)

# If the loop was blocked, an overdue batch may have ended unseen. It gets this long to be seen.
_SECOND_LOOK = 0.05


class Watchdog:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.stuck: set[Batch] = set()
        self._deadlines: dict[Batch, float] = {}
        self._overdue: set[Batch] = set()

    def watch(self, batch: Batch, since: float) -> None:
        if self.limit < math.inf:
            self._deadlines[batch] = since + self.limit

    def forget(self, batch: Batch) -> None:
        self._deadlines.pop(batch, None)
        self._overdue.discard(batch)
        if batch in self.stuck:
            self.stuck.remove(batch)
            logger.warning("a launch that seemed stuck has moved on")

    def next_deadline(self) -> float:
        return min(self._deadlines.values(), default=math.inf)

    def look(self, now: float) -> None:
        """Call this only when every running batch has just been seen to be unfinished."""
        for batch in [batch for batch, deadline in self._deadlines.items() if deadline <= now]:
            if batch in self._overdue:
                del self._deadlines[batch]
                self.stuck.add(batch)
                logger.error("%s; its inputs have the shapes %s", self.complaint(), batch.shapes)
            else:
                self._overdue.add(batch)
                self._deadlines[batch] = now + _SECOND_LOOK

    def complaint(self) -> str:
        return f"a launch has not ended after {self.limit:g} s"

    def clear(self) -> float:
        """Returns by when all that was watched should have ended."""
        last = 0 if self.stuck else max(self._deadlines.values(), default=math.inf)
        self.stuck, self._deadlines, self._overdue = set(), {}, set()
        return last
