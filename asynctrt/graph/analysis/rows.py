"""Whether each row of the outputs comes from that row of the inputs alone, and where it lies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asynctrt.findings import Verdict
from asynctrt.graph.analysis.evaluation import Trace, unshifted
from asynctrt.graph.analysis.operators.call import Subject
from asynctrt.graph.analysis.probe import Probe, Range, any_lengths
from asynctrt.graph.analysis.sizes import LARGEST, Axis, equal
from asynctrt.graph.analysis.symbolic import Fault, Mark, Misfit, Symbolic
from asynctrt.graph.ir_model import describe

# Each takes one scale from a whole tensor. They are looked for where the graph cannot be followed.
_QUANTISERS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}


class Rows(NamedTuple):
    output_axes: Mapping[str, int]
    merging: Verdict
    splitting: Verdict = Verdict()
    """For a request of more rows than a batch holds."""
    trace: Trace | None = None


def study_rows(probe: Probe, ranges: Sequence[Range], most: int, *, is_fixed: bool = False) -> Rows:
    """For batches of up to `most` rows, at each length in the ranges.

    A graph that `is_fixed` takes exactly that many, so a row has no answer but as one of them.
    """
    try:
        for rows in dict.fromkeys([most] if is_fixed else [max(_rows_of(probe), 2), most]):
            probe.with_rows(rows).run()
    except Misfit as reason:
        return Rows({}, Verdict("refuted", f"the model cannot run on {rows} rows: {reason}"))
    found = _run(probe, ranges, most if is_fixed else Axis(1, LARGEST))
    if is_fixed or found.merging.is_proven:
        return found._replace(splitting=found.merging)
    bounded = _run(probe, ranges, Axis(1, most))
    if not bounded.merging.is_proven:
        return bounded
    return bounded._replace(splitting=Verdict("refuted", found.merging.reason))


def _rows_of(probe: Probe) -> int:
    name, axis = probe.row_axes[0]
    return probe.shapes[name][axis]


def _run(probe: Probe, ranges: Sequence[Range], axis: Axis | int) -> Rows:
    rows = axis if isinstance(axis, int) else axis.size
    lengths = any_lengths(ranges) | dict.fromkeys(probe.row_axes, rows)
    feed = probe.feed(lengths, dict.fromkeys(probe.row_axes, Mark(rows)))
    try:
        trace = probe.evaluator.run(feed, Subject(None if isinstance(axis, int) else axis))
    except Misfit as reason:
        return Rows({}, Verdict("open", f"the graph cannot be followed at every size: {reason}"))
    axes, objection = {}, ""
    for name, value in probe.evaluator.outputs.items():
        if (tensor := trace.values.get(value)) is None:
            continue
        node = value.producer()
        tensor, given = unshifted(tensor, node) if node else tensor, probe.batch_axes.get(name, -1)
        places = [n for n, length in enumerate(tensor.shape) if equal(length, rows)]
        kept = [n for n in places if _holds_rows(tensor, n) and given in (-1, n)]
        if places:
            axes[name] = (kept or places)[0]
        if tensor.fault and places:
            objection = objection or f"a row of output {name!r} changes {_where(tensor.fault)}"
        elif tensor.fault or not kept:
            objection = objection or _unsplittable(probe, name)
    if objection := objection or _objection_before_a_gap(probe, trace):
        return Rows(axes, Verdict("refuted", objection), trace=trace)
    is_whole = all(value in trace.values for value in probe.evaluator.outputs.values())
    return Rows(axes, Verdict("proven") if is_whole else Verdict("open", trace.gap()), trace=trace)


def _holds_rows(tensor: Symbolic, axis: int) -> bool:
    return (
        tensor.marks[axis].is_plain
        if axis in tensor.marks
        else not tensor.marks and axis in tensor.repeats
    )


def _where(fault: Fault) -> str:
    return f"with {fault.cause}, at {describe(fault.node)}"


def _unsplittable(probe: Probe, name: str) -> str:
    value, rows = probe.evaluator.outputs[name], max(_rows_of(probe), 2)
    tensor, node = probe.with_rows(rows).run().values.get(value), value.producer()
    shape = f"shape {tensor.shape} for {rows} rows" if tensor else "no axis for the rows"
    source = f"; it comes from {describe(node)}" if node else ""
    return f"output {name!r} has {shape}, so it cannot be split by row{source}"


def _objection_before_a_gap(probe: Probe, trace: Trace) -> str:
    """What the user's word on an unknown operator could not make good."""
    for node in probe.evaluator.graph if trace.lost else ():
        if node.outputs and node.outputs[0] in trace.values:
            continue
        if node.op_type in _QUANTISERS:
            return f"{describe(node)} takes one scale from all the rows"
        for tensor in (trace.values.get(value) for value in node.inputs if value is not None):
            if tensor and tensor.fault and tensor.varies:
                return f"a row changes {_where(tensor.fault)}"
    return ""
