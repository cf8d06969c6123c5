"""Giving the C library's freed memory back to the system."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """glibc keeps freed memory for the thread that had it. Other C libraries need no telling."""
    if _trim is not None:
        _trim(0)
