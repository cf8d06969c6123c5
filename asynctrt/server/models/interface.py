"""A model's tensors as its clients see them: the pool's, as the config narrows or reshapes them."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from asynctrt import ModelError, State, TensorSpec
from asynctrt.server.calls import DATATYPES, DTYPES, RAW, TEXT, Call, Tensor, framed
from asynctrt.server.models.config import FILE_NAME, datatype_of
from asynctrt.server.refusals import Refusal
from asynctrt.server.servable import Described

Shape = tuple[int, ...]

_SHAPES_KEPT = 4096


@dataclass(frozen=True)
class Port:
    datatype: str
    shape: Shape
    """With the batch axis. A free length is -1."""
    inner: Shape | None = None
    """The model's own, where the config reshapes it."""


class Interface:
    def __init__(
        self, servable: Described, config: Any, state: State | None, as_triton: bool
    ) -> None:
        """Triton gives every tensor an axis besides its rows, if only of length 1."""
        self._as_triton = as_triton
        sequences = config.sequence_batching
        self.needs_a_sequence = state is not None or config.HasField("sequence_batching")
        kept = [*state.links.values(), state.mask or "", state.positions or ""] if state else []
        controls = {own.name for own in sequences.control_input}
        inputs = {n: s for n, s in _without(servable.inputs, kept).items() if n not in controls}
        outputs = _without(servable.outputs, list(state.links) if state else [])

        self.max_rows: int = config.max_batch_size
        """Triton's max_batch_size. With 0, no axis is said to be the batch."""
        self._is_strict = bool(self.max_rows)
        if not (self.max_rows or config.input or config.output) and servable.batching:
            shapes = [spec.shape for spec in (*inputs.values(), *outputs.values())]
            is_free = all(own[:1] == (-1,) and (as_triton or len(own) > 1) for own in shapes)
            self.max_rows = servable.max_batch if is_free else 0
        listed = {own.name: self._port(own, servable.inputs, "input") for own in config.input}
        self.inputs = {n: listed.get(n) or self._unlisted(s) for n, s in inputs.items()} | listed
        self.outputs = {
            own.name: self._port(own, servable.outputs, "output") for own in config.output
        }
        self.outputs = self.outputs or {n: self._unlisted(s) for n, s in outputs.items()}
        self._configured = set(self.inputs if self._is_strict else listed)
        self._configured |= {name for name, port in self.inputs.items() if port.inner is not None}
        takes_text = any(spec.dtype.hasobject for spec in inputs.values())
        self._has_more_outputs = takes_text and not config.output
        self.usual_outputs = None if list(self.outputs) == list(outputs) else list(self.outputs)

    def checked(self, call: Call) -> list[Tensor]:
        """Its inputs, in the model's own shapes. The model checks whatever the config does not."""
        found = {}
        for tensor in call.inputs:
            if tensor.datatype == RAW:
                tensor = self._sole_input(tensor.data)
            if port := self.inputs.get(name := tensor.name):
                if tensor.datatype != port.datatype:
                    raise Refusal(
                        400,
                        f"input {name!r} is {tensor.datatype}, but the model takes {port.datatype}",
                    )
                if call.is_in_an_ensemble and len(tensor.shape) != len(port.shape):
                    tensor = with_rank(tensor, len(port.shape), bool(self.max_rows))
                if name in self._configured:
                    self._check(name, tensor.shape, port)
                    if port.inner is not None:
                        tensor = _reshaped(tensor, port.shape, port.inner)
            found[name] = tensor
        if len(found) < len(call.inputs):
            raise Refusal(400, "the request names an input twice")
        return list(found.values())

    def check_outputs(self, names: Mapping[str, int]) -> None:
        """A pool that takes texts or photos has some that it does not list, and checks those."""
        for name in () if self._has_more_outputs else names:
            if name not in self.outputs:
                raise Refusal(
                    400,
                    f"there is no output {name!r}; the model's outputs are {list(self.outputs)}",
                )

    def as_configured(self, tensor: Tensor) -> Tensor:
        if (port := self.outputs.get(tensor.name)) is None or port.inner is None:
            return tensor
        return _reshaped(tensor, port.inner, port.shape)

    def _check(self, name: str, shape: Shape, port: Port) -> None:
        if not agree(shape, port.shape):
            raise Refusal(
                400,
                f"input {name!r} has shape {list(shape)}, but the config says {list(port.shape)}",
            )
        if self._is_strict and shape[0] > self.max_rows:
            raise Refusal(
                400, f"input {name!r} has {shape[0]} rows, but max_batch_size is {self.max_rows}"
            )

    def _sole_input(self, data: Any) -> Tensor:
        name, port = next(iter(self.inputs.items()))
        shape = (1, *port.shape[1:]) if self.max_rows else port.shape
        if port.datatype == TEXT and len(self.inputs) == 1 and set(shape) <= {1, -1}:
            return Tensor(name, TEXT, (1,) * len(shape), framed([bytes(data)]))
        unit = math.prod(n for n in shape if n >= 0) * DTYPES[port.datatype].itemsize
        if len(self.inputs) > 1 or shape.count(-1) > 1 or port.datatype in ("BOOL", TEXT):
            raise Refusal(
                400, "a body with no JSON needs one input of numbers, with one free axis at most"
            )
        count, rest = divmod(len(data), unit or 1)
        if rest or not unit or (count != 1 and -1 not in shape):
            raise Refusal(
                400, f"{len(data)} bytes do not fill input {name!r}, of shape {list(shape)}"
            )
        return Tensor(name, port.datatype, tuple(count if n < 0 else n for n in shape), data)

    def _unlisted(self, spec: TensorSpec) -> Port:
        port = _declared(spec)
        if self.max_rows and spec.shape[:1] not in ((-1,), (1,)):
            raise ModelError(
                f"{FILE_NAME} has a max_batch_size, but {spec.name!r} has shape "
                f"{list(spec.shape)}, with no batch axis in front; set it to 0"
            )
        shape = (-1, *spec.shape[1:]) if self.max_rows else spec.shape
        if self._as_triton and len(shape) == bool(self.max_rows):
            return Port(port.datatype, (*shape, 1), shape)
        return Port(port.datatype, shape)

    def _port(self, own: Any, specs: Mapping[str, TensorSpec], kind: str) -> Port:
        where, rows = f"{FILE_NAME}: {kind} {own.name!r}", (-1,) * bool(self.max_rows)
        datatype, shape = datatype_of(own.data_type), (*rows, *own.dims)
        inner = (*rows, *own.reshape.shape) if own.HasField("reshape") else None
        if inner is not None and _sizes(inner) != _sizes(shape):
            raise ModelError(f"{where} cannot be reshaped from {list(shape)} to {list(inner)}")
        if (spec := specs.get(own.name)) is None:
            if kind == "input" and own.optional and datatype in DTYPES:  # The input has a default.
                return Port(datatype, shape, inner)
            raise ModelError(f"{where} is not one of the model's, which are {list(specs)}")
        declared = _declared(spec)
        if datatype not in ("INVALID", declared.datatype):
            raise ModelError(
                f"{where} is TYPE_{datatype}, but the model's is TYPE_{declared.datatype}"
            )
        if inner is None and shape == (1,) and spec.shape == ():  # Triton's way to write a scalar.
            inner = ()
        if not agree(shape if inner is None else inner, spec.shape):
            raise ModelError(
                f"{where} has shape {list(shape if inner is None else inner)}, with max_batch_size "
                f"{self.max_rows}, but the model's is {list(spec.shape)}"
            )
        return Port(declared.datatype, shape, inner)


