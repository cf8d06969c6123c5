"""Keeping kernels from serving until they have matched, and remembering that with them."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from asynctrt.backends.protocol import run_blocking
from asynctrt.backends.tensorrt.backend import TensorRTBackend
from asynctrt.backends.tensorrt.engine import Engine, Launch
from asynctrt.checking.examiner import Examiner
from asynctrt.checking.reference import Reference
from asynctrt.errors import DeviceError, InputError, OutOfMemory, WrongAnswerError
from asynctrt.planning.plan import Plan
from asynctrt.spec import Array, Shapes

logger = logging.getLogger(__name__)


class Gate:
    def __init__(self, engine: Engine, plan: Plan) -> None:
        """Raises WrongAnswerError at once, if these kernels have failed an open before."""
        self._engine, self._plan, self._record = engine, plan, engine.record
        self._examiner, self._lock = Examiner(plan), threading.Lock()
        self._falls_back = plan.options.fallback and plan.source.is_onnx
        self._stand_in: Reference | None = None
        if self._record.refusal:
            raise WrongAnswerError(*self._record.refusal)

    def open(self, backend: TensorRTBackend) -> None:
        """Checks each graph and each profile, and from then on each shape that is compiled."""

        def launch(values: Shapes, is_alone: bool, arrays: Sequence[Array]) -> dict[str, Array]:
            found = run_blocking(backend.slots[0], arrays, values, is_alone=is_alone)
            return {spec.name: own for spec, own in zip(backend.outputs, found, strict=True)}

        plan, profiles, captured = self._plan, backend.profiles, backend.graph_shapes
        used = set(map(profiles.choose, captured))
        shapes = [*captured, *(p.opt for n, p in profiles.numbered.items() if n not in used)]
        launches = [(s, False) for s in sorted(shapes, key=profiles.signature.key)]
        launches += [(plan.one_row, True)] if plan.one_row in captured and plan.one_row else []
        launches = [(s, is_alone) for s, is_alone in launches if s not in self._record.faults]
        if launches:
            plan.options.progress.begin("Comparing with ONNX Runtime")
        try:
            for own, is_alone in launches:
                plan.options.progress.check()
                with suppress(InputError):
                    if fault := self._judge(
                        own, partial(launch, own[len(profiles.data) :], is_alone)
                    ):
                        self._record.refusal = fault, own
                        raise WrongAnswerError(fault, own)
        finally:
            self._examiner.rest()
            self._engine.save_record()
        if self._engine.library.is_rtx:
            self._engine.gate = self._admit

    def _admit(self, shapes: Shapes, launch: Launch) -> Launch | None:
        """Before each launch that has no graph. Returns what is to run in the engine's place."""
        if (
            fault := self._record.faults.get(shapes)
        ) is None and shapes not in self._record.unknown:
            with self._lock:
                if (fault := self._record.faults.get(shapes)) is None:
                    try:
                        fault = self._judge(shapes, launch)
                    except DeviceError as error:  # A lost device fails what follows too.
                        if isinstance(error, OutOfMemory) or not self._falls_back:
                            raise
                        fault = self._record.faults[shapes] = (
                            f"the engine fails on {shapes}: {error}"
                        )
        if not fault:
            return None
        if not self._falls_back:
            raise WrongAnswerError(fault, shapes)
        with self._lock:
            if self._stand_in is None:
                logger.warning("ONNX Runtime runs some shapes, because %s", fault)
                self._stand_in = Reference(self._plan, keeps_edits=True)
        return partial(self._run_elsewhere, self._stand_in, shapes)

    def _run_elsewhere(
        self, stand_in: Reference, shapes: Shapes, arrays: Sequence[Array]
    ) -> dict[str, Array]:
        names = (spec.name for spec in self._plan.profiles.data)
        return stand_in.run(dict(zip(names, arrays, strict=True)), shapes[len(arrays) :])

    def _judge(self, shapes: Shapes, launch: Launch) -> str | None:
        if (fault := self._examiner.fault(shapes, launch)) is None:
            self._record.unknown.add(shapes)
        else:
            self._record.faults[shapes] = fault
        return fault
