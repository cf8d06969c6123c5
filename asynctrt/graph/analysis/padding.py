"""Whether padding keeps the answer: a padded run must begin with the symbols of an exact one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from asynctrt.findings import Member, PaddedAxis, PaddingPlan, Verdict
from asynctrt.graph.analysis.evaluation import Trace, culprit, lacks
from asynctrt.graph.analysis.probe import Probe
from asynctrt.graph.analysis.symbols import (
    Misfit,
    Symbols,
    TooLarge,
    check_size,
    number_cells,
    places,
)
from asynctrt.graph.ir_model import describe

Lengths = tuple[int, ...]

_FEWEST = 3  # Shorter ones broadcast, or vanish under a stride, and so show less.
_MOST_MASKS_TRIED = 3
_FEW = 64
_PICKING = {
    "Softmax",
    "LogSoftmax",
    "Hardmax",
    "ReduceLogSumExp",
    "ReduceMax",
    "ReduceMin",
    "ArgMax",
    "ArgMin",
}


def study_padding(probe: Probe, plan: PaddingPlan, lows: Lengths) -> PaddingPlan:
    """The plan's axes must have their lengths. `lows` has the shortest request on each."""
    first = None
    for values in [plan.values] if plan.asked else _pad_values(probe, plan.values):
        study = _Study(probe, replace(plan, values=values), lows)
        tried = replace(plan, values=values, verdict=study.verdict())
        if tried.verdict.is_proven:
            return replace(tried, masks=study.masks())
        first = first or tried
    return first or plan


def shortest_that_runs(probe: Probe, axes: Sequence[PaddedAxis]) -> int:
    first = min(axis.lengths[0] for axis in axes)
    lengths = [*range(1, min(first, _FEW)), *(1 << bit for bit in range(6, first.bit_length()))]
    fitting = (n for n in lengths if _at(probe, axes, (n,) * len(axes)).fits())
    return next(fitting, first)


def _pad_values(probe: Probe, zeros: Mapping[str, float]) -> Iterator[Mapping[str, float]]:
    """A mask may mark padding by a zero, by a one, or by a very low number to be added."""
    yield zeros
    for name in list(zeros)[::-1][:_MOST_MASKS_TRIED] if len(zeros) > 1 else ():
        yield {**zeros, name: 1}
        dtype = probe.evaluator.unknown(name, ()).dtype
        if dtype.kind == "f":
            yield {**zeros, name: float(np.finfo(dtype).min)}


def _at(probe: Probe, axes: Sequence[PaddedAxis], lengths: Lengths) -> Probe:
    return probe.with_lengths(
        (member, length)
        for axis, length in zip(axes, lengths, strict=True)
        for member in axis.members
    )


class _Study:
    def __init__(self, probe: Probe, plan: PaddingPlan, lows: Lengths) -> None:
        self._probe, self._plan, self._lows = probe, plan, lows
        self._first: tuple[Lengths, Lengths, Trace] | None = None

    def verdict(self) -> Verdict:
        plan, gap = self._plan, ""
        for lengths, buckets in dict.fromkeys(self._pairs()):
            try:
                exact = self._run(lengths, lengths)
            except (Misfit, TooLarge):
                continue
            try:
                padded = self._run(lengths, buckets)
            except TooLarge:
                continue
            except Misfit as reason:
                if plan.asked:  # That is a mistake in the option, which the open reports.
                    return Verdict()
                return Verdict("unproven", f"the model cannot run when padded: {reason}")
            if objection := self._difference(exact, padded):
                return Verdict("refuted", objection)
            if not (exact.is_too_large or padded.is_too_large):
                gap = gap or exact.gap() or padded.gap()
                self._first = self._first or (lengths, buckets, exact)
        gap = gap or ("" if self._first else "the graph could not be followed at these lengths")
        return Verdict(("open" if plan.asked else "unproven") if gap else "proven", gap)

    def masks(self) -> tuple[Member, ...]:
        """The inputs whose pad value matters, if the graph picks among places.

        A softmax or a maximum over places that are all hidden takes in the padding too.
        """
        picks = any(node.op_type in _PICKING for node in self._probe.evaluator.nodes)
        if self._first is None or not picks:
            return ()
        lengths, buckets, exact = self._first
        members = [member for axis in self._plan.axes for member in axis.members]
        return tuple(
            (name, axis)
            for name, axis in members
            if self._difference(exact, self._run(lengths, buckets, unpadded=name))
        )

    def _pairs(self) -> Iterator[tuple[Lengths, Lengths]]:
        """Odd and even, a little and a lot short, and unlike from one axis to the next."""
        ladders = [axis.lengths for axis in self._plan.axes]

        def pair(wanted: Sequence[int], top: bool = False) -> tuple[Lengths, Lengths]:
            lengths = tuple(
                min(max(n, low), ladder[-1])
                for n, low, ladder in zip(wanted, self._lows, ladders, strict=True)
            )
            buckets = tuple(
                ladder[-1] if top else next((b for b in ladder if b > n), ladder[-1])
                for n, ladder in zip(lengths, ladders, strict=True)
            )
            return lengths, buckets

        def short(by: int) -> list[int]:
            ends = enumerate(zip(self._lows, ladders, strict=True))
            return [min(max(low, _FEWEST) + by + n, ladder[-1] - 1) for n, (low, ladder) in ends]

        pairs = [
            pair(short(0)),
            pair(short(1), top=True),
            pair([1] * len(ladders)),
            pair([ladder[0] for ladder in ladders]),
            pair([ladder[-1] // 2 for ladder in ladders]),
            pair([ladder[-1] - 1 for ladder in ladders]),
            *(pair(short(by)) for by in range(1, min(self._probe.spare_runs, _FEW))),
        ]
        return (found for found in pairs if found[0] != found[1])

    def _run(self, lengths: Lengths, buckets: Lengths, unpadded: str | None = None) -> Trace:
        evaluator, axes = self._probe.evaluator, self._plan.axes
        probe = _at(self._probe, axes, buckets)
        feed = probe.feed()
        for name, value in self._plan.values.items():
            shape, marks, is_own = probe.shapes[name], [], np.ones((), bool)
            for padded, length in zip(axes, lengths, strict=True):
                for axis in (axis for member, axis in padded.members if member == name):
                    marks.append(places(shape[axis], axis, len(shape)))
                    check_size(np.broadcast_shapes(*(mark.shape for mark in marks)))
                    is_own = is_own & (marks[-1] < length)
            own = evaluator.unknown(name, shape, *marks)
            cells = np.where(is_own | (name == unpadded), own.cells, number_cells(value))
            feed[name] = own.having(shape, cells)
        return evaluator.run(feed, simplifies=True)

    def _difference(self, exact: Trace, padded: Trace) -> str:
        for name, value in self._probe.evaluator.outputs.items():
            wanted, found = exact.values.get(value), padded.values.get(value)
            if wanted and found and not _begins_with(found, wanted):
                node = culprit(value, lambda v: lacks(padded, exact, v))
                return f"padding changes output {name!r}{f', at {describe(node)}' if node else ''}"
        return ""


def _begins_with(whole: Symbols, part: Symbols) -> bool:
    if whole.rank != part.rank:
        return False
    for axis, length in enumerate(part.shape):
        whole = whole.cut(axis, slice(length))
    return whole.equals(part)
