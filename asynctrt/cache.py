"""A folder of checksummed entries that many processes share.

An entry is one file: the line `asynctrt cache 1`, the SHA-256 of the rest in hex, a line of JSON
that holds the entry's name, and the payload. Any other file is a miss. A cache that cannot be
read or written costs time and a warning, and never an error.
"""

import hashlib
import json
import logging
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from asynctrt.runtime.progress import Progress

logger = logging.getLogger(__name__)

DEFAULT_LIMIT = 10 << 30

_MAGIC = b"asynctrt cache 1\n"
_SUBFOLDER = "v1"
# Only files with such names are ever deleted, whatever folder the user has chosen.
_KINDS = "plan|engine|runtime|timing|range|stages|export|findings|steps"  # The last two are old.
_OURS = re.compile(rf"[0-9a-f]{{64}}\.({_KINDS})(?P<partial>\.[0-9a-f]+\.part)?")
_ABANDONED_AFTER = 3600
_LOCK_PATIENCE = 0.1


def default_folder() -> Path:
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base).expanduser() / "asynctrt"


def digest_of(*key: object) -> str:
    """A value that is not JSON counts by its `digest` if it has one, or else by its `repr`."""
    text = json.dumps(key, skipkeys=True, default=lambda v: getattr(v, "digest", None) or repr(v))
    return hashlib.sha256(text.encode()).hexdigest()


def entry_name(kind: str, *key: object) -> str:
    return f"{digest_of(*key)}.{kind}"


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.part")
    try:
        with partial.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


class Cache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.root, self._folder = folder, folder / _SUBFOLDER
        self._limit = limit
        self._has_warned = False
        self._damaged: set[str] = set()

    def read(self, name: str) -> tuple[dict[str, Any], bytes] | None:
        path = self._folder / name
        try:
            with path.open("rb") as file:
                magic, digest, head = (file.readline() for _ in range(3))
                payload = file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._warn(error)
            return None
        if (magic, digest) != (_MAGIC, _digest(head, payload)) or json.loads(head)["name"] != name:
            if name not in self._damaged:
                self._damaged.add(name)
                logger.warning("the cache entry %r is damaged, and will be made anew", str(path))
            return None
        with suppress(OSError):
            os.utime(path)
        return json.loads(head)["notes"], payload

    def write(self, name: str, notes: dict[str, Any], payload: bytes | memoryview) -> None:
        head = json.dumps({"name": name, "notes": notes}).encode() + b"\n"
        pieces = (_MAGIC, _digest(head, payload), head, payload)
        size = sum(map(len, pieces))
        if size > self._limit:
            logger.warning(
                "an entry of %d bytes is over ASYNCTRT_CACHE_LIMIT, and is not kept", size
            )
            return
        try:
            self._make_folder()
            write_atomically(self._folder / name, *pieces)
            self._evict(keep=name)
        except OSError as error:
            self._warn(error)

    @contextmanager
    def locked(self, name: str, progress: Progress) -> Iterator[None]:
        """Keep other processes and threads from making this entry. A dead holder lets go."""
        from filelock import FileLock, Timeout

        # Deleting a lock's file is unsafe, so entries share a fixed number of them.
        lock = FileLock(self._folder / f"{name[:2]}.lock")
        with ExitStack() as stack:
            try:
                self._make_folder()
                has_waited = False
                while not lock.is_locked:
                    progress.check()
                    try:
                        stack.enter_context(lock.acquire(_LOCK_PATIENCE))
                    except Timeout:
                        if not has_waited:
                            progress.begin("Waiting for another build of this model")
                        has_waited = True
            except (OSError, NotImplementedError) as error:
                self._warn(error)
            yield

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # Engines are run as they are.

    def _evict(self, keep: str) -> None:
        """Delete the entries that were used longest ago, until the rest fit."""
        entries = []
        for path in self._folder.iterdir():
            if ours := _OURS.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    if not ours["partial"]:
                        entries.append((path.name == keep, status.st_mtime, status.st_size, path))
                    elif status.st_mtime < time.time() - _ABANDONED_AFTER:
                        path.unlink()
        total = 0
        for _, _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self._limit:
                path.unlink(missing_ok=True)

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("the cache cannot be used (%s); move it with ASYNCTRT_CACHE", str(error))


def _digest(head: bytes, payload: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(head)
    digest.update(payload)
    return digest.hexdigest().encode() + b"\n"
