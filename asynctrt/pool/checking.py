"""Checking a request's names, dtypes and shapes before it is queued."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory.pins import Pin, pins
from asynctrt.memory.region import Region
from asynctrt.pool.conversion import check_kind, convert
from asynctrt.pool.intake import Intake, Source
from asynctrt.spec import FREE, Decision, InputSpec, Shape, Shapes, format_range


class _HasDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _HasCudaInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Input: TypeAlias = ArrayLike | _HasDLPack | _HasCudaInterface
Inputs: TypeAlias = Mapping[str, Input] | Input

_CACHED_LAYOUTS = 1024


class Layout(NamedTuple):
    """How a request is scheduled. Only requests with equal keys share a batch.

    The key is the shape of one row of each input. A `whole` request is never merged, split
    or padded: its key is its full shapes, and it counts as a full batch.
    """

    key: Shapes
    rows: int
    whole: bool


@dataclass(slots=True)
class Checked:
    sources: Sequence[Source]  # In the model's order.
    layout: Layout
    foreign: bool = False  # Whether some need `convert`.
    in_place: bool = False  # Whether some are regions.
    pins: Sequence[Pin] = ()


class Checker:
    def __init__(
        self, specs: Sequence[InputSpec], batching: Decision, max_rows: int, gpu: Device | None
    ) -> None:
        self.gpu = gpu
        self._intake = Intake(gpu)
        self._specs = specs
        self._batching = batching
        self._max_rows = max_rows
        self._names = [spec.name for spec in specs]
        self._only_dtype = specs[0].dtype if len(specs) == 1 else None
        self._ties = tied_axes(specs)
        self._layout = functools.lru_cache(_CACHED_LAYOUTS)(self._check_shapes)

    def check(self, inputs: Inputs) -> Checked:
        if type(inputs) is np.ndarray and inputs.dtype is self._only_dtype and not pins:
            return Checked([inputs], self._layout((inputs.shape,)))  # The usual request.
        sources = []
        shapes = []
        held: list[Pin] = []
        foreign = in_place = False
        for spec, value in zip(self._specs, self._in_order(inputs), strict=True):
            source = self._intake.take(spec, value, held)
            if isinstance(source, Region):
                in_place = True
            elif source.dtype != spec.dtype:
                check_kind(spec, source)
                foreign = True
            sources.append(source)
            shapes.append(source.shape)
        return Checked(sources, self._layout(tuple(shapes)), foreign, in_place, held)

    def convert(self, sources: Sequence[Source], copy: bool = False) -> list[Source]:
        """Bring host arrays to the model's dtypes. With `copy`, none of them is shared."""
        return [
            source
            if isinstance(source, Region) or not (copy or source.dtype != spec.dtype)
            else convert(spec, source)
            for spec, source in zip(self._specs, sources, strict=True)
        ]

    def _in_order(self, inputs: Any) -> Sequence[object]:
        names = self._names
        kind: Any = type(inputs)
        if not _is_mapping(kind):
            if len(names) > 1:
                raise InputError(f"the model has the inputs {names}; pass a dict with those keys")
            return (inputs,)
        if len(inputs) == len(names) and all(name in inputs for name in names):
            return [inputs[name] for name in names]
        problems = [f"input {name!r} is missing" for name in names if name not in inputs]
        problems += [f"there is no input {name!r}" for name in inputs if name not in names]
        raise InputError(f"{', and '.join(problems)}; the model's inputs are {names}")

    def _check_shapes(self, shapes: Shapes) -> Layout:
        whole = not self._batching or any(shape[:1] == (0,) for shape in shapes)
        for spec, shape in zip(self._specs, shapes, strict=True):
            if len(shape) != len(spec.shape) or not _fits(spec, shape, 0 if whole else 1):
                raise InputError(
                    f"input {spec.name!r}: shape {shape} is outside "
                    f"{format_range(spec.min_shape, spec.max_shape)}; {self._advice(spec, shape)}"
                )
        for axes in self._ties:
            self._check_equal(shapes, axes, "the model gives these axes one name")
        if whole:
            return Layout(shapes, self._max_rows, True)
        first_axes = [(index, 0) for index in range(len(shapes))]
        self._check_equal(shapes, first_axes, "if they are not rows, open with batching=False")
        return Layout(tuple(shape[1:] for shape in shapes), shapes[0][0], False)

    def _check_equal(self, shapes: Shapes, axes: Sequence[tuple[int, int]], why: str) -> None:
        if len({shapes[index][axis] for index, axis in axes}) > 1:
            found = ", ".join(
                f"{shapes[index][axis]} on axis {axis} of {self._names[index]!r}"
                for index, axis in axes
            )
            raise InputError(f"inputs disagree in length: {found}; {why}")

    def _advice(self, spec: InputSpec, shape: Shape) -> str:
        rank = len(spec.shape)
        if len(shape) == rank - 1:
            return "for a single item, add the batch axis with array[None]"
        if len(shape) != rank:
            return f"the model takes {rank} axes"
        if not _fits(spec, shape, 1):
            wider = FREE in spec.shape[1:]
            return "resize it, or open with wider shapes=" if wider else "resize it"
        if shape[0] == 0:
            return "send at least one row"
        return f"rows are neither split nor padded, because batching is {self._batching}"


def tied_axes(specs: Sequence[InputSpec]) -> list[list[tuple[int, int]]]:
    """Groups of (input, axis) that ONNX names alike, and TensorRT so requires to be equal."""
    groups: dict[tuple[str, int, int], list[tuple[int, int]]] = {}
    for index, spec in enumerate(specs):
        for axis, name in enumerate(spec.axis_names):
            if name.isidentifier():  # Exporters write "?" or "-1" for any unknown length.
                key = (name, spec.min_shape[axis], spec.max_shape[axis])
                groups.setdefault(key, []).append((index, axis))
    return [group for group in groups.values() if len(group) > 1]


@functools.lru_cache(64)
def _is_mapping(kind: type) -> bool:
    return issubclass(kind, Mapping)


def _fits(spec: InputSpec, shape: Shape, first_axis: int) -> bool:
    axes = range(first_axis, len(shape))
    return all(spec.min_shape[axis] <= shape[axis] <= spec.max_shape[axis] for axis in axes)
