"""Products, convolutions, recurrences, and whole layers that keep their first axis apart."""

import math
import string
from typing import Any

import numpy as np

from asynctrt.graph.analysis.operators.call import Call, broadcast, require, rule
from asynctrt.graph.analysis.operators.movement import transposed
from asynctrt.graph.analysis.symbols import (
    MOST_CELLS,
    Lost,
    Symbols,
    TooLarge,
    check_size,
    salt,
    stir,
)
from asynctrt.spec import Array

_MOST_PRODUCTS = 64 * MOST_CELLS
_ONE = np.uint64(1)


def _factors(call: Call, x: Symbols) -> Array:
    """Hashes to multiply and sum. A zero drops its term, where it is a mask's and a true zero."""
    drops = call.simplifies and x.varies and x.dtype.kind not in "iu"
    return np.where(drops & (x.cells == 0), np.uint64(0), stir(x.cells + _ONE) | _ONE)


def _summed(call: Call, sums: Array) -> Array:
    return np.where(sums == 0, np.uint64(0), call.symbol(sums))


def _operands(call: Call) -> tuple[Symbols, Symbols, list[Array]]:
    """The two that are multiplied, and a hash of each other input: a bias, scale or zero point."""
    second = 3 if call.step.operator.startswith("QLinear") else 1
    rest = [t.whole() for n, t in enumerate(call.inputs) if t is not None and n not in (0, second)]
    return call.x, call.inputs[second], rest


@rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(call: Call) -> Symbols:
    a, b, rest = _operands(call)
    product = _product(
        call, a if a.rank > 1 else a.reshaped([1, *a.shape]), b if b.rank > 1 else _column(b)
    )
    *batch, rows, columns = product.shape
    product = product.reshaped([*batch, *[rows][: a.rank - 1], *[columns][: b.rank - 1]])
    dtype = np.int32 if call.step.operator == "MatMulInteger" else None
    return product.having(
        product.shape, call.symbol(product.cells, *rest) if rest else product.cells, dtype
    )


def _column(vector: Symbols) -> Symbols:
    return vector.reshaped([*vector.shape, 1])


