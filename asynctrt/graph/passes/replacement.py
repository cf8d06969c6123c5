"""The nodes that take the place of one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from asynctrt.graph.ir_model import REPLACES, describe
from asynctrt.graph.onnx_file import IN_PLACE_OF
from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.pieces import Unfit
from asynctrt.graph.passes.types import infer_node
from asynctrt.spec import Array


class Replacement(Nodes):
    """A rule that raises Unfit leaves its node as it is, for ONNX Runtime to run."""

    def __init__(self, node: ir.Node, model: ir.Model) -> None:
        super().__init__(model.opset_imports.get("", 0))
        self.node, self._model, self._weights = node, model, list[ir.Value]()

    def add(self, operator: str, *operands: ir.Value | None, **attributes: Any) -> ir.Value:
        result = super().add(operator, *operands, **attributes)
        infer_node(self[-1], self._model)
        return result

    def inputs(self, count: int) -> list[Any]:
        """Exactly that many, with None for those left out. Any further one is Unfit."""
        if any(value is not None for value in self.node.inputs[count:]):
            raise Unfit("it has further inputs")
        return [*self.node.inputs, *[None] * count][:count]

    def attribute(self, name: str, default: Any = None) -> Any:
        return found.value if (found := self.node.attributes.get(name)) is not None else default

    def like(self, other: ir.Value, number: float) -> ir.Value:
        if other.dtype is None:
            raise Unfit("its type is not known")
        return self.constant(number, other.dtype.numpy())

    def weight(
        self,
        compute: Callable[..., Array],
        sources: Sequence[ir.TensorProtocol | None],
        dtype: ir.DataType,
        shape: Sequence[int],
    ) -> ir.Value:
        """A constant made from others. An outline lacks their values, so they are read late."""

        def computed() -> ir.TensorProtocol:
            arrays = (None if tensor is None else tensor.numpy() for tensor in sources)
            return ir.tensor(compute(*arrays).astype(dtype.numpy()), name=name)

        name = f"{self.node.outputs[0].name}{IN_PLACE_OF}weight{len(self._weights)}"
        tensor: Any = ir.LazyTensor(computed, dtype, ir.Shape(shape), name=name)
        if any(isinstance(source, ir.ExternalTensor) for source in sources):
            tensor = ir.ExternalTensor(
                "unread", None, None, dtype, shape=ir.Shape(shape), name=name
            )
        self._weights.append(ir.val(name, dtype, list(shape), const_value=tensor))
        return self._weights[-1]

    def finish(self, results: Sequence[ir.Value]) -> None:
        """The outputs keep their names."""
        node = self.node
        if any(own.uses() or own.is_graph_output() for own in node.outputs[len(results) :]):
            raise Unfit("it has further outputs")
        for result, old in zip(results, node.outputs, strict=False):
            if old.name:
                new = self.add("Identity", result)
                new.name, new.shape = old.name, result.shape if old.shape is None else old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        for number, own in enumerate(self):
            own.name, own.doc_string = f"{node.name}{IN_PLACE_OF}{number}", node.doc_string
            own.metadata_props[REPLACES] = describe(node)
        assert node.graph is not None
        for weight in self._weights:
            node.graph.register_initializer(weight)
        node.prepend(self)
        node.graph.remove(node, safe=True)

    def abandon(self) -> None:
        for own in self:
            own.resize_inputs(0)


Rule: TypeAlias = Callable[[Replacement], Sequence[ir.Value]]
