"""Releasing locks that nobody waits for, and freeing memory whose last owner has gone.

An owner may go at any moment: on the event loop, inside the garbage collector, in a forked child
or at exit. So all that happens then is that a job is queued, which takes no lock and cannot
fail. A background thread does the jobs, and sleeps when there are none.

cuMemFree, cuMemFreeHost and cuMemHostUnregister wait for all the work on the device, and
meanwhile a copy or launch in any other thread waits too. Such slow jobs are put off while our
streams are busy, and are announced through `stalls`, so that pools launch from a thread.
"""

import atexit
import logging
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from asynctrt.cuda import fault
from asynctrt.cuda.captures import disturbing, sparing_captures
from asynctrt.cuda.device import Device
from asynctrt.cuda.driver import call
from asynctrt.errors import DeviceError
from asynctrt.memory.fence import Fence, spare_events

logger = logging.getLogger(__name__)

Job: TypeAlias = tuple[Device, Callable[[], object]]

_TICK = 0.02
_LONGEST_DELAY = 1.0  # For a slow job, while streams are busy.
_IDLE_AFTER = 1.0
_MOST_SPARE_EVENTS = 1024
_MOST_AT_ONCE = 128
# Time for a launch that began before a stall was announced to get out of the driver.
_NOTICE = 1e-3
# The driver may recycle a smaller allocation without waiting for the device.
_BARRIER_SIZE = 2 << 20

stalls: set[object] = set()
"""While this is not empty, a copy or a launch may block."""
trimmers: list[Callable[[bool], None]] = []
"""Called to shrink a cache: with False once frees have ceased, and with True to empty it."""

_quick: deque[Job] = deque()
_slow: deque[Job] = deque()
_behind_barrier: deque[tuple[Device, object]] = deque()
_new_fences: deque[Fence] = deque()
_fences: dict[tuple[Device, int], deque[Fence]] = {}
_doing_quick_jobs = threading.Lock()
_doing_slow_jobs = threading.Lock()


def free_soon(device: Device, free: Callable[[], object]) -> None:
    _quick.append((device, free))
    _worker.wake()


def free_when_quiet(device: Device, free: Callable[[], object]) -> None:
    """For a call that waits for the whole device."""
    _slow.append((device, free))
    _worker.wake()


def watch(fence: Fence) -> None:
    """Release a fence's locks once it has been passed, even if nobody looks at it again."""
    _new_fences.append(fence)
    _worker.wake()


def hold_past_all_work(device: Device, owner: object) -> None:
    """Keep `owner` until the work now queued has ended, on every stream of every library."""
    _behind_barrier.append((device, owner))
    _worker.wake()


def start() -> None:
    """Call this before giving users anything that will queue a job. A pool calls `flush`."""
    _worker.start()


def catch_up(most: int = _MOST_AT_ONCE) -> None:
    """Do some quick jobs here. The background thread would fight a busy loop for the GIL."""
    if (_quick or _new_fences or _fences) and _doing_quick_jobs.acquire(blocking=False):
        try:
            _do_quick_jobs(most)
        finally:
            _doing_quick_jobs.release()


def flush() -> None:
    """Do every job now, and empty the caches. Blocks."""
    with _doing_slow_jobs:
        _pass_barrier()
        with _doing_quick_jobs:
            _do_quick_jobs(sys.maxsize)
        _trim(completely=True)
        _do_slow_jobs()


@contextmanager
def stalling() -> Iterator[None]:
    """Announce calls that may hold up other threads' launches."""
    token, announced = object(), bool(stalls)
    stalls.add(token)
    try:
        if not announced:
            time.sleep(_NOTICE)
        with disturbing():
            yield
    finally:
        stalls.discard(token)


@contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except DeviceError as error:  # After a fault every call fails, and the pools report that.
        logger.info("%s", str(error))


def _do(jobs: deque[Job], most: int = sys.maxsize) -> None:
    left = min(len(jobs), most)
    with _logging_failure():
        while left:
            with (device := jobs[0][0]):
                while left and jobs[0][0] is device:
                    left -= 1
                    try:
                        jobs.popleft()[1]()
                    except DeviceError as error:
                        logger.info("%s", str(error))


