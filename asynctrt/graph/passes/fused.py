"""The operators that ONNX Runtime's optimiser makes, in standard ones again."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from asynctrt.graph.passes.pieces import Unfit
from asynctrt.graph.passes.replacement import Replacement, Rule

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
MICROSOFT = "com.microsoft"
_FIRST_WITH_LAYER_NORM = 17
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def rules(opset: int) -> dict[tuple[str, str], Rule]:
    """ONNX Runtime has two in ONNX's own domain, one of them from before ONNX had it."""
    found: dict[tuple[str, str], Rule] = {(MICROSOFT, name): rule for name, rule in _RULES.items()}
    names = [
        "SimplifiedLayerNormalization",
        *["LayerNormalization"] * (opset < _FIRST_WITH_LAYER_NORM),
    ]
    return found | {("", name): _layer_norm for name in names}


def plus(new: Replacement, x: ir.Value, *terms: ir.Value | None) -> ir.Value:
    for term in terms:
        x = x if term is None else new.add("Add", x, term)
    return x


# Activations


def _gelu(new: Replacement) -> Sequence[ir.Value]:
    x = plus(new, *new.inputs(2))
    if new.node.op_type == "FastGelu":
        cubic = new.add("Mul", new.add("Mul", new.add("Mul", x, new.like(x, 0.044715)), x), x)
        inner = new.add("Mul", new.add("Add", x, cubic), new.like(x, math.sqrt(2 / math.pi)))
        curve = new.add("Tanh", inner)
    else:
        curve = new.add("Erf", new.add("Div", x, new.like(x, math.sqrt(2))))
    return [
        new.add("Mul", new.add("Mul", x, new.add("Add", curve, new.like(x, 1))), new.like(x, 0.5))
    ]


def _quick_gelu(new: Replacement) -> Sequence[ir.Value]:
    (x,) = new.inputs(1)
    scaled = new.add("Mul", x, new.like(x, new.attribute("alpha", 1.702)))
    return [new.add("Mul", x, new.add("Sigmoid", scaled))]


def _activated(new: Replacement, x: ir.Value, numbers: Sequence[float]) -> ir.Value:
    if (name := new.attribute("activation")) == "Clip":
        return new.add("Clip", x, *(new.like(x, end) for end in numbers))
    if name not in _ACTIVATIONS:
        raise Unfit("its activation is unusual")
    settings = {
        key: n for key, n in zip(_ACTIVATIONS[name], numbers, strict=False) if n is not None
    }
    return new.add(name, x, **settings)


# Products


def _own_attributes(new: Replacement) -> dict[str, Any]:
    return {n: a.value for n, a in new.node.attributes.items() if not n.startswith("activation")}


def _convolution(new: Replacement) -> Sequence[ir.Value]:
    *operands, residual = new.inputs(4)
    y = plus(new, new.add("Conv", *filter(None, operands), **_own_attributes(new)), residual)
    return [_activated(new, y, new.attribute("activation_params", ()))]


def _gemm(new: Replacement) -> Sequence[ir.Value]:
    y = new.add("Gemm", *filter(None, new.inputs(3)), **_own_attributes(new))
    return [_activated(new, y, [new.attribute(f"activation_{n}") for n in ("alpha", "beta")])]


def _matmul(new: Replacement) -> Sequence[ir.Value]:
    if new.attribute("transBatchA") or new.attribute("transBatchB"):
        raise Unfit("it moves a batch axis")
    operands = new.inputs(2)
    for place, flag in enumerate(("transA", "transB")):
        if new.attribute(flag) and (rank := _rank(operands[place])) > 1:
            order = [*range(rank - 2), rank - 1, rank - 2]
            operands[place] = new.add("Transpose", operands[place], perm=order)
    y = new.add("MatMul", *operands)
    return [new.add("Mul", y, new.like(y, new.attribute("alpha", 1.0)))]


# Normalising


def _normalised(
    new: Replacement, x: ir.Value, scale: ir.Value, bias: ir.Value | None, epsilon: float
) -> ir.Value:
    """Along the last axis, and in float32."""
    epsilon, is_centred = new.attribute("epsilon", epsilon), "Simplified" not in new.node.op_type
    if x.dtype is None:
        raise Unfit("its type is not known")
    if is_centred and new.opset >= _FIRST_WITH_LAYER_NORM:
        return new.add("LayerNormalization", x, *filter(None, (scale, bias)), epsilon=epsilon)
    y = new.cast(x, x.dtype, FLOAT)
    if is_centred:
        y = new.add("Sub", y, new.add("ReduceMean", y, axes=[-1]))
    squares = new.add("ReduceMean", new.add("Pow", y, new.like(y, 2)), axes=[-1])
    y = new.add("Div", y, new.add("Sqrt", new.add("Add", squares, new.like(y, epsilon))))
    return plus(new, new.add("Mul", new.cast(y, FLOAT, scale.dtype or x.dtype), scale), bias)


def _layer_norm(new: Replacement) -> Sequence[ir.Value]:
    x, scale, bias = new.inputs(3)
    if (axis := new.attribute("axis", -1)) != -1 and axis != _rank(x) - 1:
        raise Unfit("it normalises several axes")
    return [_normalised(new, x, scale, bias, 1e-5)]


