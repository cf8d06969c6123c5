"""What a rule is given, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from asynctrt.graph.analysis.symbols import Lost, Misfit, Symbols, salt, symbol
from asynctrt.spec import Array, Shape

_MOST_VALUES_SHOWN = 16  # To ONNX's inference, which reads only sizes, axes and the like.


class Step:
    """A node, with what every run of it needs."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.opset = node, opset
        self.operator = node.op_type if not node.domain else f"{node.domain}.{node.op_type}"
        self.attributes: dict[str, Any] = {name: a.value for name, a in node.attributes.items()}

    @cached_property
    def salt(self) -> Array:
        plain = {k: v for k, v in self.attributes.items() if isinstance(v, int | float | str)}
        return salt(self.operator, sorted(plain.items()))

    @cached_property
    def proto(self) -> Any:
        return ir.serde.serialize_node(self.node)


@dataclass(slots=True)
class Call:
    step: Step
    inputs: list[Any]
    """Symbols, or None for an optional input that is left out."""
    simplifies: bool
    """Whether to use such facts as that zero times anything is zero, by which a mask works."""

    @property
    def x(self) -> Symbols:
        first: Symbols = self.inputs[0]
        return first

    @property
    def given(self) -> list[Symbols]:
        return [tensor for tensor in self.inputs if tensor is not None]

    def input(self, index: int) -> Symbols | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.step.attributes.get(name, default)

    def integers(self, name: str, index: int) -> list[int] | None:
        """What older opsets give as an attribute, and newer ones as an input."""
        if (tensor := self.input(index)) is not None:
            return tensor.integers()
        found = self.attribute(name)
        return None if found is None else np.ravel(found).tolist()

    def symbol(self, *cells: Array) -> Array:
        return symbol(self.step.salt, *cells)

    def inferred(self) -> list[tuple[Shape, np.dtype[Any]]]:
        """Each output's shape and dtype, by ONNX's own inference."""
        proto, types, values = self.step.proto, {}, {}
        for name, tensor in zip(proto.input, self.inputs, strict=False):
            if tensor is not None:
                element = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
                types[name] = onnx.helper.make_tensor_type_proto(element, tensor.shape)
                if np.prod(tensor.shape) <= _MOST_VALUES_SHOWN and tensor.is_known:
                    values[name] = onnx.numpy_helper.from_array(
                        tensor.numbers().astype(tensor.dtype)
                    )
        try:
            schema = onnx.defs.get_schema(proto.op_type, self.step.opset, proto.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, proto, types, values)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError):
            raise Lost("its operator is not one of ONNX's") from None
        except onnx.shape_inference.InferenceError as error:
            raise Lost(str(error)) from None
        return [
            _described(found.get(name)) if name else ((), self.x.dtype) for name in proto.output
        ]


Rule: TypeAlias = Callable[[Call], Symbols | Sequence[Symbols]]
RULES: dict[str, Rule] = {}


def rule(operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), function))
        return function

    return register


def broadcast(*shapes: Sequence[int]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Misfit(f"shapes {shapes} do not broadcast") from None


def require(condition: object, *tensors: Symbols) -> None:
    if not condition:
        raise Misfit(f"it cannot take shapes {[tensor.shape for tensor in tensors]}")


def _described(kind: Any) -> tuple[Shape, np.dtype[Any]]:
    tensor = kind and kind.tensor_type
    if not (
        tensor
        and tensor.HasField("shape")
        and all(d.HasField("dim_value") for d in tensor.shape.dim)
    ):
        raise Lost("its output's shape is not known beforehand")
    shape = tuple(d.dim_value for d in tensor.shape.dim)
    if min(shape, default=0) < 0:
        raise Misfit(f"its output would have shape {shape}")
    return shape, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