def _do_quick_jobs(most: int) -> None:
    while _new_fences:
        fence = _new_fences.popleft()
        _fences.setdefault((fence.device, fence.stream), deque()).append(fence)
    for key, pending in list(_fences.items()):
        with sparing_captures():
            for _ in range(min(len(pending), most)):
                if not _has_passed(pending[0]):
                    break
                pending.popleft()
        if not pending:
            del _fences[key]
    _do(_quick, most)


def _has_passed(fence: Fence) -> bool:
    try:
        return fence.done()
    except DeviceError:  # The fence's stream has died with its context.
        fence.unlock()
        return True


def _do_slow_jobs() -> None:
    if _slow:
        with stalling():
            _do(_slow)


def _pass_barrier() -> None:
    held = [_behind_barrier.popleft() for _ in range(len(_behind_barrier))]
    for device in {device for device, _ in held}:
        try:
            _wait_for_all_work(device)
        except DeviceError as error:
            logger.info("%s", str(error))
            if not fault.seen:  # The work may still be running.
                _behind_barrier.extend(entry for entry in held if entry[0] is device)


def _wait_for_all_work(device: Device) -> None:
    """By a free, since cuCtxSynchronize breaks a graph capture in any mode and any thread.

    NVIDIA does not promise that a free waits, so a GPU test checks it.
    """
    with stalling(), device:
        try:
            call("cuMemFree", call("cuMemAlloc", _BARRIER_SIZE))
        except DeviceError:  # The GPU may be full of the very memory that is held.
            call("cuMemFreeHost", call("cuMemHostAlloc", _BARRIER_SIZE, 0))


def _trim(*, completely: bool) -> None:
    for trim in trimmers:
        with _logging_failure():
            trim(completely)
    for device, spares in list(spare_events.items()):
        with _logging_failure(), suppress(IndexError):
            while len(spares) > (0 if completely else _MOST_SPARE_EVENTS):
                with device:
                    spares.pop().close()


class _Worker:
    def __init__(self) -> None:
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe in a finaliser.
        self._unstarted = [threading.Thread(target=self._run, name="asynctrt-free", daemon=True)]
        (self._thread,) = self._unstarted
        self._asleep = False
        self._stopped = False

    def start(self) -> None:
        if self._unstarted:
            with suppress(IndexError, RuntimeError):  # Another thread won, or Python is exiting.
                self._unstarted.pop().start()

    def wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self._wakeups.put(None)

    def stop(self) -> None:
        """The driver unloads at exit, so the thread must not be in it. The system frees all."""
        self._stopped = True
        self._wakeups.put(None)
        if self._thread.is_alive():
            self._thread.join(_LONGEST_DELAY)

    def _run(self) -> None:
        while not self._stopped:
            self._asleep = True
            if not self._has_jobs():
                self._wakeups.get()
            self._asleep = False
            try:
                self._work()
            except Exception:
                logger.exception("freeing memory failed")

    def _has_jobs(self) -> bool:
        return bool(_quick or _slow or _new_fences or _fences or _behind_barrier)

    def _work(self) -> None:
        """Work until there has been nothing to do for a while."""
        last_busy = last_caught_up = time.perf_counter()
        while (now := time.perf_counter()) < last_busy + _IDLE_AFTER:
            time.sleep(_TICK)
            if self._stopped:
                return
            if not _slow:
                last_caught_up = now
            with _doing_slow_jobs:
                if self._has_jobs():
                    last_busy = now
                    self._do_jobs(overdue=now > last_caught_up + _LONGEST_DELAY)
        with _doing_slow_jobs:
            _trim(completely=False)

    def _do_jobs(self, *, overdue: bool) -> None:
        _pass_barrier()
        catch_up(sys.maxsize)
        if overdue or not _fences:
            _do_slow_jobs()


def _forget_the_parent() -> None:
    """A forked child has neither the thread nor CUDA, and its locks may be stuck."""
    global _doing_quick_jobs, _doing_slow_jobs, _worker
    _doing_quick_jobs, _doing_slow_jobs, _worker = threading.Lock(), threading.Lock(), _Worker()
    stalls.clear()


_worker = _Worker()
atexit.register(lambda: _worker.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parent)
