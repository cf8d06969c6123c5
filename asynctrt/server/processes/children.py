"""Starting a process, and waiting for its end."""

import asyncio
import ctypes
import faulthandler
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import anyio

from asynctrt.server.processes.peer import Peer

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
PATIENCE = 5.0
"""Seconds for a child to do what it should do at once."""

_PROGRAM = (
    "import pickle, sys; data = sys.stdin.buffer.read(); sys.path[:] = sys.argv[3:]; "
    "pickle.loads(data)(int(sys.argv[2]))"
)
_SHORTEST_PAUSE = 0.1
# New connections wait for their front.
_LONGEST_PAUSES = {"models": 10.0, "python": 10.0, "front": 1.0}
_SOUND_LIFE = 60.0
_SET_PARENT_DEATH_SIGNAL = 1


def next_pause(role: str, pause: float, life: float) -> float:
    """The back-off, from the last pause and the seconds that the process then lived."""
    if life >= _SOUND_LIFE:
        return _SHORTEST_PAUSE
    return min(2 * pause or _SHORTEST_PAUSE, _LONGEST_PAUSES[role])


def end_with_the_parent() -> None:
    """However busy or stuck this process is, it must not keep a GPU once that has gone."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    faulthandler.enable()


class Child:
    """`main` must pickle. It is given its end of the link, as a descriptor."""

    def __init__(
        self,
        role: str,
        main: Callable[[int], None],
        link: Peer,
        inherited: Iterable[int],
        environment: Mapping[str, str],
    ) -> None:
        self.link, work = link, pickle.dumps(main)
        self._end, theirs = socket.socketpair()
        # Ctrl-C reaches the children too. They inherit the mask, and lift it once they can listen.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, role, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=(theirs.fileno(), *inherited),
                env={**environment, **os.environ},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            theirs.close()
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(work)

    async def run(self) -> str:
        """Returns how it ended. Cancelling this kills it."""
        try:
            await self.link.connect(self._end)
            await self.link.lost.wait()
            with anyio.move_on_after(PATIENCE):
                await self._exit()
        finally:
            self.process.kill()
            with anyio.CancelScope(shield=True):
                await self._exit()
        if (status := self.process.returncode) >= 0:
            return f"ended with status {status}"
        return f"ended by signal {-status} ({signal.strsignal(-status)})"

    async def _exit(self) -> None:
        while self.process.poll() is None:  # pidfd_open is missing from some Pythons and sandboxes.
            await asyncio.sleep(0.01)


def listen_for_signals(handler: Callable[[], None]) -> None:
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def inherited_socket(descriptor: int) -> socket.socket:
    """A process of the child's own that kept it would hide the child's end."""
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)
