"""Checking the arguments of `open_pool` and `build`, before anything is loaded."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

from asynctrt.admission.checking import as_float
from asynctrt.backends.cache import DEFAULT_LIMIT, default_folder
from asynctrt.backends.options import Options, ShapeRange
from asynctrt.errors import InputError
from asynctrt.spec import Buckets

ShapesOption: TypeAlias = Mapping[str, Sequence[Sequence[int]]]
ProfilesOption: TypeAlias = Sequence[ShapesOption]
PluginsOption: TypeAlias = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]
CacheOption: TypeAlias = bool | str | os.PathLike[str]

CACHE_VARIABLE = "ASYNCTRT_CACHE"
CACHE_LIMIT_VARIABLE = "ASYNCTRT_CACHE_LIMIT"

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i)?)?b", re.IGNORECASE | re.ASCII)


def check_options(
    *,
    device: object,
    max_batch: object,
    shapes: object,
    profiles: object,
    precision: object,
    refittable: object,
    workspace: object,
    plugins: object,
    cache: object,
    streams: object = None,
    graphs: object = True,
    memory_limit: object = None,
    buckets: object = None,
    allow_engine_code: object = False,
) -> Options:
    if precision not in (None, "fp16"):
        raise InputError(f"precision must be 'fp16', or None for the model's own: {precision!r}")
    limit = os.environ.get(CACHE_LIMIT_VARIABLE, "").strip() or f"{DEFAULT_LIMIT}"
    return Options(
        device=check_device(device),
        streams=check_count("streams", streams),
        max_batch=check_count("max_batch", max_batch),
        profiles=_check_profiles(shapes, profiles),
        buckets=_check_buckets(buckets),
        graphs=check_flag("graphs", graphs),
        memory_limit=check_size("memory_limit", memory_limit),
        precision=None if precision is None else str(precision),
        refittable=check_flag("refittable", refittable),
        workspace=check_size("workspace", workspace),
        plugins=_check_plugins(plugins),
        allow_engine_code=check_flag("allow_engine_code", allow_engine_code),
        cache=check_cache(cache),
        cache_limit=check_size(CACHE_LIMIT_VARIABLE, in_bytes(limit)) or 0,
    )


def check_device(device: object) -> str:
    if isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        return device
    raise InputError(f"device must be 'auto', 'cpu', 'cuda' or one such as 'cuda:1': {device!r}")


def check_devices(given: object) -> list[str]:
    if not isinstance(given, list | tuple):
        return [check_device(given)]
    devices = [check_device(device) for device in given]
    if not devices or (len(devices) > 1 and not all(d.startswith("cuda") for d in devices)):
        raise InputError(f"a list for device must name GPUs, as ['cuda:0', 'cuda:1']: {given!r}")
    return devices


def check_seconds(name: str, value: Any, *, zero: bool = False) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (as_float(value) > 0 or (zero and not value))
    ):
        raise InputError(f"{name} must be None or a positive number of seconds, not {value!r}")
    return as_float(value)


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


def in_bytes(size: str | None) -> str | None:
    """In a variable or a flag, bare digits are bytes."""
    return f"{size}B" if size and size.isdigit() else size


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


def check_cache(cache: object) -> Path | None:
    """The cache's folder, or None if it is off."""
    if cache is True:
        cache = os.environ.get(CACHE_VARIABLE, "").strip()
        if cache.lower() in ("off", "0", "false", "no"):
            return None
        if cache.lower() in ("", "on", "1", "true", "yes"):
            try:
                return default_folder()
            except RuntimeError:  # This user has no home.
                return None
    if cache is False:
        return None
    if not isinstance(cache, str | os.PathLike) or not os.fspath(cache):
        raise InputError(f"cache must be True, False or a folder, not {cache!r}")
    return Path(os.path.expanduser(cache))


def _check_plugins(plugins: Any) -> tuple[Path, ...]:
    try:
        single = isinstance(plugins, str | os.PathLike)
        return tuple(Path(path).absolute() for path in ([plugins] if single else plugins))
    except TypeError:
        raise InputError(f"plugins must be the paths of libraries, not {plugins!r}") from None


def _check_buckets(buckets: Any) -> Buckets | None:
    if buckets is None:
        return None
    try:
        lengths = tuple(sorted(set(map(operator.index, buckets.lengths))))
        axis, pad = operator.index(buckets.axis), dict(buckets.pad)
        trim = None
        if buckets.trim is not None:
            trim = {
                name: tuple(map(operator.index, axes if isinstance(axes, Iterable) else [axes]))
                for name, axes in buckets.trim.items()
            }
        if lengths[0] > 0 and axis >= 0 and pad and None not in pad.values():
            return Buckets(lengths, pad, axis, trim)
    except (AttributeError, IndexError, TypeError, ValueError):
        pass
    raise InputError(
        "buckets must be like Buckets(lengths=[32, 64], pad={'input_ids': 0}, axis=1), with "
        f"positive lengths and an axis after the first, not {buckets!r}"
    )


def _check_profiles(shapes: object, profiles: object) -> tuple[dict[str, ShapeRange], ...]:
    if profiles is None:
        return (_check_shapes(shapes),)
    if shapes is not None:
        raise InputError("pass shapes= for one profile, or profiles= for several, but not both")
    if not isinstance(profiles, Sequence) or not profiles:
        raise InputError(f"profiles must be a list of what shapes= takes, not {profiles!r}")
    return tuple(map(_check_shapes, profiles))


def _check_shapes(shapes: object) -> dict[str, ShapeRange]:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must map each input's name to (min, max), not {shapes!r}")
    return {name: check_range(name, given) for name, given in shapes.items()}


def check_range(name: str, given: Any) -> ShapeRange:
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
