"""Which sequences are open, and whose turn it is within one."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

H = TypeVar("H", bound=Hashable)


class Turns:
    """What uses one sequence's state: its steps, and copies to and from it. They take turns."""

    __slots__ = ("current", "held", "on_move")

    def __init__(self, on_move: Callable[[], None] | None = None) -> None:
        """`on_move` is for whoever tells the scheduler that a launch in its way has finished."""
        self.on_move = on_move
        self.current: object = None
        self.held: deque[object] = deque()

    def cut(self, entry: object) -> list[object]:
        """Take out all that is held behind an entry, and the entry too unless it is current."""
        behind = []
        while self.held and (last := self.held.pop()) is not entry:
            behind.append(last)
        return behind[::-1]


class Places(Generic[H]):
    """The places for state. Whoever has waited longest gets the next."""

    def __init__(self, count: int) -> None:
        self.waiting: OrderedDict[H, None] = OrderedDict()
        self._unused = iter(range(count))
        self._freed: list[int] = []

    def take(self, taker: H) -> int | None:
        """With none free, the taker waits until `give_back` names it, or it withdraws."""
        place = self._freed.pop() if self._freed else next(self._unused, None)
        if place is None:
            self.waiting[taker] = None
        return place

    def withdraw(self, taker: H) -> None:
        self.waiting.pop(taker, None)

    def give_back(self, place: int) -> H | None:
        """Returns who has it now."""
        if self.waiting:
            return self.waiting.popitem(last=False)[0]
        self._freed.append(place)
        return None
