"""What is known of some values: their least, their greatest, and whether one may be NaN.

Arithmetic on finite values is taken not to overflow.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from asynctrt.graph.analysis.sizes import FUNCTIONS

_FINITE = 1e100  # This stands for any finite number.


class Span(NamedTuple):
    low: float = -_FINITE
    high: float = _FINITE
    may_be_nan: bool = False

    @property
    def number(self) -> float | None:
        """The one value, if there is only one."""
        is_one = self.low == self.high and not self.may_be_nan and abs(self.low) != _FINITE
        return self.low if is_one else None

    @property
    def is_finite(self) -> bool:
        return not self.may_be_nan and math.isfinite(self.low) and math.isfinite(self.high)

    def finite(self) -> "Span":
        return Span(max(min(self.low, _FINITE), -_FINITE), min(max(self.high, -_FINITE), _FINITE))


ANY, WILD, TRUTH = Span(), Span(-math.inf, math.inf, True), Span(0, 1)
POSITIVE = Span(0, _FINITE)

_RISING = {"Relu", "Floor", "Ceil", "Round", "Sign", "Tanh", "Exp", "Log", "Sqrt", "Identity"}
_BY_CORNERS = {*_RISING, "Add", "Sub", "Mul", "Neg", "Min", "Max", "Not", "And", "Or"}
_BY_CORNERS |= {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_UNIT = dict.fromkeys(["Sigmoid", "HardSigmoid"], TRUTH)
_UNIT |= dict.fromkeys(["Sin", "Cos", "Erf", "Softsign"], Span(-1, 1))
_KEEP_ZERO = {"Gelu", "Erf", "Sin", "Sinh", "Tan", "Asin", "Asinh", "Atan", "Atanh", "Softsign"}
_KEEP_ZERO |= {"Elu", "Selu", "Celu", "LeakyRelu", "PRelu", "HardSwish", "Mish", "Swish"}
_PARTIAL = {"Acos", "Asin", "Acosh", "Atanh", "Mod", "Sinh", "Cosh", "Softplus"}  # Or unbounded.
_LARGEST_EXPONENT = 11  # Past this, float16 overflows.


def exactly(number: float) -> Span:
    return WILD if math.isnan(number) else Span(number, number)


def hull(*spans: Span) -> Span:
    lows, highs, nans = zip(*spans, strict=True)
    return Span(min(lows), max(highs), any(nans))


def like(span: Span, *sources: Span) -> Span:
    """`span`, for something that is computed from the sources, unless one is not finite."""
    return span if all(source.is_finite for source in sources) else WILD


def of_function(function: str, spans: Sequence[Span], dtype: np.dtype[Any]) -> Span:
    """That of an elementwise operator's results."""
    numbers = [span.number for span in spans]
    if function == "Where":
        return hull(*spans[1:]) if numbers[0] is None else spans[1 if numbers[0] else 2]
    if function == "IsNaN":
        return TRUTH if spans[0].may_be_nan else exactly(0)
    if function in FUNCTIONS and None not in numbers:
        return rounded(exactly(float(_on(FUNCTIONS[function], numbers))), dtype)
    if any(span.may_be_nan for span in spans):
        return TRUTH if dtype.kind == "b" else WILD
    return rounded(_of_numbers(function, spans, dtype), dtype)


def rounded(span: Span, dtype: np.dtype[Any]) -> Span:
    """After a cast to this type."""
    if dtype.kind == "b":
        is_true = span.low > 0 or span.high < 0
        return exactly(is_true) if is_true or span.number == 0 else TRUTH
    if dtype.kind in "iu":
        low, high, most = np.trunc(span.low), np.trunc(span.high), np.iinfo(dtype)
        fits = not span.may_be_nan and most.min <= low and high <= most.max
        return Span(float(low), float(high)) if fits else Span(float(most.min), float(most.max))
    if span.number is None:
        return span
    with np.errstate(all="ignore"):
        return exactly(float(np.float64(span.low).astype(dtype)))


def _of_numbers(function: str, spans: Sequence[Span], dtype: np.dtype[Any]) -> Span:
    x, last = spans[0], spans[-1]
    if function == "Equal":
        return exactly(0) if x.high < last.low or last.high < x.low else TRUTH
    if function == "Abs" or (function == "Pow" and last.number == 2):
        return Span(0, max(-x.low, x.high) if function == "Abs" else like(POSITIVE, x).high)
    if function == "Pow":
        exponent = last.number or 0
        is_defined = x.low > 0 or (exponent > 0 and (x.low >= 0 or float(exponent).is_integer()))
        return like(POSITIVE if x.low >= 0 else ANY, x) if is_defined and exponent else WILD
    if function in ("Div", "Reciprocal"):
        return WILD if last.low <= 0 <= last.high else _by_corners(function, spans)
    if function == "Mul" and not (x.is_finite and last.is_finite):
        finite = x if x.is_finite else last
        return WILD if finite.low <= 0 <= finite.high else _by_corners(function, spans)
    if function in _BY_CORNERS:
        found = _by_corners(function, spans)
        overflows = function == "Exp" and x.high > _LARGEST_EXPONENT
        return found._replace(high=math.inf) if overflows else found
    if function in _KEEP_ZERO and x.number == 0:
        return x
    if function in _PARTIAL and dtype.kind not in "iu":
        return like(POSITIVE, x) if function == "Softplus" else WILD
    return like(_UNIT.get(function, ANY), *spans)


def _by_corners(function: str, spans: Sequence[Span]) -> Span:
    corners = list(itertools.product(*((span.low, span.high) for span in spans)))
    values = [float(_on(FUNCTIONS[function], corner)) for corner in corners]
    if any(map(math.isnan, values)):
        return WILD
    is_bounded = all(span.is_finite for span in spans) and function != "Log"
    low, high = (
        end if math.isinf(end) and not is_bounded else max(min(end, _FINITE), -_FINITE)
        for end in (min(values), max(values))
    )
    return Span(low, high)


def _on(function: Callable[..., Any], numbers: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return function(*map(np.float64, numbers))
