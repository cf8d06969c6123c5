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
    Input,
    Request,
)
from asynctrt.server.refusals import Refusal
from asynctrt.server.regions import Regions

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_LONGEST_SHAPE = 4096
_SENT_AT_ONCE = 1 << 20
_GAP = b"\0"  # Where a tensor's text goes. JSON has this byte nowhere else.


class _Shape(msgspec.Struct):
    shape: msgspec.Raw


class _Shapes(msgspec.Struct):
    """Once it is parsed, a length takes ten times the room of its text."""

    inputs: list[_Shape]


def inflate(body: bytes, encoding: bytes, limits: Limits) -> bytes:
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
    body: bytes,
    json_length: int | None,
    regions: Regions,
    limits: Limits,
    claim: Claim,
) -> Exchange:
    if json_length == 0:
        exchange = Exchange(model, version, Request([], None, None, {"binary_data_output": True}))
        exchange.call.inputs.append(Tensor("", RAW, (), body))
        return exchange
    end = len(body) if json_length is None else json_length
    if end > len(body):
        raise Refusal(
            400, f"Inference-Header-Content-Length is {end}, but the body has {len(body)} bytes"
        )

    def contents(_: int, given: Input) -> Data:
        nonlocal end
        size = (given.parameters or NO_TENSOR_PARAMETERS).binary_data_size
        if size is None:
            return spelled.pop()
        start, end = end, end + size
        return memoryview(body)[start:end]

    text = await checked(body[:end])
    if end > PIECE and any(len(own.shape) > _LONGEST_SHAPE for own in parse(text, _Shapes).inputs):
        raise Refusal(400, f"a shape may have at most {MOST_AXES} axes")
    request = parse(text, Request)
    for given in request.inputs:
        own = given.parameters or NO_TENSOR_PARAMETERS
        if given.data and len(given.data) == 4 and bytes(given.data) == b"null":
            given.data = msgspec.Raw()
        ways = bool(given.data), own.binary_data_size is not None, bool(own.shared_memory_region)
        if sum(ways) != 1:
            raise Refusal(
                400,
                f"input {given.name!r} needs exactly one of data, binary_data_size and "
                "shared_memory_region",
            )
    exchange = Exchange(model, version, request)
    sizes = exchange.admit(limits, claim)
    spelled = [await values.from_json(given) for given in request.inputs if given.data][::-1]
    exchange.read(contents, regions, sizes)
    if end != len(body):
        raise Refusal(400, f"the body has {len(body)} bytes, but its inputs account for {end}")
    return exchange


async def encode(exchange: Exchange, answer: Answer) -> tuple[list[bytes], int | None]:
    """The body in pieces, and the length of its JSON if tensors follow."""
    request, outputs, binary, spelled = exchange.request, [], [], []
    usually = exchange.parameters.binary_data_output
    chosen = {o.name: o.parameters.binary_data for o in request.outputs or () if o.parameters}
    for tensor in answer.outputs:
        own: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape,
        }
        is_binary = chosen.get(tensor.name)
        if tensor.place:
            pass  # NVIDIA's C++ client takes any parameters for those of binary data.
        elif usually if is_binary is None else is_binary:
            own["parameters"] = {"binary_data_size": len(tensor.data)}
            binary.append(tensor.data)
        else:
            own["data"] = msgspec.Raw(_GAP)
            spelled.append(await values.to_json(tensor))
        outputs.append(own)
    response: dict[str, Any] = {
        "model_name": exchange.call.model,
        "model_version": answer.version,
        "outputs": outputs,
    }
    if answer.parameters:
        response["parameters"] = answer.parameters
    text = msgspec.json.encode({"id": request.id, **response} if request.id else response)
    pieces, length = [text], len(text)
    if spelled:
        parts = zip(text.split(_GAP), [*spelled, []], strict=True)
        pieces = [piece for before, data in parts for piece in (before, *data)]
        length = sum(map(len, pieces))
    if length > _SENT_AT_ONCE:
        return [*pieces, b"".join(binary)], length if binary else None
    return [b"".join(pieces + binary)], length if binary else None
