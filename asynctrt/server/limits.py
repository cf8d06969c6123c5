"""What a client may ask of one front, and the count of what it holds."""

from msgspec import Struct

from asynctrt.server.arena import Arena, Spot
from asynctrt.server.refusals import Refusal

MOST_AXES = 16
DEEPEST_JSON = 32
MOST_TEXTS = 1 << 17
MOST_TENSORS = 4096
MOST_KEYS = 32 * MOST_TENSORS
LONGEST_HEAD = 64 << 10
MOST_REQUESTS = 4096
_LEAST_ROOM = 512 << 20


class Limits(Struct, frozen=True):
    body: int = 64 << 20
    """The bytes of one request, and of its tensors once they are decoded."""
    connections: int = 1024
    """For each protocol."""
    idle: float = 60.0
    """Seconds in which a request must arrive, and its answer must be read."""

    def check_size(self, size: int, what: str) -> None:
        if size > self.body:
            raise Refusal(413, f"{what} is over the limit of {self.body:,} bytes (--max-body)")


class Allowance:
    """Bounds the requests under way, so that overload is refused and does not pile up."""

    def __init__(self, limits: Limits, arena: Arena | None = None) -> None:
        self.arena = arena or Arena(memoryview(b""))
        self.requests, self.bytes = MOST_REQUESTS, max(_LEAST_ROOM, 4 * limits.body)
        self.abandoned = 0
        """The bytes of requests that ended without an answer."""


class Claim:
    """One request's part of an allowance, for as long as its `with` block lasts."""

    __slots__ = ("_allowance", "_size", "_spots")

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._size = allowance, 0
        self._spots: tuple[Spot, ...] = ()

    def __enter__(self) -> "Claim":
        if not self._allowance.requests:
            raise Refusal(429, f"{MOST_REQUESTS:,} requests are under way already; try again later")
        self._allowance.requests -= 1
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.release(is_abandoned=kind is not None)

    def release(self, *, is_abandoned: bool) -> None:
        if is_abandoned:
            self._allowance.abandoned += self._size
        self._allowance.requests += 1
        self._allowance.bytes += self._size
        if self._spots:
            self._allowance.arena.release(self._spots)

    def room(self, size: int, aligned_at: int = 0) -> memoryview | None:
        """Memory that the models read without a copy. It holds others' bytes until it is filled."""
        if (lent := self._allowance.arena.lend(size, aligned_at)) is None:
            return None
        self._spots += (lent[0],)
        return lent[1]

    def grow_to(self, size: int) -> None:
        if (more := size - self._size) > self._allowance.bytes:
            raise Refusal(429, "the requests under way fill the server's memory; try again later")
        if more > 0:
            self._allowance.bytes -= more
            self._size = size
