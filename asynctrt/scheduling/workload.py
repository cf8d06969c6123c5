"""How much of a core some recurring work takes, whichever threads do it."""

WINDOW = 20e-3  # In seconds.


class Workload:
    def __init__(self) -> None:
        self._cores = self._spent = self._since = 0.0

    def add(self, seconds: float) -> None:
        self._spent += seconds

    def cores(self, now: float) -> float:
        """Over the last window, which ends at the first call after `WINDOW`."""
        if now - self._since > WINDOW:
            self._cores, self._spent, self._since = self._spent / (now - self._since), 0.0, now
        return self._cores
