"""Who copies large batches into their slots: the loop, a share at each turn, and helping threads.

All take the shares of the oldest batch first, so batches reach the GPU one by one. The loop never
leaves it all to the threads, which may wait seconds for the GIL beside an app that keeps it busy.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from asynctrt.pool.staging import Share

Then: TypeAlias = Callable[[None, Exception | None], None]

MOST_HELPERS = 4
SHARES_ALONE = 5  # The loop is left to itself with a backlog of this many.
SHARES_FOR_A_HELPER = 2


class _Staging:
    def __init__(self, shares: int, then: Then) -> None:
        self.then = then
        self.error: Exception | None = None
        self._left = itertools.count(shares - 1, -1)  # A counter that needs no lock.

    def do(self, share: Share) -> bool:
        """Returns whether it was the last to end."""
        try:
            share()
        except Exception as error:
            self.error = error
        return not next(self._left)


class Stagers:
    def __init__(
        self,
        start_thread: Callable[[Callable[[], None]], None],
        come_back: Callable[[Then, None, Exception | None], None],
    ) -> None:
        self.waiting: deque[tuple[_Staging, Share]] = deque()
        self.batches = 0  # Those that have a share waiting or under way.
        self._start_thread = start_thread
        self._come_back = come_back
        self._helpers: deque[None] = deque()

    def add(self, shares: Sequence[Share], then: Then) -> None:
        """`then` is called on the loop when every share has ended, with the error of any."""

        def staged(_: None, error: Exception | None) -> None:
            self.batches -= 1
            then(None, error)

        self.batches += 1
        staging = _Staging(len(shares), staged)
        self.waiting.extend([(staging, share) for share in shares])

    def take_turn(self, *, urgent: bool) -> None:
        """Do one share. Call helpers only if that is `urgent`, because they cost more CPU."""
        if urgent and len(self.waiting) > SHARES_ALONE:
            wanted = min(len(self.waiting) // SHARES_FOR_A_HELPER, MOST_HELPERS)
            for _ in range(wanted - len(self._helpers)):
                self._helpers.append(None)
                self._start_thread(self._help)
        for staging, share in itertools.islice(self._take(), 1):
            if staging.do(share):
                staging.then(None, staging.error)

    def abandon(self) -> None:
        """Skip the shares that have not begun."""
        for staging, _ in self._take():
            if staging.do(lambda: None):
                staging.then(None, staging.error)

    def _help(self) -> None:
        for staging, share in self._take():
            if staging.do(share):
                self._come_back(staging.then, None, staging.error)
        self._helpers.pop()

    def _take(self) -> Iterator[tuple[_Staging, Share]]:
        while True:
            try:
                yield self.waiting.popleft()
            except IndexError:
                return
