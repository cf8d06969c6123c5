"""The outermost fields of protobuf's wire format, so that tensors pass by protobuf uncopied."""

from asynctrt.server.limits import MOST_TENSORS
from asynctrt.server.protocol.requests import Data
from asynctrt.server.refusals import Refusal

# Once it is parsed, an empty input takes forty times its two bytes.
_MOST = 4 * MOST_TENSORS
_VARINT, _WITH_A_LENGTH, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_LONGEST_VARINT = 10


def head(number: int, size: int) -> bytes:
    """What goes before so many bytes of a field whose number is below 16."""
    found = [number << 3 | _WITH_A_LENGTH]
    while size > 127:
        found.append(size & 127 | 128)
        size >>= 7
    return bytes([*found, size])


def split(data: Data, number: int = 0) -> tuple[bytes, list[Data]]:
    """The message without the fields of this number, and views of their contents."""
    view, others, found = memoryview(data), list[Data](), list[Data]()
    wanted, kept_from, place = number << 3 | _WITH_A_LENGTH, 0, 0
    for _ in range(_MOST):
        start = place
        tag, place = _varint(view, place)
        if (kind := tag & 7) in (_VARINT, _WITH_A_LENGTH):
            value, place = _varint(view, place)
            size = value if kind == _WITH_A_LENGTH else 0
        elif (size := _FIXED_SIZES.get(kind, -1)) < 0:
            raise malformed(f"a field has wire type {kind}")
        if (place := place + size) > len(view):
            raise malformed("a field is cut short")
        if number and tag == wanted:
            others.append(view[kept_from:start])
            found.append(view[place - size : place])
            kept_from = place
        if place == len(view):
            return b"".join([*others, view[kept_from:]]), found
    raise Refusal(400, f"a message may have at most {_MOST:,} fields")


def malformed(cause: object) -> Refusal:
    return Refusal(400, f"the message is not this method's request: {cause}")


def _varint(view: memoryview, place: int) -> tuple[int, int]:
    value = shift = 0
    for byte in view[place : place + _LONGEST_VARINT]:
        value, shift, place = value | (byte & 127) << shift, shift + 7, place + 1
        if byte < 128:
            return value, place
    raise malformed("a number does not end")
