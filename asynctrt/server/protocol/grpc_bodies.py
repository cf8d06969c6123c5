"""The messages of inference over gRPC."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from asynctrt.server import schema
from asynctrt.server.arena import SMALLEST
from asynctrt.server.calls import TEXT, Answer, framed
from asynctrt.server.limits import MOST_AXES, Claim, Limits
from asynctrt.server.protocol import grpc_fields, values
from asynctrt.server.protocol.requests import (
    Data,
    Exchange,
    Form,
    Forms,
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

_ID, _RAW_OUTPUTS, _RAW_INPUTS = 3, 6, 7  # The numbers of these fields.
_MOST_KEPT = 1024
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}
_FIELDS = {
    "BOOL": "bool_contents",
    TEXT: "bytes_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64")},
}
_forms = Forms[Form]()


class Message(NamedTuple):
    """A request for inference. Its `rest` has neither the id nor the raw contents."""

    rest: Any
    id: str
    raw: list[Data]


def parse(data: Data, kind: Any) -> Any:
    return _parsed(grpc_fields.split(data)[0] if len(data) >= SMALLEST else data, kind)


def parse_inference(data: Data) -> Message:
    if len(data) >= SMALLEST:
        data, raw = grpc_fields.split(data, _RAW_INPUTS)
        rest = _parsed(data, schema.InferRequest)
    else:
        rest = _parsed(data, schema.InferRequest)
        raw = rest.raw_input_contents[:]
        rest.ClearField("raw_input_contents")
    if id_ := rest.id:
        rest.id = ""
    return Message(rest, id_, raw)


def decode(message: Message, regions: Regions, limits: Limits, claim: Claim) -> Exchange:
    rest, id_, contents = message
    key = rest.SerializeToString(), len(contents)
    if (form := _forms.get(key)) is None:
        form = _forms.keep(key, len(key[0]), _form_of(rest, len(contents)))
    form.admit(limits, claim)
    if not contents:
        pairs = zip(form.inputs, rest.inputs, strict=True)
        contents = [_typed(given, own) for (given, _, place), own in pairs if place is None]
    (exchange := Exchange(form, id_)).read(contents, regions, claim)
    return exchange


def encode(exchange: Exchange, answer: Answer) -> list[Data]:
    """The response's bytes. Messages of one kind merge when they are joined."""
    pieces: list[Data] = [_named(exchange.form.model, answer.version)]
    if exchange.call.id:
        pieces += grpc_fields.head(_ID, len(id_ := exchange.call.id.encode())), id_
    for tensor in answer.outputs:
        # Clients find an output's bytes by its place, so one in shared memory has an entry too.
        place = tensor.place and (tensor.place.region, tensor.place.size)
        data = b"" if place else tensor.data
        pieces += _described(tensor.name, tensor.datatype, tensor.shape, place, len(data)), data
    if answer.parameters:
        pieces.append(with_parameters(answer.parameters))
    return pieces


def with_parameters(parameters: Mapping[str, Any]) -> bytes:
    response = schema.InferResponse()
    for name, value in parameters.items():
        setattr(response.parameters[name], _PARAMETER_FIELDS[type(value)], value)
    return response.SerializeToString()  # type: ignore[no-any-return]


@lru_cache(_MOST_KEPT)
def _named(model: str, version: str) -> bytes:
    response = schema.InferResponse(model_name=model, model_version=version)
    return response.SerializeToString()  # type: ignore[no-any-return]


@lru_cache(_MOST_KEPT)
def _described(
    name: str, datatype: str, shape: tuple[int, ...], place: tuple[str, int] | None, size: int
) -> bytes:
    """An output, up to where its raw contents begin."""
    response = schema.InferResponse()
    output = response.outputs.add(name=name, datatype=datatype, shape=shape)
    if place:
        output.parameters["shared_memory_region"].string_param = place[0]
        output.parameters["shared_memory_byte_size"].int64_param = place[1]
    return bytes(response.SerializeToString()) + grpc_fields.head(_RAW_OUTPUTS, size)


def _parsed(data: Data, kind: Any) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise grpc_fields.malformed(error) from None


def _form_of(rest: Any, raw: int) -> Form:
    check_counts(len(rest.inputs), len(rest.outputs))
    inputs, sent = [], 0
    for own in rest.inputs:
        parameters = _tensor_parameters(own)
        inputs.append(Input(own.name, own.datatype, tuple(own.shape[: MOST_AXES + 1]), parameters))
        is_shared = parameters is not None and parameters.shared_memory_region is not None
        if (is_shared or raw) and own.HasField("contents") and own.contents.ListFields():
            way = "shared memory" if is_shared else "raw_input_contents"
            raise Refusal(  # Clients match these words of Triton's.
                400,
                f"contents field must not be specified when using {way} for {own.name!r} for "
                f"model {rest.model_name!r}",
            )
        sent += not is_shared
    if raw and raw != sent:
        raise Refusal(400, f"{sent} inputs need raw_input_contents, but there are {raw}")
    outputs = [Output(own.name, _tensor_parameters(own)) for own in rest.outputs]
    request = Request(inputs, outputs, None, parameters_of(rest))
    return Form(rest.model_name, rest.model_version, request)


def _typed(given: Input, tensor: Any) -> Data:
    if (field := _FIELDS.get(given.datatype)) is None:
        raise Refusal(400, f"input {given.name!r}: {given.datatype} needs raw_input_contents")
    check_count(given, len(numbers := getattr(tensor.contents, field)))
    return framed(numbers) if given.datatype == TEXT else values.from_numbers(given, numbers)


def value_of(parameter: Any) -> Any:
    return getattr(parameter, field) if (field := parameter.WhichOneof("value")) else None


def parameters_of(message: Any) -> dict[str, Any]:
    given = message.parameters
    return {name: value for name in given if (value := value_of(given[name])) is not None}


def _tensor_parameters(message: Any) -> TensorParameters | None:
    return converted(parameters_of(message), TensorParameters) if message.parameters else None
