"""The nodes of the steps in `asynctrt.steps`, for any opset from 7 on."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from asynctrt.graph.passes.nodes import Nodes
from asynctrt.graph.passes.pieces import RANKS_A_FREE_AXIS, Kind, Length, Piece, Unfit, may_be_equal
from asynctrt.steps import MeanPool, Pixels, TopK

FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
FLOATS = (FLOAT, DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)

_FIRST_TO_RANK_INTEGERS = 11
_COMMON_CHANNELS = (3, 1, 4, 2)  # The likeliest first.
_MOST_CHANNELS = 16  # Beside a free axis, a longer one may as well be a side.
_TINY = 1e-12


def pixels(step: Pixels, wanted: Kind, users: Sequence[ir.Node], opset: int) -> Piece:
    """`users` take the tensor that is `wanted`."""
    count = max(len(step.mean), len(step.scale))
    channels = count if count > 1 else "channels"
    gives = f"it gives floats of shape (n, {channels}, h, w) or (n, h, w, {channels})"
    if wanted.dtype not in FLOATS or wanted.shape is None or len(wanted.shape) != 4:
        advice = "leave the step out" if wanted.dtype == ir.DataType.UINT8 else "use an ONNX step"
        raise Unfit(f"{gives}, but the model takes {wanted}; {advice}")
    is_convolved = any(node.op_type == "Conv" for node in users)
    axis = 1 if is_convolved else _channel_axis(wanted.shape, count)
    if axis is None:
        raise Unfit(
            f"{gives}, but the model takes {wanted}, which does not show where its channels are; "
            "fix their number in the export, or use an ONNX step"
        )
    rows, *sides = wanted.shape
    own = sides.pop(axis - 1)
    if count > 1 and not may_be_equal([own], [count]):
        raise Unfit(f"{gives}, but the model takes {wanted}; give one number, or {own}")

    nodes, wide = Nodes(opset), DOUBLE if wanted.dtype == DOUBLE else FLOAT
    taken = Kind(ir.DataType.UINT8, (rows, *sides, count if count > 1 else own)).value("pixels")
    x = nodes.cast(taken, ir.DataType.UINT8, FLOAT)  # TensorRT can do nothing else with uint8.
    x = nodes.cast(nodes.add("Transpose", x, perm=[0, 3, 1, 2]) if axis == 1 else x, FLOAT, wide)
    for operator, numbers, neutral in (("Sub", step.mean, 0), ("Mul", step.scale, 1)):
        if set(numbers) != {neutral}:
            shape = [-1 if n == axis else 1 for n in range(4)]
            operand = nodes.constant(np.array(numbers, wide.numpy()).reshape(shape))
            x = nodes.add(operator, x, operand)
    return Piece(nodes, taken, typed(nodes.cast(x, wide, wanted.dtype), wanted))


def _channel_axis(shape: Sequence[Length], count: int) -> int | None:
    fixed = {axis: n for axis in (1, 3) if isinstance(n := shape[axis], int)}
    for expected in (count,) * (count > 1) + _COMMON_CHANNELS:
        if axes := [axis for axis, length in fixed.items() if length == expected]:
            return axes[0]
    shortest = min(fixed, key=fixed.__getitem__, default=None)
    return shortest if shortest and (len(fixed) == 2 or fixed[shortest] <= _MOST_CHANNELS) else None


def top_k(step: TopK, kind: Kind, opset: int) -> Piece:
    if kind.dtype not in (*FLOATS, *_INTEGERS * (opset >= _FIRST_TO_RANK_INTEGERS)):
        raise Unfit(
            f"it ranks floats, and from opset 11 int32 and int64, but the model gives {kind}"
        )
    axis, length, shape = step.axis, None, None
    if kind.shape is not None:
        if not -len(kind.shape) <= axis < len(kind.shape):
            raise Unfit(f"it needs an axis {axis}, but the model gives {kind}; pass another axis")
        axis %= len(kind.shape)
        length, shape = kind.shape[axis], (*kind.shape[:axis], step.k, *kind.shape[axis + 1 :])
        if isinstance(length, int) and length < step.k:
            kept = kind._replace(shape=shape)
            raise Unfit(f"it would give {kept}, but the model gives only {kind}; lower k")

    nodes, taken = Nodes(opset), kind.value("scores")
    wide = FLOAT if kind.dtype == ir.DataType.BFLOAT16 else kind.dtype
    values = nodes.add("TopK", nodes.cast(taken, kind.dtype, wide), k=step.k, axis=axis)
    ranking = nodes[-1]
    ranking.doc_string = None if isinstance(length, int) else RANKS_A_FREE_AXIS
    indices = typed(ranking.outputs[1], Kind(ir.DataType.INT64, shape))
    indices.name = "indices"
    given = typed(nodes.cast(values, wide, kind.dtype), Kind(kind.dtype, shape))
    return Piece(nodes, taken, given, further_outputs=[indices])


def mean_pool(step: MeanPool, kind: Kind, find: Callable[[str], Kind], opset: int) -> Piece:
    """The step sums in float32, where a long text cannot overflow."""
    masks = find(step.mask)
    shape = (None,) * 3 if kind.shape is None else kind.shape
    if (
        kind.dtype not in FLOATS
        or len(shape) != 3
        or masks.dtype == ir.DataType.STRING
        or not (masks.shape is None or may_be_equal(masks.shape, shape[:2]))
    ):
        raise Unfit(
            "it takes floats of shape (n, length, width) and a mask of shape (n, length), "
            f"but the model gives {kind}, and {step.mask!r} is {masks}"
        )
    nodes, taken, mask = Nodes(opset), kind.value("places"), masks.value(step.mask)
    weights = nodes.add("Unsqueeze", nodes.cast(mask, masks.dtype, FLOAT), axes=[2])
    shown = nodes.add("Mul", nodes.cast(taken, kind.dtype, FLOAT), weights)
    total, count = (nodes.add("ReduceSum", x, axes=[1], keepdims=0) for x in (shown, weights))
    mean = nodes.add("Div", total, nodes.add("Clip", count, min=_TINY))
    if step.normalize:
        size = nodes.add("ReduceL2", mean, axes=[1], keepdims=1)
        mean = nodes.add("Div", mean, nodes.add("Clip", size, min=_TINY))
    given = typed(nodes.cast(mean, FLOAT, kind.dtype), Kind(kind.dtype, (shape[0], shape[2])))
    return Piece(nodes, taken, given, further_inputs=[mask])


def typed(value: ir.Value, kind: Kind) -> ir.Value:
    value.dtype, value.shape = kind.dtype, None if kind.shape is None else ir.Shape(kind.shape)
    return value
