"""Checking the arguments of `open_pool` and `build`, before anything is loaded."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

from asynctrt.admission.checker import as_float
from asynctrt.backends.naming import AxisRange
from asynctrt.backends.options import Options, ShapeRange
from asynctrt.backends.steps import Chains, OnnxStep, Steps
from asynctrt.cache import DEFAULT_LIMIT, default_folder
from asynctrt.errors import InputError
from asynctrt.graph.source import Model
from asynctrt.planning.tuning import DEFAULT_MAX_BATCH
from asynctrt.spec import Buckets, State
from asynctrt.steps import BuiltIn, Pixels


class _ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


_Step: TypeAlias = BuiltIn | Model | _ModelProto
StepsOption: TypeAlias = Mapping[str, _Step | Sequence[_Step]]
ShapesOption: TypeAlias = Mapping[str, Sequence[Sequence[int]]]
ProfilesOption: TypeAlias = Sequence[ShapesOption]
AxesOption: TypeAlias = Mapping[str, Sequence[int]]
BatchAxesOption: TypeAlias = Mapping[str, int | None]
BucketsOption: TypeAlias = Buckets | Literal[False] | None
PluginsOption: TypeAlias = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]
CacheOption: TypeAlias = bool | str | os.PathLike[str]

CACHE_VARIABLE = "ASYNCTRT_CACHE"
CACHE_LIMIT_VARIABLE = "ASYNCTRT_CACHE_LIMIT"
SHAPE_MEMORY_VARIABLE = "ASYNCTRT_SHAPE_MEMORY_LIMIT"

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
    axes: object = None,
    batch_axes: object = None,
    buckets: object = None,
    batching: object = None,
    allow_engine_code: object = False,
    state: object = None,
    max_sequences: object = None,
    before: object = None,
    after: object = None,
) -> Options:
    if precision not in (None, "fp16"):
        raise InputError(f"precision must be 'fp16', or None for the model's own: {precision!r}")
    if state is None and max_sequences is not None:
        raise InputError("max_sequences= needs state=, which links the model's outputs to inputs")
    checked = _check_state(state)
    return Options(
        steps=check_steps(before, after),
        state=checked,
        max_sequences=check_count("max_sequences", max_sequences),
        # The usual step is far shorter than the longest, by which the batch would be cut down.
        fewest_rows=DEFAULT_MAX_BATCH if checked and checked.mask else 1,
        device=check_device(device),
        streams=check_count("streams", streams),
        max_batch=check_count("max_batch", max_batch),
        profiles=_check_profiles(shapes, profiles),
        axes=check_axes(axes),
        batch_axes=_check_batch_axes(batch_axes),
        buckets=check_buckets(buckets),
        frees_rows=batching is not False,
        tunes=batching is not False,
        adds_profiles=profiles is None,
        graphs=check_flag("graphs", graphs),
        memory_limit=check_size("memory_limit", memory_limit),
        precision=None if precision is None else str(precision),
        refittable=check_flag("refittable", refittable),
        workspace=check_size("workspace", workspace),
        plugins=_check_plugins(plugins),
        allow_engine_code=check_flag("allow_engine_code", allow_engine_code),
        cache=check_cache(cache),
        cache_limit=_size_from(CACHE_LIMIT_VARIABLE, DEFAULT_LIMIT),
        shape_memory_limit=_size_from(SHAPE_MEMORY_VARIABLE, Options.shape_memory_limit),
    )


def _size_from(variable: str, default: int) -> int:
    return check_size(variable, in_bytes(os.environ.get(variable, "").strip()) or None) or default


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


def _check_state(state: object) -> State | None:
    if state is None:
        return None
    if isinstance(state, State) and isinstance(state.links, Mapping) and state.links:
        filled = [name for name in (state.mask, state.positions) if name is not None]
        names = (*state.links, *state.links.values(), *filled)
        if all(isinstance(name, str) for name in names) and len(set(filled)) == len(filled):
            return replace(state, links=dict(state.links))
    raise InputError(
        "state must be like State({'output': 'input'}), with at least one link, and with "
        f"different inputs' names as any mask= and positions=; not {state!r}"
    )


def check_steps(before: object, after: object) -> Steps:
    return Steps(_check_chains("before", before), _check_chains("after", after))


def _check_chains(option: str, given: object) -> Chains:
    example = "{'x': steps.pixels()}" if option == "before" else "{'y': steps.top_k(5)}"

    def checked(name: str, step: Any) -> BuiltIn | OnnxStep:
        if isinstance(step, BuiltIn):
            if (place := "before" if isinstance(step, Pixels) else "after") != option:
                raise InputError(f"{option}= has {step} for {name!r}; pass that in {place}=")
            return step
        if isinstance(step, str | os.PathLike):
            return OnnxStep(Path(step))
        if isinstance(step, bytes | bytearray | memoryview):
            return OnnxStep(bytes(step))
        if type(step).__name__ == "ModelProto":
            return OnnxStep(step.SerializeToString())
        raise InputError(
            f"{option}[{name!r}] must be ONNX (a path, bytes or a ModelProto), the result of a "
            f"call in asynctrt.steps, or a list of those; not a {type(step).__name__}"
        )

    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"{option} must map tensors' names to steps, as in {example}")
    return {
        name: [checked(name, s) for s in (steps if isinstance(steps, list | tuple) else [steps])]
        for name, steps in given.items()
    }


def _check_plugins(plugins: Any) -> tuple[Path, ...]:
    try:
        single = isinstance(plugins, str | os.PathLike)
        return tuple(Path(path).absolute() for path in ([plugins] if single else plugins))
    except TypeError:
        raise InputError(f"plugins must be the paths of libraries, not {plugins!r}") from None


def check_axes(axes: Any) -> dict[str, AxisRange]:
    if not isinstance(axes, Mapping | None):
        raise InputError(f"axes must map each axis's name to (min, max), not {axes!r}")
    checked = {}
    for name, given in (axes or {}).items():
        try:
            found = check_range(name, [[end] for end in given])
        except (InputError, TypeError):
            raise InputError(
                f"axes[{name!r}] is {given!r}; it must be (min, max) or (min, opt, max): whole "
                "numbers, with 0 <= min <= opt <= max"
            ) from None
        checked[name] = (found.min[0], found.opt[0] if found.opt else None, found.max[0])
    return checked


def _check_batch_axes(given: object) -> dict[str, int | None]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"batch_axes must map tensors' names to an axis or None, not {given!r}")
    return {n: check_count(f"batch_axes[{n!r}]", a, least=0) for n, a in (given or {}).items()}


def check_buckets(buckets: Any) -> BucketsOption:
    if buckets is None or buckets is False:
        return None if buckets is None else False

    def integers(given: Any) -> tuple[int, ...]:
        return tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))

    def ladder(given: Any) -> tuple[int, ...]:
        if (lengths := tuple(sorted(set(map(operator.index, given)))))[0] < 1:
            raise ValueError
        return lengths

    try:
        lengths: Any = None if buckets.lengths is None else list(buckets.lengths)
        if lengths is not None:
            is_nested = isinstance(lengths[0], Iterable)
            lengths = tuple(map(ladder, lengths)) if is_nested else ladder(lengths)
        axes, pad = integers(buckets.axis), None if buckets.pad is None else dict(buckets.pad)
        trim = buckets.trim and {name: integers(own) for name, own in buckets.trim.items()}
        is_distinct = min(axes) >= 0 and len(set(axes)) == len(axes)
        if is_distinct and (pad is None or (pad and None not in pad.values())):
            axis = axes if isinstance(buckets.axis, Iterable) else axes[0]
            return Buckets(lengths, pad, axis, trim, check_flag("exact", buckets.exact))
    except (AttributeError, IndexError, TypeError, ValueError):
        pass
    raise InputError(
        "buckets must be like Buckets(lengths=[32, 64], pad={'input_ids': 0}, axis=1), with "
        f"positive lengths and an axis after the first, or else False or None; not {buckets!r}"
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
