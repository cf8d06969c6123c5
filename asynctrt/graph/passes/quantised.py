"""Quantised operators, as the same arithmetic on floats that hold whole numbers.

The rounding stays where the model has it, so the answer is the quantised model's.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from asynctrt.findings import SMALL_CONSTANT
from asynctrt.graph.onnx_file import IN_PLACE_OF
from asynctrt.graph.passes.fused import MICROSOFT, plus
from asynctrt.graph.passes.pieces import Unfit
from asynctrt.graph.passes.replacement import Replacement, Rule
from asynctrt.spec import Array

FLOAT, UINT8, INT8 = ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT8
_PAIR = "QuantizeLinear", "DequantizeLinear"
_MOVING = {
    "Identity",
    "Gather",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Slice",
    "MaxPool",
}
_BYTE = 256.0  # The factors of a product are divided by this, so that fp16 can hold its result.
_MOST_WEIGHTS = 400 << 20  # As float32, more would not fit in one ONNX file.


def needs_floats(model: ir.Model) -> bool:
    """TensorRT takes a model itself, if all it has is QuantizeLinear with a zero point of 0."""
    nodes = [node for node in model.graph.all_nodes() if (node.domain, node.op_type) in RULES]
    packed = sum(n.attributes.get_int("K", 0) * n.attributes.get_int("N", 0) for n in nodes)
    plain = sum(
        tensor.size
        for v in model.graph.initializers.values()
        if (tensor := v.const_value) is not None
    )
    return packed + plain <= _MOST_WEIGHTS and not all(map(_is_symmetric, nodes))


def _is_symmetric(node: ir.Node) -> bool:
    if node.op_type not in _PAIR or node.domain:
        return False
    x, _, given = [*node.inputs, None][:3]
    if given is None and node.op_type == "QuantizeLinear":
        return node.attributes.get_int("output_dtype", UINT8) != UINT8
    if (zero := _constant(given)) is None:
        return x is None or x.dtype != UINT8
    is_unread = isinstance(zero, ir.ExternalTensor) or zero.nbytes > SMALL_CONSTANT
    return zero.dtype != UINT8 and (is_unread or not zero.numpy().any())


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def _floats(new: Replacement, value: ir.Value) -> ir.Value:
    """TensorRT computes nothing in bytes, so this goes back to where the numbers were floats."""
    if (tensor := _constant(value)) is not None:
        return new.weight(np.asarray, [tensor], FLOAT, tensor.shape.numpy())
    node = value.producer()
    if node is not None and (first := next(iter(node.inputs), None)) and not node.domain:
        if node.op_type == "Cast" and IN_PLACE_OF in (node.name or ""):
            return first
        if node.op_type in _MOVING and value is node.outputs[0]:
            settings = {name: own.value for name, own in node.attributes.items()}
            return new.add(node.op_type, _floats(new, first), *node.inputs[1:], **settings)
    return new.add("Cast", value, to=int(FLOAT))


def _single(new: Replacement, value: ir.Value) -> ir.Value:
    """A scale or a zero point, which is one for the whole tensor."""
    if value.shape is None or not value.shape.is_static() or math.prod(value.shape.numpy()) != 1:
        raise Unfit("it has a scale for each channel")
    value = value if value.dtype == FLOAT and not value.shape else _floats(new, value)
    return new.add("Reshape", value, new.integers()) if value.shape else value


def _restored(
    axis: int, block: int, codes: Array, scale: Array | None, zero: Array | None
) -> Array:
    def spread(numbers: Array) -> Array:
        numbers = numbers.astype(np.float32)
        if numbers.size == 1:
            return numbers.reshape(())
        if block:
            return numbers.take(np.arange(codes.shape[axis]) // block, axis)
        return numbers.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim))

    centred = codes.astype(np.float32) - (0 if zero is None else spread(zero))
    return np.asarray(centred * (1 / _BYTE if scale is None else spread(scale)))


def _dequantised(
    new: Replacement, x: ir.Value, scale: ir.Value | None, zero: ir.Value | None, axis: int = 1
) -> ir.Value:
    """With no scale, it is divided by _BYTE."""
    tensors = [_constant(value) for value in (x, scale, zero)]
    if tensors[0] is not None and tensors.count(None) == (scale, zero).count(None):
        restore = partial(_restored, axis, new.attribute("block_size", 0))
        return new.weight(restore, tensors, FLOAT, tensors[0].shape.numpy())
    y = _floats(new, x)
    y = y if zero is None else new.add("Sub", y, _single(new, zero))
    return new.add("Mul", y, new.constant(1 / _BYTE, "f") if scale is None else _single(new, scale))


def _rounded(
    new: Replacement, x: ir.Value, scale: ir.Value, zero: ir.Value | None, dtype: ir.DataType
) -> ir.Value:
    """The scale and the zero point are floats."""
    if dtype not in (UINT8, INT8, ir.DataType.UINT16, ir.DataType.INT16):
        raise Unfit("it does not round to whole numbers")
    y = plus(new, new.add("Round", new.add("Div", x, scale)), zero)
    return new.add("Clip", y, new.constant(dtype.min, "f"), new.constant(dtype.max, "f"))


def _quantised(new: Replacement, x: ir.Value, scale: ir.Value, zero: ir.Value | None) -> ir.Value:
    dtype = (zero and zero.dtype) or ir.DataType(new.attribute("output_dtype") or UINT8)
    x = new.cast(x, x.dtype, FLOAT)
    codes = _rounded(new, x, _single(new, scale), zero and _single(new, zero), dtype)
    return new.cast(codes, FLOAT, dtype)


def _quantise(new: Replacement) -> Sequence[ir.Value]:
    return [_quantised(new, *new.inputs(3))]


def _dequantise(new: Replacement) -> Sequence[ir.Value]:
    x, scale, zero = new.inputs(3)
    y = _dequantised(new, x, scale, zero, new.attribute("axis", 1))
    return [new.cast(y, FLOAT, ir.DataType(new.attribute("output_dtype") or scale.dtype or FLOAT))]


def _at_run_time(new: Replacement, x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """ONNX's own body divides by zero for an input of zeros, where ONNX Runtime scales by 1."""
    nought = new.constant(0, "f")
    low = new.add("Min", new.add("ReduceMin", x, keepdims=0), nought)
    width = new.add("Sub", new.add("Max", new.add("ReduceMax", x, keepdims=0), nought), low)
    step = new.add("Div", width, new.constant(UINT8.max, "f"))
    scale = new.add("Where", new.add("Greater", width, nought), step, new.constant(1, "f"))
    zero = _rounded(new, new.add("Neg", low), scale, None, UINT8)
    return _rounded(new, x, scale, zero, UINT8), scale, zero


