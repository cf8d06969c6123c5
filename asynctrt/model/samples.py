"""Sample inputs for the checks at open, and judging whether two answers are the same."""

from typing import Any

import ml_dtypes
import numpy as np

from asynctrt.backends.protocol import Backend
from asynctrt.memory.dtypes import DType, integer_limits, is_float
from asynctrt.spec import Array, InputSpec, Shape

# With only the neighbours changed, the same kernels do the same arithmetic on a row.
_SAME_KERNEL_ULPS = 2
# At another position or shape, other kernels may round otherwise, and an engine may compute in
# fp16 whatever its outputs' type. These are shares of a row's largest value.
_OTHER_KERNEL_TOLERANCE = {"cpu": 1e-4, "cuda": 2e-2}
_OTHER_KERNEL_ULPS = 16


def sample(random: np.random.Generator, kind: str, spec: InputSpec, shape: Shape) -> Array:
    """The kinds are unit, large, negative, zeros, ones, wild and huge."""
    with np.errstate(over="ignore"):
        return np.asarray(_values(random, kind, spec.dtype, shape)).astype(spec.dtype, copy=False)


def tolerance(backend: Backend, dtype: DType, *, same_kernels: bool) -> float:
    ulp = float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) else 0.0
    if same_kernels or not ulp:
        return _SAME_KERNEL_ULPS * ulp
    return max(_OTHER_KERNEL_TOLERANCE[backend.device.partition(":")[0]], _OTHER_KERNEL_ULPS * ulp)


def agree(a: Array, b: Array, allowed: float, *, on_the_whole: bool = False) -> bool:
    """Whether each row is the same, to within a share of its largest finite value.

    `on_the_whole` compares a row's difference with the largest row, by their norms. A deep model
    can magnify other kernels' rounding at a few places, and neither answer is then the better one.
    """
    if a.shape != b.shape:
        return False
    if np.array_equal(a, b) or not is_float(a.dtype):
        return bool(np.array_equal(a, b))
    wide: Any = np.float64 if a.itemsize > 4 else np.float32
    a, b = (array.astype(wide, copy=False).reshape(len(array), -1) for array in (a, b))
    sizes = np.where(np.isfinite(b), np.abs(b), 0)
    scale: Any = sizes.max(axis=1, keepdims=True)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        if on_the_whole:
            errors, scale = (np.linalg.norm(x.astype(np.float64), axis=1) for x in (errors, sizes))
            scale = scale.max()  # A row of one number may be near zero by chance.
        return bool((errors <= allowed * scale).all())


def _values(random: np.random.Generator, kind: str, dtype: DType, shape: Shape) -> Array:
    if kind in ("zeros", "ones"):
        return np.full(shape, kind == "ones")
    if is_float(dtype):
        values = random.random(shape, np.float32)
        if kind == "wild":
            return np.where(values < 0.5, np.float32("nan"), values)
        if kind == "huge":
            scale: float = float(ml_dtypes.finfo(dtype).max) ** 0.9
            return np.where(values < 0.1, np.inf, values * scale)
        return (
            (values - 0.5) * 200 if kind == "large" else -values if kind == "negative" else values
        )
    low, high = integer_limits(dtype)
    if dtype.itemsize > 1:
        # Wide integers are often indices, and a kernel need not check its bounds.
        low, high = (0, 100) if kind == "wild" else (0, 1)
    return random.integers(low, high, shape, endpoint=True)
