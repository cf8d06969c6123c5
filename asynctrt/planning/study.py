"""Learning from an ONNX graph where its rows lie, whether they mix, and whether it may be padded.

It needs onnx-ir, so it is imported only where it is used.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from asynctrt.errors import InputError, ModelError
from asynctrt.findings import Edits, Findings, Member, Verdict
from asynctrt.graph import ir_model
from asynctrt.graph.analysis.bounds import find_bounds
from asynctrt.graph.analysis.choices import (
    check_enough_to_rank,
    chosen_outputs,
    ranked_axes,
    rankings,
)
from asynctrt.graph.analysis.evaluation import Evaluator, Trace
from asynctrt.graph.analysis.probe import Probe, Range, any_lengths
from asynctrt.graph.analysis.repairs import find_repairs
from asynctrt.graph.analysis.rows import study_rows
from asynctrt.graph.analysis.small_scatters import small_scatters
from asynctrt.graph.analysis.symbolic import Misfit
from asynctrt.graph.analysis.ties import find_ties
from asynctrt.graph.passes.defaults import find_defaults
from asynctrt.graph.passes.division import trapping_divisions
from asynctrt.graph.passes.edits import passes_for, zipped_outputs
from asynctrt.graph.passes.for_tensorrt import MENDED
from asynctrt.graph.passes.lowering import has_any_to_lower, lower
from asynctrt.graph.passes.scatters import reducing_scatters
from asynctrt.graph.source import Source
from asynctrt.options import Options
from asynctrt.planning import axes, tuning
from asynctrt.planning.lengths import span
from asynctrt.planning.links import find_links
from asynctrt.planning.padding import planned_padding
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.ranges import MissingRange, classified, data_inputs
from asynctrt.planning.trials import Trials, at_any_values, free_axes, length_ranges
from asynctrt.planning.unranged import with_guesses
from asynctrt.policy import POLICY
from asynctrt.signature import Axes
from asynctrt.spec import FREE, DeclaredTensor, is_axis_name, matched

_ROWS = 4
_MOST_SIZES_TRIED = 64


def study(source: Source, options: Options, fewest_rows: int) -> Findings:
    return _Study(source, options, fewest_rows).findings()


class _Study:
    def __init__(self, source: Source, options: Options, fewest_rows: int) -> None:
        self._outline, self._options, self._fewest_rows = source.outline, options, fewest_rows
        model = ir_model.read(self._outline)
        defaults = {} if options.refittable else find_defaults(model)
        names = [str(v.name) for v in model.graph.inputs if v.name in defaults or not v.const_value]
        given = matched("shapes=", options.ranges[0], names, "inputs")
        shapeless = [str(value.name) for value in model.graph.inputs if value.shape is None]
        zipped = zipped_outputs(model)
        edits = Edits(
            lowers=not options.refittable and has_any_to_lower(model),
            unzips=bool(zipped),
            optional=tuple(defaults),
            ranks={name: len(given[name].min) for name in shapeless if name in given},
        )
        if edits.lowers:
            lower(model)
        self._base = Findings(
            defaults=defaults,
            metadata={f"{value.name}.classes": keys for value, (_, keys) in zipped.items()},
            convolves=any("Conv" in node.op_type for node in model.graph.all_nodes()),
            edits=edits,
            chosen=chosen_outputs(model),
            divides=bool(trapping_divisions(model)),
            troubles_tensorrt=any(node.op_type in MENDED for node in model.graph.all_nodes()),
            bounds=find_bounds(model.graph),
        )
        self._evaluator = self._evaluator_for(
            edits, model if edits == Edits(edits.lowers) else None
        )
        inputs, self._outputs = source.tensors(self._base)
        self._inputs = classified(inputs, options)
        self._base = replace(self._base, axis_names={t.name: t.axis_names for t in inputs})
        self._trials = Trials(self._inputs)
        given_axes = axes.given_batch_axes(self._inputs, self._outputs, options)
        self._given = dict.fromkeys(defaults) | given_axes
        self._traces: dict[tuple[Evaluator, object], Trace | None] = {}

    def findings(self) -> Findings:
        try:
            profiles, probe = self._freed() or self._as_it_is()
        except MissingRange as error:
            if not error.members:
                raise
            self._base = self._with_ranges(error.members)
            profiles, probe = self._freed() or self._as_it_is()
        if probe is not None:
            profiles = self._tuned(self._with_ties(profiles, probe), probe)
        if rankings(self._evaluator.nodes):
            profiles = self._with_ranked_axes(profiles, probe)
        findings = profiles.findings
        rows = self._traces.get((probe.evaluator, probe.row_axes)) if probe else None
        plan = planned_padding(profiles, self._options, self._inputs, probe, rows)
        edits = replace(findings.edits, maskings=plan.maskings if plan else ())
        if probe is not None and any(reducing_scatters(probe.evaluator.graph)):
            edits = replace(edits, scatters=_small_scatters(profiles, probe))
        return replace(findings, padding=plan, edits=edits)

    def _with_ranges(self, missing: Sequence[Member]) -> Findings:
        is_decoder = self._options.state is not None
        if not is_decoder and (ends := self._trials.limits(self._evaluator, self._given, missing)):
            return replace(self._base, lengths=tuple((member, ends) for member in missing))
        if self._options.takes_any_size:
            return with_guesses(self._base, missing)
        raise self._trials.suggestion(self._evaluator, self._given, missing) from None

    def _evaluator_for(self, edits: Edits, model: ir.Model | None = None) -> Evaluator:
        model = model or ir_model.read(self._outline, passes_for(edits))
        return Evaluator(model, self._options.progress.check)

    def _placed(
        self, inputs: Sequence[DeclaredTensor], choices: Sequence[axes.BatchAxes], **found: Any
    ) -> Iterator[Profiles]:
        return axes.placed(inputs, choices, self._options, replace(self._base, **found))

    # Rows

    def _as_it_is(self) -> tuple[Profiles, Probe | None]:
        """The first placing of the rows that keeps them apart, or else that may, or else any."""
        tried = []
        for profiles in self._placed(
            self._inputs, axes.choices(data_inputs(self._inputs), self._given)
        ):
            probe = self._trials.probe(self._evaluator, profiles)
            tried.append((self._judged(profiles, probe), probe))
            if tried[-1][0].findings.rows.is_proven and not any(
                a.batch for a in profiles.signature.inputs
            ):
                break
        profiles, probe = min(tried, key=lambda pair: _doubt(pair[0]))
        rows = profiles.findings.rows
        if probe is None or rows.allows or not self._takes_one_row(profiles, probe):
            return profiles, probe
        choice = {spec.name: profiles.signature[spec.name].batch for spec in profiles.data}
        if repaired := self._repaired(self._inputs, choice, probe):
            return repaired
        return next(self._placed(self._inputs, [choice], most_rows=1, rows=rows)), probe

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
            inputs = [
                replace(t, shape=Axes(choice.get(t.name)).with_rows(t.shape, FREE))
                for t in self._inputs
            ]
            declared = {tensor.name: tensor.shape for tensor in (*self._inputs, *self._outputs)}
            try:
                one_row = next(self._placed(inputs, [choice], declared=declared, most_rows=1))
            except (InputError, ModelError):
                continue
            size = one_row.input_size(
                one_row.widest.opt if self._base.guessed else one_row.widest.high
            )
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
        self, inputs: Sequence[DeclaredTensor], choice: axes.BatchAxes, probe: Probe, **found: Any
    ) -> tuple[Profiles, Probe] | None:
        """Repairs change nothing on one row, so if rows stay apart, each answer is as it was."""
        if self._options.batching is False or (repairs := find_repairs(probe.with_rows(1))) is None:
            return None
        freed = {name: axis for name in probe.shapes if (axis := choice[name]) is not None}
        edits = replace(self._base.edits, freed=freed, repairs=repairs)
        profiles = next(self._placed(inputs, [choice], edits=edits, **found))
        probe = replace(probe, evaluator=self._evaluator_for(edits))
        judged = self._judged(profiles, probe)
        return (judged, probe) if judged.findings.rows.is_proven else None

    def _judged(self, profiles: Profiles, probe: Probe | None) -> Profiles:
        low, high = profiles.widest.row_limits
        verdict = Verdict("open", "the graph does not run on the shapes that were tried")
        placed, splitting = dict(profiles.findings.batch_axes), Verdict()
        if high < 2 or len(profiles.signature.shared) == len(profiles.data):
            verdict = Verdict()
        elif probe is not None:
            profiles = self._with_ties(profiles, probe)
            shapes = {spec.name: spec.shape for spec in profiles.data}
            is_fixed = low == high and any(shapes[n][axis] != FREE for n, axis in probe.row_axes)
            output_axes, verdict, splitting, trace = study_rows(
                at_any_values(probe, profiles), length_ranges(profiles), high, is_fixed=is_fixed
            )
            placed |= output_axes
            self._traces[probe.evaluator, probe.row_axes] = trace
        lead = next(
            (t.axis_names[n] for t in self._inputs if (n := placed.get(t.name)) is not None), ""
        )
        guessed = axes.output_axes(self._outputs, lead)
        return _with(profiles, batch_axes=guessed | placed, rows=verdict, splitting=splitting)

    def _tuned(self, profiles: Profiles, probe: Probe) -> Profiles:
        low, high = profiles.widest.row_limits
        rows, word = profiles.findings.rows, self._options.batching
        if profiles.findings.guessed or not (
            ((rows.is_proven and word is not False) or (rows.allows and word)) and low == 1 < high
        ):
            return profiles
        cost = _cost(profiles, probe.with_rows(1))
        chosen = tuning.choose(profiles, cost, self._options, self._fewest_rows)
        if chosen.rows is None:
            return _with(profiles, tuning=chosen)
        if chosen.rows > high and not profiles.findings.splitting.is_proven:
            return _with(profiles, tuning=chosen._replace(rows=None))
        specs = tuning.with_rows(profiles.widest.inputs, profiles.signature, chosen.rows)
        return Profiles({0: specs}, replace(profiles.findings, tuning=chosen))

    # Ties

    def _with_ties(self, profiles: Profiles, probe: Probe) -> Profiles:
        findings, profile = profiles.findings, profiles.widest
        if findings.ties is not None:
            return profiles
        free = free_axes(profile, with_rows=True)
        if profile.rows_vary and (wider := probe.with_rows(_ROWS)).fits():
            probe = wider
        if probe.run().lost:
            return profiles
        ties = find_ties(probe, free)
        by_name: dict[str, list[tuple[Member, ...]]] = {}
        for group in ties:
            for label in dict.fromkeys(map(self._trials.label, group)):
                by_name.setdefault(label, []).append(
                    tuple(member for member in group if self._trials.label(member) == label)
                )
        untied = [g for label, own in by_name.items() if is_axis_name(label) for g in own[1:]]
        return _with(profiles, ties=ties, edits=replace(findings.edits, untied=tuple(untied)))

    def _with_ranked_axes(self, profiles: Profiles, probe: Probe | None) -> Profiles:
        evaluator = probe.evaluator if probe else self._evaluator
        values = {s.name: evaluator.unknown(s.name, s.shape) for s in profiles.valued}
        for profile in profiles:
            shapes = {spec.name: spec.min_shape for spec in profile.data}
            check_enough_to_rank(Probe(evaluator, shapes, values, {}))
        free = tuple(free_axes(profiles.widest, with_rows=False))
        groups = [[m for m in tie if m in free] for tie in profiles.findings.ties or [free]]
        return _with(profiles, ranked=ranked_axes(probe, groups) if probe else free)


def _cost(profiles: Profiles, probe: Probe) -> tuning.Cost:
    """The probe's row may be shorter than the longest, so its figures are scaled up."""
    values, evaluator = probe.run().values, probe.evaluator
    largest = profiles.signature.with_rows(profiles.widest.high, 1)
    tried = sum(map(math.prod, probe.shapes.values()))
    scale = sum(map(math.prod, largest[: len(profiles.data)])) / max(tried, 1)

    def size(tensors: Iterable[ir.Value]) -> int:
        found = [values[tensor] for tensor in tensors if tensor in values]
        return sum(tensor.count * tensor.dtype.itemsize for tensor in found)

    computed = sum(tensor.count for tensor in values.values() if tensor.varies)
    moved = size([*evaluator.inputs.values(), *evaluator.outputs.values()])
    weights = size(evaluator.graph.initializers.values())
    return tuning.Cost(int(computed * scale), int(moved * scale), weights)


def _small_scatters(profiles: Profiles, probe: Probe) -> dict[str, int]:
    rows = [Range((member,), *span(profiles.data, [member])[::2]) for member in probe.row_axes]
    lengths = any_lengths([*length_ranges(profiles), *rows])
    try:
        trace = probe.evaluator.run(at_any_values(probe, profiles).feed(lengths))
    except Misfit:
        return {}
    return small_scatters(probe.evaluator.graph, trace.values)


def _doubt(profiles: Profiles) -> tuple[bool, bool, bool]:
    """Where rows could lie on either of two axes, a caller expects them on the first."""
    rows, is_unusual = profiles.findings.rows, any(own.batch for own in profiles.signature.inputs)
    return not rows.is_proven, not rows.allows, rows.is_proven and is_unusual


def _with(profiles: Profiles, **found: Any) -> Profiles:
    specs = {number: profile.inputs for number, profile in profiles.numbered.items()}
    return Profiles(specs, replace(profiles.findings, **found))
