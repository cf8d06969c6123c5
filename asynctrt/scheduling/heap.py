"""A heap whose items can be withdrawn."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)

_SLACK = 64


class Heap(Generic[T]):
    """Items by rank, lowest first, and then in order of arrival. Amortised O(log n) throughout.

    A withdrawn item is let go at once. Its empty entry stays until it comes to the top, or until
    such entries outnumber the live ones.
    """

    __slots__ = ("_entries", "_pushes", "items")

    def __init__(self) -> None:
        self.items: dict[T, list[Any]] = {}  # Each item's entry: its rank, a serial, and itself.
        self._entries: list[list[Any]] = []
        self._pushes = 0

    def push(self, rank: object, item: T) -> None:
        if len(self._entries) > 2 * len(self.items) + _SLACK:
            self._entries = list(self.items.values())
            heapify(self._entries)
        self._pushes += 1
        self.items[item] = entry = [rank, self._pushes, item]
        heappush(self._entries, entry)

    def withdraw(self, item: T) -> None:
        if entry := self.items.pop(item, None):
            entry[2] = None

    def first(self) -> T:
        """The heap must not be empty."""
        entries = self._entries
        while entries[0][2] is None:
            heappop(entries)
        item: T = entries[0][2]
        return item
