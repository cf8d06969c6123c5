"""Telling a damaged JPEG from one that a camera has only padded.

A JPEG has no checksum. Damage shows when its codes do not add up to its blocks, and a GPU's decoder
does not report that. libjpeg warns of it, and Pillow drops the warnings. So every JPEG is first
decoded through simplejpeg, which raises them, at the least size and in grey.

libjpeg gives only a file's first warning, so a harmless one can hide the others. That is why it is
shown a header with only the essentials, and why restart markers are also counted here.

A scan for markers and zeros costs a twentieth as much, but misses lost and repeated data.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from asynctrt.errors import InputError
from asynctrt.vision.jpeg_header import END, Header
from asynctrt.vision.libraries import library

_SPARE = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
_MARKER = re.compile(rb"\xff[^\0\xff]")
_FIRST_RESTART, _RESTARTS = 0xD0, 8
# Webcams leave a few bytes before a marker. libjpeg may add up those of many restart markers.
_FEW, _FEW_AT_RESTARTS = 10, 64
_HOLE = bytes(256)
_MOST_ROWS, _MOST_UNITS = 65500, 65535  # libjpeg's tallest picture, and the longest interval.


def check(data: bytes, header: Header) -> bool:
    """Raises InputError for damage. Says whether the file is also free of harmless flaws."""
    complaint = _complaint(header.essentials, memoryview(data)[header.end :])
    if not complaint and data.find(_HOLE, header.end) < 0:
        return True
    is_cut = data.find(END, header.end) < 0
    try:
        coded = _coded_data(data, header)
        if "subsampling" in complaint and not is_cut:  # The binding takes only the usual kinds.
            padding = _last_run(coded)
        else:
            padding = _padding(header, coded) if complaint else 0
        # Zeros are valid codes, and now and then a lost sector gives the right number of blocks.
        if coded.find(_HOLE, 0, len(coded) - padding) >= 0 and not _may_be_zeros(header):
            raise ValueError("a part of its data is zeros")
    except ValueError as error:
        raise InputError("it is truncated" if is_cut else f"it is damaged: {error}") from None
    return not complaint


def most_together(header: Header) -> int:
    """How many files with this header `are_flawless` takes."""
    if header.restart_interval or not header.has_one_scan or math.prod(header.units) > _MOST_UNITS:
        return 1
    return max(_MOST_ROWS // (header.units[1] * header.unit[1]), 1)


def are_flawless(files: Sequence[tuple[bytes, Header]]) -> bool:
    """For files with equal essentials. If not, `check` must say which has a flaw.

    The binding lets go of the GIL twice in each call, and beside a busy event loop it takes longer
    to have it back than to check a small file. So libjpeg is shown them all as one picture. A
    restart marker begins the codes afresh, as a new file does.
    """
    pieces: list[bytes | memoryview] = [files[0][1].stacked(len(files))]
    for number, (data, header) in enumerate(files):
        if not data.endswith(END) or data.find(_HOLE, header.end) >= 0:
            return False
        restart = bytes([0xFF, _FIRST_RESTART + number % _RESTARTS])
        pieces += memoryview(data)[header.end : -len(END)], restart
    whole = b"".join([*pieces[:-1], END])
    # A marker within one file could have libjpeg pass over others.
    coded = np.frombuffer(whole, np.uint8, offset=len(pieces[0]))
    markers = np.count_nonzero(coded[1:][coded[:-1] == 0xFF])
    return markers == len(files) and not _complaint(whole)


def _complaint(*pieces: bytes | memoryview) -> str:
    """libjpeg works without the GIL."""
    decode = library("simplejpeg").decode_jpeg
    try:
        decode(b"".join(pieces), "gray", min_height=1, min_width=1)
    except ValueError as error:
        return str(error)
    return ""


def _coded_data(data: bytes, header: Header) -> bytes:
    """Up to the marker that follows the last block. A scanner may write more rows after that."""
    if not header.has_one_scan:
        return data[header.end : data.index(END, header.end)]
    markers = _MARKER.finditer(data, header.end)
    for number in range(_restarts(header)):
        marker = next(markers, None)
        if marker is None or marker[0][1] != _FIRST_RESTART + number % _RESTARTS:
            raise ValueError(f"restart marker {number} is missing")
    last = next(markers, None)
    return data[header.end : last and last.start()].rstrip(b"\xff")


def _restarts(header: Header) -> int:
    if not header.restart_interval:
        return 0
    return (math.prod(header.units) - 1) // header.restart_interval


def _padding(header: Header, coded: bytes) -> int:
    """How many bytes at the end are not the picture's. Raises ValueError if they may be."""
    if not (complaint := _complaint(header.essentials, coded, END)):
        return 0
    if found := _SPARE.search(complaint):
        spare, run = int(found[1]), _last_run(coded)
        has_restarts = header.has_one_scan and _restarts(header)  # Restarts confine any damage.
        if found[2] == "d9":
            # Damage also leaves data over, but not one byte repeated from where the picture ends.
            if spare <= _FEW or abs(run - spare) <= _FEW or has_restarts:
                return spare
        elif spare <= _FEW_AT_RESTARTS and has_restarts:
            return run
    raise ValueError(complaint)


def _last_run(coded: bytes) -> int:
    return len(coded) - len(coded.rstrip(coded[-1:]))


def _may_be_zeros(header: Header) -> bool:
    """Zeros mean a flat area if the shortest code for the first component's block ends it."""
    if not header.has_one_scan:
        return True
    scan_components = header.essentials[-3 - 2 * len(header.sampling) :]
    wanted, tables, at = 0x10 | scan_components[1] & 15, header.huffman_tables, 0
    while at + 17 < len(tables):  # A table has its number, 16 counts, and then its symbols.
        if tables[at] == wanted:
            return tables[at + 17] == 0
        at += 17 + sum(tables[at + 1 : at + 17])
    return False  # The file has the standard's tables.
