"""Judging an engine's answer at a shape, against ONNX Runtime's or against a sketch of that."""

import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asynctrt.backends.tensorrt.engine import Launch
from asynctrt.checking.exercises import STYLES, exercise, take_rows
from asynctrt.checking.expected import Answer, Expected
from asynctrt.checking.reference import Reference
from asynctrt.errors import AsyncTRTError, InputError
from asynctrt.findings import Sketch
from asynctrt.planning.plan import Plan
from asynctrt.spec import FREE, Array, Shapes

logger = logging.getLogger(__name__)

_ROWS = 2
_ROUNDINGS, _TIMES_THEIR_EFFECT = 3, 1.5
_BEYOND_DOUBT = 10  # Times what one such run allows. Further runs would not make that up.
_SAMPLES_KEPT = 2 * STYLES


class _Case(NamedTuple):
    arrays: list[Array]
    answer: Answer


class Examiner:
    """One thread at a time may use it."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._profiles = plan, plan.profiles
        self._signature = signature = plan.profiles.signature
        inputs = zip(plan.profiles.data, signature.inputs, strict=True)
        has_free_rows = all(axes.rows(spec.shape) in (FREE, None) for spec, axes in inputs)
        self._repeats_rows = plan.findings.rows.is_proven and has_free_rows
        self._sketches = {sketch.shapes: sketch for sketch in plan.findings.sketches}
        self._reference: Reference | None = None
        self._is_possible = plan.source.is_onnx
        self._case = functools.lru_cache(_SAMPLES_KEPT)(self._make_case)
        self._with_rounding = functools.lru_cache(_SAMPLES_KEPT * _ROUNDINGS)(
            self._allow_for_rounding
        )

    def fault(self, shapes: Shapes, launch: Launch) -> str | None:
        """How the engine is wrong at these shapes; or "" if it is right, and None if unknown.

        A near tie can tip one sample's answer, so a second of its style must be wrong too. Where
        a sample could show no fault, the next style is tried.
        """
        found = None
        for style in range(STYLES):
            if (first := self._try(shapes, style, launch)) is None:
                continue
            found, is_telling = first
            if found and (found := (self._try(shapes, style + STYLES, launch) or first)[0]):
                return f"the engine is wrong for inputs of shapes {shapes}: {found}"
            if is_telling:
                break
        return found

    def inputs(self, shapes: Shapes) -> list[Array]:
        """The first sample at these shapes that has an answer."""
        cases = (self._case(self._key(shapes), style) for style in range(STYLES))
        case = next(filter(None, cases), None)
        return self._filled(shapes, case)[0] if case else exercise(self._profiles, shapes, 0)

    def sketches(self, launches: Sequence[Shapes]) -> Iterator[Sketch]:
        for key in dict.fromkeys(map(self._key, launches)):
            answers = {}
            for seed in (seed for seed in range(STYLES) if self._case(key, seed)):
                answers[seed] = self._with_rounding(key, seed, _ROUNDINGS)
                if _is_telling(answers[seed]):
                    break
            if answers:
                seed = max(answers, key=lambda seed: _is_telling(answers[seed]))
                yield Sketch(key, seed, {name: own.sketch() for name, own in answers[seed].items()})

    def rest(self) -> None:
        """Free ONNX Runtime's copy of the model, until a new shape needs it."""
        self._case.cache_clear()
        self._with_rounding.cache_clear()
        if self._reference is not None:
            self._reference.close()
        self._reference = None

    def _key(self, shapes: Shapes) -> Shapes:
        """The shapes that the reference runs on."""
        return self._signature.with_rows(shapes, _ROWS) if self._is_repeated(shapes) else shapes

    def _is_repeated(self, shapes: Shapes) -> bool:
        rows = {
            axes.rows(shape) for axes, shape in zip(self._signature.inputs, shapes, strict=False)
        } - {None}
        return self._repeats_rows and len(rows) == 1 and 0 not in rows

    def _try(self, shapes: Shapes, seed: int, launch: Launch) -> tuple[str, bool] | None:
        """How the answer differs, and whether a fault would have shown."""
        if (case := self._case(key := self._key(shapes), seed)) is None:
            return None
        (arrays, order), answer = self._filled(shapes, case), case.answer
        outputs = self._rows_first(shapes, launch(arrays))
        found = _difference(answer, outputs, order)
        for count in range(1, 1 + _ROUNDINGS * bool(found and self._is_possible)):
            found = _difference(answer := self._with_rounding(key, seed, count), outputs, order)
            if not found or _difference(answer, outputs, order, _BEYOND_DOUBT):
                break
        return found, _is_telling(answer)

    def _make_case(self, key: Shapes, seed: int) -> _Case | None:
        """An answer with a NaN is of no use, since kernels differ in how they pass one on."""
        if (sketch := self._sketches.get(key)) and sketch.seed == seed:
            answer = {name: Expected.from_sketch(own) for name, own in sketch.outputs.items()}
            return _Case(exercise(self._profiles, key, seed), answer)
        if not self._is_possible:
            return None
        outputs = self._ask(key, arrays := exercise(self._profiles, key, seed))
        answer = {name: Expected.of(own) for name, own in (outputs or {}).items()}
        has_nan = any(math.isnan(own.spread) for own in answer.values())
        return _Case(arrays, answer) if answer and not has_nan else None

    def _allow_for_rounding(self, key: Shapes, seed: int, count: int) -> Answer:
        """By that many runs, each with other errors."""
        case = self._case(key, seed)
        assert case is not None
        answer = dict(self._with_rounding(key, seed, count - 1) if count > 1 else case.answer)
        for name, output in (self._ask(key, case.arrays, rounds=True) or {}).items():
            moved = answer[name].error(output, np.arange(len(output)))
            answer[name] = answer[name].allowing(_TIMES_THEIR_EFFECT * moved)
        return answer

    def _ask(
        self, key: Shapes, arrays: Sequence[Array], *, rounds: bool = False
    ) -> dict[str, Array] | None:
        named = {spec.name: a for spec, a in zip(self._profiles.data, arrays, strict=True)}
        try:
            self._reference = self._reference or Reference(self._plan)
            return self._rows_first(
                key, self._reference.run(named, key[len(arrays) :], rounds=rounds)
            )
        except InputError as error:
            logger.info("ONNX Runtime refuses a sample: %s", str(error))
        except AsyncTRTError as error:
            self._is_possible &= rounds
            without = "with no allowance for the model's sensitivity" if rounds else "no further"
            logger.warning("the engine's answers are checked %s, because %s", without, str(error))
        return None

    def _filled(self, shapes: Shapes, case: _Case) -> tuple[list[Array], Array]:
        """The rows come in no regular order, so that a kernel cannot mix them up unseen."""
        if not self._is_repeated(shapes):
            return case.arrays, np.zeros(1, int)
        rows = self._signature.rows(shapes)
        drawn = np.random.RandomState(0).randint(_ROWS, size=rows)
        order = np.array([*range(_ROWS), *drawn])[:rows]
        return take_rows(self._signature, case.arrays, order), order

    def _rows_first(self, shapes: Shapes, outputs: Mapping[str, Array]) -> dict[str, Array]:
        if not self._is_repeated(shapes):
            return {name: output[None] for name, output in outputs.items()}
        return {n: np.moveaxis(a, self._signature[n].batch or 0, 0) for n, a in outputs.items()}


def _is_telling(answer: Answer) -> bool:
    return any(expected.is_telling for expected in answer.values())


def _difference(
    answer: Answer, outputs: Mapping[str, Array], order: Array, slack: float = 1
) -> str:
    for name, expected in answer.items():
        if (
            name in outputs
            and (error := expected.error(outputs[name], order)) > slack * expected.allowed
        ):
            if (shape := outputs[name].shape[1:]) != expected.shape:
                return f"output {name!r} has shape {shape}, not ONNX Runtime's {expected.shape}"
            shares = (own / max(expected.spread, 1e-30) for own in (error, expected.allowed))
            return (
                "output {!r} is {:.0%} off ONNX Runtime's, where rounding explains {:.0%}".format(
                    name, *shares
                )
            )
    return ""
