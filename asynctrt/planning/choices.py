"""A plan's choices as people read them, each with its reason."""

from collections.abc import Iterator
from typing import NamedTuple

from asynctrt.findings import PaddingPlan, Tuning, Verdict
from asynctrt.options import Options
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.tuning import DEFAULT_MAX_BATCH
from asynctrt.policy import POLICY
from asynctrt.spec import format_size


class Choice(NamedTuple):
    name: str
    choice: str
    reason: str


def choices(profiles: Profiles, options: Options, *, is_onnx: bool) -> list[Choice]:
    findings, rows = profiles.findings, profiles.findings.rows
    if isinstance(options.batching, bool):
        rows = Verdict("allowed" if options.batching else "declined", "batching= was passed")
    elif rows.kind == "open":
        rows = Verdict("unproven", rows.reason or "the graph shows nothing either way")
    axes = {name: profiles.signature[name].batch for name in findings.batch_axes}
    found = [
        *_rewrites(profiles, options),
        Choice("batch axes", str(axes), _why_these_axes(profiles, options)),
        Choice("batching", *_said(rows, "the graph keeps rows independent")),
        Choice("max_batch", str(profiles.max_rows), _why_these_rows(profiles, options, is_onnx)),
        Choice("padding", *_padding(profiles, options)),
    ]
    if bounded := [ends for member, ends in findings.lengths if member not in findings.unbounded]:
        found.append(Choice("lengths", f"1..{bounded[0][-1]}", "the graph takes no longer rows"))
    if findings.tuning.one_row_profile:
        found.append(
            Choice(
                "profiles",
                "two more, for one row and for a full batch"
                if findings.tuning.full_profile
                else "one more, for one row",
                "a row is heavy, and runs faster at a fixed size",
            )
        )
    if is_onnx:
        asked = "precision= was passed; it applies on a GPU" if options.precision else "the default"
        found.append(Choice("precision", options.precision or "as exported", asked))
        undone = ["untuned"] * (findings.tuning != Tuning()) + [
            "with the export's own rows"
        ] * bool(findings.edits.freed)
        found += [
            Choice("next plan", each, "if the one before fails to build or batch")
            for each in undone
        ]
    return found


def padded_lengths(plan: PaddingPlan) -> str:
    parts = []
    for padded in plan.axes:
        (name, axis), more = padded.members[0], len(padded.members) - 1
        others = f" and {more} more" if more else ""
        parts.append(f"axis {axis} of {name!r}{others} is padded to {list(padded.lengths)}")
    return ", and ".join(parts)


def why_unpadded(profiles: Profiles, *, is_refused: bool) -> str:
    if is_refused:
        return "buckets=False was passed"
    return (
        "no range was given, and the CPU needs none"
        if profiles.findings.guessed
        else "no length varies"
    )


def _rewrites(profiles: Profiles, options: Options) -> Iterator[Choice]:
    findings, edits = profiles.findings, profiles.findings.edits
    for option, chains in (("before", options.before), ("after", options.after)):
        for name, steps in chains.items():
            yield Choice("rewrite", f"add {list(steps)} {option} {name!r}", f"{option}= was passed")
    for is_made, what, why in (
        (edits.lowers, "use standard operators", "TensorRT lacks some of the model's"),
        (edits.unzips, "give ZipMap's scores as a tensor", "maps cannot share a batch"),
        (edits.optional, f"make {list(edits.optional)} inputs", "the model gives them defaults"),
        (edits.ranks, f"give the ranks {dict(edits.ranks)}", "the model declares none"),
        (edits.freed, "free the batch axis", "the export takes one row, and its rows stay apart"),
        (
            edits.scatters,
            "turn small scatters into reductions",
            "TensorRT-RTX has none that reduce",
        ),
        (edits.untied, "rename like-named axes", "TensorRT would hold them equal"),
        (edits.maskings, "mask the padding exactly", "the model's mask only adds a large number"),
        (findings.troubles_tensorrt, "mend some operators", "TensorRT fails on them as exported"),
        (findings.divides, "guard integer divisions", "on the CPU, a bad divisor would trap"),
    ):
        if is_made:
            yield Choice("rewrite", what, why)


def _said(verdict: Verdict, proof: str) -> tuple[str, str]:
    if verdict.kind == "open":
        return "if samples agree", verdict.reason or "the graph shows nothing either way"
    return "on" if verdict.allows else "off", verdict.reason or proof


def _why_these_axes(profiles: Profiles, options: Options) -> str:
    if options.batch_axes:
        return "batch_axes= was passed"
    return "the graph shows them" if profiles.findings.rows.is_proven else "the shapes suggest them"


def _why_these_rows(profiles: Profiles, options: Options, is_onnx: bool) -> str:
    findings = profiles.findings
    if profiles.max_rows == options.max_batch:
        return "max_batch= was passed"
    if not is_onnx:
        return "the engine was built for that"
    if (findings.tuning.rows or 0) > DEFAULT_MAX_BATCH:
        return "a row is light, so the default was raised"
    if findings.tuning.rows or 1 < (findings.most_rows or 0) < DEFAULT_MAX_BATCH:
        return f"more rows would move over {format_size(POLICY.most_batch_bytes)} in a batch"
    if profiles.max_rows == DEFAULT_MAX_BATCH and profiles.widest.rows_vary:
        return "the default"
    return "the model or the ranges allow no more"


def _padding(profiles: Profiles, options: Options) -> tuple[str, str]:
    if (plan := profiles.padding) is None:
        return "off", why_unpadded(profiles, is_refused=options.buckets is False)
    if not plan.exact:
        return padded_lengths(plan), "exact=False was passed"
    choice, reason = _said(plan.verdict, "the graph shows that this keeps the answer")
    if plan.applies:
        choice = padded_lengths(plan) + ", if samples agree" * (not plan.verdict.is_proven)
    return choice, reason
