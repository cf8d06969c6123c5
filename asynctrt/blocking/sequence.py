"""A sequence for a thread."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from typing_extensions import Self

from asynctrt.admission.checker import Input, Inputs
from asynctrt.admission.selection import Names
from asynctrt.blocking.gpu_inputs import borrowed
from asynctrt.blocking.portal import PlainCall, Portal, TaskCall
from asynctrt.errors import AsyncTRTError
from asynctrt.pool import sequence
from asynctrt.pool.pool import Pool
from asynctrt.spec import Array

_UNSEEN = (
    "a step happened, but its caller was interrupted before it had the answer; begin a new sequence"
)


class BlockingSequence:
    """Returned by `BlockingPool.sequence`. Each member means what it does on `Sequence`."""

    def __init__(
        self,
        owner: object,
        pool: Pool,
        portal: Portal,
        constants: Mapping[str, Input] | None,
        initial: Mapping[str, Input] | None,
    ) -> None:
        """The sequence keeps `owner` alive, and with it the pool."""
        self._owner, self._pool, self._portal = owner, pool, portal
        given = [
            borrowed(pool, own) if isinstance(own, Mapping) else own for own in (constants, initial)
        ]
        self._sequence = pool.sequence(given[0], initial=given[1])

    def __enter__(self) -> Self:
        call = TaskCall(self._sequence.__aenter__)
        try:
            self._run(call)
        except BaseException:
            if call.result is not None:
                self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._portal.run_regardless(PlainCall(partial(sequence.close, self._sequence)))

    def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names = False,
    ) -> dict[str, Any]:
        """Run one step, and block until it has its outputs. Ctrl-C cancels it."""
        step: Callable[[], Any] = partial(
            self._sequence.infer,
            borrowed(self._pool, inputs, sequence.next_input(self._sequence)),
            timeout=timeout,
            priority=priority,
            outputs=outputs,
            on_device=on_device,
        )
        call = TaskCall(step)
        try:
            return self._run(call)  # type: ignore[no-any-return]
        except BaseException:
            if call.result is not None or not call.ended:
                sequence.refuse(self._sequence, AsyncTRTError(_UNSEEN))
            raise

    def state(self) -> dict[str, Array]:
        return self._run(TaskCall(self._sequence.state))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<Blocking{repr(self._sequence).removeprefix('<')}"

    def _run(self, call: TaskCall) -> Any:
        try:
            self._portal.check_open()
        except AsyncTRTError:
            call.end(None, None)
            raise
        return self._portal.run(call)
