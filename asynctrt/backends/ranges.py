"""The shapes that each input may take, from the model and the options."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from asynctrt.backends.options import Options, ShapeRange
from asynctrt.backends.profiles import Profiles
from asynctrt.errors import ModelError
from asynctrt.signature import Axes, Signature
from asynctrt.spec import FREE, Buckets, InputSpec, Shape, TensorSpec, format_range

DEFAULT_MAX_BATCH = 32


class MissingRange(ModelError):
    """The model leaves an axis free, and the options do not say how long it may be."""


@dataclass(frozen=True)
class DeclaredInput(TensorSpec):
    """An input as found in an ONNX model, or in an engine, which has profiles."""

    axis_names: tuple[str, ...] = ()
    profiles: tuple[ShapeRange, ...] = ()
    is_shape_tensor: bool | None = None
    """None where TensorRT has not been asked."""


def resolve_profiles(declared: Sequence[DeclaredInput], options: Options) -> Profiles:
    names = [tensor.name for tensor in declared]
    if not names:
        raise ModelError("the model has no inputs")
    for given in options.profiles:
        for name in given.keys() - names:
            raise ModelError(f"shapes= names {name!r}, but the model's inputs are {names}")
    declared = [_classified(tensor, options) for tensor in declared]
    for given in options.profiles:
        for tensor in declared:
            if tensor.name in given:
                _check_fits(tensor, given[tensor.name])
    if options.buckets:
        _check_bucket_axes(declared, options.buckets)
    signature = Signature.declared(declared, options.batch_axes, options.buckets)

    if declared[0].profiles:
        ranges = _narrowed(declared, options.profiles[0])
    else:
        varies = any(FREE in tensor.shape or tensor.is_shape_tensor for tensor in declared)
        wanted = options.profiles if varies else options.profiles[:1]
        ranges = {
            n: _completed(declared, signature, given, options) for n, given in enumerate(wanted)
        }
    resolved = {
        number: [_resolve(t, signature[t.name], found[t.name], options.max_batch) for t in declared]
        for number, found in ranges.items()
    }
    profiles = Profiles(_within_max_batch(resolved, signature, options.max_batch), options)
    if options.buckets:
        _check_bucket_lengths(profiles, options.buckets)
    return profiles


def _classified(tensor: DeclaredInput, options: Options) -> DeclaredInput:
    """Without TensorRT, a shape tensor shows by a range that suits its values and not its shape."""
    if tensor.is_shape_tensor is not None:
        return tensor
    ranges = [given[tensor.name] for given in options.profiles if tensor.name in given]
    could_be = tensor.dtype.name in ("int32", "int64") and len(tensor.shape) <= 1
    valued = could_be and any(
        len(given.min) == math.prod(tensor.shape) and not given.min == given.max == tensor.shape
        for given in ranges
    )
    return dataclasses.replace(tensor, is_shape_tensor=valued)


def _check_fits(tensor: DeclaredInput, given: ShapeRange) -> None:
    asked = f"input {tensor.name!r}: shapes= asks for {format_range(given.min, given.max)}"
    if tensor.is_shape_tensor:
        if len(given.min) != (count := math.prod(tensor.shape)):
            raise ModelError(
                f"{asked}, but it is a shape tensor: give the range of its {count} values"
            )
    elif len(given.min) != len(tensor.shape) or any(
        length != FREE and (low, high) != (length, length)
        for length, low, high in zip(tensor.shape, given.min, given.max, strict=True)
    ):
        raise ModelError(f"{asked}, but the model's shape is {tensor.shape}, where -1 is free")
    if tensor.profiles:
        low = tuple(map(min, zip(*(own.min for own in tensor.profiles), strict=True)))
        high = tuple(map(max, zip(*(own.max for own in tensor.profiles), strict=True)))
        if any(_clamp(shape, low, high) != shape for shape in (given.min, given.max)):
            raise ModelError(
                f"{asked}, but the engine was built for {format_range(low, high)}; "
                "narrow the range, or rebuild the engine"
            )


def _narrowed(
    declared: Sequence[DeclaredInput], given: Mapping[str, ShapeRange]
) -> dict[int, dict[str, ShapeRange]]:
    """An engine's profiles, cut to the given ranges. Those that lie outside them are left out."""
    narrowed = {}
    for number in range(len(declared[0].profiles)):
        ranges = {}
        for tensor in declared:
            own = tensor.profiles[number]
            asked = given.get(tensor.name, own)
            low, high = tuple(map(max, own.min, asked.min)), tuple(map(min, own.max, asked.max))
            ranges[tensor.name] = ShapeRange(low, asked.opt or own.opt, high)
        if all(a <= b for r in ranges.values() for a, b in zip(r.min, r.max, strict=True)):
            narrowed[number] = ranges
    if not narrowed:
        raise ModelError("shapes= lies between the engine's profiles, and inside none of them")
    return narrowed


