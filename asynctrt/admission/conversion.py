"""Converting a host input to the model's dtype, or saying why that cannot be done."""

import copy
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory.dtypes import DType, cast, integer_limits, is_float
from asynctrt.spec import Array, TensorSpec, is_boxed

STRIDED_COST = 8  # Roughly how much slower numpy copies a strided array than a contiguous one.


def copy_cost(sources: Iterable[object]) -> int:
    """The host's work in copying those that are arrays, in bytes of a contiguous copy."""
    cost = 0
    for array in sources:
        if isinstance(array, np.ndarray):
            cost += array.nbytes if array.flags.c_contiguous else array.nbytes * STRIDED_COST
    return cost


def check_kind(spec: TensorSpec, array: Array) -> None:
    """Refuse a dtype that could not be converted whatever the values."""
    if array.dtype.kind in "biu" or (is_float(array.dtype) and is_float(spec.dtype)):
        return
    allowed = "floats, integers or bools" if is_float(spec.dtype) else "integers or bools"
    raise InputError(
        f"input {spec.name!r}: got dtype {array.dtype}, but the model takes {spec.dtype}; "
        f"pass {allowed}"
    )


def as_objects(spec: TensorSpec, value: object) -> Array:
    """A new array of `str`; or for a sequence, a map or an optional value, one that holds it."""
    if is_boxed(spec.dtype):
        box = np.empty((), spec.dtype)
        box[()] = copy.deepcopy(value)
        return box
    texts = np.array(value, object)
    for place, text in np.ndenumerate(texts):
        if not isinstance(text, str | bytes):
            raise InputError(f"it takes str or bytes, not {type(text).__name__}")
        try:
            texts[place] = text.decode() if isinstance(text, bytes) else str(text)
        except UnicodeDecodeError as error:
            raise InputError(f"ONNX's text is UTF-8, and this is not: {error}") from None
    return texts


def check_values(spec: TensorSpec, array: Array) -> None:
    """After `check_kind`: refuse a value that the model's dtype would change beyond rounding."""
    if not _surely_fits(array, spec.dtype):
        convert(spec, array)


def convert(spec: TensorSpec, array: Array) -> Array:
    """After `check_kind`: a contiguous copy in the model's dtype."""
    if array.dtype == spec.dtype:
        return array.copy()
    converted, lost = cast(array, spec.dtype)
    if lost is not None:
        verb = "overflows" if is_float(array.dtype) else "cannot be held exactly in"
        raise InputError(
            f"input {spec.name!r}: the {array.dtype.name} value {lost} {verb} the model's "
            f"{spec.dtype}; rescale it, or convert it yourself"
        )
    return converted


def convert_into(target: Array, array: Array) -> None:
    """After `check_values`."""
    with np.errstate(all="ignore"):
        # ml-dtypes' floats do not all cast to one another, but each widens exactly.
        is_foreign = array.dtype.kind == "V" and array.dtype != target.dtype
        target[...] = array.astype(np.float32) if is_foreign else array


def _surely_fits(array: Array, dtype: DType) -> bool:
    """Judged by the dtypes, or by the least and greatest value. That is quicker than a cast."""
    source = array.dtype
    if source == dtype or not array.size or source.kind == "V":
        return source == dtype or not array.size
    if not is_float(dtype):
        low, high = integer_limits(dtype)
    else:
        info = ml_dtypes.finfo(dtype)
        high = int(info.max) if source.kind == "f" else 2 ** (info.nmant + 1)
        low = -high
    if source.kind != "f" and low <= integer_limits(source)[0] <= integer_limits(source)[1] <= high:
        return True
    return bool(low <= array.min().item() and array.max().item() <= high)
