"""Checking the arguments of `open_pool`, before anything is loaded."""

import operator
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from asynctrt.backends.protocol import ShapeRange
from asynctrt.errors import InputError

ShapesOption: TypeAlias = Mapping[str, Sequence[Sequence[int]]]

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i)?)?b", re.IGNORECASE | re.ASCII)


def check_device(device: object) -> str:
    if isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        return device
    raise InputError(f"device must be 'auto', 'cpu', 'cuda' or one such as 'cuda:1': {device!r}")


def check_count(name: str, value: Any, *, least: int = 1) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be None or an integer of at least {least}, not {value!r}")
    return operator.index(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def check_size(name: str, value: Any) -> int | None:
    """A number of bytes, or text such as "2 GiB" or "500MB"."""
    size = value
    if isinstance(value, str) and (found := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = found.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    elif isinstance(value, float) and value.is_integer():
        size = int(value)
    if size is not None and (isinstance(size, bool) or not hasattr(size, "__index__") or size < 1):
        raise InputError(f"{name} must be a number of bytes, or text such as '2 GiB': {value!r}")
    return None if size is None else operator.index(size)


def check_shapes(shapes: object) -> dict[str, ShapeRange]:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must map each input's name to (min, max), not {shapes!r}")
    return {name: _check_range(name, given) for name, given in shapes.items()}


def _check_range(name: str, given: Any) -> ShapeRange:
    try:
        low, *middle, high = (tuple(map(operator.index, shape)) for shape in given)
        opt = middle.pop() if middle else None
        axes = zip(low, high if opt is None else opt, high, strict=True)
        valid = not middle and all(0 <= a <= b <= c for a, b, c in axes)
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise InputError(
            f"shapes[{name!r}] is {given!r}; it must be (min, max) or (min, opt, max): whole "
            "shapes of one rank, with 0 <= min <= opt <= max on each axis"
        )
    return ShapeRange(low, opt, high)
