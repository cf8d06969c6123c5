"""An ensemble. Each step is an ordinary call to its model, so it joins that model's batches."""

import asyncio
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from msgspec.structs import replace

from asynctrt.server.calls import Answer, Call, Decoupled, Service, Tensor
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
        self, name: str, config: Any, members: Mapping[Member, ServedModel], service: Service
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
        self._steps_for = functools.lru_cache(64)(self._needed_for)

    def __repr__(self) -> str:
        names = ", ".join(step.member[0] for step in self._steps)
        kept = ", ".join(step.outputs[name] for step in self._steps for name in step.keeps)
        return f"<Ensemble of {names}{'; on the GPU: ' * bool(kept)}{kept}>"

    async def _run(self, call: Call, rows: int, sequence: Any) -> Answer:
        self._metrics.launched(rows, started := time.monotonic())
        values = {tensor.name: tensor for tensor in call.inputs}
        last = await self._through(self._steps_for(tuple(call.outputs)), values, call)
        self._answered(started, started)
        if not self.is_decoupled:
            assert last is not None
            return last
        return replace(last or Answer("", []), decoupled=Decoupled(is_blank=last is None))

    def _needed_for(self, outputs: tuple[str, ...]) -> list[Step]:
        makers = [
            step for step in self._steps if not set(step.outputs.values()).isdisjoint(outputs)
        ]
        needed = set(makers).union(*(step.after for step in makers))
        return [step for step in self._steps if step in needed]

    async def _through(self, steps: Sequence[Step], values: _Values, call: Call) -> Answer | None:
        """None if its answers have gone to `call.more`. A step that runs alone needs no task."""
        for number, step in enumerate(steps):
            if step.is_alone and not step.is_decoupled:
                _take(step, await self._step(step, values, call, None), values)
                continue
            if rest := await self._side_by_side(list(steps[number:]), values, call):
                await self._for_each_answer(rest[0], rest[1:], values, call)
                return None
            break
        outputs = []
        for name in call.outputs:
            tensor = self._renamed(name, values, name)
            outputs.append(with_rank(tensor, len(self.outputs[name].shape), self._has_rows))
        return Answer("", outputs)

    async def _side_by_side(self, waiting: list[Step], values: _Values, call: Call) -> list[Step]:
        """Returns those that are left, which begin with a decoupled one."""
        running: dict[asyncio.Future[Answer], Step] = {}
        try:
            while True:
                open_ = [*waiting, *running.values()]
                for step in [
                    s for s in waiting if s.after.isdisjoint(open_) and not s.is_decoupled
                ]:
                    waiting.remove(step)
                    running[asyncio.create_task(self._step(step, values, call, None))] = step
                if not running:
                    return waiting
                for done in (await asyncio.wait(running, return_when="FIRST_COMPLETED"))[0]:
                    _take(running.pop(done), done.result(), values)
        finally:
            await _cancel(list(running))

    async def _for_each_answer(
        self, step: Step, rest: list[Step], values: _Values, call: Call
    ) -> None:
        """The rest of the steps run once for each, in order."""
        answers = asyncio.Queue[Answer | None]()

        def more(answer: Answer) -> None:
            answers.put_nowait(answer)
            if answers.qsize() > _MOST_UNTAKEN:
                task.cancel()

        async def run() -> None:
            try:
                answers.put_nowait(await self._step(step, values, call, more))
            finally:
                answers.put_nowait(None)

        task = asyncio.create_task(run())
        try:
            while answer := await answers.get():
                if answer.decoupled and answer.decoupled.error:
                    call.more(answer)
                elif not (answer.decoupled and answer.decoupled.is_blank):
                    _take(step, answer, own := dict(values))
                    if found := await self._through(rest, own, call):
                        call.more(replace(found, decoupled=Decoupled()))
            await asyncio.wait([task])
            if task.cancelled():
                raise Refusal(429, f"{step.member[0]!r} answers faster than the next steps can")
            task.result()
        finally:
            await _cancel([task])

    async def _step(self, step: Step, values: _Values, call: Call, more: Any) -> Answer:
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
            return await self._service.infer(own)
        except TimeoutError:
            raise
        except Exception as error:
            refusal = refusal_for(error)
            raise Refusal(refusal.status, f"in ensemble {self.name!r}, {refusal.message}") from None

    def _renamed(self, tensor: str, values: _Values, name: str) -> Tensor:
        if (own := values.get(tensor)) is None:
            raise Refusal(500, f"in ensemble {self.name!r}, no step gave tensor {tensor!r}")
        return own if own.name == name else Tensor(name, own.datatype, own.shape, own.data)


def _take(step: Step, answer: Answer, values: _Values) -> None:
    for tensor in answer.outputs:
        values[step.outputs[tensor.name]] = tensor


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """They may read the call's inputs until they have ended."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.gather(*tasks, return_exceptions=True)
