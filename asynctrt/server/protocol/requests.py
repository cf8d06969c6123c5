"""An inference request as both protocols spell it, and its checks, which need no model."""

import math
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from asynctrt.server.calls import (
    DTYPES,
    TEXT,
    Answer,
    Call,
    Decoupled,
    Place,
    Service,
    Step,
    Tensor,
)
from asynctrt.server.limits import MOST_AXES, MOST_TENSORS, MOST_TEXTS, Claim, Limits
from asynctrt.server.refusals import LostAnswer, Refusal
from asynctrt.server.regions import Region, Regions, check_room

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Unsigned: TypeAlias = Annotated[int, Meta(ge=0)]
_Name: TypeAlias = Annotated[str, Meta(max_length=4096)]
_LARGEST = 2**64 - 1
LONGEST_FORM, _MOST_FORMS = 4096, 1024


class TensorParameters(Struct, frozen=True, gc=False):
    binary_data_size: Count | None = None
    binary_data: bool | None = None
    classification: Count = 0
    shared_memory_region: _Name | None = None
    shared_memory_offset: Count = 0
    shared_memory_byte_size: Count | None = None


class Parameters(Struct, frozen=True, gc=False):
    sequence_id: _Unsigned | Annotated[str, Meta(max_length=128)] = 0
    sequence_start: bool = False
    sequence_end: bool = False
    priority: _Unsigned = 0
    timeout: _Unsigned = 0
    binary_data_output: bool = False
    triton_enable_empty_final_response: bool = False


class Input(Struct, gc=False):
    name: _Name
    datatype: _Name
    shape: tuple[int, ...]
    parameters: TensorParameters | None = None
    data: Raw = Raw()
    """JSON that has not been decoded, since its shape is checked first."""


class Output(Struct, gc=False):
    name: _Name
    parameters: TensorParameters | None = None


class Request(Struct, gc=False):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: _Name | None = None
    parameters: dict[str, Any] | None = None


NO_PARAMETERS, NO_TENSOR_PARAMETERS = Parameters(), TensorParameters()
_RESERVED = set(Parameters.__struct_fields__)

T = TypeVar("T")
Data: TypeAlias = bytes | memoryview


class Form:
    """All that a request says but its id and its tensors' contents, checked. It never changes."""

    __slots__ = (
        *("custom", "inputs", "is_binary", "model", "parameters", "places"),
        *("priority", "size", "step", "version", "wanted"),
    )

    def __init__(self, model: str, version: str, request: Request) -> None:
        outputs, given = request.outputs or (), request.parameters or {}
        self.parameters = own = converted(given, Parameters) if given else NO_PARAMETERS
        check_counts(len(request.inputs), len(outputs))
        of_each = {output.name: output.parameters or NO_TENSOR_PARAMETERS for output in outputs}
        if len(of_each) < len(outputs):
            raise Refusal(400, "the request names an output twice")
        if version and not version.lstrip("-").isdecimal():
            problem = "failed to get model version from specified version string"
            raise Refusal(400, f"{problem} {version!r}")  # Clients match these words of Triton's.
        if isinstance(own.sequence_id, int) and own.sequence_id > _LARGEST:
            raise Refusal(400, "sequence_id must be a string, or fit in 64 bits")
        self.model, self.version, self.priority = model, version, min(own.priority, _LARGEST)
        self.step = (
            Step(own.sequence_id, own.sequence_start, own.sequence_end) if own.sequence_id else None
        )
        custom = {name: value for name, value in given.items() if name not in _RESERVED}
        self.custom = msgspec.json.encode(custom) if custom else b""
        self.inputs = [
            (one, _size_of(one), _place(one.name, one.parameters)) for one in request.inputs
        ]
        """Each with its bytes, and its place if it is in shared memory."""
        self.size = sum(size for _, size, _ in self.inputs)
        self.wanted = {name: one.classification for name, one in of_each.items()}
        self.is_binary = {n: o.binary_data for n, o in of_each.items() if o.binary_data is not None}
        self.places = [(name, at) for name, one in of_each.items() if (at := _place(name, one))]

    def admit(self, limits: Limits, claim: Claim) -> None:
        """Before any input is decoded."""
        limits.check_size(self.size, "the size of the inputs' shapes")
        claim.grow_to(self.size)


class Forms(dict[Hashable, T]):
    """Clients repeat a few forms, so each protocol keeps what it has made of the short ones."""

    def keep(self, key: Hashable, size: int, made: T) -> T:
        if size <= LONGEST_FORM:
            if len(self) >= _MOST_FORMS:
                self.clear()
            self[key] = made
        return made


