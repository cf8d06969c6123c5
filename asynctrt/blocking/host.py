"""A thread whose event loop opens a pool, runs it, and closes it."""

import asyncio
import atexit
import os
import threading
from contextlib import AbstractAsyncContextManager, suppress

import anyio

from asynctrt.blocking.portal import LOOK_UP_EVERY
from asynctrt.errors import PoolClosedError
from asynctrt.pool.pool import Pool

_LONGEST_WAIT_AT_EXIT = 10.0

_hosts: set["Host"] = set()


class Host:
    def __init__(self, opening: AbstractAsyncContextManager[Pool]) -> None:
        self._opening = opening
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="asynctrt-loop", daemon=True)
        self._opened = threading.Event()
        self._ended = threading.Event()
        self._leave = asyncio.Event()
        self._abandoned = False
        self._scope: anyio.CancelScope | None = None
        self._pool: Pool | None = None
        self._errors: list[BaseException] = []

    def open(self) -> Pool:
        _hosts.add(self)
        try:
            self._thread.start()
            while not self._opened.wait(LOOK_UP_EVERY):
                pass
        except BaseException:
            self.ask_to_close(finish=False)
            raise
        if self._pool is None:
            self._thread.join()
            raise self._errors.pop() if self._errors else PoolClosedError("the process is exiting")
        return self._pool

    def close(self, *, finish: bool) -> None:
        """Block until the pool has closed. With `finish`, accepted requests are answered first."""
        # The garbage collector may leave an abandoned `with` block in the loop's own thread.
        if os.getpid() != self._process or threading.current_thread() is self._thread:
            self.ask_to_close(finish=finish)
            return
        try:
            self.ask_to_close(finish=finish)
            while not self._ended.wait(LOOK_UP_EVERY):
                pass
        except BaseException:
            self.ask_to_close(finish=False)
            raise
        self._thread.join()
        with suppress(IndexError):  # Only one of those who close it is told.
            raise self._errors.pop()

    def ask_to_close(self, *, finish: bool) -> None:
        """This takes no lock, so a finaliser may call it."""
        if os.getpid() == self._process:
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._leave.set if finish else self._abandon)

    def _abandon(self) -> None:
        self._abandoned = True
        if self._scope is not None:
            self._scope.cancel()

    def _run(self) -> None:
        try:
            anyio.run(self._serve, backend_options={"loop_factory": lambda: self._loop})
        except BaseException as error:
            self._errors.append(error)
        finally:
            _hosts.discard(self)
            self._opened.set()
            self._ended.set()

    async def _serve(self) -> None:
        with anyio.CancelScope() as self._scope:
            if not self._abandoned:
                async with self._opening as self._pool:
                    self._opened.set()
                    await self._leave.wait()


@atexit.register
def _close_at_exit() -> None:
    """A daemon thread that is still launching while the driver unloads can crash the process."""
    hosts = [host for host in _hosts.copy() if host._process == os.getpid()]
    for host in hosts:
        host.ask_to_close(finish=False)
    for host in hosts:
        host._ended.wait(_LONGEST_WAIT_AT_EXIT)
