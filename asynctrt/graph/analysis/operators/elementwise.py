"""Operators whose every element comes from the same element of each input."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from asynctrt.graph.analysis.operators.call import Call, broadcast, rule
from asynctrt.graph.analysis.symbols import (
    Misfit,
    Symbols,
    compact,
    hidden,
    hide,
    known,
    number_cells,
)
from asynctrt.spec import Array


def _each(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda *numbers: functools.reduce(function, numbers)


_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "IsNaN": np.isnan,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.round,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Min": _each(np.minimum),
    "Max": _each(np.maximum),
    "Sum": _each(np.add),
    "Where": np.where,
}
_OTHERS = """
    Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Clip
    Cos Cosh Elu Erf Gelu HardSigmoid HardSwish IsInf LeakyRelu Mean Mish Mod PRelu Selu Shrink
    Sigmoid Sin Sinh Softplus Softsign Swish Tan ThresholdedRelu
"""
# For each operator, the operand that decides the result whatever the other is.
_ABSORBING = {"Mul": 0.0, "And": 0.0, "Or": 1.0}


@rule(" ".join([*_TESTS, *_ARITHMETIC, _OTHERS]))
def _elementwise(call: Call) -> Symbols:
    operator, tensors = call.step.operator, call.given
    shape = broadcast(*(tensor.shape for tensor in tensors))
    is_test = operator in _TESTS or operator == "IsInf"
    dtype = np.dtype(bool) if is_test else tensors[operator == "Where"].dtype
    operands = [tensor.ranked(len(shape)) for tensor in tensors]
    cells = call.symbol(*operands)
    if call.simplifies:
        cells = _simplified(operator, tensors, operands, cells)
    are_known = [known(operand) for operand in operands]
    if all(mask.any() for mask in are_known):
        numbers = _computed(call, dtype, [operand.view(np.float64) for operand in operands])
        if numbers is not None:
            where = functools.reduce(np.logical_and, are_known)
            cells = compact(np.where(where, number_cells(_rounded(numbers, dtype)), cells))
    return call.x.having(shape, cells, dtype)


def _computed(call: Call, dtype: np.dtype[Any], numbers: list[Array]) -> Array | None:
    operator = call.step.operator
    if operator in ("Div", "Mod") and dtype.kind in "iu" and (numbers[1] == 0).any():
        raise Misfit("it divides an integer by zero")
    function = _TESTS.get(operator) or _ARITHMETIC.get(operator)
    if operator == "Mod":
        function = np.fmod if call.attribute("fmod") else np.mod
    elif operator == "Clip":
        rest = iter(numbers[1:])
        low, high = (
            call.attribute(name, end) if call.input(index) is None else next(rest)
            for index, name, end in ((1, "min", -np.inf), (2, "max", np.inf))
        )
        return np.asarray(np.clip(numbers[0], low, high))
    return None if function is None else np.asarray(function(*numbers))


def _simplified(
    operator: str, tensors: list[Symbols], operands: list[Array], cells: Array
) -> Array:
    if operator == "Where":
        condition, yes, no = operands
        return np.where(known(condition), np.where(condition != 0, yes, no), cells)
    if operator in _ABSORBING:
        result = number_cells(_ABSORBING[operator])
        for tensor, operand in zip(tensors, operands, strict=True):
            if tensor.varies or operand.size > 1:  # A refit could change a single constant.
                cells = np.where(operand == result, result, cells)
    elif operator == "Add":
        return hide(cells, hidden(operands[0]) | hidden(operands[1]))
    elif operator == "Max":
        return hide(cells, functools.reduce(np.logical_and, map(hidden, operands)))
    return cells


def _rounded(numbers: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu":
        return np.asarray(np.trunc(numbers))
    return np.asarray(numbers != 0) if dtype.kind == "b" else numbers.astype(dtype)


@rule("Cast CastLike")
def _cast(call: Call) -> Symbols:
    x, like = call.x, call.input(1)
    dtype = ir.DataType(call.attribute("to")).numpy() if like is None else like.dtype
    if dtype.kind == "O":
        return x.having(x.shape, call.symbol(x.cells), dtype)
    numbers = number_cells(_rounded(x.cells.view(np.float64), dtype))
    return x.having(x.shape, np.where(known(x.cells), numbers, x.cells), dtype)


@rule("Identity")
def _identity(call: Call) -> Symbols:
    return call.x


@rule("Dropout")
def _dropout(call: Call) -> list[Symbols]:
    return [call.x, call.x.having(call.x.shape, call.symbol(call.x.cells), bool)]


@rule("QuantizeLinear DequantizeLinear")
def _quantise(call: Call) -> Symbols:
    x, operands = call.x, []
    for tensor in call.given[1:]:
        if tensor.rank == 1 < x.rank:
            after = x.rank - 1 - x.axis(call.attribute("axis", 1))
            operands.append(tensor.cells.reshape(-1, *(1,) * after))
        else:
            operands.append(tensor.cells if tensor.shape == x.shape else tensor.whole())
    return x.having(x.shape, call.symbol(x.cells, *operands), call.inferred()[0][1])
