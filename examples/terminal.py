"""What the examples share: files, progress, plain printing, and errors without tracebacks."""

import io
import logging
import sys
from collections.abc import Awaitable, Callable, Collection, Iterable
from pathlib import Path

import anyio
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import asynctrt


class UserError(Exception):
    """A mistake that a message explains well enough."""


def progress_bar() -> Progress:
    """What is printed meanwhile goes above the bar, or wherever standard output was sent."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty())


def printable(text: object) -> str:
    """Text from a file or its name, on one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(str(text).split()))


def skip_file(error: Exception) -> None:
    """A bad file's error names it. Any other, such as a failed GPU's, ends the job."""
    if not isinstance(error, asynctrt.InputError):
        raise error
    print(f"skipped: {printable(error)}", file=sys.stderr)


def print_rate(pool: asynctrt.Pool, count: int, noun: str, seconds: float) -> None:
    print(f"Device: {pool.device} ({pool.device_name})")
    print(f"Rate: {count / seconds:,.0f} {noun} a second ({count:,} in {seconds:.2f} s)")


def download(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, name)
    except Exception as error:  # The hub's errors depend on its version and its HTTP client.
        raise UserError(f"cannot download {name} from {repository}: {error}") from error


def find_file(folder: Path | None, repository: str, name: str) -> str:
    """In the user's folder, if there is one, and otherwise on the hub."""
    if folder is None:
        return download(repository, name)
    if not (folder / name).is_file():
        raise UserError(f"{printable(folder)} has no {name}")
    return str(folder / name)


def photo_suffixes() -> set[str]:
    from PIL import Image

    return {*Image.registered_extensions(), ".heic", ".heif", ".hif"}


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Those that have one of the suffixes, less any that are hidden or in a hidden folder."""
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and file.is_file()
    ]


def files_in(paths: Iterable[Path], suffixes: Collection[str], noun: str) -> list[Path]:
    """Each file that is named, and those under each folder."""
    files = []
    for path in paths:
        if not path.exists():
            raise UserError(f"there is no {printable(path)}")
        files += files_under(path, suffixes) if path.is_dir() else [path]
    if not files:
        raise UserError(f"no {noun} was found")
    return files


def run(main: Callable[[], Awaitable[None]]) -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal may lack a file's characters.
    try:
        anyio.run(main)
    except (UserError, asynctrt.AsyncTRTError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
