"""An ensemble. Each step is an ordinary call to its model, so it joins that model's batches."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

from asynctrt import RequestCancelledError
from asynctrt.server.calls import Answer, Call, Decoupled, Tensor
from asynctrt.server.jobs import Done, Job, Models, Outcome, answer_of, job_for
from asynctrt.server.models.flow import Member, Step, plan
from asynctrt.server.models.hosted import Hosted
from asynctrt.server.models.interface import with_rank
from asynctrt.server.models.served import ServedModel
from asynctrt.server.refusals import Refusal, refusal_for
from asynctrt.server.schema import ModelConfig

_Values: TypeAlias = dict[str, Tensor]
_MOST_UNTAKEN = 1 << 16


class Ensemble(Hosted):
    def __init__(
        self, name: str, config: Any, members: Mapping[Member, ServedModel], service: Models
    ) -> None:
        self._steps, self._service = plan(config, members), service
        (own := ModelConfig()).CopyFrom(config)
        own.ClearField("model_transaction_policy")
        if any(step.is_decoupled for step in self._steps):
            own.model_transaction_policy.decoupled = True
        super().__init__(name, own, 1)
        self.labels = {
            tensor: labels
            for step in self._steps
            for output, tensor in step.outputs.items()
            if (labels := members[step.member].config.labels.get(output))
        }
        self._optional = set(self.inputs) - self._needed
        self._steps_for = lru_cache(64)(self._needed_for)

    def __repr__(self) -> str:
        names = ", ".join(step.member[0] for step in self._steps)
        kept = ", ".join(step.outputs[name] for step in self._steps for name in step.keeps)
        return f"<Ensemble of {names}{'; on the GPU: ' * bool(kept)}{kept}>"

    def begin_step(self, step: Step, values: _Values, call: Call, more: Any, done: Done) -> Job:
        inputs = [
            self._renamed(tensor, values, name)
            for name, tensor in step.inputs.items()
            if tensor in values or tensor not in self._optional
        ]
        own = Call(
            *step.member, inputs, step.wanted, call.priority, call.deadline, call.step, call.id
        )
        own.parameters, own.more, own.keeps = call.parameters, more, step.keeps
        own.is_in_an_ensemble = True
        try:
            return self._service.begin(own, done)
        except Exception as error:
            raise self.blamed(error) from None

    def blamed(self, error: Exception) -> Exception:
        """A step's error, as the ensemble's caller is told it."""
        if isinstance(error, TimeoutError):
            return error
        refusal = refusal_for(error)
        return Refusal(refusal.status, f"in ensemble {self.name!r}, {refusal.message}")

    def answer(self, values: _Values, call: Call) -> Answer:
        outputs = []
        for name in call.outputs:
            tensor = self._renamed(name, values, name)
            outputs.append(with_rank(tensor, len(self.outputs[name].shape), self._has_rows))
        return Answer("", outputs, Decoupled() if self.is_decoupled else None)

    def _begin(self, call: Call, rows: int, sequence: Any, done: Done) -> Job:
        self._metrics.launched(rows, started := time.monotonic())
        values = {tensor.name: tensor for tensor in call.inputs}
        steps = self._steps_for(tuple(call.outputs))
        return _Run(self, steps, values, call, partial(self._ran, started, done))

    def _ran(self, started: float, done: Done, outcome: Outcome) -> None:
        if type(outcome) is Answer:
            self._answered(started, started)
        done(outcome)

    def _needed_for(self, outputs: tuple[str, ...]) -> list[Step]:
        makers = [
            step for step in self._steps if not set(step.outputs.values()).isdisjoint(outputs)
        ]
        needed = set(makers).union(*(step.after for step in makers))
        return [step for step in self._steps if step in needed]

    def _renamed(self, tensor: str, values: _Values, name: str) -> Tensor:
        if (own := values.get(tensor)) is None:
            raise Refusal(500, f"in ensemble {self.name!r}, no step gave tensor {tensor!r}")
        return own if own.name == name else Tensor(name, own.datatype, own.shape, own.data)


class _Run:
    """The `Job` of some steps. It ends after those that it began, since they read its inputs."""

    __slots__ = (
        "_call",
        "_done",
        "_ensemble",
        "_open",
        "_outcome",
        "_running",
        "_values",
        "_waiting",
    )

    def __init__(
        self, ensemble: Ensemble, steps: Sequence[Step], values: _Values, call: Call, done: Done
    ) -> None:
        self._ensemble, self._values, self._call, self._done = ensemble, values, call, done
        self._waiting, self._open = list(steps), set(steps)
        self._running: dict[Step, Job] = {}
        self._outcome: Outcome | None = None
        self._advance()
        if not self._running:
            asyncio.get_running_loop().call_soon(self._end)

    def cancel(self) -> None:
        self._stop(RequestCancelledError())

    def _stop(self, outcome: Outcome) -> None:
        if self._outcome is None:
            self._outcome, self._waiting = outcome, []
            for job in self._running.values():
                job.cancel()

    def _advance(self) -> None:
        waiting, running = self._waiting, self._running
        try:
            for step in waiting[:]:
                if not step.is_decoupled and step.after.isdisjoint(self._open):
                    waiting.remove(step)
                    running[step] = self._ensemble.begin_step(
                        step, self._values, self._call, None, partial(self._stepped, step)
                    )
                if step.is_alone:
                    break
        except Exception as error:
            return self._stop(error)
        if waiting and not running:  # The first is decoupled.
            work = self._for_each_answer(waiting[0], waiting[1:])
            running[waiting[0]] = job_for(work, self._streamed)
        return None

    def _stepped(self, step: Step, outcome: Outcome) -> None:
        del self._running[step]
        if isinstance(outcome, Exception):
            self._stop(self._ensemble.blamed(outcome))
        else:
            _take(step, outcome, self._values)
            self._open.remove(step)
            self._advance()
        if not self._running:
            self._end()

    def _streamed(self, outcome: Outcome) -> None:
        self._running.clear()
        self._stop(outcome)
        self._end()

    def _end(self) -> None:
        try:
            outcome = self._outcome or self._ensemble.answer(self._values, self._call)
        except Refusal as refusal:
            outcome = refusal
        self._done(outcome)

    async def _for_each_answer(self, step: Step, rest: list[Step]) -> Answer:
        """The rest of the steps run once for each, in order."""
        ensemble, call, answers = self._ensemble, self._call, asyncio.Queue[Outcome | None]()

        def more(answer: Answer) -> None:
            answers.put_nowait(answer)
            if answers.qsize() > _MOST_UNTAKEN:
                job.cancel()

        def ended(last: Outcome) -> None:
            answers.put_nowait(last)
            answers.put_nowait(None)

        job = ensemble.begin_step(step, self._values, call, more, ended)
        try:
            while (answer := await answers.get()) is not None:
                if isinstance(answer, RequestCancelledError):
                    raise Refusal(429, f"{step.member[0]!r} answers faster than the next steps can")
                if isinstance(answer, Exception):
                    raise ensemble.blamed(answer)
                if answer.decoupled and answer.decoupled.error:
                    call.more(answer)
                elif not _is_blank(answer):
                    _take(step, answer, values := dict(self._values))
                    found = await answer_of(partial(_Run, ensemble, rest, values, call))
                    if not _is_blank(found):
                        call.more(found)
        finally:
            job.cancel()
        return Answer("", [], Decoupled(is_blank=True))


def _is_blank(answer: Answer) -> bool:
    return answer.decoupled is not None and answer.decoupled.is_blank


def _take(step: Step, answer: Answer, values: _Values) -> None:
    for tensor in answer.outputs:
        values[step.outputs[tensor.name]] = tensor
