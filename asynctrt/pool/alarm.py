"""Timers that are exact to tens of microseconds.

The event loops' own are not: a sleep of 100 us takes 1.1 ms on asyncio and trio, and no time
at all on uvloop. Setting an alarm replaces its earlier setting. It may ring needlessly.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from asynctrt.pool.loop import Loop

# Condition.wait is only as exact as the system's tick, which is 16 ms on Windows.
_TICK = 0.02
_POLL = 200e-6  # Within the last tick, how often a thread looks for a new setting.
# A core that idles for longer than a nap sleeps deeply, and wakes late with cold caches.
_NAP = 175e-6
_LONGEST = 3600.0


class Alarm(Protocol):
    def set(self, delay: float, napping: bool = False) -> None:
        """With `napping`, the loop's core is kept out of deep sleep meanwhile, where it can be."""

    def close(self) -> None: ...


def make_alarm(loop: Loop, ring: Callable[[], None]) -> Alarm:
    """An alarm that calls `ring` on the loop."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            return TimerfdAlarm(loop, ring)
    return ThreadAlarm(loop, ring)


class TimerfdAlarm:
    """Through libc, because `os.timerfd_create` needs Python 3.13."""

    def __init__(self, loop: Loop, ring: Callable[[], None]) -> None:
        # PyDLL keeps the GIL, which these calls are too short to be worth giving up.
        self._libc = ctypes.PyDLL(None, use_errno=True)
        self._ring = ring
        self._setting = (ctypes.c_long * 4)()  # An itimerspec: the interval, then the delay.
        self._naps = 0  # How many more times it is to expire before it rings.
        flags = os.O_NONBLOCK | os.O_CLOEXEC
        self._fd = _check(self._libc.timerfd_create(time.CLOCK_MONOTONIC, flags))
        self._unwatch = loop.watch_readable(self._fd, self._expired)

    def set(self, delay: float, napping: bool = False) -> None:
        nanoseconds = max(int(min(delay, _LONGEST) * 1e9), 1)  # Zero would disarm it.
        self._naps = int(delay / _NAP) + 1 if napping and delay < 1 else 1
        setting = self._setting
        setting[2], setting[3] = divmod(nanoseconds // self._naps, 10**9)
        setting[1] = setting[3] if self._naps > 1 else 0
        _check(self._libc.timerfd_settime(self._fd, 0, setting, None))

    def close(self) -> None:
        self._unwatch()
        os.close(self._fd)

    def _expired(self) -> None:
        try:
            self._naps -= int.from_bytes(os.read(self._fd, 8), sys.byteorder)
        except BlockingIOError:  # It was set again since it expired.
            return
        if self._naps <= 0:
            if self._setting[1]:
                self._setting[1] = self._setting[3] = 0
                _check(self._libc.timerfd_settime(self._fd, 0, self._setting, None))
            self._ring()


class ThreadAlarm:
    def __init__(self, loop: Loop, ring: Callable[[], None]) -> None:
        self._loop = loop
        self._ring = ring
        self._changed = threading.Event()
        self._setting: list[float] | None = []  # A new list for each setting; None once closed.
        threading.Thread(target=self._run, name="asynctrt-alarm", daemon=True).start()

    def set(self, delay: float, napping: bool = False) -> None:
        self._setting = [time.monotonic() + min(delay, _LONGEST)]
        self._changed.set()

    def close(self) -> None:
        self._setting = None
        self._changed.set()

    def _run(self) -> None:
        while True:
            self._changed.clear()
            setting = self._setting
            if setting is None:
                return
            if not setting:
                self._changed.wait()
            elif (left := setting[0] - time.monotonic()) > _TICK:
                self._changed.wait(left - _TICK)
            elif left > 0:
                time.sleep(min(left, _POLL))
            else:
                setting.clear()
                self._loop.call_from_thread(self._ring)


def _check(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
