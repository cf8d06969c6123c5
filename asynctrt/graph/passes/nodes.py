"""New nodes, collected in order until they are put into a graph."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike


class Nodes(list[ir.Node]):
    def add(self, operator: str, *operands: ir.Value | None, **attributes: Any) -> ir.Value:
        """Returns the node's first output."""
        self.append(ir.node(operator, operands, attributes, num_outputs=1 + (operator == "TopK")))
        return self[-1].outputs[0]

    def constant(self, array: Any, dtype: DTypeLike | None = None) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.asarray(array, dtype)))
