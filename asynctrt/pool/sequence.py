"""A sequence as its user sees it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, overload

from anyio.lowlevel import checkpoint
from typing_extensions import Self

from asynctrt.admission.checker import DEFAULT_PRIORITY, Input, Inputs
from asynctrt.admission.initial_state import InitialState
from asynctrt.admission.selection import Names, Selection
from asynctrt.cuda.device import Device
from asynctrt.errors import AsyncTRTError
from asynctrt.execution.sequences.reservations import Reservation, Sequences
from asynctrt.memory import operations
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.runtime.async_with import AsyncWithOnly
from asynctrt.runtime.failures import for_caller
from asynctrt.spec import Array


class Sequence(AsyncWithOnly):
    """Steps that share a state, which stays where the model runs. `Pool.sequence` makes one."""

    _made_by = "pool.sequence"

    def __init__(
        self,
        sequences: Sequences,
        constants: Mapping[str, Input] | None,
        initial: Mapping[str, Input] | None,
    ) -> None:
        self._dispatcher, self._checker = sequences.dispatcher, sequences.checker
        self._reservation = Reservation(sequences)
        self._record = self._reservation.record
        self._given: tuple[object, object] | None = constants, initial

    async def __aenter__(self) -> Self:
        self._dispatcher.check_open()
        given, self._given = self._given, None
        if given is None:
            raise AsyncTRTError("a sequence is entered only once; call pool.sequence() for another")
        try:
            beginning = InitialState(self._checker.state, self._checker.gpus, *given)
            await self._reservation.take_a_place()
            await self._begin(beginning)
        except BaseException:
            self._reservation.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reservation.close()

    @overload
    async def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: Literal[False] = False,
    ) -> dict[str, Array]: ...

    @overload
    async def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names,
    ) -> dict[str, Any]: ...

    async def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names = False,
    ) -> dict[str, Any]:
        """Run one step, with the options of `Pool.infer`. State is left out unless it is named.

        If this returns, the state has moved on. If it raises, the state is as it was, and any
        steps that were waiting behind this one raise too.
        """
        record = self._record
        request = record.check(inputs)
        selection = None
        if not (
            timeout is None
            and priority is DEFAULT_PRIORITY
            and outputs is None
            and on_device is False
        ):
            self._checker.check_options(request, timeout, priority, outputs, on_device)
            selection = request.selection
        waiter = record.submit_and_wait(request)
        try:
            await (checkpoint() if waiter is None else waiter)
            if selection is not None and selection.with_state:
                request.outputs = await self._with_state(request.answer(), selection)
        except BaseException:
            record.withdraw(request)
            raise
        return record.commit(request)

    async def state(self) -> dict[str, Array]:
        """A host copy, by the inputs' names, as it is after the steps sent so far."""
        self._dispatcher.check_open()
        if self._record.refusal is not None:
            raise for_caller(self._record.refusal)
        record, names = self._record, self._checker.state.plan.links

        def copy() -> dict[str, Array]:
            copies = (self._copy(record.reads, n, record.length, None) for n in range(len(names)))
            return {name: own.array() for name, own in zip(names, copies, strict=True)}

        return await self._reservation.in_turn(copy)

    def __repr__(self) -> str:
        record = self._record
        if record.refusal is not None:
            return f"<Sequence, {'closed' if self._reservation.is_closed else 'not open'}>"
        where = f" on {self._gpu() or 'cpu'}" if record.gpu is not None or not self._gpu() else ""
        return f"<Sequence{where}{f', of length {record.length}' * self._checker.state.plan.grows}>"

    async def _begin(self, beginning: InitialState) -> None:
        record, page = self._record, self._record.writes
        if beginning.is_quick:
            constants = beginning.copy_constants(None)
        else:
            gpu = beginning.gpu or (self._checker.any_gpu() if self._checker.gpus else None)
            record.gpu = gpu.ordinal if gpu else None

            def copy() -> dict[str, Any] | None:
                if beginning.initial:
                    beginning.write_state(gpu, page)
                return beginning.copy_constants(gpu)

            constants = await self._reservation.in_turn(copy)
        if beginning.initial:
            record.reads, record.writes, record.length = page, page ^ 1, beginning.length
        record.constants, record.refusal = constants, None

    async def _with_state(self, found: dict[str, Any], selection: Selection) -> dict[str, Any]:
        page, length = self._record.writes, self._record.next_length
        names = list(self._checker.state.plan.links.values())

        def copy(name: str) -> Array | Tensor:
            is_kept = name in selection.as_tensors
            own = self._copy(page, names.index(name), length, self._gpu() if is_kept else None)
            return wrap(own) if is_kept else own.array()

        def copy_all(wanted: tuple[str, ...]) -> dict[str, Any]:
            return {name: found[name] if name in found else copy(name) for name in wanted}

        return await self._reservation.at_once(partial(copy_all, selection.with_state))

    def _copy(self, page: int, number: int, length: int, to: Device | None) -> Region:
        gpu = self._gpu()
        region = self._checker.state.pages.region(
            gpu.ordinal if gpu else None, page, number, length
        )
        return operations.clone(region, to, None)

    def _gpu(self) -> Device | None:
        """Until it has one of several, any will do."""
        own = self._record.gpu
        return next((gpu for gpu in self._checker.gpus if own in (None, gpu.ordinal)), None)


def close(sequence: Sequence) -> None:
    """For the blocking client, on the pool's loop."""
    sequence._reservation.close()


def next_input(sequence: Sequence) -> str | None:
    """For the blocking client: the input that a step gives as a bare array."""
    names = (spec.name for spec in sequence._checker.profiles.inputs)
    return next((name for name in names if name not in (sequence._record.constants or ())), None)


def refuse(sequence: Sequence, reason: AsyncTRTError) -> None:
    """For the blocking client, in any thread."""
    sequence._record.refusal = sequence._record.refusal or reason
