"""The shapes that each input may take, from the model and the options."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from itertools import chain

from asynctrt.errors import ModelError
from asynctrt.findings import Findings, Member
from asynctrt.options import Options
from asynctrt.planning.axis_names import range_of, terms
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.tuning import DEFAULT_MAX_BATCH, with_rows
from asynctrt.signature import Axes, Signature
from asynctrt.spec import (
    FREE,
    AxisRange,
    DeclaredTensor,
    InputSpec,
    Shape,
    ShapeRange,
    format_range,
    is_axis_name,
    matched,
)

SUGGESTED_RANGE = (1, 256)


class MissingRange(ModelError):
    """The model leaves an axis free, and the options do not say how long it may be."""

    def __init__(self, message: str, members: Sequence[Member] = ()) -> None:
        super().__init__(message)
        self.members = members


def resolve_profiles(
    declared: Sequence[DeclaredTensor], options: Options, findings: Findings
) -> Profiles:
    names = [tensor.name for tensor in declared]
    if not (names or options.takes_any_size):
        raise ModelError("the model has no inputs")
    declared = [
        dataclasses.replace(t, axis_names=findings.axis_names.get(t.name, t.axis_names))
        for t in declared
    ]
    _check_axis_names(declared, options)
    wanted = [matched("shapes=", given, names, "inputs") for given in options.ranges]
    declared = classified(declared, options)
    signature = Signature.declared(declared, findings.batch_axes)
    for given in wanted:
        for tensor in [tensor for tensor in declared if tensor.name in given]:
            if not tensor.is_shape_tensor and _gives_values(tensor, given[tensor.name]):
                del given[tensor.name]  # TensorRT needs no range for what decides no shape.
                continue
            if tensor.name in findings.declared:
                axes = signature[tensor.name]
                given[tensor.name] = _freed(axes, given[tensor.name], findings.most_rows or 1)
            _check_fits(tensor, given[tensor.name])

    is_built = any(tensor.profiles for tensor in declared)
    if is_built:
        ranges = _narrowed(declared, _by_axis_names(declared, options) | wanted[0])
    else:
        varies = any(FREE in tensor.shape or tensor.is_shape_tensor for tensor in declared)
        ranges = {
            number: _completed(declared, signature, given, options, findings)
            for number, given in enumerate(wanted if varies else wanted[:1])
        }
    resolved = {
        number: [_resolve(t, signature[t.name], found[t.name], options.max_batch) for t in declared]
        for number, found in ranges.items()
    }
    resolved = _within_max_batch(resolved, signature, options.max_batch)
    if not is_built:  # A builder never sees the profiles that max_batch left out.
        tuned = (with_rows(specs, signature, findings.tuning.rows) for specs in resolved.values())
        resolved = dict(enumerate(tuned))
    _check_bucket_lengths(profiles := Profiles(resolved, findings))
    return profiles


def classified(declared: Sequence[DeclaredTensor], options: Options) -> list[DeclaredTensor]:
    """Without TensorRT, a shape tensor shows by a range that suits its values and not its shape."""
    names = [tensor.name for tensor in declared]
    wanted = [matched("shapes=", given, names, "inputs") for given in options.ranges]
    return [
        dataclasses.replace(
            t, is_shape_tensor=any(_gives_values(t, w[t.name]) for w in wanted if t.name in w)
        )
        if t.is_shape_tensor is None
        else t
        for t in declared
    ]


def data_inputs(inputs: Sequence[DeclaredTensor]) -> list[DeclaredTensor]:
    return [tensor for tensor in inputs if not tensor.is_shape_tensor]


def missing_ranges(
    declared: Sequence[DeclaredTensor],
    members: Sequence[Member],
    suggested: Mapping[str, tuple[int, int]],
    rows: int = DEFAULT_MAX_BATCH,
) -> MissingRange:
    """One error for them all, with options that are ready to paste."""
    tensors = {t.name: t for t in declared if any(t.name == name for name, _ in members)}
    axes, shapes, nameless = {}, {}, {}
    for name, tensor in tensors.items():
        free = [axis for member, axis in members if member == name]
        labels = [tensor.axis_names[axis] if tensor.axis_names else "" for axis in free]
        ends = [
            (n, n) if n != FREE else SUGGESTED_RANGE if axis in free else (1, rows)
            for axis, n in enumerate(tensor.shape)
        ]
        shapes[name] = tuple(zip(*ends, strict=True))
        if not all(map(is_axis_name, labels)):
            nameless[name] = shapes[name]
            continue
        for term in filter(is_axis_name, chain.from_iterable(map(terms, labels))):
            axes[term] = suggested.get(term, SUGGESTED_RANGE)
    ready = ", ".join(f"{key}={o}" for key, o in (("axes", axes), ("shapes", nameless)) if o)
    first, more = next(iter(tensors.values())), len(tensors) - 1
    if not (more or nameless):
        ready += f" or shapes={shapes}"
    return MissingRange(
        f"input {first.name!r} has shape {first.shape}, with a free axis besides its rows"
        f"{f', like {more} more' if more else ''}; give the least and greatest lengths, "
        f"as in {ready}",
        members,
    )


def _check_axis_names(declared: Sequence[DeclaredTensor], options: Options) -> None:
    labels = [label for t in declared for label in t.axis_names if is_axis_name(label)]
    known = list(dict.fromkeys([*labels, *(term for label in labels for term in terms(label))]))
    for name in options.axes.keys() - known:
        has = f"the model's axes are {known}" if known else "the model names none, so use shapes="
        raise ModelError(f"axes= names {name!r}, but {has}")


def _gives_values(tensor: DeclaredTensor, given: ShapeRange) -> bool:
    could_be = tensor.dtype.name in ("int32", "int64") and len(tensor.shape) <= 1
    is_its_shape = given.min == given.max == tensor.shape
    return could_be and len(given.min) == math.prod(tensor.shape) and not is_its_shape


def _freed(axes: Axes, given: ShapeRange, rows: int) -> ShapeRange:
    """A range that was written for the export as it stands, with its one row."""
    if axes.rows(given.max) != 1:
        return given
    opt = given.opt and axes.with_rows(given.opt, rows)
    return ShapeRange(given.min, opt, axes.with_rows(given.max, rows))


def _check_fits(tensor: DeclaredTensor, given: ShapeRange) -> None:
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
        low, high = _built_range(tensor)
        if any(_clamp(shape, low, high) != shape for shape in (given.min, given.max)):
            raise ModelError(
                f"{asked}, but the engine was built for {format_range(low, high)}; "
                "narrow the range, or rebuild the engine"
            )


def _by_axis_names(declared: Sequence[DeclaredTensor], options: Options) -> dict[str, ShapeRange]:
    """What `axes=` leaves of an engine's ranges."""
    found = {}
    for tensor in declared:
        named = [range_of(label, options.axes) for label in tensor.axis_names]
        if any(named) and not tensor.is_shape_tensor:
            own = zip(named, *_built_range(tensor), strict=True)
            found[tensor.name] = _joined([ends or (a, None, b) for ends, a, b in own])
            _check_fits(tensor, found[tensor.name])
    return found


