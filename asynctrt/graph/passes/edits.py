"""The passes that carry out a plan's `Edits`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from asynctrt.findings import Edits
from asynctrt.graph.ir_model import Pass
from asynctrt.graph.passes.lowering import lower
from asynctrt.graph.passes.masking import mask_padding
from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.scatters import spread_scatters
from asynctrt.spec import is_axis_name

_ROWS = "asynctrt_rows"


def passes_for(edits: Edits) -> list[Pass]:
    wanted: list[tuple[object, Callable[[Edits, ir.Model], None]]] = [
        (edits.lowers, lambda _, model: lower(model)),
        (edits.unzips, _unzip),
        (edits.optional, _take_defaults_as_inputs),
        (edits.ranks, _give_ranks),
        (edits.freed, _free_rows),
        (edits.untied, _untie_axes),
        (edits.maskings, lambda edits, model: mask_padding(edits.maskings, model)),
        (edits.scatters, lambda edits, model: spread_scatters(edits.scatters, model)),
    ]
    return [partial(rewrite, edits) for is_wanted, rewrite in wanted if is_wanted]


def unname_unknown_axes(model: ir.Model) -> None:
    """Exporters call any unknown length "?" or the like, and TensorRT would hold those equal."""
    for value in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs)):
        for axis, length in enumerate(value.shape or ()):
            if not isinstance(length, int) and length.value and not is_axis_name(length.value):
                _name_axis(value, axis, None)


def forget_shapes(model: ir.Model) -> None:
    """What the file says of computed tensors may no longer hold. Outputs keep their rank."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and value in model.graph.outputs:
                value.shape = ir.Shape([n if isinstance(n, int) else None for n in value.shape])
            else:
                value.shape = None


def zipped_outputs(model: ir.Model) -> dict[ir.Value, tuple[ir.Value | None, list[Any]]]:
    """For each output that is a list of maps: the array that it is made from, and the keys."""
    found = {}
    for value in model.graph.outputs:
        node = value.producer()
        while node is not None and node.op_type == "Identity" and node.inputs[0] is not None:
            node = node.inputs[0].producer()
        if node is not None and node.op_type == "ZipMap":
            found[value] = node.inputs[0], [k for a in node.attributes.values() for k in a.value]
    return found


def unzip(model: ir.Model) -> None:
    graph = model.graph
    for zipped, (array, classes) in zipped_outputs(model).items():
        output = ir.val(zipped.name, ir.DataType.FLOAT, [None, len(classes)])
        graph.append(ir.node("Identity", [array], outputs=[output]))
        graph.outputs[graph.outputs.index(zipped)] = output
    model.opset_imports.setdefault("", 13)
    passes.RemoveUnusedNodesPass()(model)


def _unzip(_: Edits, model: ir.Model) -> None:
    """Labels that are text are left out. The scores and the classes tell them."""
    graph = model.graph
    graph.outputs[:] = [value for value in graph.outputs if value.dtype != ir.DataType.STRING]
    unzip(model)


def _take_defaults_as_inputs(edits: Edits, model: ir.Model) -> None:
    for name in edits.optional:
        model.graph.initializers.pop(name).const_value = None


def _give_ranks(edits: Edits, model: ir.Model) -> None:
    for value in model.graph.inputs:
        if value.name in edits.ranks:
            value.shape = ir.Shape([None] * edits.ranks[str(value.name)])


def _untie_axes(edits: Edits, model: ir.Model) -> None:
    inputs = {value.name: value for value in model.graph.inputs}
    forget_shapes(model)
    for number, group in enumerate(edits.untied):
        for name, axis in group:
            _name_axis(inputs[name], axis, f"asynctrt_axis_{number}")


def _free_rows(edits: Edits, model: ir.Model) -> None:
    graph, nodes = model.graph, list(model.graph.all_nodes())
    inputs = {value.name: value for value in graph.inputs}
    forget_shapes(model)
    for value in graph.outputs:
        if value.shape is not None and value.producer() is not None:
            value.shape = ir.Shape([None if n == 1 else n for n in value.shape])
    for name, axis in edits.freed.items():
        _name_axis(inputs[name], axis, _ROWS)
    if not edits.repairs:
        return
    added = Nodes()
    add, integers = added.add, partial(added.constant, dtype=np.int64)
    name, axis = next(iter(edits.freed.items()))
    rows, one = add("Gather", add("Shape", inputs[name]), integers([axis])), integers([1])
    factors = {
        (axis, rank): add("Concat", *(rows if n == axis else one for n in range(rank)), axis=0)
        for axis, rank in sorted({(repair.axis, repair.rank) for repair in edits.repairs})
    }
    graph.insert_before(graph[0], added)
    for repair in edits.repairs:
        node = nodes[repair.node]
        operands = [node.inputs[repair.operand], factors[repair.axis, repair.rank]]
        node.prepend(scaled := ir.node(repair.operator, operands))
        node.replace_input_with(repair.operand, scaled.outputs[0])


def _name_axis(value: ir.Value, axis: int, name: str | None) -> None:
    value.shape = ir.Shape([name if n == axis else d for n, d in enumerate(value.shape or ())])
