"""The dtypes that a tensor may have, and converting values without changing what they mean."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from asynctrt.errors import InputError
from asynctrt.spec import Array

DType: TypeAlias = np.dtype[Any]

# Each dtype, and DLPack's code for its kind.
DLPACK_CODES: dict[DType, int] = {
    **{np.dtype(f"int{bits}"): 0 for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): 1 for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): 2 for bits in (16, 32, 64)},
    np.dtype(ml_dtypes.bfloat16): 4,
    np.dtype(np.bool_): 6,
    np.dtype(ml_dtypes.float8_e4m3fn): 10,
    np.dtype(ml_dtypes.float8_e5m2): 12,
}
BY_NAME = {dtype.name: dtype for dtype in DLPACK_CODES}


def as_dtype(given: Any) -> DType:
    try:
        dtype: DType | None = None if given is None else np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in DLPACK_CODES:
        raise unsupported(given)
    return BY_NAME[dtype.name]


def unsupported(dtype: object) -> InputError:
    return InputError(
        f"a tensor cannot have the dtype {dtype}; it must be one of {', '.join(BY_NAME)}, "
        "in the machine's byte order"
    )


def is_float(dtype: DType) -> bool:
    """ml-dtypes' floats do not have numpy's float kind."""
    return dtype.kind == "f" or dtype.name.startswith(("bfloat", "float"))


def integer_limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def cast(array: Array, dtype: DType) -> tuple[Array, object]:
    """A contiguous copy in `dtype`, and a value that it did not keep, or None.

    Floats may round, and may be cast only to floats.
    """
    with np.errstate(all="ignore"):
        # ml-dtypes' floats do not all cast to one another, but each widens exactly.
        source = array.astype(np.float32) if array.dtype.kind == "V" else array
        converted = source.astype(dtype, order="C")
        return converted, _lost(source, converted)


def as_element(value: Any, dtype: DType) -> Array:
    """A number as one element. Floats round; anything else that would change is refused."""
    number = np.asarray(value if isinstance(value, int | float | np.generic | np.ndarray) else None)
    if number.ndim or not (number.dtype.kind in "biu" or is_float(number.dtype)):
        raise InputError(f"a tensor is filled with one real number, not {value!r}")
    if is_float(dtype):
        element, lost = cast(number.astype(np.float64).reshape(1), dtype)
        if lost is None:
            return element.reshape(())
    elif float(number).is_integer():
        low, high = integer_limits(dtype)
        if low <= int(number) <= high:
            return np.array(int(number), dtype)
    raise InputError(f"{value!r} cannot be held in {dtype}")


def _lost(source: Array, converted: Array) -> object:
    if source.dtype.kind == "b" or not source.size:
        return None
    if not is_float(converted.dtype):
        low, high = integer_limits(converted.dtype)
        return next((n for n in (source.min(), source.max()) if not low <= int(n) <= high), None)
    wrong = ~np.isfinite(converted)
    if is_float(source.dtype):
        if not wrong.any():
            return None
        # float8_e4m3fn has no infinity, and turns one into NaN.
        wrong &= np.isfinite(source) | (np.isinf(source) & np.isnan(converted))
    else:
        wide = converted.astype(np.float64)
        # Casting back saturates on some processors, which would hide a value rounded upwards.
        wrong |= wide >= float(integer_limits(source.dtype)[1] + 1)
        wrong |= wide.astype(source.dtype) != source
    return source[wrong][0] if wrong.any() else None
