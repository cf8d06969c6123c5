"""How far a build or a load has come, and the wish to stop it."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from asynctrt.errors import AsyncTRTError
from asynctrt.runtime.threads import Threads

logger = logging.getLogger(__name__)

T = TypeVar("T")

_WAKE_EVERY = 0.1  # On Windows, Ctrl-C does not end a longer wait.


class Stopped(AsyncTRTError):
    """Ends the work of a thread that nobody waits for any more."""


class Progress:
    def __init__(self, *, is_shown: bool = False) -> None:
        self._is_shown = is_shown
        self.stop = threading.Event()
        self._show: Callable[[str, float | None], None] | None = None

    def begin(self, phase: str) -> None:
        self.check()
        logger.info("%s", phase)
        self.report(phase, None)

    def report(self, phase: str, fraction: float | None) -> None:
        if show := self._show:
            show(phase, fraction)

    def check(self) -> None:
        if self.stop.is_set():
            raise Stopped("stopped on request")

    def run(self, work: Callable[[], T]) -> T:
        """Block on `work`, and let Ctrl-C stop it.

        It gets a thread, because TensorRT would swallow a KeyboardInterrupt in its callbacks.
        """
        thread = Threads(1, "asynctrt-build")
        with self.shown():
            try:
                working = thread.submit(work)
                while not wait([working], _WAKE_EVERY).done:
                    pass
            finally:
                self.stop.set()
                thread.join()
        return working.result()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """A bar on standard error, if that is a terminal; or else a line for each phase."""
        if not self._is_shown:
            yield
            return
        from rich.console import Console
        from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
        from rich.progress import Progress as Bar

        console = Console(stderr=True, markup=False, highlight=False)
        text = TextColumn("{task.description}", markup=False)
        columns = (SpinnerColumn(), BarColumn(), TimeElapsedColumn(), text)
        hidden = not console.is_terminal
        bar = Bar(
            *columns,
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = bar.add_task("", total=1)

        def show(phase: str, fraction: float | None) -> None:
            bar.update(task, description=phase, completed=min(fraction or 0, 0.99))
            if hidden and fraction is None:
                console.print(phase, soft_wrap=True)

        self._show = show
        try:
            with nullcontext() if hidden else bar:  # Older releases of rich print a blank line.
                yield
        finally:
            self._show = None
