"""Timers that are exact to tens of microseconds.

The event loops' own are not: a sleep of 100 us takes 1.1 ms on asyncio and trio, and no time
at all on uvloop. Setting a timer replaces its earlier setting. It may ring needlessly.
"""

import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from asynctrt.runtime import clock
from asynctrt.runtime.loop import Loop

# Condition.wait is only as exact as the system's tick, which is 16 ms on Windows.
_TICK = 0.02
_POLL = 200e-6  # Within the last tick, how often a thread looks for a new setting.
_LONGEST = 3600.0


class Timer(Protocol):
    def set(self, delay: float, nap: float = math.inf) -> None:
        """Where it can, it wakes the loop's core every `nap` meanwhile."""

    def close(self) -> None: ...


def make_timer(loop: Loop, ring: Callable[[], None]) -> Timer:
    """A timer that calls `ring` on the loop."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            return Timerfd(loop, ring)
    return ThreadTimer(loop, ring)


class Wakeups:
    """Calls `tick` on the loop when asked to, with how long it has waited for its turn there."""

    def __init__(self, loop: Loop, tick: Callable[[float], None]) -> None:
        self.is_due = False
        self._loop = loop
        self._tick: Callable[[float], None] | None = tick
        self._asked_at, self._timer_at = 0.0, math.inf
        self._timer = make_timer(loop, self._ring)

    @property
    def is_pending(self) -> bool:
        """Whether a tick is due, or a timer is set for one."""
        return self.is_due or self._timer_at < math.inf

    def soon(self) -> None:
        if not self.is_due:
            self.is_due, self._asked_at = True, clock.now()
            self._loop.call_soon(self._turn)

    def by(self, when: float, nap: float) -> None:
        """At this time, or sooner."""
        if when <= (now := clock.now()):
            self.soon()
        elif when < self._timer_at and self._tick:
            self._timer_at = when
            self._timer.set(when - now, nap)

    def halt(self) -> None:
        """Make no further call. This does not touch the loop."""
        self._tick, self.is_due = None, True

    def close(self) -> None:
        self.halt()
        self._timer.close()

    def _turn(self) -> None:
        if self._tick:
            self.is_due = False
            self._tick(clock.now() - self._asked_at)

    def _ring(self) -> None:
        self._timer_at = math.inf
        if self._tick and not self.is_due:
            self._tick(0)


class Timerfd:
    """Through libc, because `os.timerfd_create` needs Python 3.13."""

    def __init__(self, loop: Loop, ring: Callable[[], None]) -> None:
        # PyDLL keeps the GIL, which these calls are too short to be worth giving up.
        self._libc = ctypes.PyDLL(None, use_errno=True)
        self._ring = ring
        self._setting = (ctypes.c_long * 4)()  # An itimerspec: the interval, then the delay.
        self._naps = 0  # How many more times it is to expire before it rings.
        self._fd = _create_timerfd(self._libc)
        self._unwatch = loop.watch_readable(self._fd, self._expired)

    def set(self, delay: float, nap: float = math.inf) -> None:
        nanoseconds = max(int(min(delay, _LONGEST) * 1e9), 1)  # Zero would disarm it.
        self._naps = int(delay / nap) + 1 if delay < 1 else 1
        setting = self._setting
        setting[2], setting[3] = divmod(nanoseconds // self._naps, 10**9)
        setting[1] = setting[3] if self._naps > 1 else 0
        _check(self._libc.timerfd_settime(self._fd, 0, self._setting, None))

    def close(self) -> None:
        self._unwatch()
        os.close(self._fd)

    def _expired(self) -> None:
        try:
            self._naps -= int.from_bytes(os.read(self._fd, 8), sys.byteorder)
        except BlockingIOError:  # The timer was set again since it expired.
            return
        if self._naps <= 0:
            if self._setting[1]:
                self._setting[1] = self._setting[3] = 0
                _check(self._libc.timerfd_settime(self._fd, 0, self._setting, None))
            self._ring()


class ThreadTimer:
    def __init__(self, loop: Loop, ring: Callable[[], None]) -> None:
        self._loop = loop
        self._ring = ring
        self._changed = threading.Event()
        self._setting: list[float] | None = []  # A new list for each setting; None once closed.
        threading.Thread(target=self._run, name="asynctrt-timer", daemon=True).start()

    def set(self, delay: float, nap: float = math.inf) -> None:
        self._setting = [time.perf_counter() + min(delay, _LONGEST)]
        self._changed.set()

    def close(self) -> None:
        self._setting = None
        self._changed.set()

    def _run(self) -> None:
        with _short_ticks():
            self._ring_when_due()

    def _ring_when_due(self) -> None:
        while True:
            self._changed.clear()
            setting = self._setting
            if setting is None:
                return
            if not setting:
                self._changed.wait()
            elif (left := setting[0] - time.perf_counter()) > _TICK:
                self._changed.wait(left - _TICK)
            elif left > 0:
                time.sleep(min(left, _POLL))
            else:
                setting.clear()
                self._loop.call_from_thread(self._ring)


@contextmanager
def _short_ticks() -> Iterator[None]:
    """On Windows, Python 3.10 sleeps for whole ticks. This makes them 1 ms, for the process."""
    if sys.platform == "win32" and sys.version_info < (3, 11):
        winmm = ctypes.WinDLL("winmm")
        winmm.timeBeginPeriod(1)
        try:
            yield
        finally:
            winmm.timeEndPeriod(1)
    else:
        yield


def _create_timerfd(libc: ctypes.PyDLL) -> int:
    if sys.platform != "linux":
        raise OSError("only Linux has timerfd")
    return _check(libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC))


def _check(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