def with_rank(tensor: Tensor, rank: int, has_rows: bool) -> Tensor:
    """In an ensemble, one row passes between a model that has rows and one that has none."""
    shape = tensor.shape
    if has_rows and len(shape) == rank - 1:
        return replace(tensor, shape=(1, *shape))
    if not has_rows and len(shape) == rank + 1 and shape[0] == 1:
        return replace(tensor, shape=shape[1:])
    return tensor


def _declared(spec: TensorSpec) -> Port:
    if spec.dtype not in DATATYPES or spec.dtype.metadata:
        raise ModelError(f"{spec.name!r} is {spec.dtype}, which the protocol has no name for")
    return Port(DATATYPES[spec.dtype], spec.shape)


def _without(specs: Mapping[str, TensorSpec], patterns: list[str]) -> dict[str, TensorSpec]:
    return {
        name: spec
        for name, spec in specs.items()
        if not any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
    }


@functools.lru_cache(_SHAPES_KEPT)
def agree(one: Shape, other: Shape) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(a == b or a < 0 or b < 0 for a, b in pairs)


def _sizes(shape: Shape) -> list[int]:
    """The elements between each two free axes."""
    sizes = [1]
    for length in shape:
        sizes = [*sizes, 1] if length < 0 else [*sizes[:-1], sizes[-1] * length]
    return sizes


def _reshaped(tensor: Tensor, source: Shape, target: Shape) -> Tensor:
    """The free lengths carry over in order."""
    if not agree(tensor.shape, source):
        raise Refusal(
            500, f"the model gave shape {list(tensor.shape)}, but the config says {list(source)}"
        )
    free = iter([found for found, own in zip(tensor.shape, source, strict=True) if own < 0])
    return replace(tensor, shape=tuple(next(free) if length < 0 else length for length in target))
