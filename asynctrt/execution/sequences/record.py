"""The pool's record of one sequence, and how its steps take their turns.

A step happens when its caller takes the answer, and not before. So a call that returns has moved
the state on, and a call that raises has not, wherever the cancellation or the failure fell.
"""

from collections.abc import Callable, Sequence
from typing import Any

from asynctrt.admission.produced import Produced
from asynctrt.admission.sequence_checker import SequenceChecker
from asynctrt.admission.state import RequestState
from asynctrt.errors import AsyncTRTError, InputError
from asynctrt.execution.dispatcher import Dispatcher
from asynctrt.execution.sequences.position import Position
from asynctrt.runtime.failures import for_caller
from asynctrt.scheduling.sequences import Turns

_SKIPPED = (
    "this step was not run, because one that was sent before it in its sequence did not happen"
)
_ASTRAY = (
    "a step did not happen, but other requests have seen its frame in the projector's history; "
    "begin a new sequence, and reset the projector"
)


class SequenceRecord(Position):
    def __init__(
        self, dispatcher: Dispatcher, checker: SequenceChecker, refusal: AsyncTRTError
    ) -> None:
        Position.__init__(self)
        self.refusal: AsyncTRTError | None = refusal
        self.turns = Turns(self.moved)
        self.constants: dict[str, Any] | None = None
        self.gpu: int | None = checker.gpus[0].ordinal if len(checker.gpus) == 1 else None
        self.on_turn: Callable[[], None] | None = None
        """Called when the turn has passed to something that is no step, or to nothing."""
        self._dispatcher, self._submitter = dispatcher, dispatcher.submitter
        self._checker, self._fast_path = checker, checker.fast_path
        self._must_fit = checker.state.plan.grows or len(checker.gpus) > 1
        self._failed: Sequence[Produced] = ()  # What to undo, once its slot is free.

    def check(self, inputs: Any) -> RequestState:
        if self.refusal is not None:
            self._dispatcher.check_open()
            raise for_caller(self.refusal)
        if self.constants is not None:
            inputs = self._checker.with_constants(inputs, self.constants)
        request = self._submitter.check(self._fast_path, inputs)
        request.sequence = self
        if request.produced:
            request.to_undo = [s for s in request.sources if isinstance(s, Produced)]
        if self._must_fit:
            try:
                self._place(request)
                self.fit(request)
            except InputError:
                self._checker.count_invalid()
                raise
        return request

    def fit(self, request: RequestState) -> None:
        plan = self._checker.state.plan
        if plan.grows:
            self._checker.fit(request, self.length)
            request.step_length = plan.step_length([source.shape for source in request.sources])

    def submit_and_wait(self, request: RequestState) -> Any:
        """As the submitter's. The request must then be given to `commit` or `withdraw`."""
        turns = self.turns
        if turns.current is not None:
            return self._submitter.hold_and_wait(turns, request)
        turns.current = request
        try:
            return self._submitter.submit_and_wait(request)
        except BaseException:
            turns.current = None
            raise

    def commit(self, request: RequestState) -> dict[str, Any]:
        """For one that has ended. Returns its outputs, or raises its error."""
        if request.error is not None:
            self.withdraw(request)
        elif not request.is_over:
            request.is_over, turns = True, self.turns
            self.reads, self.writes, self.length = self.writes, self.writes ^ 1, self.next_length
            if turns.held:
                self._refit_the_next()
                self.advance()
            else:
                turns.current = None
        return request.answer()

    def withdraw(self, request: RequestState, why: str = "") -> None:
        """The step does not happen. Nor do the steps behind it, which were sent to follow it."""
        if request.is_over or self._dispatcher.is_disowned:
            return
        request.is_over, turns = True, self.turns
        self._dispatcher.cancel(request, why)
        skipped = [] if request is turns.current else [request]
        for entry in turns.cut(request):
            if isinstance(entry, RequestState):
                entry.is_over = True
                self._dispatcher.cancel(entry, why or _SKIPPED)
                skipped.append(entry)
            else:
                turns.held.append(entry)
        for step in skipped[::-1]:
            self._undo(step.to_undo)
        if request is turns.current:
            self._failed = request.to_undo
            self.advance()

    def refuse(self, reason: AsyncTRTError) -> None:
        """Take no more steps, and withdraw those that were sent."""
        self.refusal = reason
        for entry in (self.turns.current, *self.turns.held):
            if isinstance(entry, RequestState):
                self.withdraw(entry, str(reason))

    def advance(self) -> None:
        if self._dispatcher.advance(self.turns):
            self.moved()

    def moved(self) -> None:
        failed, self._failed = self._failed, ()
        self._undo(failed)
        if self.on_turn is not None and not isinstance(self.turns.current, RequestState):
            self.on_turn()

    def _undo(self, sources: Sequence[Produced]) -> None:
        undone = [source.undo() for source in sources[::-1]]
        if False in undone and self.refusal is None:
            self.refuse(AsyncTRTError(_ASTRAY))

    def _refit_the_next(self) -> None:
        for entry in self.turns.held:
            if isinstance(entry, RequestState):
                if self._must_fit and not entry.ended:
                    self._dispatcher.change_held(entry, self.fit)
                return

    def _place(self, request: RequestState) -> None:
        if len(self._checker.gpus) < 2:
            return
        if self.gpu is None:
            self.gpu = self._checker.any_gpu().ordinal if request.place is None else request.place
        if request.place is not None and request.place != self.gpu:
            raise InputError(
                f"the step's inputs are on cuda:{request.place}, but its sequence is on "
                f"cuda:{self.gpu}; move them there"
            )
        request.place = self.gpu
