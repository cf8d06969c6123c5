"""Where a model's `Findings` come from: its graph, the cache, or the name of its engine."""

import base64
import functools
import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from asynctrt.backends.options import Options
from asynctrt.cache import cache_for_graph, entry_name
from asynctrt.errors import AsyncTRTError, DeviceError, ModelError
from asynctrt.findings import VERSION, Edits, Findings, PaddingPlan, Tuning
from asynctrt.graph import onnx_file
from asynctrt.graph.protobuf import without_weights
from asynctrt.graph.source import Source
from asynctrt.graph.steps import with_steps
from asynctrt.planning import axes
from asynctrt.planning.ranges import DeclaredInput, resolve_profiles
from asynctrt.spec import TensorSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RULES = 4  # Raise this when the same graph and options would lead to other findings.
_MARK = "asynctrt findings "
_LONGEST_NAME = 4095  # TensorRT's limit. It refuses a plan with anything after its end.
_MOST_UNPACKED = 16 << 20


def studied(source: Source, options: Options) -> Options:
    """With the findings of an ONNX model, if its graph can be read."""
    if not source.is_onnx or options.findings is not None:
        return options
    try:
        return replace(options, findings=_findings(source, options))
    except DeviceError as error:  # A package is missing.
        _warn_once(str(error))
    except onnx_file.NotOnnx:
        pass  # The runtime has its own words for this.
    return options


def _findings(source: Source, options: Options) -> Findings | None:
    outline = onnx_file.parse(source, slim := without_weights(source.read()))
    cache = cache_for_graph(options, outline)
    name = entry_name(
        "findings",
        (VERSION, _RULES, hashlib.sha256(slim).hexdigest()),
        [repr(given) for given in (options.profiles, options.axes, options.batch_axes)],
        (options.max_batch, repr(options.buckets), options.frees_rows, options.refittable),
        (options.tunes, options.adds_profiles, options.fewest_rows, options.memory_limit is None),
        *([dict(options.state.links)] if options.state else ()),
    )
    if cache and (entry := cache.read(name)):
        return Findings.decode(entry[0])
    onnx_file.require("onnx_ir", "reading the model's graph")
    from asynctrt.graph.passes.pieces import RANKS_A_FREE_AXIS
    from asynctrt.planning.study import study

    options.progress.begin("Reading the graph")
    try:
        findings = study(outline, options)
    except AsyncTRTError:
        raise
    except Exception as error:  # onnx-ir has no one class for a malformed graph.
        if options.buckets and any(n.doc_string == RANKS_A_FREE_AXIS for n in outline.graph.node):
            raise ModelError(
                f"{axes.RANKED}, and the graph cannot be read to rule that out ({error!r}); "
                "leave out buckets=, or the step"
            ) from None
        logger.info(
            "only samples can check %s, whose graph cannot be read: %s", source, repr(error)
        )
        return None
    if cache:
        cache.write(name, findings.encode(), b"")
    return findings


def as_changed_or_not(source: Source, options: Options, use: Callable[[Source, Options], T]) -> T:
    """If a model cannot be used as it was tuned, or with its rows freed, that is undone."""
    source = with_steps(source, options)
    while True:
        options = studied(source, options)
        try:
            return use(source, options)
        except (ModelError, DeviceError) as error:
            if options.progress.stop.is_set():
                raise
            found = options.findings or Findings()
            if found.tuning != Tuning():
                logger.info("the model is not tuned, because as tuned: %s", str(error))
                options = replace(options, findings=replace(found, tuning=Tuning()))
            elif found.edits.freed:
                logger.info("the model keeps its one row, because with more: %s", str(error))
                options = replace(options, findings=None, frees_rows=False, tunes=False)
            else:
                raise


def as_engine_name(findings: Findings) -> str:
    """What matters least is left out, if the name would be too long."""
    whole = replace(findings, edits=Edits())
    plain = replace(whole, metadata={})
    nameless = replace(plain, axis_names={}, ties=None)
    shorter = (whole, plain, nameless, replace(nameless, padding=None))
    for findings in (*shorter, *(replace(each, bounds=()) for each in shorter)):
        packed = zlib.compress(json.dumps(findings.encode(), separators=(",", ":")).encode(), 9)
        if len(name := _MARK + base64.b85encode(packed).decode()) <= _LONGEST_NAME:
            return name
    logger.warning("the engine has no room for what its graph showed, so open the ONNX instead")
    return as_engine_name(Findings(mixing=findings.mixing[:500]))


def remembered(
    name: str, inputs: Sequence[DeclaredInput], outputs: Sequence[TensorSpec], options: Options
) -> Options:
    """With the findings in an engine's name, as far as they hold for these options."""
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
        options = axes.assumed(inputs, outputs, options)
        return replace(options, findings=replace(options.findings or Findings(), mixing=unread))

    given = axes.given_batch_axes(inputs, outputs, options)
    if any(findings.batch_axes.get(tensor, 0) != axis for tensor, axis in given.items()):
        raise ModelError(
            f"batch_axes= is {given}, but the engine was built with {dict(findings.batch_axes)}; "
            "rebuild it with these"
        )
    if options.buckets is None:
        return replace(options, findings=findings)
    bare = replace(options, findings=replace(findings, padding=None))
    plan = axes.planned(inputs, dict(findings.batch_axes), options)
    plan = plan or axes.planned_by_range(resolve_profiles(inputs, bare), options)
    plan = axes.unless_ranked(_judged_as(plan, findings.padding), findings)
    return replace(options, findings=replace(findings, padding=plan))


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("only samples can check a model, because %s", reason)


def _judged_as(plan: PaddingPlan | None, known: PaddingPlan | None) -> PaddingPlan | None:
    """The graph's verdict carries over to other lengths, but not to other axes or values."""
    if plan is None or known is None or dict(plan.values) != dict(known.values):
        return plan
    if {frozenset(a.members) for a in plan.axes} != {frozenset(a.members) for a in known.axes}:
        return plan
    objection = known.objection if known.objection.startswith("padding changes") else ""
    return replace(plan, proven=known.proven, objection=objection)
