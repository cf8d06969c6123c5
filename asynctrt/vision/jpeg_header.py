"""What a JPEG says before its first scan. Pillow takes several times as long to read this."""

import functools
import math
import re
import struct
from typing import NamedTuple

from asynctrt.vision.arguments import Size

END = b"\xff\xd9"

_START = b"\xff\xd8"
# This passes over any stray bytes, and over the markers that have no length.
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_FRAME = struct.Struct(">BHHB")
_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_HUFFMAN, _SCAN, _QUANTIZATION, _RESTARTS, _APP1, _ADOBE = 0xC4, 0xDA, 0xDB, 0xDD, 0xE1, 0xEE
_OTHER_FRAMES = {*range(0xC3, 0xD0), 0xDE, 0xF7} - {_HUFFMAN}
_FIRST_SCAN, _SCAN_HEADER, _LONGEST_KEPT = b"\xff\xda", 16, 1024
_EVERY_COEFFICIENT = b"\0\x3f\0"


class Header(NamedTuple):
    size: Size
    sampling: bytes
    """For each component, its blocks across and down one coded unit, in four bits each."""
    restart_interval: int
    huffman_tables: bytes
    essentials: bytes
    """A header without metadata or stray bytes, in which libjpeg finds nothing to warn of."""
    end: int
    has_one_scan: bool
    has_metadata: bool
    is_plain: bool
    """Whether a GPU reads it as Pillow does. nvJPEG takes RGB components for YCbCr."""

    @property
    def unit(self) -> Size:
        """The pixels of one coded unit, in a file of one scan."""
        sampling = self.sampling if len(self.sampling) > 1 else b""
        across, down = (max([1, *(own >> shift & 15 for own in sampling)]) for shift in (4, 0))
        return 8 * across, 8 * down

    @property
    def units(self) -> Size:
        across, down = self.unit
        return math.ceil(self.size[0] / across), math.ceil(self.size[1] / down)

    def stacked(self, count: int) -> bytes:
        """The essentials of so many such pictures, one above another, with a restart after each."""
        (across, down), own, at = self.units, bytearray(self.essentials), len(_START)
        while own[at + 1] != _SCAN:
            if own[at + 1] in (_BASELINE, _EXTENDED):
                struct.pack_into(">H", own, at + 5, count * down * self.unit[1])
            at += 2 + int.from_bytes(own[at + 2 : at + 4], "big")
        own[at:at] = struct.pack(">BBHH", 0xFF, _RESTARTS, 4, across * down)
        return bytes(own)


def read(data: bytes) -> Header | None:
    """None for anything but a JPEG of 8 bits with Huffman codes, as cameras and programs write."""
    end = (
        data.find(_FIRST_SCAN, 0, _LONGEST_KEPT) + _SCAN_HEADER
    )  # Files of one source share these.
    return (_remembered(data[:end]) if end >= _SCAN_HEADER else None) or _read(data)


@functools.lru_cache(256)
def _remembered(beginning: bytes) -> Header | None:
    return _read(beginning)


def _read(data: bytes) -> Header | None:
    if not data.startswith(_START):
        return None
    at, frame, tables, interval = len(_START), b"", b"", 0
    essentials, has_metadata, is_plain = [_START], False, True
    while found := _SEGMENT.search(data, at):
        start, kind = found.start(), ord(found[1])
        is_plain &= start == at
        at = start + 2 + int.from_bytes(found[2], "big")
        if at < found.end():
            return None
        if kind == _APP1:
            has_metadata = True
        elif kind == _ADOBE:
            is_plain &= data[start + 15 : start + 16] == b"\1"  # The colours are transformed.
        elif kind in (_BASELINE, _EXTENDED, _PROGRESSIVE) and not frame:
            essentials.append(frame := data[start:at])
        elif kind in (_HUFFMAN, _QUANTIZATION, _RESTARTS):
            essentials.append(segment := data[start:at])
            if kind == _HUFFMAN:
                tables += segment[4:]
            elif kind == _RESTARTS:
                interval = int.from_bytes(segment[4:], "big")
        elif kind <= _PROGRESSIVE or kind in _OTHER_FRAMES:
            return None  # A decoder might go by its size, and write beyond ours.
        elif kind == _SCAN:
            break
    if not found or at > len(data) or at < start + 10 or len(frame) < 13:
        return None
    bits, height, width, components = _FRAME.unpack_from(frame, 4)
    scan, is_sequential = data[start:at], frame[1] != _PROGRESSIVE
    if is_sequential:  # Some phones write zeros there.
        is_plain &= scan.endswith(_EVERY_COEFFICIENT)
        scan = scan[: -len(_EVERY_COEFFICIENT)] + _EVERY_COEFFICIENT
    if bits != 8:
        return None
    return Header(
        (width, height),
        frame[11::3],
        interval,
        tables,
        b"".join([*essentials, scan]),
        at,
        is_sequential and scan[4] == components,
        has_metadata,
        is_plain and components in (1, 3) and frame[10] != ord("R"),
    )
