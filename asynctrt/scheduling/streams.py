"""What the scheduler knows of a model: its streams, and the launches that hold their slots."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from asynctrt.scheduling.queue import Part, Place, T
from asynctrt.scheduling.sequences import Turns


class Capacity(Protocol):
    @property
    def streams(self) -> Sequence[tuple[Place, Sequence[Any]]]:
        """Each stream's GPU, and its one or two slots."""

    def sizes(self, key: Any, /) -> Sequence[int]:
        """The numbers of rows that a batch of this key is padded to, in rising order."""

    def is_new(self, key: Any, size: int, /) -> bool:
        """Whether such a launch would first compile kernels, which can take seconds."""

    @property
    def spread(self) -> int:
        """Over how many streams a few waiting rows are best spread."""

    @property
    def saturating_key(self) -> Hashable | None:
        """The key of which two full batches all but fill the GPU."""


M = TypeVar("M", bound=Capacity)


class Stream:
    __slots__ = ("launches", "place", "slots")

    def __init__(self, place: Place, slots: Sequence[Any]) -> None:
        self.place, self.slots = place, slots
        self.launches: list[Launch[Any, Any]] = []  # The one that runs, and any behind it.


def streams_of(model: Capacity) -> list[Stream]:
    return [Stream(place, slots) for place, slots in model.streams]


class Launch(Generic[T, M]):
    """A batch as the scheduler sees it. It holds `slot` until the scheduler is told `finished`."""

    def __init__(
        self, model: M, stream: Stream, parts: list[Part[T]], rows: int, now: float, due: float
    ) -> None:
        self.model, self.stream, self.started, self.due = model, stream, now, due
        self.is_stuck = self._is_overdue = False
        is_first_taken = bool(stream.launches) and stream.launches[0].slot is stream.slots[0]
        self.slot: Any = stream.slots[is_first_taken]
        leader = parts[0][0]
        self.key: Any = leader.key
        self.priority = leader.priority
        self.lines: list[Turns] = []  # These move on when it has finished.
        self._tickets: set[T] | None = None
        self._sizes = model.sizes(self.key)
        self._hold(parts, rows)

    def pad_to(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._hold(self.parts, self.rows)

    def keep_only(self, parts: list[Part[T]]) -> None:
        """For when some of its tickets turn out to have ended."""
        self._hold(parts, sum(stop - start for _, start, stop in parts))

    def holds(self, ticket: object) -> bool:
        self._tickets = self._tickets or {part[0] for part in self.parts}
        return ticket in self._tickets

    def watch_until(self, due: float) -> None:
        self.due, self.is_stuck, self._is_overdue = due, False, False

    def strike(self, second_look: float) -> bool:
        """The launch is past `due`. At first it gets until `second_look`, and then it is stuck."""
        self.is_stuck, self._is_overdue = self._is_overdue, True
        self.due = math.inf if self.is_stuck else second_look
        return self.is_stuck

    def _hold(self, parts: list[Part[T]], rows: int) -> None:
        self.parts, self.rows = parts, rows
        self._tickets = None
        # The rows with the padding up to the nearest graph.
        sizes = self._sizes
        self.size = sizes[bisect_left(sizes, rows)] if sizes and rows <= sizes[-1] else rows
