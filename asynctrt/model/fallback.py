"""Finding the stages of a model that TensorRT cannot take whole, and remembering them."""

import itertools
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from asynctrt.backends.cpu import infer_tensors
from asynctrt.backends.tensorrt.build import check_parses
from asynctrt.cache import entry_name
from asynctrt.cuda.captures import disturbing
from asynctrt.errors import ModelError, RefusedError, WrongAnswerError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.model.devices import find_gpu
from asynctrt.planning.range_search import check_ends
from asynctrt.planning.stages import Cut, StagePlan

if TYPE_CHECKING:
    from asynctrt.planning.splitting import Splitter

logger = logging.getLogger(__name__)

_VERSION = 1
_RULES = 2  # Raise this when the same graph would be cut elsewhere.
_DEEPEST = 3  # A stage that still fails after this many splits runs whole in ONNX Runtime.
_LONGEST_REASON = 200


class Fallback:
    """For one stage on a GPU. Its methods block."""

    def __init__(self, plan: StagePlan) -> None:
        self._plan, options = plan, plan.options
        self._library, self._gpu = find_gpu(options.device[0], builds=True)
        key = self._library.stack(self._gpu), options.having("plan", "engine"), options.check
        self._name = entry_name("stages", _RULES, plan.source.outline_digest, *key)

    def remembered(self) -> list[StagePlan]:
        cache = self._plan.options.cache
        notes, payload = (cache and cache.read(self._name)) or ({}, b"")
        if notes.get("version") != _VERSION:
            return []
        cuts = [
            Cut(payload[start:stop], on_gpu, reason, when and tuple(when))
            for start, stop, on_gpu, reason, when in notes["cuts"]
        ]
        return self._plan.with_steps().divided(cuts)

    def foreseen(self) -> list[StagePlan]:
        """For one that cannot be built until a request has come. Nothing, if it seems to fit."""
        with suppress(ModelError):
            return self._split(None)
        return []

    def after(self, refusal: RefusedError) -> list[StagePlan]:
        """Raises the refusal, if the user's ranges are at fault or ONNX Runtime refuses too."""
        try:
            if self._plan.options.states_ranges:
                check_ends(self._plan)
            return self._split(refusal)
        except ModelError as error:
            logger.info("there is no fallback: %s", str(error))
            raise refusal from None

    def _split(self, refusal: RefusedError | None) -> list[StagePlan]:
        plan, cache = self._plan.with_steps(), self._plan.options.cache
        plan.options.progress.begin("Looking for what TensorRT cannot take")
        with onnx_file.using_onnx_ir("falling back", f"cannot split {plan.source}:"):
            from asynctrt.planning import splitting

            cuts = splitting.by_branch(plan.source.outline)
            if not cuts:
                splitter = splitting.Splitter(plan.source.outline, infer_tensors)
                cuts = self._cuts(plan.source, splitter, refusal)
        if cache and cuts:
            ends = itertools.pairwise(
                itertools.accumulate((len(c.outline) for c in cuts), initial=0)
            )
            described = [(*span, *cut[1:]) for span, cut in zip(ends, cuts, strict=True)]
            notes = {"version": _VERSION, "cuts": described}
            cache.write(self._name, notes, b"".join(cut.outline for cut in cuts))
        return plan.divided(cuts)

    def _cuts(
        self, source: Source, splitter: "Splitter", refusal: RefusedError | None
    ) -> list[Cut]:
        is_wrong = isinstance(refusal, WrongAnswerError)
        verdict = "TensorRT gets it wrong" if is_wrong else "TensorRT refuses it"
        splitter.refuse(refusal.names if refusal else (), verdict)
        scatters = {} if refusal else splitter.scatters  # Only a range shows that one is too large.
        while True:
            cuts = list(splitter.cuts())
            errors = [own for cut in cuts if (own := self._parse_error(source, cut, scatters))]
            if not [
                error for error in errors if splitter.refuse(error.names, "TensorRT refuses it")
            ]:
                break
        if splitter.has_refused_any and self._plan.depth < _DEEPEST:
            return cuts
        if (cause := refusal or next(iter(errors), None)) is None:
            return []
        return [Cut(b"", False, f"{verdict}: {' '.join(str(cause).split())[:_LONGEST_REASON]}")]

    def _parse_error(
        self, source: Source, cut: Cut, scatters: Mapping[str, int]
    ) -> RefusedError | None:
        """A stage whose inputs have no ranks yet is asked again at its first request."""
        self._plan.options.progress.check()
        if not cut.on_gpu:
            return None
        source = source.with_outline(cut.outline)
        try:
            if all(tensor.has_rank for tensor in source.tensors()[0]):
                with self._gpu, disturbing():
                    self._library.plugins.load(self._plan.options.plugins)
                    check_parses(self._library, source, scatters)
        except RefusedError as refusal:
            return RefusedError(
                str(refusal), refusal.names
            )  # With no frames, which hold the parser.
        return None