def _quantise_at_run_time(new: Replacement) -> Sequence[ir.Value]:
    codes, scale, zero = _at_run_time(new, *new.inputs(1))
    results = [new.cast(codes, FLOAT, UINT8), scale, new.cast(zero, FLOAT, UINT8)]
    results[1].shape = results[2].shape = ir.Shape([])
    return results


def _product(new: Replacement, a: ir.Value, b: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    if "Conv" not in new.node.op_type:
        return plus(new, new.add("MatMul", a, b), bias)
    settings: dict[str, Any] = {name: own.value for name, own in new.node.attributes.items()}
    return new.add("Conv", a, b, *filter(None, [bias]), **settings)


def _channels(new: Replacement) -> int:
    return 0 if "Conv" in new.node.op_type else -1


def _integer_product(new: Replacement) -> Sequence[ir.Value]:
    """Floats round a large sum, so it must be on its way to being one."""
    a, b, a_zero, b_zero = new.inputs(4)
    users = [node for node, _ in new.node.outputs[0].uses()]
    if new.node.outputs[0].is_graph_output() or any(
        n.op_type != "Cast" or n.attributes.get_int("to") != FLOAT for n in users
    ):
        raise Unfit("its integers are wanted exactly")
    y = _product(
        new, _dequantised(new, a, None, a_zero), _dequantised(new, b, None, b_zero, _channels(new))
    )
    for user in users:
        user.op_type = "Identity"
        user.attributes.clear()
    return [new.add("Mul", y, new.constant(_BYTE**2, "f"))]


def _scaled_product(new: Replacement) -> Sequence[ir.Value]:
    if new.node.op_type == "DynamicQuantizeMatMul":
        a, b, b_scale, b_zero, bias = new.inputs(5)
        codes, scale, zero = _at_run_time(new, a)
        a = new.add("Mul", new.add("Sub", codes, zero), scale)
    else:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = new.inputs(7)
        a = _dequantised(new, a, a_scale, a_zero)
    return [_product(new, a, _dequantised(new, b, b_scale, b_zero, -1), bias)]


def _linear_product(new: Replacement) -> Sequence[ir.Value]:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero, bias = new.inputs(9)
    if bias is not None:
        bias = new.add("Mul", _floats(new, bias), new.add("Mul", a_scale, b_scale))
    factors = (
        _dequantised(new, a, a_scale, a_zero),
        _dequantised(new, b, b_scale, b_zero, _channels(new)),
    )
    return [_quantised(new, _product(new, *factors, bias), scale, zero)]


def _linear(count: int, new: Replacement) -> Sequence[ir.Value]:
    """An ordinary operator of `count` inputs, each with its scale and zero point."""
    *given, scale, zero = new.inputs(3 * count + 2)
    if new.attribute("channels_last") or zero is None:
        raise Unfit("its channels are last, or its type is not stated")
    operands = [_dequantised(new, *given[n : n + 3]) for n in range(0, len(given), 3)]
    settings = {n: own.value for n, own in new.node.attributes.items() if n != "channels_last"}
    y = new.add(new.node.op_type.removeprefix("QLinear"), *operands, **settings)
    return [_quantised(new, y, scale, zero)]


def _packed_product(new: Replacement) -> Sequence[ir.Value]:
    """Each column is blocks of 4 or 8 bits, the low ones first, with a scale for each block."""
    a, codes, scales, zeros, order, bias = new.inputs(6)
    depth, columns, bits, block = map(new.attribute, ("K", "N", "bits", "block_size"))
    tensors, bits, blocks = (
        list(map(_constant, (codes, scales, zeros))),
        bits or 4,
        -(-depth // block),
    )
    if order is not None or bits not in (2, 4, 8) or tensors.count(None) != (zeros is None):
        raise Unfit("its weights are reordered, or are not constant")

    def unpacked(packed: Array) -> Array:
        parts = packed.reshape(columns, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.asarray(parts & (1 << bits) - 1).reshape(columns, -1)

    def restore(codes: Array, scales: Array, zeros: Array | None) -> Array:
        if zeros is None:
            zeros = np.array(1 << bits - 1)
        else:
            zeros = (unpacked(zeros) if zeros.dtype == np.uint8 else zeros.reshape(columns, -1))[
                :, :blocks
            ]
        return _restored(1, block, unpacked(codes)[:, :depth], scales.reshape(columns, -1), zeros).T

    return [_product(new, a, new.weight(restore, tensors, scales.dtype, (depth, columns)), bias)]


RULES: dict[tuple[str, str], Rule] = {
    **{(domain, "QuantizeLinear"): _quantise for domain in ("", MICROSOFT)},
    **{(domain, "DequantizeLinear"): _dequantise for domain in ("", MICROSOFT)},
    ("", "DynamicQuantizeLinear"): _quantise_at_run_time,
    **{("", f"{name}Integer"): _integer_product for name in ("MatMul", "Conv")},
    **{("", f"QLinear{name}"): _linear_product for name in ("MatMul", "Conv")},
    **{(MICROSOFT, n): _scaled_product for n in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")},
    **{(MICROSOFT, f"QLinear{name}"): partial(_linear, 2) for name in ("Add", "Mul")},
    **{
        (MICROSOFT, f"QLinear{name}"): partial(_linear, 1)
        for name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
    },
    (MICROSOFT, "MatMulNBits"): _packed_product,
}
