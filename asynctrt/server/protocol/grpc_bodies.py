"""The messages of inference over gRPC."""

from typing import Any

from google.protobuf.message import DecodeError

from asynctrt.server import schema
from asynctrt.server.calls import TEXT, Answer, framed
from asynctrt.server.limits import MOST_AXES, MOST_TENSORS, Claim, Limits
from asynctrt.server.protocol import values
from asynctrt.server.protocol.requests import (
    Data,
    Exchange,
    Input,
    Output,
    Request,
    TensorParameters,
    check_count,
    check_counts,
    converted,
)
from asynctrt.server.refusals import Refusal
from asynctrt.server.regions import Regions

_SMALL = 1 << 20
_MOST_FIELDS = 4 * MOST_TENSORS
_VARINT, _WITH_A_LENGTH, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}
_FIELDS = {
    "BOOL": "bool_contents",
    TEXT: "bytes_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64")},
}


def parse(data: bytes, kind: Any) -> Any:
    if len(data) > _SMALL:
        _check_fields(data)
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise Refusal(400, f"the message is not this method's request: {error}") from None


def decode(message: Any, regions: Regions, limits: Limits, claim: Claim) -> Exchange:
    check_counts(len(message.inputs), len(message.outputs))
    raw, tensors, inputs, sent = message.raw_input_contents, message.inputs, [], []
    for own in tensors:
        parameters = _tensor_parameters(own)
        inputs.append(Input(own.name, own.datatype, tuple(own.shape[: MOST_AXES + 1]), parameters))
        is_shared = parameters is not None and parameters.shared_memory_region is not None
        if (is_shared or raw) and own.HasField("contents") and own.contents.ListFields():
            way = "shared memory" if is_shared else "raw_input_contents"
            raise Refusal(  # Clients match these words of Triton's.
                400,
                f"contents field must not be specified when using {way} for {own.name!r} for "
                f"model {message.model_name!r}",
            )
        if not is_shared:
            sent.append(own)
    if raw and len(raw) != len(sent):
        raise Refusal(400, f"{len(sent)} inputs need raw_input_contents, but there are {len(raw)}")

    def contents(place: int, given: Input) -> Data:
        if raw:
            return raw[place]  # type: ignore[no-any-return]
        if (field := _FIELDS.get(given.datatype)) is None:
            raise Refusal(400, f"input {given.name!r}: {given.datatype} needs raw_input_contents")
        check_count(given, len(numbers := getattr(sent[place].contents, field)))
        return framed(numbers) if given.datatype == TEXT else values.from_numbers(given, numbers)

    outputs = [Output(own.name, _tensor_parameters(own)) for own in message.outputs]
    request = Request(inputs, outputs, message.id, parameters_of(message))
    exchange = Exchange(message.model_name, message.model_version, request)
    exchange.read(contents, regions, exchange.admit(limits, claim))
    return exchange


def encode(exchange: Exchange, answer: Answer) -> Any:
    response = schema.InferResponse(
        model_name=exchange.call.model, model_version=answer.version, id=exchange.request.id
    )
    for tensor in answer.outputs:
        output = response.outputs.add(
            name=tensor.name, datatype=tensor.datatype, shape=tensor.shape
        )
        if place := tensor.place:
            output.parameters["shared_memory_region"].string_param = place.region
            output.parameters["shared_memory_byte_size"].int64_param = place.size
        # Clients find an output's bytes by its place, so one in shared memory has an entry too.
        response.raw_output_contents.append(b"" if place else bytes(tensor.data))
    for name, value in (answer.parameters or {}).items():
        setattr(response.parameters[name], _PARAMETER_FIELDS[type(value)], value)
    return response


def value_of(parameter: Any) -> Any:
    return getattr(parameter, field) if (field := parameter.WhichOneof("value")) else None


def parameters_of(message: Any) -> dict[str, Any]:
    given = message.parameters
    return {name: value for name in given if (value := value_of(given[name])) is not None}


def _tensor_parameters(message: Any) -> TensorParameters | None:
    return converted(parameters_of(message), TensorParameters) if message.parameters else None


def _check_fields(data: bytes) -> None:
    """Once it is parsed, an empty input takes forty times its two bytes."""
    place = 0

    def number() -> int:
        nonlocal place
        value = 0
        for index, byte in enumerate(data[place : place + 10]):
            value, place = value | (byte & 127) << 7 * index, place + 1
            if byte < 128:
                break
        return value

    for _ in range(_MOST_FIELDS):
        kind = number() & 7
        value = number() if kind in (_VARINT, _WITH_A_LENGTH) else 0
        place += value if kind == _WITH_A_LENGTH else _FIXED_SIZES.get(kind, 0)
        if place >= len(data):
            return
    raise Refusal(400, f"a message may have at most {_MOST_FIELDS:,} fields")
