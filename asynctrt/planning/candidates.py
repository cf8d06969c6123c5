"""The one way from a source and options to plans, and the one loop over them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from asynctrt.cache import entry_name
from asynctrt.errors import AsyncTRTError, DeviceError, InputError, ModelError, WrongAnswerError
from asynctrt.findings import RANKED, VERSION, Findings, Tuning
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.graph.steps import outline_with_steps
from asynctrt.options import Options
from asynctrt.planning.axes import assumed
from asynctrt.planning.links import find_links
from asynctrt.planning.plan import Plan
from asynctrt.planning.ranges import classified
from asynctrt.planning.remedies import remedies
from asynctrt.planning.unranged import with_open_ends

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RULES = 8  # Raise this when the same graph and options would lead to other steps or findings.
_FEWEST_NODES_CACHED = 64  # What follows from a smaller graph is as soon worked out again.


def plans(source: Source, options: Options, fewest_rows: int = 1) -> Iterator[Plan]:
    """The fastest first and the plainest last. No batch size is lowered past `fewest_rows`."""
    for plugin in options.plugins:
        if not plugin.is_file():
            raise ModelError(f"the plugin library {str(plugin)!r} is missing")
    if not source.is_onnx:
        outline_with_steps(source, options.before, options.after)  # It refuses any.
        if options.precision or options.workspace or len(options.ranges) > 1:
            raise ModelError(
                f"{source} is an engine, which is built already; precision=, workspace= and "
                "profiles= apply to ONNX"
            )
        yield Plan(source, options, Findings(), ())
        return
    yield (plan := _plan(source, options, fewest_rows))
    if plan.findings.tuning != Tuning():
        yield replace(plan, findings=replace(plan.findings, tuning=Tuning()))
    if plan.findings.edits.freed:
        yield replace(_plan(source, replace(options, batching=False), 1), options=options)


def first_that_works(
    candidates: Iterable[Plan],
    attempt: Callable[[Plan], T | None],
    explain: Callable[[Plan, WrongAnswerError], WrongAnswerError] = lambda _, error: error,
) -> T:
    """`attempt` builds and checks a plan. It may return None for any but the plainest."""
    for plan in candidates:
        try:
            if (result := attempt(plan)) is not None:
                return result
        except (ModelError, DeviceError) as error:
            is_wrong = isinstance(error, WrongAnswerError)
            if plan.options.progress.stop.is_set() or (plan.is_plainest and not is_wrong):
                raise
            level = logging.WARNING if is_wrong else logging.INFO
            logger.log(level, "another plan is tried, because with this one: %s", str(error))
            if isinstance(error, WrongAnswerError) and plan.is_plainest:
                if (result := _first_that_is_right(plan, attempt)) is None:
                    raise explain(plan, error) from None
                return result
    raise AssertionError("the plainest plan was declined")


def _first_that_is_right(wrong: Plan, attempt: Callable[[Plan], T | None]) -> T | None:
    for remedy, plan in remedies(wrong, plans):
        try:
            if (result := attempt(plan)) is not None:
                logger.warning("the engine is right when it %s, and is served so", remedy)
                return result
        except (InputError, ModelError, DeviceError) as error:
            plan.options.progress.check()
            logger.info("it is no remedy that the engine %s: %s", remedy, str(error))
    return None


def _plan(source: Source, options: Options, fewest_rows: int) -> Plan:
    cache = options.cache if len(source.outline.graph.node) >= _FEWEST_NODES_CACHED else None
    shaping = options.having("plan", "engine"), options.takes_any_size, fewest_rows
    key = (VERSION, _RULES, source.outline_digest, *shaping)
    entry = cache.read(entry_name("plan", *key)) if cache else None
    outline = entry[1] if entry else outline_with_steps(source, options.before, options.after)
    source = source.with_outline(outline)
    findings = Findings.decode(entry[0]) if entry else _studied(source, options, fewest_rows)
    if cache and not entry:
        cache.write(entry_name("plan", *key), findings.encode(), outline)
    inputs, outputs = source.tensors(findings)
    if options.state and len(outputs) == len(source.outline.graph.output):
        find_links(options.state, inputs, outputs)  # Before a build, which may take minutes.
    findings = with_open_ends(findings, inputs, options)
    return Plan(source, options, findings, classified(inputs, options))


def _studied(source: Source, options: Options, fewest_rows: int) -> Findings:
    onnx_file.require("onnx_ir", "reading the model's graph")
    from asynctrt.graph.passes.pieces import RANKS_A_FREE_AXIS
    from asynctrt.planning.study import study

    options.progress.begin("Reading the graph")
    try:
        return study(source, options, fewest_rows)
    except AsyncTRTError:
        raise
    except Exception as error:  # onnx-ir has no one class for a malformed graph.
        nodes = source.outline.graph.node
        if options.buckets and any(node.doc_string == RANKS_A_FREE_AXIS for node in nodes):
            raise ModelError(
                f"{RANKED}, and the graph cannot be read to rule that out ({error!r}); "
                "leave out buckets=, or the step"
            ) from None
        logger.info("nothing is known of %s, whose graph is unread: %s", source, repr(error))
    return assumed(*source.tensors(Findings()), options)
