"""The parts of a PNG that Pillow passes over: what follows the pixels, and their checksums."""

import struct
import zlib
from collections.abc import Iterator

from asynctrt.errors import InputError

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_HEAD, _CHECKSUM = struct.Struct(">I4s"), 4
_PIXELS, _LAST = b"IDAT", b"IEND"
_HEADER_AND_METADATA = (b"IHDR", b"eXIf", b"tEXt", b"zTXt", b"iTXt")


def without_pixels(data: bytes) -> bytes:
    """A PNG whose header has all of this one's metadata."""
    chunks = [chunk for kind, chunk in _chunks(data) if kind in _HEADER_AND_METADATA]
    return b"".join([SIGNATURE, *chunks, _HEAD.pack(0, _PIXELS)])


def check(data: bytes) -> None:
    for kind, chunk in _chunks(data):
        if kind == _PIXELS and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:], "big"):
            raise InputError("it is damaged: its pixels do not match their checksum")


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Those that are whole, each with its length, kind and checksum."""
    view, at = memoryview(data), len(SIGNATURE)
    while at + _HEAD.size <= len(data):
        length, kind = _HEAD.unpack_from(data, at)
        start, at = at, at + _HEAD.size + length + _CHECKSUM
        if kind == _LAST or at > len(data):
            return
        yield kind, view[start:at]