class Exchange:
    """One request, from its decoding to its answer."""

    __slots__ = ("call", "form", "places")

    def __init__(self, form: Form, id_: str) -> None:
        timeout = form.parameters.timeout
        deadline = time.monotonic() + min(timeout, _LARGEST) / 1e6 if timeout else None
        self.form = form
        self.call = call = Call(form.model, form.version, [], form.wanted, form.priority, deadline)
        call.step, call.id, call.parameters = form.step, id_, form.custom
        self.places: dict[str, tuple[Region, int, int]] = {}
        """The outputs that go to shared memory, each with its offset and its room."""

    def read(self, contents: list[Data], regions: Regions, claim: Claim) -> None:
        """`contents` has the bytes of each input that is not in shared memory."""
        call, sent = self.call, iter(contents)
        for name, place in self.form.places:
            if regions.is_elsewhere(place.region):
                call.places = {**(call.places or {}), name: place}
            else:
                (region := regions[place.region]).check(place.offset, place.size)
                self.places[name] = region, place.offset, place.size
        for given, size, shared in self.form.inputs:
            call.inputs.append(tensor := Tensor(given.name, given.datatype, given.shape, b""))
            if shared is None:
                tensor.data = next(sent)
            elif shared.size != size:
                raise _wrong_size(given, shared.size, size)
            elif regions.is_elsewhere(shared.region):
                tensor.place, call.places = shared, call.places or {}
                continue
            else:
                tensor.data = regions[shared.region].read(shared.offset, size, claim.room(size))
            if given.datatype == TEXT:
                tensor.elements()
            elif len(tensor.data) != size:
                raise _wrong_size(given, len(tensor.data), size)
            elif given.datatype == "BOOL" and bytes(tensor.data).translate(None, b"\0\1"):
                raise Refusal(400, f"input {given.name!r}: each BOOL must be the byte 0 or 1")

    async def run(self, service: Service, more: Callable[[Answer], None] | None = None) -> Answer:
        call = self.call
        if call.step is not None:
            for region, offset, room in self.places.values():
                region.reserve(offset, room)
        call.more = more and partial(self._answer_early, more)
        answer = await service.infer(call)
        try:
            if self.places:
                self._write(answer)
        except Exception as error:
            if call.step is None:
                raise
            await service.ask("end_sequence", call.model, call.version, call.step.sequence)
            raise LostAnswer(error) from None
        return answer

    def _answer_early(self, more: Callable[[Answer], None], answer: Answer) -> None:
        try:
            self._write(answer)
        except Refusal as refusal:
            answer = Answer(answer.version, [], Decoupled(refusal.message))
        more(answer)

    def _write(self, answer: Answer) -> None:
        """None is written unless each has room."""
        due = [(o, *self.places[o.name]) for o in answer.outputs if o.name in self.places]
        for output, _, _, room in due:
            check_room(output.name, len(output.data), room)
        for output, region, offset, _ in due:
            region.write(offset, output.data)
            output.place = Place(region.registration.name, offset, len(output.data))


def converted(parameters: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(parameters, kind)
    except msgspec.ValidationError as error:
        raise Refusal(400, f"a parameter is not acceptable: {error}") from None


def check_counts(inputs: int, outputs: int) -> None:
    if max(inputs, outputs) > MOST_TENSORS:
        raise Refusal(
            400, f"a request may have at most {MOST_TENSORS:,} inputs, and as many outputs"
        )


def check_count(given: Input, count: int) -> None:
    if count != math.prod(given.shape):
        raise Refusal(
            400,
            f"input {given.name!r}: shape {list(given.shape)} needs {math.prod(given.shape)} "
            f"values, but its data has {count}",
        )


def _size_of(given: Input) -> int:
    name, shape = given.name, given.shape
    if (dtype := DTYPES.get(given.datatype)) is None:
        raise Refusal(
            400, f"input {name!r}: datatype {given.datatype!r} is not one of {', '.join(DTYPES)}"
        )
    if len(shape) > MOST_AXES:
        raise Refusal(400, f"input {name!r}: a shape may have at most {MOST_AXES} axes")
    # An empty tensor's other lengths cost no bytes, but must still fit an array.
    if shape and (min(shape) < 0 or math.prod(filter(None, shape)) >> 56):
        raise Refusal(400, f"input {name!r}: shape {list(shape)} has a negative or huge length")
    if given.datatype != TEXT:
        return math.prod(shape) * dtype.itemsize
    if math.prod(shape) > MOST_TEXTS:
        raise Refusal(400, f"input {name!r}: {TEXT} may have at most {MOST_TEXTS:,} elements")
    own = given.parameters or NO_TENSOR_PARAMETERS
    return own.shared_memory_byte_size or 0  # Any other is a part of the body, which was counted.


def _wrong_size(given: Input, found: int, size: int) -> Refusal:
    return Refusal(
        400,
        f"input {given.name!r}: shape {list(given.shape)} of {given.datatype} needs "
        f"{size} bytes, but it has {found}",
    )


def _place(name: str, own: TensorParameters | None) -> Place | None:
    if own is None:
        return None
    region, size = own.shared_memory_region, own.shared_memory_byte_size
    if region is None and size is None:
        return None
    if region is None or size is None:
        raise Refusal(
            400, f"{name!r} needs both shared_memory_region and shared_memory_byte_size, or neither"
        )
    return Place(region, own.shared_memory_offset, size)
