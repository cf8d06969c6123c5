"""A projector's past: which warped frames each call sees, whatever order the calls run in.

A call takes its place in a queue. Whoever warps its frame also keeps the result, as the entry's
image. Entries leave the queue in order: each takes the past as it then is, and adds its own image,
if it has one. So before an entry leaves, those ahead whose frames are still lent must be warped.
"""

import itertools
import threading
from collections import deque
from typing import Any

from asynctrt.cuda.device import Device
from asynctrt.memory.pins import Pin
from asynctrt.vision.frame import Frame


class _Claims(Pin):
    """Requests lease this as they do a pinned range: from acceptance until they have consumed."""

    __slots__ = ()

    def __init__(self) -> None:
        self.leases = set()


class Entry:
    __slots__ = ("claims", "frame", "image", "making", "matrix", "past", "unclaimed")

    def __init__(self, frame: Frame, matrix: bytes) -> None:
        self.frame = frame
        self.matrix = matrix
        self.image: Any = None  # An array, or a buffer on the GPU.
        self.past: tuple[Any, ...] | None = None  # Images, oldest first; None stands for zeros.
        self.unclaimed = True  # Whether the frame is lent to us even with no request.
        self.claims = _Claims()
        self.making = threading.Lock()

    @property
    def lent(self) -> bool:
        """Whether the caller has yet to be told that it may overwrite the frame."""
        return self.unclaimed or bool(self.claims.leases)

    def keep(self, image: object) -> None:
        """After reading the frame. If it was given back meanwhile, the image may be torn."""
        if self.lent and self.image is None:
            self.image = image

    def withdraw(self) -> None:
        self.unclaimed = False
        self.claims.leases.clear()


class History:
    """Any thread may use it. Nothing slow is done under its lock."""

    def __init__(self, frames: int, step: int, device: Device | None) -> None:
        self.device = device
        self._step = step
        depth = (frames - 1) * step
        self._images: deque[Any] = deque([None] * depth, depth)
        self._queue: deque[Entry] = deque()
        self._lock = threading.Lock()

    def add(self, frame: Frame, matrix: bytes) -> Entry:
        entry = Entry(frame, matrix)
        with self._lock:
            while self._queue and not self._queue[0].lent:
                self._advance()
            self._queue.append(entry)
        return entry

    def unwarped_before(self, entry: Entry) -> list[Entry]:
        with self._lock:
            if entry.past is not None:
                return []
            ahead = itertools.takewhile(lambda other: other is not entry, self._queue)
            return [other for other in ahead if other.lent and other.image is None]

    def past_of(self, entry: Entry) -> tuple[Any, ...]:
        with self._lock:
            while entry.past is None:
                self._advance()
            return entry.past

    def undo(self, entry: Entry) -> bool:
        """Leave its frame out after all. That is too late once a later one has built on it."""
        with self._lock:
            if entry.past is not None and entry.image is not None:
                if self._images[-1] is not entry.image:
                    return False
                self._images.appendleft(entry.past[0])  # This pushes its own image out.
                self._queue.appendleft(entry)
                entry.past = None
            entry.image = None
            return True

    def _advance(self) -> None:
        entry = self._queue.popleft()
        entry.past = tuple(itertools.islice(self._images, 0, None, self._step))
        if entry.image is not None:
            self._images.append(entry.image)