def _skip_layer_norm(new: Replacement) -> Sequence[ir.Value]:
    x, skip, scale, *rest = new.inputs(4 if "Simplified" in new.node.op_type else 5)
    total = plus(new, x, skip, rest.pop())
    if any(own.uses() or own.is_graph_output() for own in new.node.outputs[1:3]):
        raise Unfit("its statistics are wanted")
    return [_normalised(new, total, scale, next(iter(rest), None), 1e-12), total, total, total]


def _embedding(new: Replacement) -> Sequence[ir.Value]:
    ids, segments, words, places, kinds, scale, bias, mask, positions = new.inputs(9)
    total = plus(
        new,
        new.add("Gather", words, ids),
        new.add("Gather", places, positions or new.places(new.length(ids, 1))),
        segments and new.add("Gather", kinds, segments),
    )
    shown = new.add("Equal", mask, new.like(mask, 1)) if mask else new.add("Less", ids, ids)
    shown = new.cast(shown, None, ir.DataType.INT32)
    (lengths := new.add("ReduceSum", shown, axes=[1], keepdims=0)).shape = ir.Shape([None])
    return [_normalised(new, total, scale, bias, 1e-12), lengths, total]


# Attention


def _attention(new: Replacement) -> Sequence[ir.Value]:
    x, weights, bias, mask, past, offsets = new.inputs(6)
    if past is not None or new.attribute("do_rotary"):
        raise Unfit("it has a cache")
    sizes = new.attribute("qkv_hidden_sizes") or [_last_length(weights) // 3] * 3
    parts = _thirds(new, plus(new, new.add("MatMul", x, weights), bias), sizes)
    return [_attended(new, parts, sizes[0], mask, offsets)]


def _multi_head_attention(new: Replacement) -> Sequence[ir.Value]:
    *parts, bias, mask, offsets = new.inputs(6)
    if None in parts or list(map(_rank, parts)) != [3] * 3:
        raise Unfit("its inputs are packed")
    sizes = list(map(_last_length, parts))
    if bias is not None:
        parts = [plus(new, *pair) for pair in zip(parts, _thirds(new, bias, sizes), strict=True)]
    return [_attended(new, parts, sizes[0], mask, offsets)]


def _thirds(new: Replacement, x: ir.Value, sizes: Sequence[int]) -> list[ir.Value]:
    ends = np.cumsum([0, *sizes]).tolist()
    return [new.slice(x, -1, start, stop) for start, stop in pairwise(ends)]


def _attended(
    new: Replacement,
    parts: Sequence[ir.Value],
    width: int,
    mask: ir.Value | None,
    offsets: ir.Value | None,
) -> ir.Value:
    heads, orders = new.attribute("num_heads"), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    queries, keys, values = (
        new.add("Transpose", new.add("Reshape", part, new.integers(0, 0, heads, -1)), perm=order)
        for part, order in zip(parts, orders, strict=True)
    )
    scores = new.add("MatMul", queries, keys)
    factor = new.attribute("scale") or (width // heads) ** -0.5
    scores = plus(new, new.add("Mul", scores, new.like(scores, factor)), offsets)
    places = new.places(new.length(keys, 3))
    if mask is not None:
        number = new.attribute("mask_filter_value", -1e4)
        ends = new.like(scores, 0), new.like(scores, number)
        scores = plus(new, scores, new.add("Where", _shown(new, mask, places), *ends))
    if new.attribute("unidirectional"):
        own = new.add("Unsqueeze", new.places(new.length(queries, 2)), axes=[1])
        scores = new.add(
            "Where", new.add("Greater", places, own), new.like(scores, -math.inf), scores
        )
    mixed = new.add("MatMul", new.add("Softmax", scores, axis=3), values)
    return new.add(
        "Reshape", new.add("Transpose", mixed, perm=[0, 2, 1, 3]), new.integers(0, 0, -1)
    )


def _shown(new: Replacement, mask: ir.Value, places: ir.Value) -> ir.Value:
    """A mask of one axis has each row's length, unless it is packed with other numbers."""
    source = _origin(mask).producer()
    if (
        source is not None
        and source.op_type == "ReduceSum"
        and not source.attributes.get_int("keepdims", 1)
    ):
        lengths = new.add("Unsqueeze", new.cast(mask, mask.dtype, INT64), axes=[1, 2, 3])
        return new.add("Less", places, lengths)
    if (rank := _rank(mask)) not in (2, 3):
        raise Unfit("its mask is packed")
    return new.add(
        "Unsqueeze", new.add("Greater", mask, new.like(mask, 0)), axes=[1, 2][: 4 - rank]
    )


def _origin(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in ("Cast", "Identity") and node.inputs[0]:
        value = node.inputs[0]
    return value


def _shape(value: ir.Value) -> ir.Shape:
    if (shape := _origin(value).shape or value.shape) is None:
        raise Unfit("the shape of an input is not known")
    return shape


def _rank(value: ir.Value) -> int:
    return len(_shape(value))


def _last_length(value: ir.Value) -> int:
    if not isinstance(length := _shape(value)[-1], int):
        raise Unfit("the width of an input is not known")
    return length


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    **dict.fromkeys(
        ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_layer_norm
    ),
    "QuickGelu": _quick_gelu,
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "EmbedLayerNormalization": _embedding,
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
}
