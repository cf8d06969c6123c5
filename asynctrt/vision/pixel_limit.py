"""The limit on a picture's pixels, which stands in for Pillow's while asynctrt reads a file.

Pillow's readers apply `MAX_IMAGE_PIXELS` as they go, and its default refuses a phone's largest
photos. To raise it, even briefly, would lower the guard of the process's other threads. Pillow has
no limit for one call, so this reaches into two of its private names.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from asynctrt.errors import InputError
from asynctrt.vision.arguments import LONGEST_SIDE, Size
from asynctrt.vision.libraries import pillow

MOST_PIXELS = 1 << 28

_is_ours = ContextVar("is_ours", default=False)


def check_size(size: Size) -> None:
    if size[0] * size[1] > MOST_PIXELS or not 0 < min(size) <= max(size) <= LONGEST_SIDE:
        raise InputError(
            f"it has {size[0]}x{size[1]} pixels, and the most is {MOST_PIXELS:,} in all and "
            f"{LONGEST_SIDE:,} a side"
        )


@contextmanager
def in_place_of_pillows() -> Iterator[None]:
    """Only in this thread. The limit also covers the frames and tiles within a file."""
    _wrap_pillows_check()
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def give_to_avif(image: Any) -> None:
    """Pillow 13 passes its limit straight to this decoder, after the frame's number."""
    get_frame = image._decoder.get_frame
    image._decoder = SimpleNamespace(
        get_frame=lambda number, *limit: get_frame(number, *[MOST_PIXELS] * len(limit))
    )


@functools.cache
def _wrap_pillows_check() -> None:
    pillows = pillow()._decompression_bomb_check

    def check(size: Size, **options: Any) -> None:
        if not _is_ours.get():
            pillows(size, **options)
        elif size[0] * size[1] > MOST_PIXELS:  # A frame within a file may be empty.
            check_size(size)

    pillow()._decompression_bomb_check = check
