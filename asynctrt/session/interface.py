"""A model's inputs and outputs, and checking a call against them before any pool sees it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from asynctrt.admission.checker import misnamed
from asynctrt.admission.conversion import check_kind
from asynctrt.errors import InputError, ModelError
from asynctrt.graph import onnx_file
from asynctrt.planning.ranges import DeclaredInput
from asynctrt.session.metadata import NodeArg, inputs_of, outputs_of
from asynctrt.spec import FREE, Shape

_TEXT = "tensor(string)"
_ZIPPED = "seq(map("
_MOST_SHAPE_VALUES = 8


class Call(NamedTuple):
    feed: dict[str, Any]
    shapes: dict[str, Shape]
    """Of the inputs that have no default."""
    values: dict[str, Shape]
    """Of those that might be shape tensors."""

    def __str__(self) -> str:
        return f"shapes {self.shapes}" + f" and values {self.values}" * bool(self.values)


class Interface:
    def __init__(self, outline: Any) -> None:
        self.inputs, self.outputs = inputs_of(outline), outputs_of(outline)
        self.zipped = {output.name for output in self.outputs if output.type.startswith(_ZIPPED)}
        # A pool leaves out the labels of a ZipMap classifier if they are text, and serves the rest.
        self._labels = {o.name for o in self.outputs if o.type == _TEXT and self.zipped}
        for tensor in self.inputs:
            _check_type("input", tensor)
        for tensor in self.outputs:
            if tensor.name not in self.zipped | self._labels:
                _check_type("output", tensor)

        onnx = onnx_file.require("onnx", "reading ONNX")
        kinds = {value.name: value.type.tensor_type for value in outline.graph.input}
        self.declared = {
            tensor.name: DeclaredInput(
                tensor.name,
                np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kinds[tensor.name].elem_type)),
                tuple(n if isinstance(n, int) else FREE for n in tensor.shape),
                tuple(n if isinstance(n, str) else "" for n in tensor.shape),
            )
            for tensor in self.inputs
        }
        self.rankless = {name for name in self.declared if not kinds[name].HasField("shape")}
        self.settings = [
            name
            for name, tensor in self.declared.items()
            if name not in self.rankless and _might_hold_a_shape(tensor)
        ]
        self.input_names = list(kinds)  # With those that have a default.
        self._output_names = [output.name for output in self.outputs]

    def wanted(self, names: Iterable[str] | None) -> list[str]:
        """None, or no names, stands for every output."""
        if isinstance(names, str) or not isinstance(names, Iterable | None):
            raise InputError(f"output_names must be a list of names, or None for all: {names!r}")
        wanted = list(() if names is None else names) or self._output_names
        for name in wanted:
            if name not in self._output_names:
                raise InputError(
                    f"there is no output {name!r}; the model's outputs are {self._output_names}"
                )
            if name in self._labels:
                raise InputError(
                    f"output {name!r} is text, which a pool cannot give; ask for "
                    f"{sorted(self.zipped)}, whose keys are the labels"
                )
        return wanted

    def call(self, given: Mapping[str, Any]) -> Call:
        if not isinstance(given, Mapping):
            raise InputError(
                f"input_feed must be a dict with the keys {list(self.declared)}, "
                f"not a {type(given).__name__}"
            )
        if problem := misnamed(given, list(self.declared), self.input_names):
            raise InputError(problem)
        feed = {name: _shaped(name, value) for name, value in given.items()}
        shapes = {name: self._shape(tensor, feed[name]) for name, tensor in self.declared.items()}
        values = {
            name: tuple(map(int, feed[name].flat))
            for name in self.settings
            if isinstance(feed[name], np.ndarray)
        }
        return Call(feed, shapes, values)

    def _shape(self, tensor: DeclaredInput, value: Any) -> Shape:
        if isinstance(value, np.ndarray) and value.dtype != tensor.dtype:
            check_kind(tensor, value)
        shape = tuple(value.shape)
        fits = len(shape) == len(tensor.shape) and all(
            length in (FREE, own) for length, own in zip(tensor.shape, shape, strict=True)
        )
        if not (fits or tensor.name in self.rankless):
            takes = next(own.shape for own in self.inputs if own.name == tensor.name)
            remedy = "resize it" if len(shape) == len(takes) else f"give it {len(takes)} axes"
            raise InputError(
                f"input {tensor.name!r}: got shape {shape}, but the model takes {takes}; {remedy}"
            )
        return shape


def _check_type(role: str, tensor: NodeArg) -> None:
    if tensor.type == _TEXT or not tensor.type.startswith("tensor("):
        raise ModelError(
            f"{role} {tensor.name!r} is a {tensor.type}, and a pool has only tensors of numbers; "
            "run this model with ONNX Runtime's own session"
        )


def _might_hold_a_shape(tensor: DeclaredInput) -> bool:
    is_small = len(tensor.shape) <= 1 and 0 < math.prod(tensor.shape) <= _MOST_SHAPE_VALUES
    return is_small and tensor.dtype.name in ("int32", "int64")


def _shaped(name: str, value: Any) -> Any:
    """Any library's array is left to the pool, and the rest become numpy's."""
    shape = getattr(value, "shape", None)
    if callable(shape):  # An OrtValue.
        return value.numpy()
    if shape is not None and not isinstance(value, np.generic):
        return value
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input {name!r}: cannot read a {type(value).__name__} as an array: {error}"
        ) from None
