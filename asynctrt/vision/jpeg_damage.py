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

from asynctrt.errors import InputError
from asynctrt.vision.jpeg_header import END, Header
from asynctrt.vision.libraries import library

_SPARE = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
_MARKER = re.compile(rb"\xff[^\0\xff]")
_FIRST_RESTART, _RESTARTS = 0xD0, 8
# Webcams leave a few bytes before a marker. libjpeg may add up those of many restart markers.
_FEW, _FEW_AT_RESTARTS = 10, 64
_HOLE = bytes(256)


def check(data: bytes, header: Header) -> bool:
    """Raises InputError for damage. Says whether the file is also free of harmless flaws."""
    complaint = _complaint(header, memoryview(data)[header.end :])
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


def _complaint(header: Header, *coded: bytes | memoryview) -> str:
    """libjpeg works without the GIL."""
    decode = library("simplejpeg").decode_jpeg
    try:
        decode(b"".join([header.essentials, *coded]), "gray", min_height=1, min_width=1)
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
    sampling = header.sampling if len(header.sampling) > 1 else b""
    across, down = (max([1, *(own >> shift & 15 for own in sampling)]) for shift in (4, 0))
    units = math.ceil(header.size[0] / (8 * across)) * math.ceil(header.size[1] / (8 * down))
    return (units - 1) // header.restart_interval


def _padding(header: Header, coded: bytes) -> int:
    """How many bytes at the end are not the picture's. Raises ValueError if they may be."""
    if not (complaint := _complaint(header, coded, END)):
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
