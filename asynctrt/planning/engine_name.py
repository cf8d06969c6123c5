"""An engine keeps its graph's `Findings` in its network's name."""

import base64
import json
import logging
import zlib
from collections.abc import Sequence
from dataclasses import replace

from asynctrt.errors import ModelError
from asynctrt.findings import Edits, Findings, PaddingPlan, Verdict
from asynctrt.options import Options
from asynctrt.planning import axes
from asynctrt.planning.ranges import resolve_profiles
from asynctrt.spec import DeclaredTensor, TensorSpec

logger = logging.getLogger(__name__)

_MARK = "asynctrt findings "
_LONGEST_NAME = 4095  # TensorRT's limit. It refuses a plan with anything after its end.
_MOST_UNPACKED = 16 << 20


def as_engine_name(findings: Findings) -> str:
    """What matters least is left out, if the name would be too long."""
    whole = replace(findings, edits=Edits())
    if plan := whole.padding:
        maskings = tuple(masking._replace(hidden=()) for masking in plan.maskings)
        whole = replace(whole, padding=replace(plan, maskings=maskings))
    count = len(whole.sketches)  # Their samples depend on the rest, so they are the first to go.
    fewer = [replace(whole, sketches=whole.sketches[:n]) for n in range(count, -1, -1)]
    plain = replace(whole := fewer[-1], metadata={})
    nameless = replace(plain, axis_names={}, ties=None)
    shorter = (whole, plain, nameless, replace(nameless, padding=None))
    for findings in (*fewer[:-1], *shorter, *(replace(each, bounds=()) for each in shorter)):
        packed = zlib.compress(json.dumps(findings.encode(), separators=(",", ":")).encode(), 9)
        if len(name := _MARK + base64.b85encode(packed).decode()) <= _LONGEST_NAME:
            return name
    logger.warning("the engine has no room for what its graph showed, so open the ONNX instead")
    why = "" if findings.rows.allows else findings.rows.reason[:500]
    return as_engine_name(Findings(rows=Verdict("refuted" if why else "open", why)))


def findings_of_engine(
    name: str, inputs: Sequence[DeclaredTensor], outputs: Sequence[TensorSpec], options: Options
) -> Findings:
    """Those in its name, as far as they hold for these options."""
    if not name.startswith(_MARK):
        return axes.assumed(inputs, outputs, options)
    try:
        packed = base64.b85decode(name.removeprefix(_MARK))
        findings = Findings.decode(
            json.loads(zlib.decompressobj().decompress(packed, _MOST_UNPACKED))
        )
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        unread = (
            f"what the engine remembers of its graph cannot be read ({error}); upgrade asynctrt"
        )
        return replace(axes.assumed(inputs, outputs, options), rows=Verdict("unproven", unread))
    given = axes.given_batch_axes(inputs, outputs, options)
    if any(findings.batch_axes.get(tensor, 0) != axis for tensor, axis in given.items()):
        raise ModelError(
            f"batch_axes= is {given}, but the engine was built with {dict(findings.batch_axes)}; "
            "rebuild it with these"
        )
    if options.buckets is None:
        return findings
    bare = replace(findings, padding=None)
    plan = axes.planned(inputs, dict(findings.batch_axes), options)
    plan = plan or axes.planned_by_range(resolve_profiles(inputs, options, bare), options)
    plan = axes.unless_ranked(_judged_as(plan, findings.padding), findings)
    return replace(findings, padding=plan)


def _judged_as(plan: PaddingPlan | None, known: PaddingPlan | None) -> PaddingPlan | None:
    """The graph's verdict carries over to other lengths, but not to other axes or values."""
    if plan is None or known is None or dict(plan.values) != dict(known.values):
        return plan
    if {frozenset(a.members) for a in plan.axes} != {frozenset(a.members) for a in known.axes}:
        return plan
    plan = replace(plan, cuts=known.cuts, maskings=known.maskings)
    is_settled = known.verdict.kind in ("proven", "refuted")
    return replace(plan, verdict=known.verdict) if is_settled else plan
