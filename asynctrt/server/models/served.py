"""One version of a model: what runs it, and a call's way through that."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from asynctrt import Pool, State
from asynctrt.pool.request import state_of
from asynctrt.server.calls import Answer, Call, Decoupled, Tensor
from asynctrt.server.jobs import Done, Endings, Job, Outcome, answer_of, job_for
from asynctrt.server.models.classes import classify
from asynctrt.server.models.config import Config
from asynctrt.server.models.controls import Controls
from asynctrt.server.models.hosted import Hosted
from asynctrt.server.models.interface import Interface
from asynctrt.server.refusals import LostAnswer, Refusal
from asynctrt.server.servable import Servable

# With no default in the config, any request that names a priority goes before one that does not.
_LOWEST_LEVEL = 2**64
_MOST_RANKED_ON_THE_LOOP = 8192


class ServedModel:
    """The model is in use, and so is not closed, during a job or a `with` block."""

    def __init__(
        self,
        name: str,
        version: str,
        servable: Servable | Hosted,
        config: Config,
        platform: str = "",
        state: State | None = None,
    ) -> None:
        self.name, self.version, self.servable = name, version, servable
        self.config, self.platform = config, platform
        self.interface = Interface(servable, config.message, state, config.is_in_a_repository)
        self._all_outputs = dict.fromkeys(self.interface.outputs, 0)
        self._hosted = servable if isinstance(servable, Hosted) else None
        self._pool = servable if type(servable) is Pool else None
        self._endings = Endings()
        self.controls = Controls(servable, config)
        first, *others = servable.devices
        self.gpu = "" if others or first == "cpu" else first
        """Where its tensors may stay, if it runs on one GPU."""
        self.users, self.last_used, self.last_inference = 0, time.monotonic(), 0.0
        self.on_idle: Callable[[], None] = lambda: None

        batcher = config.message.dynamic_batching
        queue = batcher.default_queue_policy
        self._default_level: int = batcher.default_priority_level
        self._rejects = queue.timeout_action == queue.REJECT
        self._timeout: float | None = queue.default_timeout_microseconds / 1e6 or None
        self._is_overridable = queue.allow_timeout_override or not self._timeout

    def __enter__(self) -> "ServedModel":
        self.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        self.last_used = time.monotonic()
        if not self.users:
            self.on_idle()

    @property
    def has_faulted(self) -> bool:
        return self.servable.health.state in ("broken", "stuck")

    def begin(self, call: Call, sequence: Any, done: Done) -> Job:
        interface = self.interface
        inputs = interface.checked(call)
        if call.step is not None:
            inputs = [own for own in inputs if own.name not in self.controls.names]
            inputs += self.controls.inputs(call.step)
        if call.outputs:
            interface.check_outputs(call.outputs)
        ended = partial(self._ended, call, sequence, done)
        if call.keeps is not None and not self.gpu and any(map(Tensor.is_on_a_gpu, inputs)):
            job = job_for(self._once_downloaded(call, inputs, sequence), ended)
        else:
            job = self._run(call, inputs, sequence, ended)
        self.users += 1
        return job

    async def infer(self, call: Call, sequence: Any = None) -> Answer:
        return await answer_of(partial(self.begin, call, sequence))

    async def _once_downloaded(self, call: Call, inputs: list[Tensor], sequence: Any) -> Answer:
        inputs = await asyncio.to_thread(list, map(Tensor.packed, inputs))
        return await answer_of(partial(self._run, call, inputs, sequence))

    def _run(self, call: Call, inputs: list[Tensor], sequence: Any, done: Done) -> Job:
        self.last_inference = time.time()
        if self._hosted is not None:
            return self._hosted.begin(self._for_hosted(call, inputs), sequence, done)
        names, pool = self._wanted(call, sequence), self._pool if sequence is None else None
        model: Any = sequence or self.servable
        begun = (model.infer if pool is None else model.submit)(
            {own.name: own.array() for own in inputs},
            timeout=self._timeout_of(call),
            priority=call.priority and (self._default_level or _LOWEST_LEVEL) - call.priority,
            outputs=names,
            on_device=(self.gpu and call.keeps) or False,
        )
        if pool is None:
            return job_for(begun, partial(self._found, names, done))
        state = state_of(begun)
        state.on_end = partial(self._endings.add, partial(self._pool_ended, names, done), state)
        if state.ended:
            state.tell()
        return begun  # type: ignore[no-any-return]

    def _pool_ended(self, names: list[str] | None, done: Done, state: Any) -> None:
        self._found(names, done, state.outputs if state.error is None else state.error)

    def _found(self, names: list[str] | None, done: Done, found: Any) -> None:
        if type(found) is dict:  # A mounted pool's state is not in it, since a sequence keeps that.
            wanted = names or self.interface.outputs
            found = Answer("", [Tensor.of(name, found[name]) for name in wanted if name in found])
        done(found)

    def _ended(self, call: Call, sequence: Any, done: Done, outcome: Outcome) -> None:
        self.__exit__()
        if isinstance(outcome, Exception):
            done(outcome)
        elif any(call.outputs.values()) and _size_of(outcome) > _MOST_RANKED_ON_THE_LOOP:
            loop = asyncio.get_running_loop()
            ranking = loop.run_in_executor(None, self._outcome, call, sequence, outcome)
            ranking.add_done_callback(lambda own: done(own.result()))
        else:
            done(self._outcome(call, sequence, outcome))

    def _outcome(self, call: Call, sequence: Any, answer: Answer) -> Outcome:
        try:
            return self._presented(call, answer)
        except Exception as error:
            return error if sequence is None else LostAnswer(error)

    def _wanted(self, call: Call, sequence: Any) -> list[str] | None:
        interface, wanted = self.interface, list(call.outputs)
        shows_state = sequence is not None and not interface.needs_a_sequence
        is_unusual = wanted and (wanted != list(interface.outputs) or shows_state)
        return wanted if is_unusual else interface.usual_outputs

    def _for_hosted(self, call: Call, inputs: list[Tensor]) -> Call:
        timeout = self._timeout_of(call)
        own = replace(call)
        own.inputs, own.priority = inputs, call.priority or self._default_level
        own.outputs = call.outputs or self._all_outputs
        own.deadline = None if timeout is None else time.monotonic() + timeout
        own.more = call.more and partial(self._present_early, call)
        return own

    def _present_early(self, call: Call, answer: Answer) -> None:
        try:
            answer = self._presented(call, answer)
        except Refusal as refusal:
            answer = Answer(self.version, [], Decoupled(refusal.message))
        call.more(answer)

    def _presented(self, call: Call, answer: Answer) -> Answer:
        tensors, has_rows = [], bool(self.interface.max_rows)
        for tensor in map(self.interface.as_configured, answer.outputs):
            if count := call.outputs.get(name := tensor.name):
                labels = self.config.labels.get(name, ())
                tensor = classify(name, tensor.array(), count, labels, has_rows)
            tensors.append(tensor.packed() if call.keeps is None else tensor)
        answer.version, answer.outputs = self.version, tensors
        return answer

    def _timeout_of(self, call: Call) -> float | None:
        if not self._rejects:
            return None
        if not self._is_overridable or (own := call.time_left()) is None:
            return self._timeout
        return min(own, self._timeout or own)


def _size_of(answer: Answer) -> int:
    return sum(math.prod(tensor.shape) for tensor in answer.outputs)