def _completed(
    declared: Sequence[DeclaredInput],
    signature: Signature,
    given: Mapping[str, ShapeRange],
    options: Options,
) -> dict[str, ShapeRange]:
    free = [t.name for t in declared if signature[t.name].rows(t.shape) == FREE]
    given_rows = [signature[name].rows(given[name].max) or 0 for name in free if name in given]
    rows = max(given_rows, default=options.max_batch or DEFAULT_MAX_BATCH)
    return {
        t.name: given.get(t.name) or _implied(t, signature[t.name], rows, options.buckets)
        for t in declared
    }


def _implied(tensor: DeclaredInput, axes: Axes, rows: int, buckets: Buckets | None) -> ShapeRange:
    name, shape = tensor.name, tensor.shape
    if tensor.is_shape_tensor:
        raise MissingRange(
            f"input {name!r} is a shape tensor: its values decide other shapes. Give their range "
            f"as shapes={{{name!r}: (min, opt, max)}}, where opt is values that the model accepts"
        )
    low = [1 if length == FREE else length for length in shape]
    high = list(axes.with_rows(shape, rows) if axes.rows(shape) == FREE else shape)
    if buckets and name in buckets.pad and shape[buckets.axis] == FREE:
        low[buckets.axis], high[buckets.axis] = buckets.lengths[0], buckets.lengths[-1]
    if FREE in high:
        example = tuple(low), tuple(256 if length == FREE else length for length in high)
        raise MissingRange(
            f"input {name!r} has shape {shape}, with a free axis besides its rows; give "
            f"its smallest and largest shapes, as in shapes={{{name!r}: {example}}}"
        )
    return ShapeRange(tuple(low), None, tuple(high))


def _resolve(
    tensor: DeclaredInput, axes: Axes, allowed: ShapeRange, max_batch: int | None
) -> InputSpec:
    low, high = allowed.min, allowed.max
    if max_batch is not None and not tensor.is_shape_tensor:
        high = _clamp(axes.with_rows(high, max_batch), low, high)
    opt = _clamp(allowed.opt or high, low, high)
    declared = (tensor.name, tensor.dtype, tensor.shape)
    if tensor.is_shape_tensor:
        shape = tensor.shape
        return InputSpec(*declared, shape, shape, shape, tensor.axis_names, low, opt, high)
    return InputSpec(*declared, low, opt, high, tensor.axis_names)


def _within_max_batch(
    profiles: dict[int, list[InputSpec]], signature: Signature, max_batch: int | None
) -> dict[int, list[InputSpec]]:
    if max_batch is None:
        return profiles
    kept, needs = {}, []
    for number, specs in profiles.items():
        data = [spec for spec in specs if spec.min_values is None]
        # Beside an input with free rows, a fixed one has no batch axis, and max_batch leaves it be.
        batched = [spec for spec in data if signature[spec.name].rows(spec.shape) == FREE] or data
        fewest = [(signature[spec.name].rows(spec.min_shape) or 0, spec.name) for spec in batched]
        if over := [(rows, name) for rows, name in fewest if rows > max_batch]:
            needs.append(over[0])
        else:
            kept[number] = specs
    if not kept:
        rows, name = min(needs)
        raise ModelError(
            f"max_batch={max_batch} is too small: input {name!r} takes at least {rows} rows"
        )
    return kept


def _check_bucket_axes(declared: Sequence[DeclaredInput], buckets: Buckets) -> None:
    ranks = {tensor.name: len(tensor.shape) for tensor in declared if not tensor.is_shape_tensor}
    for name in buckets.pad:
        if name not in ranks:
            raise ModelError(f"buckets= names {name!r}, but the model's inputs are {list(ranks)}")
        if buckets.axis >= ranks[name]:
            raise ModelError(f"buckets= pads axis {buckets.axis}, which input {name!r} lacks")


def _check_bucket_lengths(profiles: Profiles, buckets: Buckets) -> None:
    for length in buckets.lengths:
        if not any(p.fits(p.tuned(p.signature.rows(p.opt), length)) for p in profiles):
            spec = next(spec for spec in profiles.data if spec.name in buckets.pad)
            raise ModelError(
                f"the bucket of length {length} fits no profile; input {spec.name!r} may be "
                f"{format_range(spec.min_shape, spec.max_shape)}"
            )


def _clamp(shape: Shape, low: Shape, high: Shape) -> Shape:
    return tuple(max(a, min(n, b)) for n, a, b in zip(shape, low, high, strict=True))
