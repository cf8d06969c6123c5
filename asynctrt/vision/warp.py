"""One call's work, as the numpy and the GPU implementations are given it."""

from typing import NamedTuple

from asynctrt.memory.buffers import Buffer
from asynctrt.vision.frame import Frame
from asynctrt.vision.history import Entry, History
from asynctrt.vision.style import Style


class Warp(NamedTuple):
    style: Style
    frame: Frame
    matrix: bytes
    place: tuple[History, Entry] | None = None
    pinned: Buffer | None = None
    """The frame's bytes, if they are in pinned memory on which the request has a lease."""
