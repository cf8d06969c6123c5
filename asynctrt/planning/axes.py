"""Where rows may lie and which axes may be padded, as far as shapes, names and options tell."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from asynctrt.errors import InputError, ModelError
from asynctrt.findings import RANKED, Findings, Member, PaddedAxis, PaddingPlan, Verdict
from asynctrt.memory.dtypes import as_element
from asynctrt.options import Options
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.ranges import MissingRange, classified, data_inputs, resolve_profiles
from asynctrt.planning.unranged import with_guesses
from asynctrt.spec import FREE, Buckets, DeclaredTensor, TensorSpec, is_axis_name, matched

BatchAxes: TypeAlias = dict[str, int | None]

_BATCH_NAME = re.compile(r"(?i).*batch.*|n|b|bs")


def given_batch_axes(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], options: Options
) -> BatchAxes:
    ranks = {spec.name: len(spec.shape) for spec in (*outputs, *inputs)}
    given = matched("batch_axes=", options.batch_axes, list(ranks), "tensors")
    for name, axis in given.items():
        is_input = any(spec.name == name for spec in inputs)
        if axis is None and not is_input:
            raise ModelError(f"batch_axes= gives output {name!r} no rows, but only an input can be")
        if axis is not None and axis >= ranks[name] and (is_input or ranks[name]):
            raise ModelError(f"batch_axes= gives {name!r} axis {axis}, but it has {ranks[name]}")
    return given


def choices(inputs: Sequence[DeclaredTensor], given: BatchAxes) -> list[BatchAxes]:
    """Ways to place the inputs' rows, the likeliest first."""
    firsts = [_label(t, 0) for t in inputs if t.shape[:1] == (FREE,)]
    labels = [_label(t, axis) for t in inputs for axis in _free_axes(t)]
    named = [label for label in labels if _BATCH_NAME.fullmatch(label)]
    leads = [_label(t, axis) for t in inputs if (axis := given.get(t.name)) is not None]
    leads = leads or [
        *named[:1],
        *firsts[:1],
        *(filter(None, labels) if firsts and not named else ()),
    ]
    found = [
        {t.name: _axis_beside(t, lead, is_loose) for t in inputs} | given
        for lead in dict.fromkeys(leads)
        for is_loose in (True, False)
    ]
    found.append({t.name: 0 if t.shape else None for t in inputs} | given)
    return _distinct([c for c in found if any(c[t.name] is not None for t in inputs)] or found[-1:])


def one_row_choices(inputs: Sequence[DeclaredTensor], given: BatchAxes) -> list[BatchAxes]:
    """The same for an export that is fixed at one row. A state's first axis may be its layers."""

    def axis(tensor: DeclaredTensor, is_state: bool, is_setting: bool) -> int | None:
        if is_setting and tensor.shape == (1,) and tensor.dtype.kind in "iub":
            return None
        if is_state and len(tensor.shape) == 3 and tensor.shape[1] == 1:
            return 1
        return 0 if tensor.shape[:1] == (1,) else None

    found = [
        {t.name: axis(t, is_state, is_setting) for t in inputs} | given
        for is_setting in (False, True)
        for is_state in (False, True)
    ]
    return [
        choice
        for choice in _distinct(found)
        if {t.shape[n] for t in inputs if (n := choice[t.name]) is not None} == {1}
    ]


def likely_rows(inputs: Sequence[DeclaredTensor], given: BatchAxes) -> dict[str, int]:
    """The free axes that most likely hold rows, before any study."""
    choice = choices(inputs, given)[0]
    return {
        t.name: axis
        for t in inputs
        if (axis := choice[t.name]) is not None and t.shape[axis : axis + 1] == (FREE,)
    }


def output_axes(outputs: Sequence[TensorSpec], lead: str = "") -> BatchAxes:
    """A guess, for outputs that the graph does not lead to. `lead` is the batch axis's name."""
    found: BatchAxes = {}
    for spec in outputs:
        free = _free_axes(spec)
        named = [axis for axis in free if lead and _label(spec, axis) == lead]
        found[spec.name] = named[0] if named else free[0] if len(free) == 1 else 0
    return found


