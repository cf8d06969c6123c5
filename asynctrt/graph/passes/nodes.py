"""New nodes, collected in order until they are put into a graph."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

# For each of these operators: the opset from which it takes that attribute as an input.
_BECAME_INPUTS = {
    "TopK": ("k", 10),
    "Clip": ("min", 11),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), ("axes", 13)),
    **dict.fromkeys(
        ("ReduceL2", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"), ("axes", 18)
    ),
}


class Nodes(list[ir.Node]):
    def __init__(self, opset: int = 0) -> None:
        """With an opset, such an attribute as `axes` becomes an input where that wants one."""
        self.opset = opset

    def add(self, operator: str, *operands: ir.Value | None, **attributes: Any) -> ir.Value:
        """Returns the node's first output."""
        name, since = _BECAME_INPUTS.get(operator, ("", 0))
        if name in attributes and self.opset >= since:
            given = attributes.pop(name)
            is_float = isinstance(given, float)
            array = np.float32(given) if is_float else np.array(given, np.int64).reshape(-1)
            operands += (self.constant(array),)
        count = 1 + (operator in ("TopK", "Dropout"))
        self.append(ir.node(operator, operands, attributes, num_outputs=count))
        return self[-1].outputs[0]

    def constant(self, array: Any, dtype: DTypeLike | None = None) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.asarray(array, dtype)))

    def integers(self, *numbers: int) -> ir.Value:
        return self.constant(numbers, np.int64)

    def cast(self, value: ir.Value, old: ir.DataType | None, new: ir.DataType) -> ir.Value:
        return value if old == new else self.add("Cast", value, to=int(new))

    def slice(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        """From opset 10 on."""
        return self.add("Slice", value, *map(self.integers, (start, stop, axis)))

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """As a scalar."""
        return self.add("Gather", self.add("Shape", value), self.constant(axis, np.int64))

    def places(self, length: ir.Value) -> ir.Value:
        return self.add("Range", self.constant(0, np.int64), length, self.constant(1, np.int64))