def _product(call: Call, a: Symbols, b: Symbols) -> Symbols:
    require(a.shape[-1] == b.shape[-2], a, b)
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    left, right = _factors(call, a), _factors(call, b)
    if left.shape[-1] == right.shape[-2] == 1:
        left = left * np.uint64(a.shape[-1])
    elif left.shape[-1] == 1:
        right = right.sum(-2, keepdims=True)
    elif right.shape[-2] == 1:
        left = left.sum(-1, keepdims=True)
    stored = (*broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    check_size(stored)
    if math.prod(stored) * left.shape[-1] > _MOST_PRODUCTS:
        raise TooLarge("its tensors are too large to follow")
    return a.having(shape, _summed(call, left @ right))


@rule("Gemm")
def _gemm(call: Call) -> Symbols:
    a, b = (
        transposed(tensor, [1, 0] if call.attribute(flag) else [0, 1])
        for tensor, flag in zip(call.inputs, ("transA", "transB"), strict=False)
    )
    product, bias = _product(call, a, b), call.input(2)
    if bias is None:
        return product
    require(broadcast(product.shape, bias.shape) == product.shape, product, bias)
    return product.having(product.shape, call.symbol(product.cells, bias.cells))


@rule("Einsum")
def _einsum(call: Call) -> Symbols:
    equation = call.attribute("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms, widest = [], 0
    for term, tensor in zip(left.split(","), call.given, strict=True):
        widest = max(widest, count := tensor.rank - len(term.replace("...", "")))
        terms.append(term.replace("...", spare[:count][::-1]))
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = result.replace("...", spare[:widest][::-1])
    lengths: dict[str, int] = {}
    stored: dict[str, int] = {}
    for term, tensor in zip(terms, call.given, strict=True):
        for letter, length, own in zip(term, tensor.shape, tensor.cells.shape, strict=True):
            (lengths[letter],) = broadcast([lengths.get(letter, 1)], [length])
            stored[letter] = max(stored.get(letter, 1), own)
    check_size(stored.values())
    operands = [
        np.broadcast_to(_factors(call, tensor), [stored[letter] for letter in term])
        for term, tensor in zip(terms, call.given, strict=True)
    ]
    alike = math.prod(n for c, n in lengths.items() if c not in result and stored[c] == 1)
    sums = np.asarray(np.einsum(f"{','.join(terms)}->{result}", *operands) * np.uint64(alike))
    return call.x.having([lengths[letter] for letter in result], _summed(call, sums))


@rule("Conv ConvInteger QLinearConv")
def _convolution(call: Call) -> Symbols:
    x, kernel, rest = _operands(call)
    require(x.rank == kernel.rank and x.shape[1] == kernel.shape[1] * call.attribute("group", 1), x)
    ((shape, dtype),) = call.inferred()
    sums = _windows(call, x.total([1], _factors(call, x)), shape, kernel.shape[2:])
    # A kernel that is computed from the data may hold a filter for each row.
    filters = kernel.total(range(1, kernel.rank)).swapaxes(0, 1)
    if kernel.varies and call.attribute("group", 1) > 1:
        raise Lost("its groups may be the rows")
    return x.having(shape, call.symbol(sums, filters, *rest), dtype)


@rule("MaxPool AveragePool LpPool")
def _pool(call: Call) -> list[Symbols]:
    x, outputs = call.x, call.inferred()
    terms = stir(x.cells + _ONE) | _ONE
    cells = call.symbol(_windows(call, terms, outputs[0][0], call.attribute("kernel_shape")))
    return [x.having(shape, cells, dtype) for shape, dtype in outputs]


def _windows(call: Call, terms: Array, shape: tuple[int, ...], kernel: Any) -> Array:
    """For each place in the output, a sum over its window. What lies outside adds nothing."""
    x, count = call.x, len(kernel)
    require(min(shape[2:]) > 0 or 0 in x.shape, x)
    strides, dilations = (call.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads, padding = call.attribute("pads", [0] * count), call.attribute("auto_pad", "NOTSET")
    for axis, size, stride, dilation, before in zip(
        range(2, x.rank), kernel, strides, dilations, pads, strict=False
    ):
        if size > 1 and not call.simplifies:  # Only padding calls for the detail.
            terms = x.total([axis], terms)
        elif terms.shape[axis] == x.shape[axis]:
            length, reach = x.shape[axis], (size - 1) * dilation + 1
            if padding.startswith("SAME"):
                spare = max((shape[axis] - 1) * stride + reach - length, 0)
                before = spare // 2 if padding == "SAME_UPPER" else spare - spare // 2
            starts = np.arange(shape[axis]) * stride - before
            table, sums = np.insert(terms, length, 0, axis), np.zeros((), np.uint64)
            for tap in range(0, reach, dilation):
                inside = (starts + tap >= 0) & (starts + tap < length)
                taken = table.take(np.where(inside, starts + tap, length), axis)
                sums = sums + taken * (salt(axis, tap) | _ONE)
            terms = sums
    return terms


@rule("LSTM GRU RNN")
def _recurrence(call: Call) -> list[Symbols]:
    """The work is done with the steps first and the rows second, as in the default layout."""
    is_turned = call.attribute("layout", 0)
    order = [1, 0, 2] if is_turned else [0, 1, 2]
    x, (directions, _, width) = transposed(call.x, order), call.given[2].shape
    steps, rows, _ = x.shape
    fixed = [t.whole() for t in map(call.input, (1, 2, 3, 7)) if t is not None]
    for state in filter(None, map(call.input, (5, 6))):
        require((state := transposed(state, order)).shape == (directions, rows, width), x, state)
        fixed.append(state.total([0, 2]))
    if (lengths := call.input(4)) is not None:
        require(lengths.shape == (rows,), x, lengths)
        fixed.append(lengths.cells.reshape(1, -1, 1))
    each = x.having((steps, rows, 1), x.total([2]))
    so_far = everything = each.total([0])
    if call.attribute("direction", "forward") == "forward" and each.cells.shape[0] == steps:
        so_far = np.cumsum(each.cells, 0)
    y = x.having((steps, directions, rows, width), call.symbol(so_far, *fixed)[:, None])
    last = x.having((directions, rows, width), call.symbol(everything, *fixed))
    last = transposed(last, order)
    return [transposed(y, [2, 0, 1, 3]) if is_turned else y, last, last]


@rule("ConvTranspose GlobalAveragePool GlobalMaxPool GlobalLpPool DepthToSpace SpaceToDepth")
@rule("GridSample AffineGrid Col2Im STFT Attention RotaryEmbedding")
@rule("ai.onnx.ml.LinearClassifier ai.onnx.ml.LinearRegressor ai.onnx.ml.TreeEnsemble")
@rule("ai.onnx.ml.TreeEnsembleClassifier ai.onnx.ml.TreeEnsembleRegressor")
def _by_first_axis(call: Call) -> list[Symbols]:
    return _row_by_row(call, call.inferred())


@rule("ai.onnx.ml.Normalizer ai.onnx.ml.Scaler ai.onnx.ml.Imputer ai.onnx.ml.Binarizer")
def _by_first_axis_in_place(call: Call) -> list[Symbols]:
    return _row_by_row(call, [(call.x.shape, np.dtype(np.float32))])


def _row_by_row(call: Call, outputs: list[tuple[tuple[int, ...], Any]]) -> list[Symbols]:
    """Each row of an output comes from that row of the inputs, in a way that is not followed."""
    rows, parts = call.x.shape[:1], []
    for tensor in call.given:
        each = tensor.total(range(1, tensor.rank)).reshape(-1)
        is_by_row = each.size == 1 or (tensor.varies and tensor.shape[:1] == rows)
        parts.append(each if tensor.rank > 1 and is_by_row else tensor.whole())
    if call.x.rank < 2 or any(shape[:1] != rows for shape, _ in outputs):
        raise Lost("its rows cannot be told")
    cells = call.symbol(*parts)
    return [
        call.x.having(shape, cells.reshape(-1, *(1,) * (len(shape) - 1)), dtype)
        for shape, dtype in outputs
    ]
