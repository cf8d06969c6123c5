"""The bodies of inference over HTTP: JSON, and after it any binary tensors."""

import zlib
from typing import Any

import msgspec

from asynctrt.server.calls import RAW, Answer, Tensor
from asynctrt.server.limits import MOST_AXES, Claim, Limits
from asynctrt.server.protocol import values
from asynctrt.server.protocol.json_text import PIECE, checked, parse
from asynctrt.server.protocol.requests import (
    NO_TENSOR_PARAMETERS,
    Data,
    Exchange,
    Form,
    Forms,
    Request,
    check_counts,
)
from asynctrt.server.refusals import Refusal
from asynctrt.server.regions import Regions

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_LONGEST_SHAPE = 4096
_SENT_AT_ONCE = 1 << 20
_GAP = msgspec.Raw(b"\0")  # Where a tensor's text goes. JSON has this byte nowhere else.
_NOTHING, _NULL, _SPELLED = msgspec.Raw(), msgspec.Raw(b"null"), msgspec.Raw(b"[]")
_RAW_REQUEST = Request([], parameters={"binary_data_output": True})
_encode, _forms = msgspec.json.Encoder().encode, Forms[Form]()


class _Shape(msgspec.Struct):
    shape: msgspec.Raw


class _Shapes(msgspec.Struct):
    """Once it is parsed, a length takes ten times the room of its text."""

    inputs: list[_Shape]


class _Binary(msgspec.Struct, gc=False):
    binary_data_size: int


class _Output(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: _Binary | None = None
    data: Any = None


class _Response(msgspec.Struct, omit_defaults=True, gc=False):
    model_name: str
    model_version: str
    outputs: list[_Output]
    id: str = ""
    parameters: Any = None


def inflate(body: Data, encoding: bytes, limits: Limits) -> bytes:
    if encoding not in (b"gzip", b"deflate"):
        raise Refusal(415, "the encoding must be gzip or deflate")
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        inflated = inflater.decompress(body, limits.body + 1)
    except zlib.error as error:
        raise Refusal(400, f"the body is not {encoding.decode()}: {error}") from None
    limits.check_size(len(inflated), "the inflated body")
    if not inflater.eof:
        raise Refusal(400, "the compressed body is cut short")
    return inflated


async def decode(
    model: str,
    version: str,
    body: Data,
    json_length: int | None,
    regions: Regions,
    limits: Limits,
    claim: Claim,
) -> Exchange:
    if json_length == 0:
        exchange = Exchange(Form(model, version, _RAW_REQUEST), "")
        exchange.call.inputs.append(Tensor("", RAW, (), body))
        return exchange
    end = len(body) if json_length is None else json_length
    if end > len(body):
        raise Refusal(
            400, f"Inference-Header-Content-Length is {end}, but the body has {len(body)} bytes"
        )
    text = await checked(bytes(body[:end]))
    if end > PIECE and any(len(own.shape) > _LONGEST_SHAPE for own in parse(text, _Shapes).inputs):
        raise Refusal(400, f"a shape may have at most {MOST_AXES} axes")
    request = parse(text, Request)
    check_counts(len(request.inputs), len(request.outputs or ()))
    id_, request.id, spelled = request.id, None, []
    for given in request.inputs:  # What is left is its form.
        if given.data and given.data != _NULL:
            spelled.append(given.data)
            given.data = _SPELLED
        else:
            given.data = _NOTHING
    key = model, version, _encode(request)
    if (form := _forms.get(key)) is None:
        size = sum(map(len, key))
        form = _forms.keep(key, size, _form_of(model, version, request))
    form.admit(limits, claim)
    exchange, contents = Exchange(form, id_ or ""), list[Data]()
    spelled.reverse()
    for given, _, place in form.inputs:
        if given.data:
            contents.append(await values.from_json(given, spelled.pop()))
        elif place is None:
            start, end = end, end + given.parameters.binary_data_size  # type: ignore[operator, union-attr]
            contents.append(memoryview(body)[start:end])
    exchange.read(contents, regions, claim)
    if end != len(body):
        raise Refusal(400, f"the body has {len(body)} bytes, but its inputs account for {end}")
    return exchange


def _form_of(model: str, version: str, request: Request) -> Form:
    for given in request.inputs:
        own = given.parameters or NO_TENSOR_PARAMETERS
        is_shared = own.shared_memory_region is not None
        if bool(given.data) + (own.binary_data_size is not None) + is_shared != 1:
            raise Refusal(
                400,
                f"input {given.name!r} needs exactly one of data, binary_data_size and "
                "shared_memory_region",
            )
    return Form(model, version, request)


async def encode(exchange: Exchange, answer: Answer) -> tuple[list[bytes], int | None]:
    """The body in pieces, and the length of its JSON if tensors follow."""
    form, outputs, binary, spelled = exchange.form, [], [], []
    for tensor in answer.outputs:
        outputs.append(own := _Output(tensor.name, tensor.datatype, tensor.shape))
        if tensor.place:
            pass  # NVIDIA's C++ client takes any parameters for those of binary data.
        elif form.is_binary.get(tensor.name, form.parameters.binary_data_output):
            own.parameters = _Binary(len(tensor.data))
            binary.append(tensor.data)
        else:
            own.data = _GAP
            spelled.append(await values.to_json(tensor))
    text = _encode(
        _Response(form.model, answer.version, outputs, exchange.call.id, answer.parameters or None)
    )
    pieces, length = [text], len(text)
    if spelled:
        parts = zip(text.split(_GAP), [*spelled, []], strict=True)
        pieces = [piece for before, data in parts for piece in (before, *data)]
        length = sum(map(len, pieces))
    if length > _SENT_AT_ONCE:
        return [*pieces, b"".join(binary)], length if binary else None
    return [b"".join(pieces + binary)], length if binary else None
