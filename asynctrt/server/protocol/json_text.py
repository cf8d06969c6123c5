"""Parsing a request's JSON, within limits. Long text is taken in pieces, and others run between."""

import asyncio
import functools
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from asynctrt.server.limits import DEEPEST_JSON, MOST_KEYS
from asynctrt.server.refusals import Refusal

T = TypeVar("T")

PIECE = 1 << 16
# JSON has no such numbers, but Triton and Python write them. Each becomes a string of its length
# that is not UTF-8, so no client's string is taken for one, and no field of text takes one.
NOT_FINITE = {b"NaN": b'"\xff"', b"-Infinity": b'"\xffminus_"', b"Infinity": b'"\xffplus_"'}
_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_NOT_BRACKETS = bytes(set(range(256)).difference(b"[]{}"))
_COMMA = re.compile(b",")
_decoder = functools.cache(msgspec.json.Decoder)


def pieces(text: Any) -> Iterator[bytes]:
    """Each but the first begins with a comma, so no number, word or escape is cut."""
    view, start = memoryview(text), 0
    while comma := _COMMA.search(view, start + PIECE):
        yield bytes(view[start : (start := comma.start())])
    yield bytes(view[start:])


async def checked(text: bytes) -> bytes | bytearray:
    """What `parse` may be given."""
    is_plain = len(text) <= PIECE and b"NaN" not in text and b"Infinity" not in text
    if is_plain and text.count(b"[") + text.count(b"{") <= DEEPEST_JSON:
        return text
    masked: bytearray | None = None
    start, depth, keys, in_a_string = 0, 0, 0, False
    for piece in pieces(text):
        if start:
            await asyncio.sleep(0)
        if not any(byte in piece for byte in b'"[]{}:NI'):  # Each of these searches is very quick.
            start += len(piece)
            continue
        bare, whole = piece, np.frombuffer(piece, np.uint8)
        is_quoted: Any = False
        if in_a_string or b'"' in piece:  # A regular expression would take 70 bytes an escape.
            plain = np.frombuffer(piece.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
            is_quoted = np.logical_xor.accumulate(plain == ord('"')) ^ in_a_string
            in_a_string = bool(is_quoted[-1])
            bare = np.where(is_quoted, np.uint8(0), whole).tobytes()
        # The sum moves by one at a time, so it passes the limit before a byte could overflow.
        depths = np.frombuffer(bare.translate(_STEPS, _NOT_BRACKETS), np.int8).cumsum(dtype=np.int8)
        if depth + int(depths.max(initial=0)) > DEEPEST_JSON:
            raise Refusal(400, f"the request's JSON is nested more than {DEEPEST_JSON} deep")
        depth += int(depths[-1:].sum())
        if (keys := keys + bare.count(b":")) > MOST_KEYS:
            raise Refusal(400, f"the request's JSON has more than {MOST_KEYS:,} keys")
        if any(word[:1] in bare and word in bare for word in (b"NaN", b"Infinity")):
            for word, string in NOT_FINITE.items():
                bare = bare.replace(word, string)
            masked = masked or bytearray(text)
            mended = np.where(is_quoted, whole, np.frombuffer(bare, np.uint8))
            masked[start : start + len(piece)] = mended.data
        start += len(piece)
    return masked or text


def parse(text: bytes | bytearray, kind: type[T]) -> T:
    try:
        return _decoder(kind).decode(text)  # type: ignore[arg-type, no-any-return]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refusal(400, f"the request's JSON is not acceptable: {error}") from None