def _built_range(tensor: DeclaredTensor) -> tuple[Shape, Shape]:
    low = tuple(map(min, zip(*(own.min for own in tensor.profiles), strict=True)))
    return low, tuple(map(max, zip(*(own.max for own in tensor.profiles), strict=True)))


def _joined(ends: Sequence[AxisRange]) -> ShapeRange:
    opt = tuple(high if opt is None else opt for _, opt, high in ends)
    is_tuned = any(opt is not None for _, opt, _ in ends)
    return ShapeRange(
        tuple(e[0] for e in ends), opt if is_tuned else None, tuple(e[2] for e in ends)
    )


def _narrowed(
    declared: Sequence[DeclaredTensor], given: Mapping[str, ShapeRange]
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
    declared: Sequence[DeclaredTensor],
    signature: Signature,
    given: Mapping[str, ShapeRange],
    options: Options,
    findings: Findings,
) -> dict[str, ShapeRange]:
    free = [t for t in declared if signature[t.name].rows(t.shape) == FREE]
    stated = {t.name: _stated(t, options, findings) for t in declared if t.name not in given}
    given_rows = [
        signature[t.name].rows(given[t.name].max) or 0 for t in free if t.name in given
    ] or [ends[2] for t in free if (ends := stated[t.name][signature[t.name].batch or 0])]
    rows = max(given_rows, default=findings.most_rows or options.max_batch or DEFAULT_MAX_BATCH)
    for tensor in free:
        if tensor.name in stated:
            axis = signature[tensor.name].batch or 0
            stated[tensor.name][axis] = stated[tensor.name][axis] or (1, None, rows)
    if gaps := [(n, axis) for n, ends in stated.items() for axis, e in enumerate(ends) if not e]:
        raise missing_ranges(declared, gaps, {}, rows)
    found = {name: _joined([e for e in ends if e]) for name, ends in stated.items()} | dict(given)
    plan = findings.padding
    if plan and plan.asked and not plan.applies:  # Short requests must now run as they are.
        for name, axis in (member for padded in plan.axes for member in padded.members):
            low = list(found[name].min)
            low[axis] = min(low[axis], plan.shortest)
            found[name] = dataclasses.replace(found[name], min=tuple(low))
    return found


def _stated(tensor: DeclaredTensor, options: Options, findings: Findings) -> list[AxisRange | None]:
    """For each axis, its range by the model, `axes=`, the buckets or a default value."""
    name = tensor.name
    if tensor.is_shape_tensor:
        raise MissingRange(
            f"input {name!r} is a shape tensor: its values decide other shapes. Give their range "
            f"as shapes={{{name!r}: (min, opt, max)}}, where opt is values that the model accepts"
        )
    implied: dict[int, AxisRange] = {
        axis: (padded.lengths[0], None, padded.lengths[-1])
        for padded in (findings.padding.axes if findings.padding else ())
        for member, axis in padded.members
        if member == name and padded.lengths
    }
    implied |= {axis: ends for (member, axis), ends in findings.lengths if member == name}
    if name in findings.defaults:
        implied = {axis: (n, None, n) for axis, n in enumerate(findings.defaults[name].shape)}
    labels = tensor.axis_names or [""] * len(tensor.shape)
    return [
        (n, None, n) if n != FREE else range_of(label, options.axes) or implied.get(axis)
        for axis, (n, label) in enumerate(zip(tensor.shape, labels, strict=True))
    ]


def _resolve(
    tensor: DeclaredTensor, axes: Axes, allowed: ShapeRange, max_batch: int | None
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


def _check_bucket_lengths(profiles: Profiles) -> None:
    plan = profiles.padding
    for lengths in profiles.buckets() if plan and plan.asked else ():
        if plan and not any(p.fits(p.tuned(p.signature.rows(p.opt), lengths)) for p in profiles):
            spec = next(spec for spec in profiles.data if spec.name in plan.values)
            raise ModelError(
                f"the bucket of length {' by '.join(map(str, lengths))} fits no profile; "
                f"input {spec.name!r} may be {format_range(spec.min_shape, spec.max_shape)}"
            )


def _clamp(shape: Shape, low: Shape, high: Shape) -> Shape:
    return tuple(max(a, min(n, b)) for n, a, b in zip(shape, low, high, strict=True))
