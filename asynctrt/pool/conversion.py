"""Converting a host input to the model's dtype, or saying why that cannot be done."""

from asynctrt.errors import InputError
from asynctrt.memory.dtypes import cast, is_float
from asynctrt.spec import Array, TensorSpec


def check_kind(spec: TensorSpec, array: Array) -> None:
    """Refuse a dtype that could not be converted whatever the values."""
    if array.dtype.kind in "biu" or (is_float(array.dtype) and is_float(spec.dtype)):
        return
    allowed = "floats, integers or bools" if is_float(spec.dtype) else "integers or bools"
    raise InputError(
        f"input {spec.name!r}: got dtype {array.dtype}, but the model takes {spec.dtype}; "
        f"pass {allowed}"
    )


def convert(spec: TensorSpec, array: Array) -> Array:
    """A contiguous copy in the model's dtype. The array must have passed `check_kind`."""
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