def planned(
    inputs: Sequence[DeclaredTensor], batch_axes: BatchAxes, options: Options
) -> PaddingPlan | None:
    """What `Buckets` asks for, if it names its inputs or its lengths are their only range."""
    buckets = options.buckets
    if not buckets:
        return None
    if buckets.pad is None:
        return (
            _planned_by_lengths(inputs, batch_axes, options, buckets) if buckets.lengths else None
        )
    tensors = {tensor.name: tensor for tensor in data_inputs(inputs)}
    values, axes = matched("buckets=", buckets.pad, list(tensors), "inputs"), _axes_of(buckets)
    for name, value in values.items():
        for axis in axes:
            if axis >= len(tensors[name].shape):
                raise ModelError(f"buckets= pads axis {axis}, which input {name!r} lacks")
            if axis == batch_axes.get(name, 0):
                raise InputError(
                    f"buckets= cannot pad axis {axis}, which holds the rows of {name!r}; "
                    "pad another, usually one after the first"
                )
        try:
            as_element(value, tensors[name].dtype)
        except InputError as error:
            raise InputError(f"buckets= cannot pad input {name!r}: {error}") from None
    groups = [tuple((name, axis) for name in values) for axis in axes]
    return _plan(groups, {name: _plain(value) for name, value in values.items()}, buckets)


def _planned_by_lengths(
    inputs: Sequence[DeclaredTensor], batch_axes: BatchAxes, options: Options, buckets: Buckets
) -> PaddingPlan | None:
    ranged = matched("shapes=", options.ranges[0], [t.name for t in inputs], "inputs")
    groups: dict[object, list[Member]] = {}
    for tensor in [t for t in inputs if t.name not in ranged and not t.profiles]:
        for axis in _free_axes(tensor):
            label, is_chosen = _label(tensor, axis), buckets.axis == 1 or axis in _axes_of(buckets)
            if is_chosen and axis != batch_axes.get(tensor.name) and label not in options.axes:
                groups.setdefault(label or axis, []).append((tensor.name, axis))
    return _plan_with_zeros(groups.values(), buckets)


def _plan_with_zeros(groups: Iterable[list[Member]], buckets: Buckets | None) -> PaddingPlan | None:
    members = list(map(tuple, groups))
    values = {name: 0 for group in members for name, _ in group}
    return _plan(members, values, buckets) if members else None


def planned_by_range(profiles: Profiles, options: Options) -> PaddingPlan | None:
    """Without `pad`: every axis whose length varies, in the groups that must be equal."""
    buckets, groups = options.buckets, dict[object, list[Member]]()
    if buckets is False or (profiles.findings.guessed and not buckets):
        return None
    chosen = _axes_of(buckets) if buckets and buckets.axis != 1 else None
    for index, (spec, axes) in enumerate(
        zip(profiles.data, profiles.signature.inputs, strict=True)
    ):
        for axis, (low, high) in enumerate(zip(spec.min_shape, spec.max_shape, strict=True)):
            if low < high and axis != axes.batch and (chosen is None or axis in chosen):
                tie, label = profiles.tie(index, axis), _label(spec, axis)
                key = tie if profiles.findings.ties else label or (axis, low, high)
                groups.setdefault(key, []).append((spec.name, axis))
    if not groups and buckets:
        raise ModelError("buckets= has no free axis to pad; name the inputs with Buckets(pad=...)")
    return _plan_with_zeros(groups.values(), buckets)


