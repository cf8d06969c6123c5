"""The bound on the pixels that the host decodes and keeps, across all threads and pools."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from asynctrt.runtime.heap import trim_heap
from asynctrt.vision.pixel_limit import MOST_PIXELS

MOST_AT_WORK = MOST_PIXELS // 2
"""While this many pixels are being decoded, only a small picture may begin."""
SMALL = 1 << 22
_MOST_KEPT = 64
_WORTH_A_TRIM = 1 << 24

_changed = threading.Condition()
_at_work: list[int] = []
_kept: WeakKeyDictionary["Kept", int] = WeakKeyDictionary()  # The oldest first.


class Kept:
    """A decoded picture, which lasts until it is collected or later ones need its room."""

    __slots__ = ("__weakref__", "_decoding", "picture")

    def __init__(self) -> None:
        self._decoding = threading.Lock()
        self.picture: Any = None

    def get(self, decode: Callable[[], Any], pixels: int, working_pixels: int) -> Any:
        """`decode` needs room for `working_pixels`, and gives `pixels`. Blocks."""
        with self._decoding:
            if (picture := self.picture) is None:
                with _room(working_pixels):
                    picture = decode()
                    with _changed:
                        self.picture, _kept[self] = picture, pixels
            return picture


@contextmanager
def _room(pixels: int) -> Iterator[None]:
    with _changed:
        _changed.wait_for(lambda: pixels <= SMALL or sum(_at_work) < MOST_AT_WORK)
        _at_work.append(pixels)
        for oldest in list(_kept):
            if len(_kept) < _MOST_KEPT and sum(_at_work) + sum(_kept.values()) <= MOST_PIXELS:
                break
            oldest.picture = None
            del _kept[oldest]
    try:
        if pixels > _WORTH_A_TRIM:
            trim_heap()
        yield
    finally:
        with _changed:
            _at_work.remove(pixels)
            _changed.notify_all()
