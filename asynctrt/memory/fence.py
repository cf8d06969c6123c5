"""Stream locks.

Memory may be reused when two things hold: its owners have let go, and the work that touches it
has ended. A fence makes the second a case of the first. It is a point in a stream that owns the
memory of the work before it, and lets go once its event has completed.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from asynctrt.cuda.device import Device
from asynctrt.cuda.stream import LEGACY_STREAM, PER_THREAD_STREAM, Event, is_idle

# Events wait here between uses. `reclaim` destroys the surplus.
spare_events: defaultdict[Device, deque[Event]] = defaultdict(deque)


class Fence:
    """Made with its device current. Any thread may then use it."""

    __slots__ = ("_event", "_spares", "device", "locked", "passed", "stream")

    def __init__(self, device: Device, stream: int, locked: Sequence[object] = ()) -> None:
        self._spares = spare_events[device]
        try:
            self._event = self._spares.pop()
        except IndexError:
            self._event = Event()
        self._event.record(stream)
        self.device = device
        self.stream = stream
        self.locked = locked
        self.passed = False

    def done(self) -> bool:
        """Never blocks, and needs no current device."""
        if not self.passed and self._event.done():
            self.unlock()
        return self.passed

    def wait(self) -> None:
        if not self.passed:
            with self.device:
                self._event.synchronize()
            self.unlock()

    def hold_back(self, stream: int) -> None:
        if not self.passed:
            self._event.hold_back(stream)

    def unlock(self) -> None:
        """Only for a stream that can no longer touch the memory: past this point, or dead."""
        self.passed = True
        self.locked = ()

    def __del__(self) -> None:
        if hasattr(self, "_event"):
            self._spares.append(self._event)


def fence_if_busy(device: Device, stream: int, locked: Sequence[object] = ()) -> Fence | None:
    """A fence after a stream's work so far, or None if that has all ended."""
    if stream == PER_THREAD_STREAM:  # Perhaps another thread's. The legacy one waits for all.
        return Fence(device, LEGACY_STREAM, locked)
    return None if is_idle(stream) else Fence(device, stream, locked)
