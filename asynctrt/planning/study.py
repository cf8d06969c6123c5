"""Learning from an ONNX graph where its rows lie, whether they mix, and whether it may be padded.

It needs onnx-ir, so it is imported only where it is used.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from asynctrt.backends.naming import matched
from asynctrt.backends.options import Options
from asynctrt.errors import InputError, ModelError
from asynctrt.findings import Edits, Findings, Member
from asynctrt.graph import ir_model
from asynctrt.graph.analysis.bounds import find_bounds
from asynctrt.graph.analysis.choices import (
    check_enough_to_rank,
    chosen_outputs,
    ranked_axes,
    rankings,
)
from asynctrt.graph.analysis.evaluation import Evaluator
from asynctrt.graph.analysis.padding import shortest_that_runs, study_padding
from asynctrt.graph.analysis.probe import Probe
from asynctrt.graph.analysis.repairs import find_repairs
from asynctrt.graph.analysis.rows import study_rows
from asynctrt.graph.analysis.ties import find_ties
from asynctrt.graph.passes.defaults import find_defaults
from asynctrt.graph.passes.division import trapping_divisions
from asynctrt.graph.passes.edits import edit, zipped_outputs
from asynctrt.planning import axes, tuning
from asynctrt.planning.lengths import span, with_lengths
from asynctrt.planning.links import find_links
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.ranges import DeclaredInput, MissingRange, classified, data_inputs
from asynctrt.planning.trials import Trials, free_axes
from asynctrt.policy import POLICY
from asynctrt.spec import FREE, Shape, is_axis_name

_ROWS = 4
_MOST_PADDED_AXES = 2
_MOST_SIZES_TRIED = 64


def study(outline: Any, options: Options) -> Findings:
    """`outline` is the model without its large weights."""
    return _Study(outline, options).findings()


class _Study:
    def __init__(self, outline: Any, options: Options) -> None:
        self._outline, self._options = outline, options
        model = self._read(Edits())
        defaults = {} if options.refittable else find_defaults(model)
        names = [str(v.name) for v in model.graph.inputs if v.name in defaults or not v.const_value]
        given = matched("shapes=", options.profiles[0], names, "inputs")
        shapeless = [str(value.name) for value in model.graph.inputs if value.shape is None]
        zipped = zipped_outputs(model)
        edits = Edits(
            unzips=bool(zipped),
            optional=tuple(defaults),
            ranks={name: len(given[name].min) for name in shapeless if name in given},
        )
        classes = {f"{value.name}.classes": keys for value, (_, keys) in zipped.items()}
        self._evaluator = self._evaluator_for(edits, model if edits == Edits() else None)
        self._inputs = classified(list(map(_declared, self._evaluator.inputs.values())), options)
        self._trials = Trials(self._inputs)
        self._outputs = list(map(_declared, self._evaluator.outputs.values()))
        self._given = dict.fromkeys(defaults) | axes.given_batch_axes(
            self._inputs, self._outputs, options
        )
        self._base = Findings(
            axis_names={tensor.name: tensor.axis_names for tensor in self._inputs},
            defaults=defaults,
            metadata=classes,
            convolves=any("Conv" in node.op_type for node in model.graph.all_nodes()),
            edits=edits,
            chosen=chosen_outputs(model),
            divides=bool(trapping_divisions(model)),
            bounds=find_bounds(model.graph),
        )

    def findings(self) -> Findings:
        try:
            profiles, probe = self._freed() or self._as_it_is()
        except MissingRange as error:
            if not error.members:
                raise
            raise self._trials.suggestion(self._evaluator, self._given, error.members) from None
        if probe is not None:
            profiles = Profiles(_specs(profiles), self._with_ties(profiles, probe))
            profiles = self._tuned(profiles, probe)
        if rankings(self._evaluator.nodes):
            profiles = self._with_ranked_axes(profiles, probe)
        return self._with_padding(profiles, probe)

    def _read(self, edits: Edits) -> ir.Model:
        edit(model := ir_model.read(self._outline), edits)
        return model

    def _evaluator_for(self, edits: Edits, model: ir.Model | None = None) -> Evaluator:
        return Evaluator(model or self._read(edits), self._options.progress.check)

    def _placed(
        self, inputs: Sequence[DeclaredInput], choices: Sequence[axes.BatchAxes], **found: Any
    ) -> Iterator[Profiles]:
        options = replace(self._options, findings=replace(self._base, **found))
        return axes.placed(inputs, choices, options)

    # Rows

    def _as_it_is(self) -> tuple[Profiles, Probe | None]:
        """The first placing of the rows that keeps them apart, or else that may, or else any."""
        tried = []
        for profiles in self._placed(
            self._inputs, axes.choices(data_inputs(self._inputs), self._given)
        ):
            probe = self._trials.probe(self._evaluator, profiles)
            tried.append((self._judged(profiles, probe), probe))
            if tried[-1][0].findings.proven and not any(a.batch for a in profiles.signature.inputs):
                break
        profiles, probe = min(tried, key=lambda pair: _doubt(pair[0]))
        if (
            probe is None
            or not profiles.findings.mixing
            or not self._takes_one_row(profiles, probe)
        ):
            return profiles, probe
        choice = {spec.name: profiles.signature[spec.name].batch for spec in profiles.data}
        if repaired := self._repaired(self._inputs, choice, probe):
            return repaired
        narrowed = next(self._placed(self._inputs, [choice], most_rows=1))
        return _with(narrowed, mixing=profiles.findings.mixing), probe

    def _takes_one_row(self, profiles: Profiles, probe: Probe) -> bool:
        low, high = profiles.widest.row_limits
        sizes = range(2, min(high, _MOST_SIZES_TRIED) + 1)
        return low <= 1 < high and not any(probe.with_rows(size).fits() for size in sizes)

    def _freed(self) -> tuple[Profiles, Probe] | None:
        data = data_inputs(self._inputs)
        has_free_rows = any(
            choice[t.name] is not None and t.shape[choice[t.name] or 0] == FREE
            for choice in axes.choices(data, self._given)
            for t in data
        )
        if has_free_rows or self._options.max_batch == 1:
            return None
        state: Iterable[str] = ()
        if self._options.state is not None:  # Each sequence has its own, so it should have rows.
            with suppress(ModelError):
                state = find_links(self._options.state, self._inputs, self._outputs)
        choices = axes.one_row_choices(data, self._given)
        for choice in sorted(choices, key=lambda own: [own.get(n) for n in state].count(None)):
            inputs = [_with_free_rows(tensor, choice.get(tensor.name)) for tensor in self._inputs]
            declared = {tensor.name: tensor.shape for tensor in (*self._inputs, *self._outputs)}
            try:
                one_row = next(self._placed(inputs, [choice], declared=declared, most_rows=1))
            except (InputError, ModelError):
                continue
            size = sum(math.prod(spec.max_shape) * spec.dtype.itemsize for spec in one_row.data)
            rows = self._options.max_batch or min(
                tuning.DEFAULT_MAX_BATCH, POLICY.most_batch_bytes // (size or 1)
            )
            probe = self._trials.probe(self._evaluator, one_row) if rows > 1 else None
            found = probe and self._repaired(
                inputs, choice, probe, declared=declared, most_rows=rows
            )
            if found:
                return found
        return None

    def _repaired(
        self, inputs: Sequence[DeclaredInput], choice: axes.BatchAxes, probe: Probe, **found: Any
    ) -> tuple[Profiles, Probe] | None:
        """Repairs change nothing on one row, so if rows stay apart, each answer is as it was."""
        if not self._options.frees_rows or (repairs := find_repairs(probe.with_rows(1))) is None:
            return None
        freed = {name: axis for name in probe.shapes if (axis := choice[name]) is not None}
        edits = replace(self._base.edits, freed=freed, repairs=repairs)
        profiles = next(self._placed(inputs, [choice], edits=edits, **found))
        probe = replace(probe, evaluator=self._evaluator_for(edits))
        judged = self._judged(profiles, probe)
        return (judged, probe) if judged.findings.proven else None

    def _judged(self, profiles: Profiles, probe: Probe | None) -> Profiles:
        low, high = profiles.widest.row_limits
        found: dict[str, Any] = {"gap": "the graph does not run on the shapes that were tried"}
        placed = dict(profiles.findings.batch_axes)
        if high < 2 or len(profiles.signature.shared) == len(profiles.data):
            found = {}
        elif probe is not None:
            rows = study_rows(probe, max(low, 1), high)
            is_pinned = any(value.is_known for value in probe.values.values())
            gap = rows.gap or "shape tensors were tried at their opt values only" * is_pinned
            found = {"mixing": rows.mixing, "gap": gap, "proven": not (rows.mixing or gap)}
            placed |= rows.output_axes
            if self._base.chosen and not (rows.mixing or is_pinned):
                few = study_rows(probe, max(low, 1), min(max(low, 1) + 1, high)) if gap else rows
                found["chooses_by_row"] = not (few.mixing or few.gap)
        lead = next(
            (t.axis_names[n] for t in self._inputs if (n := placed.get(t.name)) is not None), ""
        )
        guessed = axes.output_axes(self._outputs, lead)
        return _with(profiles, batch_axes=guessed | placed, **found)

    def _tuned(self, profiles: Profiles, probe: Probe) -> Profiles:
        low, high = profiles.widest.row_limits
        if profiles.findings.mixing or not (self._options.tunes and low == 1 < high):
            return profiles
        chosen = tuning.choose(profiles, _cost(profiles, probe.with_rows(1)), self._options)
        tuned = tuning.with_tuned_rows(_with(profiles, tuning=chosen))
        if tuned.max_rows > profiles.max_rows and not self._judged(tuned, probe).findings.proven:
            return _with(profiles, tuning=chosen._replace(rows=None))
        return tuned

    # Ties and padding

    def _with_ties(self, profiles: Profiles, probe: Probe) -> Findings:
        findings, profile = profiles.findings, profiles.widest
        free = free_axes(profile, with_rows=True)
        if profile.rows_vary and (wider := probe.with_rows(_ROWS)).fits():
            probe = wider
        if probe.run().lost:
            return findings
        ties = find_ties(probe, free)
        by_name: dict[str, list[tuple[Member, ...]]] = {}
        for group in ties:
            for label in dict.fromkeys(map(self._trials.label, group)):
                by_name.setdefault(label, []).append(
                    tuple(member for member in group if self._trials.label(member) == label)
                )
        untied = [g for label, own in by_name.items() if is_axis_name(label) for g in own[1:]]
        return replace(findings, ties=ties, edits=replace(findings.edits, untied=tuple(untied)))

    def _with_ranked_axes(self, profiles: Profiles, probe: Probe | None) -> Profiles:
        evaluator = probe.evaluator if probe else self._evaluator
        values = {s.name: evaluator.unknown(s.name, s.shape) for s in profiles.valued}
        for profile in profiles:
            shapes = {spec.name: spec.min_shape for spec in profile.data}
            check_enough_to_rank(Probe(evaluator, shapes, values, {}))
        free = tuple(free_axes(profiles.widest, with_rows=False))
        groups = [[m for m in tie if m in free] for tie in profiles.findings.ties or [free]]
        return _with(profiles, ranked=ranked_axes(probe, groups) if probe else free)

    def _with_padding(self, profiles: Profiles, probe: Probe | None) -> Findings:
        findings = profiles.findings
        plan = findings.padding or axes.planned_by_range(profiles, self._options)
        plan = axes.unless_ranked(plan, findings)
        if plan is None or not plan.exact:
            return replace(findings, padding=plan)
        if plan.objection:
            if plan.asked and probe is not None:
                ladders = with_lengths(plan, [profile.inputs for profile in profiles]).axes
                plan = replace(plan, shortest=shortest_that_runs(probe, ladders))
            return replace(findings, padding=plan)
        shapes = {tensor.name: tensor.shape for tensor in self._inputs}
        members = [member for axis in plan.axes for member in axis.members]
        if probe is None or any(shapes[name][axis] != FREE for name, axis in members):
            gap = "" if plan.asked else findings.gap or "the graph cannot be followed"
            return replace(findings, padding=replace(plan, objection=gap))
        if len(plan.axes) > _MOST_PADDED_AXES and not plan.asked:
            many = f"the inputs have {len(plan.axes)} lengths that vary apart"
            return replace(findings, padding=replace(plan, objection=many))
        if not findings.proven and (rows := min(profiles.widest.row_limits[1], _ROWS)) > 1:
            # What holds for one row then says nothing of several.
            probe = wider if (wider := probe.with_rows(rows)).fits() else probe
        full = with_lengths(plan, [profile.inputs for profile in profiles])
        lows = tuple(1 if plan.asked else span(profiles.inputs, a.members)[0] for a in plan.axes)
        judged = study_padding(probe, full, lows)
        doubt = findings.gap or (findings.mixing if profiles.max_rows > 1 else "")
        if judged.proven and doubt:
            judged = replace(judged, proven=False, objection="" if plan.asked else doubt)
        if judged.asked and judged.objection:
            judged = replace(judged, shortest=shortest_that_runs(probe, full.axes))
        return replace(findings, padding=replace(judged, axes=plan.axes))


def _declared(value: ir.Value) -> DeclaredInput:
    if not isinstance(value.type, ir.TensorType):
        raise TypeError(f"{value.name!r} is not a tensor")
    lengths = list(value.shape or ())
    shape: Shape = tuple(max(n, FREE) if isinstance(n, int) else FREE for n in lengths)
    names = tuple("" if isinstance(n, int) else n.value or "" for n in lengths)
    return DeclaredInput(str(value.name), value.type.dtype.numpy(), shape, names)


def _cost(profiles: Profiles, probe: Probe) -> tuning.Cost:
    """The probe's row may be shorter than the longest, so its figures are scaled up."""
    values, evaluator = probe.run().values, probe.evaluator
    largest = profiles.signature.with_rows(profiles.widest.high, 1)
    tried = sum(map(math.prod, probe.shapes.values()))
    scale = sum(map(math.prod, largest[: len(profiles.data)])) / max(tried, 1)

    def size(tensors: Iterable[ir.Value]) -> int:
        found = [values[tensor] for tensor in tensors if tensor in values]
        return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in found)

    computed = sum(math.prod(tensor.shape) for tensor in values.values() if tensor.varies)
    moved = size([*evaluator.inputs.values(), *evaluator.outputs.values()])
    weights = size(evaluator.graph.initializers.values())
    return tuning.Cost(int(computed * scale), int(moved * scale), weights)


def _with_free_rows(tensor: DeclaredInput, axis: int | None) -> DeclaredInput:
    shape = tuple(FREE if n == axis else length for n, length in enumerate(tensor.shape))
    return replace(tensor, shape=shape)


def _doubt(profiles: Profiles) -> tuple[bool, bool, bool]:
    """Where rows could lie on either of two axes, a caller expects them on the first."""
    found, is_unusual = profiles.findings, any(own.batch for own in profiles.signature.inputs)
    return not found.proven, bool(found.mixing), found.proven and is_unusual


def _specs(profiles: Profiles) -> dict[int, Any]:
    return {number: profile.inputs for number, profile in profiles.numbered.items()}


def _with(profiles: Profiles, **found: Any) -> Profiles:
    return Profiles(_specs(profiles), replace(profiles.findings, **found))
