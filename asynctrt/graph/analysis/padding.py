"""Whether padding keeps the answer at every length, and how long each output then is.

Each padded length is followed in a run of its own, in which the others are any length and hold any
values. So padding one after another keeps the answer too.
"""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from asynctrt.findings import Cut, Hidden, Masking, Member, PaddedAxis, PaddingPlan, Verdict
from asynctrt.graph.analysis import sizes, spans
from asynctrt.graph.analysis.evaluation import Trace
from asynctrt.graph.analysis.operators.call import Subject
from asynctrt.graph.analysis.probe import Probe, Range, any_lengths
from asynctrt.graph.analysis.sizes import Axis
from asynctrt.graph.analysis.symbolic import Mark, Misfit
from asynctrt.graph.ir_model import describe
from asynctrt.graph.passes.masking import SENTINELS

_MOST_MASKS_TRIED = 3
_FEW = 64


class PaddingStudy:
    def __init__(
        self,
        probe: Probe,
        ranges: Sequence[Range],
        padded: Sequence[Range],
        rows: Trace | None,
        carriers: Sequence[str],
    ) -> None:
        """`ranges` has each length that varies, and `padded` those of the plan's axes.

        `rows` shows where the rows lie, if there may be several. One of the `carriers` may be
        padded with a sentinel.
        """
        self._probe, self._ranges, self._padded = probe, [*ranges, *padded], padded
        self._rows, self._carriers = rows, carriers
        self._numbers = {node: n for n, node in enumerate(probe.evaluator.graph.all_nodes())}

    def judged(self, plan: PaddingPlan) -> PaddingPlan:
        first = None
        for values in [plan.values] if plan.asked else self._pad_values(plan.values):
            tried = replace(plan, values=values, verdict=Verdict("proven"))
            for padded in self._padded:
                if tried.verdict.is_proven and padded.low < padded.high:
                    tried = self._with_axis(tried, padded)
            if tried.verdict.is_proven:
                return tried
            first = first or replace(tried, masks=(), maskings=())
        return first or plan

    def cuts(self) -> dict[str, tuple[Cut, ...]] | None:
        """None unless the graph gives the length of each axis that follows a padded one."""
        lengths, evaluator = any_lengths(self._ranges), self._probe.evaluator
        padded = frozenset().union(
            *(sizes.axes_in(lengths[own.members[0]]) for own in self._padded)
        )
        found = {}
        try:
            values = evaluator.run(self._probe.feed(lengths)).values
            for name, value in evaluator.outputs.items():
                found[name] = tuple(
                    Cut(axis, sizes.written(length))
                    for axis, length in enumerate(values[value].shape)
                    if (axes := sizes.axes_in(length)) & padded or any(a.is_unknown for a in axes)
                )
        except (LookupError, Misfit):
            return None
        return {name: own for name, own in found.items() if own}

    def _pad_values(self, zeros: Mapping[str, float]) -> Iterator[Mapping[str, float]]:
        """A mask may mark padding by a zero, by a one, or by a very low number to be added."""
        yield zeros
        for name in list(zeros)[::-1][:_MOST_MASKS_TRIED] if len(zeros) > 1 else ():
            yield {**zeros, name: 1}
            if (dtype := self._dtype(name)).kind == "f":
                yield {**zeros, name: float(np.finfo(dtype).min)}

    def _with_axis(self, plan: PaddingPlan, padded: Range) -> PaddingPlan:
        carrier = self._carrier(padded)
        subject, verdict = self._run(plan.values, padded, carrier)
        if not verdict.is_proven:
            is_a_doubt = verdict.kind == "open" and not plan.asked
            return replace(
                plan, verdict=verdict._replace(kind="unproven") if is_a_doubt else verdict
            )
        if carrier and subject.masked:
            hidden = tuple(dict.fromkeys(self._hidden(*place) for place in subject.masked))
            rows = dict(self._probe.row_axes).get(carrier[0])
            sentinel = SENTINELS[self._dtype(carrier[0]).name]
            masking = Masking(*carrier, rows, sentinel, plan.values[carrier[0]], hidden)
            plan = replace(plan, maskings=(*plan.maskings, masking))
        if subject.needs_a_visible_place:
            masks = [
                member
                for member in padded.members
                if not self._run(plan.values, padded, carrier, member[0])[1].is_proven
            ]
            plan = replace(plan, masks=(*plan.masks, *masks))
        return plan

    def _run(
        self, values: Mapping[str, float], padded: Range, carrier: Member | None, unpadded: str = ""
    ) -> tuple[Subject, Verdict]:
        """The padding of the input called `unpadded` may hold anything."""
        axis, evaluator = Axis(padded.low, padded.high), self._probe.evaluator
        lengths = any_lengths(self._ranges) | dict.fromkeys(padded.members, axis.size)
        marks = {}
        for name, place in padded.members:
            fill = spans.ANY if name == unpadded else spans.exactly(values[name])
            marks[name, place] = Mark(axis.size, fill=spans.rounded(fill, self._dtype(name)))
        subject = Subject(axis, True, lambda value: bool(carrier) and self._can_mask(value))
        try:
            trace = evaluator.run(self._probe.feed(lengths, marks), subject)
        except Misfit as reason:
            return subject, Verdict("open", f"the model cannot run when padded: {reason}")
        for name, value in evaluator.outputs.items():
            tensor = trace.values.get(value)
            if tensor and (tensor.fault or any(mark.outer != 1 for mark in tensor.marks.values())):
                node = tensor.fault.node if tensor.fault else value.producer()
                where = f", at {describe(node)}" if node else ""
                return subject, Verdict("refuted", f"padding changes output {name!r}{where}")
        is_whole = all(value in trace.values for value in evaluator.outputs.values())
        return subject, Verdict("proven") if is_whole else Verdict("open", trace.gap())

    def _carrier(self, padded: Range) -> Member | None:
        """An input whose only lengths that vary are its rows and this one. A mask comes last."""
        varying = {member for own in self._ranges for member in own.members}
        varying -= set(self._probe.row_axes)
        for name, axis in reversed(padded.members):
            has_one_length = {member for member in varying if member[0] == name} == {(name, axis)}
            has_rows = self._rows is None or name in dict(self._probe.row_axes)
            if (
                name in self._carriers
                and self._dtype(name).name in SENTINELS
                and has_one_length
                and has_rows
            ):
                return name, axis
        return None

    def _can_mask(self, value: ir.Value) -> bool:
        is_outermost = all(use.node.graph is self._probe.evaluator.graph for use in value.uses())
        return is_outermost and (self._rows is None or self._row_axis(value) is not None)

    def _row_axis(self, value: ir.Value | None) -> int | None:
        tensor = self._rows.values.get(value) if self._rows and value else None
        return next(
            (a for a, mark in (tensor.marks if tensor else {}).items() if mark.is_plain), None
        )

    def _hidden(
        self, node: ir.Node, operand: int, axis: int, infinity: float, rank: int, dtype: str
    ) -> Hidden:
        rows = self._row_axis(node.inputs[operand])
        return Hidden(self._numbers[node], operand, axis, rows, rank, dtype, infinity > 0)

    def _dtype(self, name: str) -> np.dtype[Any]:
        return self._probe.evaluator.unknown(name, ()).dtype


def shortest_that_runs(probe: Probe, axes: Sequence[PaddedAxis]) -> int:
    def fits(length: int) -> bool:
        return probe.with_lengths((m, length) for axis in axes for m in axis.members).fits()

    first = min(axis.lengths[0] for axis in axes)
    short = next(filter(fits, range(1, min(first, _FEW))), None)
    return short or min(first, _FEW + bisect.bisect_left(range(_FEW, first), True, key=fits))
