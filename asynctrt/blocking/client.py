"""The blocking pool as its users see it."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal, ParamSpec, TypeVar, overload

from typing_extensions import Self

from asynctrt.admission.checker import Input, Inputs
from asynctrt.admission.selection import Names
from asynctrt.blocking.gpu_inputs import borrowed
from asynctrt.blocking.host import Host
from asynctrt.blocking.map import AsyncMap, Keys, Results
from asynctrt.blocking.portal import Portal, RequestCall, TaskCall
from asynctrt.blocking.sequence import BlockingSequence
from asynctrt.errors import InputError
from asynctrt.graph.models import Model
from asynctrt.memory.tensor import Tensor
from asynctrt.model.weights import Weights, borrowed_weights
from asynctrt.opener import open_pool
from asynctrt.options import checks
from asynctrt.pool.health import Health
from asynctrt.pool.pool import Outputs, Pool
from asynctrt.pool.preparers import Prepare
from asynctrt.pool.statistics import Statistics
from asynctrt.spec import Decision, InputSpec, MemoryPlan, Stage, TensorSpec

P = ParamSpec("P")
T = TypeVar("T")


class BlockingPool:
    """A `Pool` for any number of threads, whose requests batch together.

    `open_blocking` makes one with a pool of its own. `BlockingPool(pool)` lets threads share a
    pool that an event loop has open. Each member means what it does on `Pool`.
    """

    def __init__(self, pool: Pool) -> None:
        if not isinstance(pool, Pool):
            raise InputError(
                f"BlockingPool takes an open Pool, not a {type(pool).__name__}; "
                "to open a model, use open_blocking()"
            )
        self._pool = pool
        self._portal = Portal(pool)
        self._host: Host | None = None

    @property
    def inputs(self) -> Mapping[str, InputSpec]:
        return self._pool.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return self._pool.outputs

    @property
    def profiles(self) -> tuple[Mapping[str, InputSpec], ...]:
        return self._pool.profiles

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._pool.metadata

    @property
    def device(self) -> str:
        return self._pool.device

    @property
    def devices(self) -> tuple[str, ...]:
        return self._pool.devices

    @property
    def device_name(self) -> str:
        return self._pool.device_name

    @property
    def streams(self) -> int:
        return self._pool.streams

    @property
    def max_batch(self) -> int:
        return self._pool.max_batch

    @property
    def batching(self) -> Decision:
        return self._pool.batching

    @property
    def buckets(self) -> Decision:
        return self._pool.buckets

    @property
    def graphs(self) -> Decision:
        return self._pool.graphs

    @property
    def memory(self) -> MemoryPlan:
        return self._pool.memory

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self._pool.stages

    @property
    def health(self) -> Health:
        return self._pool.health

    @overload
    def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: Literal[False] = False,
    ) -> Outputs: ...

    @overload
    def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: Literal[True],
    ) -> dict[str, Tensor]: ...

    @overload
    def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names,
    ) -> dict[str, Any]: ...

    def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names = False,
    ) -> dict[str, Any]:
        """Run one request, and block until it has its outputs. Ctrl-C cancels it."""
        self._portal.check_open()
        submit = partial(
            self._pool.submit,
            borrowed(self._pool, inputs),
            timeout=timeout,
            priority=priority,
            outputs=outputs,
            on_device=on_device,
        )
        answer: dict[str, Any] = self._portal.run(RequestCall(submit))
        return answer

    @overload
    def map(
        self,
        items: Iterable[Inputs],
        *,
        ordered: Literal[True] = True,
        return_exceptions: Literal[False] = False,
        outputs: Names | None = None,
        on_device: Literal[False] = False,
    ) -> AbstractContextManager[Iterator[Outputs]]: ...

    @overload
    def map(
        self,
        items: Iterable[Inputs],
        *,
        ordered: Literal[False],
        return_exceptions: Literal[False] = False,
        outputs: Names | None = None,
        on_device: Literal[False] = False,
    ) -> AbstractContextManager[Iterator[tuple[int, Outputs]]]: ...

    @overload
    def map(
        self,
        items: Iterable[Any],
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        outputs: Names | None = None,
        on_device: bool | Names = False,
        prepare: Prepare | None = None,
        workers: int | None = None,
        with_items: bool = False,
    ) -> AbstractContextManager[Iterator[Any]]: ...

    def map(
        self,
        items: Iterable[Any],
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        outputs: Names | None = None,
        on_device: bool | Names = False,
        prepare: Prepare | None = None,
        workers: int | None = None,
        with_items: bool = False,
    ) -> AbstractContextManager[Iterator[Any]]:
        """Run each item as a request: `with pool.map(items) as results: for ...`.

        The items are read in the calling thread, while it asks for the next result.
        """
        self._portal.check_open()
        if isinstance(items, Mapping | str | bytes) or not (
            isinstance(items, Iterable) or hasattr(items, "__getitem__")
        ):
            raise InputError(
                f"a blocking map() takes a plain iterable of requests, not a "
                f"{type(items).__name__}; for one request, use infer()"
            )
        run = partial(
            self._pool.map,
            ordered=ordered,
            return_exceptions=return_exceptions,
            outputs=outputs,
            on_device=on_device,
            prepare=prepare,
            workers=workers,
        )
        keys = Keys(ordered=ordered) if checks.flag("with_items", with_items) else None
        return self._mapping(run, items, keys, are_inputs=prepare is None)

    def sequence(
        self,
        constants: Mapping[str, Input] | None = None,
        *,
        initial: Mapping[str, Input] | None = None,
    ) -> BlockingSequence:
        """Steps that share a state: `with pool.sequence() as sequence: sequence.infer(...)`."""
        self._portal.check_open()
        return BlockingSequence(self, self._pool, self._portal, constants, initial)

    def swap(self, model: Model) -> None:
        """Replace the model under load, and block until that is done."""
        self._portal.check_open()
        self._portal.run(TaskCall(partial(self._pool.swap, model)))

    def refit(self, weights: Weights) -> None:
        """Replace some or all weights under load, and block until that is done."""
        self._portal.check_open()
        self._portal.run(TaskCall(partial(self._pool.refit, borrowed_weights(weights))))

    def statistics(self) -> Statistics:
        return self._pool.statistics()

    def close(self) -> None:
        """Refuse new calls, finish the accepted ones, and free everything. It may be repeated.

        A shared pool stays open for its event loop and for other `BlockingPool`s.
        """
        self._close(finish=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(finish=kind is None)

    def __repr__(self) -> str:
        return f"<Blocking{repr(self._pool).removeprefix('<')}"

    def __str__(self) -> str:
        return f"<Blocking{str(self._pool).removeprefix('<')}"

    def __reduce__(self) -> str:
        raise TypeError("a pool cannot be copied or sent to another process; open one there")

    @contextmanager
    def _mapping(
        self, run: AsyncMap, items: Iterable[Any], keys: Keys | None, *, are_inputs: bool
    ) -> Iterator[Results]:
        """A method, so that the map keeps this object, and with it the pool, alive."""
        self._portal.check_open()
        results = Results(self._pool, self._portal, run, iter(items), keys, are_inputs=are_inputs)
        try:
            results.start()
            yield results
        finally:
            results.stop()

    def _close(self, *, finish: bool) -> None:
        if self._host is None:
            self._portal.closed = True
        else:
            self._host.close(finish=finish)


def _taking_the_arguments_of(
    _: Callable[P, object],
) -> Callable[[Callable[..., T]], Callable[P, T]]:
    return lambda function: function


@_taking_the_arguments_of(open_pool)
def open_blocking(model: Model, **options: Any) -> BlockingPool:
    """Open a pool on an event loop of its own, in a thread. The options are `open_pool`'s.

    Close it with `close()` or a `with` block. Otherwise it closes when nothing refers to it any
    more, or at exit.
    """
    host = Host(open_pool(model, **options))
    pool = BlockingPool(host.open())
    pool._host = host
    weakref.finalize(pool, host.ask_to_close, finish=True).atexit = False
    return pool


def pool_of(client: BlockingPool) -> Pool:
    """For what any thread may read of it."""
    return client._pool
