"""Leaving the large weights out of a serialized ONNX model, without parsing it.

Protobuf holds the GIL while it parses, for a millisecond a megabyte, which would stop the loop.
"""

from collections.abc import Iterator, Sequence

from asynctrt.findings import SMALL_CONSTANT

# ModelProto.graph, GraphProto.initializer, TensorProto.raw_data.
_WEIGHTS = (7, 5, 9)
_NAME = 8  # TensorProto.name.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def without_weights(data: bytes) -> bytes:
    """Malformed data comes back as it is, for the real parser to explain."""
    try:
        return _without(memoryview(data), _WEIGHTS)
    except (IndexError, KeyError):
        return data


def with_weights_from(original: bytes, outline: bytes) -> bytes:
    """Undoes `without_weights`, for an outline that was edited but kept its weights' names."""
    graph, initializer, raw_data = (number << 3 | _LENGTH_DELIMITED for number in _WEIGHTS)
    large = {}
    for own in _payloads(memoryview(original), graph):
        for tag, whole, tensor in _fields(own):
            if tag == initializer and any(
                len(data) > SMALL_CONSTANT for data in _payloads(tensor, raw_data)
            ):
                large[_name(tensor)] = whole
    pieces: list[bytes | memoryview] = []
    for tag, whole, payload in _fields(memoryview(outline)):
        if tag == graph:
            inner = [
                large.get(_name(tensor), field) if kind == initializer else field
                for kind, field, tensor in _fields(payload)
            ]
            pieces += (_encode(tag), _encode(sum(map(len, inner))), *inner)
        else:
            pieces.append(whole)
    return b"".join(pieces)


def _payloads(message: memoryview, wanted: int) -> list[memoryview]:
    return [payload for tag, _, payload in _fields(message) if tag == wanted]


def _name(tensor: memoryview) -> bytes:
    return b"".join(_payloads(tensor, _NAME << 3 | _LENGTH_DELIMITED)[-1:])


def _without(message: memoryview, path: Sequence[int]) -> bytes:
    pieces: list[bytes | memoryview] = []
    for tag, whole, payload in _fields(message):
        if tag != path[0] << 3 | _LENGTH_DELIMITED:
            pieces.append(whole)
        elif len(path) > 1:
            inner = _without(payload, path[1:])
            pieces += (_encode(tag), _encode(len(inner)), inner)
        elif len(payload) <= SMALL_CONSTANT:
            pieces.append(whole)
    return b"".join(pieces)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    end = 0
    while (start := end) < len(message):
        tag, position = _decode(message, start)
        if tag & 7 == _VARINT:
            _, end = _decode(message, position)
        elif tag & 7 == _LENGTH_DELIMITED:
            length, position = _decode(message, position)
            end = position + length
        else:
            end = position + _FIXED_SIZES[tag & 7]
        if end > len(message) or tag < 8:
            raise IndexError(end)
        yield tag, message[start:end], message[position:end]


def _decode(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        byte = message[position + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise IndexError(position)


def _encode(value: int) -> bytes:
    shifts = range(0, max(value.bit_length(), 1), 7)
    return bytes(value >> shift & 0x7F | (0x80 if value >> shift > 0x7F else 0) for shift in shifts)
