"""The values that an input may have, where the graph looks them up in a table of fixed size.

ONNX Runtime refuses an index that is out of range, but TensorRT answers with zeros, or wraps it.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from asynctrt.findings import Bound
from asynctrt.graph.analysis.evaluation import sources
from asynctrt.spec import Array

_INDEXING = {"Gather", "GatherElements", "ScatterElements"}
_SAME_SHAPE = {"Identity", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}
# Each value of their first input comes out somewhere.
_MOVING = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Tile"}
_MOST_READ = 64


def find_bounds(graph: ir.Graph) -> tuple[Bound, ...]:
    """Nodes in branches and loops may never run, and so set no bound."""
    needed: set[ir.Value] = set(graph.outputs)
    ranges: dict[ir.Value, tuple[int, int]] = {}
    found: list[Bound] = []
    for node in reversed(graph):  # So a value has all its bounds before its producer is met.
        if needed.isdisjoint(node.outputs):
            continue
        needed.update(sources(node))
        if node.domain:
            continue
        for value, (low, high) in _operands(node, ranges):
            was = ranges.get(value, (low, high))
            ranges[value] = max(low, was[0]), min(high, was[1])
        found += _columns(node, ranges)
    whole = [Bound(str(v.name), *ranges[v]) for v in graph.inputs if v in ranges and _is_sent(v)]
    return (*whole, *found)


def _operands(
    node: ir.Node, ranges: dict[ir.Value, tuple[int, int]]
) -> Iterator[tuple[ir.Value, tuple[int, int]]]:
    """What the node, and the range of its output, ask of its inputs."""
    inputs = [value for value in node.inputs if value is not None]
    if node.op_type in _INDEXING and (size := _length(inputs[0], _axis(node))):
        yield inputs[1], (-size, size - 1)
    if (own := ranges.get(node.outputs[0])) is None:
        return
    if node.op_type == "Concat":
        yield from ((value, own) for value in inputs)
    elif node.op_type in _MOVING or _keeps_values(node):
        yield inputs[0], own
    elif node.op_type in ("Add", "Sub"):
        sign = 1 if node.op_type == "Add" else -1
        for value, other in (inputs, inputs[::-1]) if sign > 0 else (inputs,):
            if (term := _integers(other)) is not None and term.size == 1:
                yield value, (own[0] - sign * term.item(), own[1] - sign * term.item())


def _columns(node: ir.Node, ranges: dict[ir.Value, tuple[int, int]]) -> Iterator[Bound]:
    """Where the node picks some columns of an input, as a recommender does for each table."""
    if node.op_type not in ("Gather", "Slice", "Split") or ranges.keys().isdisjoint(node.outputs):
        return
    whole, *rest = [value for value in node.inputs if value is not None]
    while (producer := whole.producer()) and _keeps_values(producer):
        whole = next(sources(producer))
    given = [_integers(value) for value in rest]
    numbers = [own.ravel().tolist() for own in given if own is not None]
    if not _is_sent(whole) or len(numbers) < len(rest):
        return
    axis = _axis(node)
    if node.op_type == "Slice":
        defaults: list[list[int]] = [[], [], [0], [1]]
        starts, stops, axes, steps = numbers + defaults[len(numbers) :]
        if len(starts) != 1 or steps != [1] or None in node.inputs:
            return
        axis = axes[0]
    if not (size := _length(whole, axis)):
        return
    if node.op_type == "Slice":
        spans = [(node.outputs[0], *slice(starts[0], stops[0]).indices(size)[:2])]
    elif node.op_type == "Gather":
        spans = [(node.outputs[0], place % size, place % size + 1) for place in numbers[0]]
    else:
        even = [-(-size // len(node.outputs))] * len(node.outputs)
        sizes = numbers[0] if numbers else node.attributes.get_ints("split", even)
        ends = np.cumsum([0, *sizes]).clip(max=size).tolist()
        spans = list(zip(node.outputs, ends, ends[1:], strict=False))
    for output, start, stop in spans:
        if output in ranges:
            yield Bound(
                str(whole.name), *ranges[output], axis % len(whole.shape or ()), start, stop
            )


def _keeps_values(node: ir.Node) -> bool:
    """A cast to a narrow type wraps, and a model may rest on that."""
    wide = (ir.DataType.INT32, ir.DataType.INT64)
    is_wide = node.op_type == "Cast" and node.attributes.get_int("to") in wide
    return not node.domain and (is_wide or node.op_type == "Identity")


def _is_sent(value: ir.Value) -> bool:
    is_integer = value.dtype is not None and value.dtype.is_integer()
    return value.is_graph_input() and is_integer


def _axis(node: ir.Node) -> int:
    return node.attributes.get_int("axis", 0)


def _length(value: ir.Value, axis: int) -> int | None:
    """An exporter's note of an inner tensor's shape may hold only for its example."""
    while (producer := value.producer()) and producer.op_type in _SAME_SHAPE:
        value = next(sources(producer))
    tensor = ir.convenience.get_const_tensor(value)
    shape = value.shape if value.is_graph_input() else tensor.shape if tensor is not None else None
    length = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return length if isinstance(length, int) and length > 0 else None


def _integers(value: ir.Value) -> Array | None:
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    is_small = tensor is not None and tensor.size <= _MOST_READ and tensor.dtype.is_integer()
    return tensor.numpy() if tensor is not None and is_small else None
