"""Reading many small files at once. Each of Python's own calls would let go of the GIL."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from asynctrt.admission.state import IS_COMPILED

if TYPE_CHECKING:
    from asynctrt.memory import raw
if IS_COMPILED:
    raw.prepare()

_SMALL = 1 << 20


def read_ahead(items: Sequence[Any]) -> list[bytes | None]:
    """For each item, its file's bytes if it is a path and they were quick to have."""
    if not IS_COMPILED:
        return [None] * len(items)
    return raw.read_files(list(map(_path, items)), _SMALL)


def _path(item: Any) -> bytes:
    try:
        path = b"" if isinstance(item, bytes) else os.fsencode(item)
    except (TypeError, UnicodeError):
        return b""
    return b"" if b"\0" in path else path
