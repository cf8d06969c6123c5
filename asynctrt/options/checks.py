"""The types that options are passed as, and a check for each, made before anything is loaded."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypeAlias

from asynctrt.cache import DEFAULT_LIMIT, Cache, default_folder
from asynctrt.errors import InputError
from asynctrt.graph.models import Stored
from asynctrt.graph.steps import Chains, OnnxStep
from asynctrt.runtime.progress import Progress
from asynctrt.spec import AxisRange, Buckets, ShapeRange, State, as_float
from asynctrt.steps import BuiltIn, Photo, Pixels

_Step: TypeAlias = BuiltIn | Stored
StepsOption: TypeAlias = Mapping[str, _Step | Sequence[_Step]]
ShapesOption: TypeAlias = Mapping[str, Sequence[Sequence[int]]]
ProfilesOption: TypeAlias = Sequence[ShapesOption]
AxesOption: TypeAlias = Mapping[str, Sequence[int]]
BatchAxesOption: TypeAlias = Mapping[str, int | None]
BucketsOption: TypeAlias = Buckets | Literal[False] | None
PluginsOption: TypeAlias = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]
CacheOption: TypeAlias = bool | str | os.PathLike[str]

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i)?)?b", re.IGNORECASE | re.ASCII)


def devices(name: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    for device in names:
        if not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device)):
            raise InputError(
                f"{name} must be 'auto', 'cpu', 'cuda' or one such as 'cuda:1': {device!r}"
            )
    if not names or (len(names) > 1 and not all(d.startswith("cuda") for d in names)):
        raise InputError(f"a list for {name} must name GPUs, as ['cuda:0', 'cuda:1']: {given!r}")
    return names


def example(name: str, given: object) -> object:
    if not (given is None or isinstance(given, Mapping | tuple | list) or hasattr(given, "shape")):
        raise InputError(f"{name} must be a tensor, or a tuple or a dict of them, not {given!r}")
    return given


def precision(name: str, given: object) -> str | None:
    if given not in (None, "fp16"):
        raise InputError(f"{name} must be 'fp16', or None for the model's own: {given!r}")
    return None if given is None else "fp16"


def pooling(name: str, given: Any) -> str | None:
    if given not in (None, "mean", "cls", "last"):
        raise InputError(f"{name} must be 'mean', 'cls' or 'last', not {given!r}")
    return None if given is None else str(given)


def progress(name: str, given: object) -> Progress:
    return Progress(is_shown=flag(name, given))


def batching(name: str, given: object) -> bool | str | None:
    if isinstance(given, str) and given == "declared":
        return given
    return None if given is None else flag(name, given)


def seconds(name: str, value: Any, *, zero: bool = False) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (as_float(value) > 0 or (zero and not value))
    ):
        raise InputError(f"{name} must be None or a positive number of seconds, not {value!r}")
    return as_float(value)


def count(name: str, value: Any, *, least: int = 1) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be None or an integer of at least {least}, not {value!r}")
    return operator.index(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def in_bytes(text: str | None) -> str | None:
    """In a variable or a flag, bare digits are bytes."""
    return f"{text}B" if text and text.isdigit() else text


def size(name: str, value: Any) -> int | None:
    """A number of bytes, or text such as "2 GiB" or "500MB"."""
    amount = value
    if isinstance(value, str) and (found := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = found.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        amount = int(Decimal(number) * (1024 if binary else 1000) ** power)
    elif isinstance(value, float) and value.is_integer():
        amount = int(value)
    if amount is not None and (
        isinstance(amount, bool) or not hasattr(amount, "__index__") or amount < 1
    ):
        raise InputError(f"{name} must be a number of bytes, or text such as '2 GiB': {value!r}")
    return None if amount is None else operator.index(amount)


def size_in_environment(variable: str, default: int) -> int:
    return size(variable, in_bytes(os.environ.get(variable, "").strip()) or None) or default


def cache(name: str, given: object) -> Cache | None:
    limit = size_in_environment("ASYNCTRT_CACHE_LIMIT", DEFAULT_LIMIT)
    if given is True:
        given = os.environ.get("ASYNCTRT_CACHE", "").strip()
        if given.lower() in ("off", "0", "false", "no"):
            return None
        if given.lower() in ("", "on", "1", "true", "yes"):
            try:
                given = default_folder()
            except RuntimeError:  # This user has no home.
                return None
    if given is False:
        return None
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise InputError(f"{name} must be True, False or a folder, not {given!r}")
    return Cache(Path(os.path.expanduser(given)), limit)


def state(_: str, state: object) -> State | None:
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


def steps(option: str, given: object) -> Chains:
    example = "{'x': steps.pixels()}" if option == "before" else "{'y': steps.top_k(5)}"

    def checked(name: str, step: Any) -> BuiltIn | OnnxStep:
        if isinstance(step, BuiltIn):
            if (place := "before" if isinstance(step, Pixels | Photo) else "after") != option:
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


def plugins(_: str, plugins: Any) -> tuple[Path, ...]:
    try:
        single = isinstance(plugins, str | os.PathLike)
        return tuple(Path(path).absolute() for path in ([plugins] if single else plugins))
    except TypeError:
        raise InputError(f"plugins must be the paths of libraries, not {plugins!r}") from None


def axes(_: str, axes: Any) -> dict[str, AxisRange]:
    if not isinstance(axes, Mapping | None):
        raise InputError(f"axes must map each axis's name to (min, max), not {axes!r}")
    checked = {}
    for name, given in (axes or {}).items():
        try:
            found = shape_range(name, [[end] for end in given])
        except (InputError, TypeError):
            raise InputError(
                f"axes[{name!r}] is {given!r}; it must be (min, max) or (min, opt, max): whole "
                "numbers, with 0 <= min <= opt <= max"
            ) from None
        checked[name] = (found.min[0], found.opt[0] if found.opt else None, found.max[0])
    return checked


def batch_axes(_: str, given: object) -> dict[str, int | None]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"batch_axes must map tensors' names to an axis or None, not {given!r}")
    return {n: count(f"batch_axes[{n!r}]", a, least=0) for n, a in (given or {}).items()}


def buckets(_: str, buckets: Any) -> BucketsOption:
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
            return Buckets(lengths, pad, axis, trim, flag("exact", buckets.exact))
    except (AttributeError, IndexError, TypeError, ValueError):
        pass
    raise InputError(
        "buckets must be like Buckets(lengths=[32, 64], pad={'input_ids': 0}, axis=1), with "
        f"positive lengths and an axis after the first, or else False or None; not {buckets!r}"
    )


def profiles(name: str, given: object) -> tuple[dict[str, ShapeRange], ...] | None:
    if given is not None and not (isinstance(given, Sequence) and given):
        raise InputError(f"{name} must be a list of what shapes= takes, not {given!r}")
    return None if given is None else tuple(shapes("shapes", each) or {} for each in given)


def shapes(name: str, given: object) -> dict[str, ShapeRange] | None:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{name} must map each input's name to (min, max), not {given!r}")
    return None if given is None else {key: shape_range(key, ends) for key, ends in given.items()}


def shape_range(name: str, given: Any) -> ShapeRange:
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
