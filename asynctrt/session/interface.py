"""A model's inputs and outputs, and checking a call against them before any pool sees it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from asynctrt.admission.checker import misnamed
from asynctrt.admission.conversion import check_kind
from asynctrt.errors import InputError, ModelError
from asynctrt.graph.source import Source
from asynctrt.planning.open_range import Sizes
from asynctrt.planning.range_search import might_hold_a_shape
from asynctrt.session.metadata import NodeArg, inputs_of, outputs_of
from asynctrt.spec import FREE, DeclaredTensor, Shape

_TEXT = "tensor(string)"
_ZIPPED = "seq(map("


@dataclass
class Call(Sizes):
    feed: dict[str, Any]


class Interface:
    def __init__(self, source: Source) -> None:
        outline = source.outline
        self.inputs, self.outputs = inputs_of(outline), outputs_of(outline)
        self.zipped = {output.name for output in self.outputs if output.type.startswith(_ZIPPED)}
        # A pool leaves out the labels of a ZipMap classifier if they are text, and serves the rest.
        self._labels = {o.name for o in self.outputs if o.type == _TEXT and self.zipped}
        for tensor in self.inputs:
            _check_type("input", tensor)
        for tensor in self.outputs:
            if tensor.name not in self.zipped | self._labels:
                _check_type("output", tensor)

        self.declared = {tensor.name: tensor for tensor in source.tensors()[0]}
        self._settings = [name for name, t in self.declared.items() if might_hold_a_shape(t)]
        self._input_names = [value.name for value in outline.graph.input]  # With any defaults.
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
        if problem := misnamed(given, list(self.declared), self._input_names):
            raise InputError(problem)
        feed = {name: _shaped(name, value) for name, value in given.items()}
        shapes = {name: self._shape(tensor, feed[name]) for name, tensor in self.declared.items()}
        values = {
            name: tuple(map(int, feed[name].flat))
            for name in self._settings
            if isinstance(feed[name], np.ndarray)
        }
        return Call(shapes, values, feed)

    def _shape(self, tensor: DeclaredTensor, value: Any) -> Shape:
        if isinstance(value, np.ndarray) and value.dtype != tensor.dtype:
            check_kind(tensor, value)
        shape = tuple(value.shape)
        fits = len(shape) == len(tensor.shape) and all(
            length in (FREE, own) for length, own in zip(tensor.shape, shape, strict=True)
        )
        if tensor.has_rank and not fits:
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
