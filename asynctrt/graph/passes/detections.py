"""The nodes of `steps.detections`.

Each turn of a loop takes every row's best box, and strikes out those that it covers. The turns are
a fixed number, so no size depends on the data. The answer is exact for any number of boxes.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from asynctrt.graph.passes.built_in_steps import FLOAT, FLOATS, typed
from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.pieces import Kind, Piece, Unfit
from asynctrt.steps import Detections

INT64, BOOL = ir.DataType.INT64, ir.DataType.BOOL
_OLDEST_OPSET = 11
_STRUCK_OUT = -1.0


def detections(step: Detections, kind: Kind, opset: int) -> Piece:
    rows, depth, _ = shape = (
        (None,) * 3 if kind.shape is None else (*kind.shape, None, None, None)[:3]
    )
    has_classes = not isinstance(depth, int) or depth > 4
    if kind.dtype not in FLOATS or len(kind.shape or shape) != 3 or not has_classes:
        raise Unfit(
            f"it takes floats of shape (n, 4 + classes, anchors), but the model gives {kind}"
        )
    if opset < _OLDEST_OPSET:
        raise Unfit(f"it needs opset {_OLDEST_OPSET}, but the model has {opset}; export it anew")
    nodes, taken = Nodes(opset), kind.value("anchors")
    add, anchors = nodes.add, nodes.cast(taken, kind.dtype, FLOAT)
    x, y, width, height = (
        add("Gather", anchors, nodes.constant(n, np.int64), axis=1) for n in range(4)
    )
    halves = [add("Mul", side, nodes.constant(0.5, "f")) for side in (width, height)]
    edges = [add(way, *pair) for way in ("Sub", "Add") for pair in zip((x, y), halves, strict=True)]
    area = add("Mul", add("Sub", edges[2], edges[0]), add("Sub", edges[3], edges[1]))
    by_class = nodes.slice(anchors, 1, 4, np.iinfo(np.int32).max)
    scores = add("ReduceMax", by_class, axes=[1], keepdims=0)
    classes = nodes.cast(add("ArgMax", by_class, axis=1, keepdims=0), INT64, FLOAT)
    least = nodes.constant(step.score, "f")
    scores = add("Where", add("Greater", scores, least), scores, nodes.constant(_STRUCK_OUT, "f"))

    body = _turn([*edges, area, classes], nodes.places(nodes.length(scores, 1)), step.iou, opset)
    operands = [nodes.constant(step.most, np.int64), None, scores]
    nodes.append(loop := ir.node("Loop", operands, {"body": body}, num_outputs=3))
    best, places = (
        add("Transpose", add("Squeeze", own, axes=[2]), perm=[1, 0]) for own in loop.outputs[1:]
    )
    columns = [add("GatherElements", plane, places, axis=1) for plane in (*edges, classes)]
    columns.insert(4, best)
    is_kept = add("Greater", best, least)
    kept = (add("Where", is_kept, column, nodes.constant(0, "f")) for column in columns)
    boxes = add("Concat", *[add("Unsqueeze", column, axes=[2]) for column in kept], axis=2)
    count = add("ReduceSum", nodes.cast(is_kept, BOOL, INT64), axes=[1], keepdims=0)
    typed(count, Kind(INT64, (rows,))).name = "count"
    return Piece(
        nodes, taken, typed(boxes, Kind(FLOAT, (rows, step.most, 6))), further_outputs=[count]
    )


def _turn(planes: Sequence[ir.Value], places: ir.Value, iou: float, opset: int) -> ir.Graph:
    """The planes are the four edges, the areas and the classes."""
    inputs = [
        ir.val("turn", INT64, []),
        ir.val("going", BOOL, []),
        ir.val("left", FLOAT, [None] * 2),
    ]
    nodes = Nodes(opset)
    add = nodes.add
    best = add("TopK", inputs[2], k=1, axis=1)
    place = nodes[-1].outputs[1]
    own = [add("GatherElements", plane, place, axis=1) for plane in planes]
    sides = [
        add(
            "Relu", add("Sub", add("Min", planes[n + 2], own[n + 2]), add("Max", planes[n], own[n]))
        )
        for n in range(2)
    ]
    common = add("Mul", *sides)
    share = add("Div", common, add("Sub", add("Add", planes[4], own[4]), common))
    covers = add(
        "And", add("Greater", share, nodes.constant(iou, "f")), add("Equal", planes[5], own[5])
    )
    is_out = add("Or", covers, add("Equal", places, place))
    left = add("Where", is_out, nodes.constant(_STRUCK_OUT, "f"), inputs[2])
    outputs = [
        typed(nodes.constant(True), Kind(BOOL, ())),
        typed(left, Kind(FLOAT, (None, None))),
        typed(best, Kind(FLOAT, (None, 1))),
        typed(place, Kind(INT64, (None, 1))),
    ]
    return ir.Graph(inputs, outputs, nodes=nodes, name="turn")
