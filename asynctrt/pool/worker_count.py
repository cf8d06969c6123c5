"""Choosing between one thread and many for a map's `prepare`, by trying both.

Threads whose calls are brief spend their time in passing the GIL about, at each file that they open
or close, and one thread alone is then several times quicker.
"""

from asynctrt.policy import POLICY


class Pace:
    """Many threads work at first. One goes on alone for as long as it keeps ahead of their rate."""

    def __init__(self, now: float) -> None:
        self._begin(now, POLICY.preparing_trial, is_alone=False)
        self._rate_of_many = self._alone_until = 0.0
        self._rest = POLICY.preparing_trial

    def count(self, items: int, now: float) -> None:
        """Takes the number of items that were prepared since the last call."""
        self._items += items
        if (age := now - self._began) < self._length:
            return
        rate, trial = self._items / age, POLICY.preparing_trial
        if not self.is_alone:
            self._rate_of_many, self._alone_until = rate, now + POLICY.between_trials
            self._begin(now, trial, is_alone=rate >= POLICY.fewest_prepared_alone)
        elif rate < self._rate_of_many:  # One loss may be chance, so the rest grows by degrees.
            self._rest = min(2 * self._rest, POLICY.between_trials)
            self._begin(now, self._rest, is_alone=False)
        else:
            self._rest = trial
            self._begin(now, trial, is_alone=now < self._alone_until)

    def _begin(self, now: float, length: float, *, is_alone: bool) -> None:
        self._began, self._length, self._items = now, length, 0
        self.is_alone = is_alone
