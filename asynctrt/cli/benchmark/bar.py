"""A progress bar that is drawn only between measurements.

One that redraws itself from a thread would hold the GIL for long enough to show in a p99.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def still_bar() -> Iterator[Callable[[str, float], None]]:
    """On standard error, if that is a terminal; or else a line for each step."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console = Console(stderr=True, markup=False, highlight=False)
    bar = Progress(
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=1)

    def report(step: str, done: float) -> None:
        bar.update(task, description=step, completed=done, refresh=True)
        if bar.disable:
            console.print(step, soft_wrap=True)

    with bar:
        yield report
