"""One version of a model: its pool, and a call's way through it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from asynctrt import State
from asynctrt.server.calls import DATATYPES, Answer, Call, Tensor, bytes_of
from asynctrt.server.models.classes import classify
from asynctrt.server.models.config import Config
from asynctrt.server.models.controls import Controls
from asynctrt.server.models.interface import Interface
from asynctrt.server.refusals import LostAnswer
from asynctrt.server.servable import Answers, Servable

# With no default in the config, any request that names a priority goes before one that does not.
_LOWEST_LEVEL = 2**64
_MOST_RANKED_ON_THE_LOOP = 8192


class ServedModel:
    """The model is in use, and so is not closed, during a `with` block."""

    def __init__(
        self,
        name: str,
        version: str,
        servable: Servable,
        config: Config,
        platform: str = "",
        state: State | None = None,
    ) -> None:
        self.name, self.version, self.servable = name, version, servable
        self.config, self.platform = config, platform
        self.interface = Interface(servable, config.message, state, config.is_in_a_repository)
        self.controls = Controls(servable, config)
        self.users, self.last_used, self.last_inference = 0, time.monotonic(), 0.0
        self.on_idle: Callable[[], None] = lambda: None

        batcher = config.message.dynamic_batching
        queue = batcher.default_queue_policy
        self._default_level: int = batcher.default_priority_level or _LOWEST_LEVEL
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

    async def infer(self, call: Call, sequence: Answers | None = None) -> Answer:
        interface = self.interface
        arrays = interface.arrays(call.inputs)
        if call.step is not None:
            arrays |= self.controls.inputs(call.step)
        names = interface.usual_outputs
        if call.outputs:
            interface.check_outputs(call.outputs)
            shows_state = sequence is not None and not interface.needs_a_sequence
            if (wanted := list(call.outputs)) != list(interface.outputs) or shows_state:
                names = wanted
        self.last_inference = time.time()
        found = await (sequence or self.servable).infer(
            arrays,
            timeout=self._timeout_of(call),
            priority=call.priority and self._default_level - call.priority,
            outputs=names,
        )
        tensors = []
        try:
            for name in names or interface.outputs:
                if name not in found:  # A mounted pool's state, which a sequence keeps.
                    continue
                array = interface.as_configured(name, found[name])
                if count := call.outputs.get(name):
                    tensors.append(await self._classes(name, array, count))
                else:
                    datatype = DATATYPES[array.dtype]
                    tensors.append(Tensor(name, datatype, array.shape, bytes_of(array)))
        except Exception as error:
            if sequence is None:
                raise
            raise LostAnswer(error) from None
        return Answer(self.version, tensors)

    async def _classes(self, name: str, array: NDArray[Any], count: int) -> Tensor:
        labels = self.config.labels.get(name, ())
        ranking = name, array, count, labels, bool(self.interface.max_rows)
        if array.size <= _MOST_RANKED_ON_THE_LOOP:
            return classify(*ranking)
        return await asyncio.to_thread(classify, *ranking)

    def _timeout_of(self, call: Call) -> float | None:
        if not self._rejects:
            return None
        if not self._is_overridable or (own := call.time_left()) is None:
            return self._timeout
        return min(own, self._timeout or own)
