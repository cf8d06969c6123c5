"""What a step is once it has been fitted to a tensor, and the words for its shapes."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from asynctrt.spec import FREE

Length: TypeAlias = int | str | None

# A node's doc string tells the study of the graph that the node is a step's.
AFTER = "asynctrt: a step after the model"
RANKS_A_FREE_AXIS = "asynctrt: top_k along a free axis"


class Unfit(Exception):
    """Why a step does not fit. The composer adds which step, and where."""


class Kind(NamedTuple):
    """A tensor's type, as far as the graph tells."""

    dtype: ir.DataType
    shape: tuple[Length, ...] | None

    @classmethod
    def of(cls, value: ir.Value) -> "Kind":
        if not isinstance(value.type, ir.TensorType):
            raise Unfit(f"{value.name!r} is not a tensor of a known type; export it as one")
        shape = None if value.shape is None else tuple(map(_length, value.shape))
        return cls(value.type.dtype, shape)

    def value(self, name: str) -> ir.Value:
        return ir.val(name, self.dtype, self.shape)

    def agrees_with(self, other: "Kind") -> bool:
        if self.shape is None or other.shape is None:
            return self.dtype == other.dtype
        return self.dtype == other.dtype and may_be_equal(self.shape, other.shape)

    def __str__(self) -> str:
        dtype = np.dtype(self.dtype.numpy()).name
        if self.shape is None:
            return f"{dtype} of unknown shape"
        lengths = ", ".join(str(FREE if n is None else n) for n in self.shape)
        return f"{dtype} of shape ({lengths}{',' * (len(self.shape) == 1)})"


class Piece(NamedTuple):
    """Nodes that belong to no graph yet, in the model's opset."""

    nodes: Sequence[ir.Node]
    taken: ir.Value
    given: ir.Value
    further_inputs: Sequence[ir.Value] = ()
    """Each is named like a tensor of the model."""
    further_outputs: Sequence[ir.Value] = ()


def may_be_equal(first: Sequence[Length], second: Sequence[Length]) -> bool:
    return len(first) == len(second) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(first, second, strict=True)
    )


def _length(length: int | ir.SymbolicDim) -> Length:
    if isinstance(length, int):
        return length if length >= 0 else None
    return length.value