def unless_ranked(plan: PaddingPlan | None, findings: Findings) -> PaddingPlan | None:
    """Padding must never be among what `top_k` keeps, whatever samples or `exact=False` say."""
    members = [member for axis in plan.axes for member in axis.members] if plan else []
    if plan is None or not (ranked := [m for m in members if m in findings.ranked]):
        return plan
    objection = f"{RANKED} along axis {ranked[0][1]} of {ranked[0][0]!r}"
    if not plan.exact:
        raise ModelError(f"{objection}; leave that axis out of the buckets, or leave out the step")
    return dataclasses.replace(plan, verdict=Verdict("ranked", objection))


def placed(
    inputs: Sequence[DeclaredTensor],
    candidates: Sequence[BatchAxes],
    options: Options,
    base: Findings,
) -> Iterator[Profiles]:
    """The ranges for each choice that the options suit. If none does, the first one's error."""
    errors = []
    for choice in candidates:
        try:
            plan = planned(inputs, choice, options)
            findings = dataclasses.replace(base, batch_axes=choice, padding=plan)
            profiles = resolve_profiles(inputs, options, findings)
        except (InputError, ModelError) as error:
            errors.append(error)
        else:
            yield profiles
    if len(errors) == len(candidates):
        raise errors[0]


def assumed(
    inputs: Sequence[DeclaredTensor], outputs: Sequence[TensorSpec], options: Options
) -> Findings:
    """For a model whose graph is not at hand."""
    given = given_batch_axes(inputs, outputs, options)
    data = data_inputs(classified(inputs, options))
    base = Findings()
    try:
        profiles = next(placed(inputs, choices(data, given), options, base))
    except MissingRange as error:
        if not (options.takes_any_size and error.members):
            raise
        base = with_guesses(base, error.members)
        profiles = next(placed(inputs, choices(data, given), options, base))
    plan = profiles.findings.padding or planned_by_range(profiles, options)
    if plan and not plan.asked:
        verdict = Verdict("unproven", "the model's graph is not at hand to check")
        plan = dataclasses.replace(plan, verdict=verdict)
    batch_axes = output_axes(outputs) | dict(profiles.findings.batch_axes)
    rows = Verdict("open", "the model's graph is not at hand to check")
    return dataclasses.replace(base, batch_axes=batch_axes, rows=rows, padding=plan)


def _plan(
    groups: Sequence[tuple[Member, ...]], values: Mapping[str, float], buckets: Buckets | None
) -> PaddingPlan:
    if buckets is None:
        return PaddingPlan(tuple(map(PaddedAxis, groups)), values)
    lengths: Any = buckets.lengths or ()
    ladders = lengths if lengths and isinstance(lengths[0], tuple) else [lengths] * len(groups)
    if len(ladders) != len(groups):
        raise InputError(f"buckets= has lengths for {len(ladders)} axes, but pads {len(groups)}")
    trim: Any = buckets.trim
    return PaddingPlan(tuple(map(PaddedAxis, groups, ladders)), values, True, buckets.exact, trim)


def _plain(value: Any) -> float:
    """As JSON takes it."""
    return value if type(value) in (int, float) else getattr(value, "item", lambda: int(value))()


def _axes_of(buckets: Buckets) -> Sequence[int]:
    return [buckets.axis] if isinstance(buckets.axis, int) else buckets.axis


def _axis_beside(tensor: DeclaredTensor, lead: str, is_loose: bool) -> int | None:
    """The axis of that name; or else a free first one, or the only free one if it has no name."""
    free = _free_axes(tensor)
    if lead and (named := [axis for axis in free if _label(tensor, axis) == lead]):
        return named[0]
    is_nameless = len(free) == 1 and not _label(tensor, free[0])
    return free[0] if is_loose and (0 in free or is_nameless) else None


def _free_axes(tensor: TensorSpec) -> list[int]:
    return [axis for axis, length in enumerate(tensor.shape) if length == FREE]


def _label(tensor: Any, axis: int) -> str:
    label: str = tensor.axis_names[axis] if tensor.axis_names else ""
    return label if is_axis_name(label) else ""


def _distinct(found: list[BatchAxes]) -> list[BatchAxes]:
    return [choice for number, choice in enumerate(found) if choice not in found[:number]]
