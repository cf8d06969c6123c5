"""Tensors that are spelled out as numbers, in JSON or in gRPC's typed contents."""

import asyncio
import functools
import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from asynctrt.server.calls import DTYPES, TEXT, Tensor, bytes_of, framed
from asynctrt.server.protocol.json_text import NOT_FINITE, PIECE, pieces
from asynctrt.server.protocol.requests import Input, check_count
from asynctrt.server.refusals import Refusal

_NOT_STRUCTURE = bytes(set(range(256)).difference(b"[],"))
_AT_ONCE = PIECE // 4  # Python's numbers take many times the room of their text.
# As protobuf's JSON has them. Python, numpy and JavaScript all convert these strings.
_WORDS = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}
_A_WORD = re.compile(rb'"(?:NaN|-?Infinity)"')
_floats = msgspec.json.Decoder(list[float]).decode
_floats_and_words = msgspec.json.Decoder(list[float], strict=False).decode
_DECODERS: dict[str, Callable[[bytes], list[Any]]] = {
    "b": msgspec.json.Decoder(list[bool]).decode,
    **dict.fromkeys("iu", msgspec.json.Decoder(list[int]).decode),
}


async def from_json(given: Input, data: msgspec.Raw) -> bytes | memoryview:
    """The data is flat, or nested as its shape is."""
    if given.datatype == TEXT:
        return _from_strings(given, data)
    size, found, structure, done = math.prod(given.shape), bytearray(), bytearray(), 0
    for piece in pieces(data):
        if structure:
            await asyncio.sleep(0)
        if b"[" in piece or b"]" in piece:
            marks, flat = piece.translate(None, _NOT_STRUCTURE), piece.translate(None, b"[]")
        else:
            marks, flat = b"," * piece.count(b","), piece
        structure += marks
        if done or flat.strip(b", \t\r\n"):
            flat, count = (flat[1:], marks.count(b",")) if done else (flat, marks.count(b",") + 1)
            if (done := done + count) <= size:
                found += _packed(given, _numbers(given, flat))
    check_count(given, done)
    if size and not (_is_nested_as(structure, (size,)) or _is_nested_as(structure, given.shape)):
        raise Refusal(
            400,
            f"input {given.name!r}: its data must be one list, or nested as {list(given.shape)}",
        )
    return memoryview(found)


def _from_strings(given: Input, data: msgspec.Raw) -> bytes:
    for depth in (1, len(given.shape)):
        try:
            texts = _strings(depth).decode(data)
            texts = np.array(texts, object).ravel() if depth > 1 else texts
            check_count(given, len(texts))
            return framed(map(str.encode, texts))
        except (msgspec.DecodeError, TypeError, ValueError):
            continue
    raise Refusal(400, f"input {given.name!r} is {TEXT}, so its data must be strings, in UTF-8")


@functools.cache
def _strings(depth: int) -> Any:
    nested: Any = list[str]
    for _ in range(depth - 1):
        nested = list[nested]
    return msgspec.json.Decoder(nested)


def _numbers(given: Input, text: bytes) -> list[Any]:
    decode = _DECODERS.get(DTYPES[given.datatype].kind, _floats)
    try:
        if decode is _floats and b'"' in text:
            for word, string in NOT_FINITE.items():
                text = text.replace(string, b'"%s"' % word)
            _floats(b"[%s]" % _A_WORD.sub(b"0", text))  # The lax decoder would take any text.
            decode = _floats_and_words
        return decode(b"[%s]" % text)
    except msgspec.DecodeError as error:
        cause = str(error).partition(" - at ")[0]
        raise Refusal(400, f"input {given.name!r} is {given.datatype}: {cause}") from None


def _is_nested_as(structure: bytearray, shape: Sequence[int]) -> bool:
    expected = b""
    for length in reversed(shape):
        if (len(expected) + 1) * length > len(structure):
            return False
        expected = b"[%s%s]" % ((expected + b",") * (length - 1), expected)
    return expected == structure


def from_numbers(given: Input, values: Sequence[Any]) -> bytes:
    starts = range(0, len(values), _AT_ONCE)
    return b"".join([_packed(given, values[start : start + _AT_ONCE]) for start in starts])


def _packed(given: Input, values: Sequence[Any]) -> bytes | memoryview:
    """A float may round. Any other value that would change is refused."""
    dtype, lost = DTYPES[given.datatype], None
    if dtype.kind in "biu" or dtype == np.float64:
        try:
            return struct.pack(f"{len(values)}{dtype.char}", *values)
        except struct.error:
            lost = min(values) if min(values) < np.iinfo(dtype).min else max(values)
    else:
        exact = np.frombuffer(struct.pack(f"{len(values)}d", *values))
        with np.errstate(over="ignore"):
            array = exact.astype(dtype)
        if not np.count_nonzero(wrong := np.isinf(array) != np.isinf(exact)):
            return bytes_of(array)
        lost = exact[wrong][0]
    raise Refusal(400, f"input {given.name!r}: {lost} cannot be held in {given.datatype}")


async def to_json(tensor: Tensor) -> list[bytes]:
    """The text of a flat list, in pieces."""
    if tensor.datatype == TEXT:
        try:
            return [msgspec.json.encode([own.decode() for own in tensor.elements()])]
        except UnicodeDecodeError:
            problem = f"output {tensor.name!r} is not UTF-8, so JSON cannot hold it"
            raise Refusal(400, f"{problem}; ask for it with binary_data") from None
    flat, texts = tensor.array().reshape(-1), [b"["]
    for start in range(0, flat.size, _AT_ONCE):
        if start:
            await asyncio.sleep(0)
        text = msgspec.json.encode(values := flat[start : start + _AT_ONCE].tolist())
        if b"null" in text:
            text = msgspec.json.encode(
                [own if math.isfinite(own) else _WORDS[repr(own)] for own in values]
            )
        texts.append(b"," * bool(start) + text[1:-1])
    return [*texts, b"]"]
